"""Everything that decides the order of rows. It is resolved at the first launch, saved, and reused on resume."""

from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from open_llama.config.schema import Packing
from open_llama.console import table
from open_llama.corpus.documents import Texts
from open_llama.corpus.encoder import Encoder
from open_llama.corpus.survey import Survey
from open_llama.errors import blame
from open_llama.storage import read_versioned, write_versioned

PLAN_FILE = "data_plan.json"
_VERSION = 1


@dataclass(frozen=True)
class Size:
    documents: float
    tokens: float  # text tokens, and an EOS for each document
    pass_tokens: float  # what one pass yields, which is less under `window` and `pad`
    pass_rows: float
    estimated: bool

    @classmethod
    def measure(cls, survey: Survey, encoder: Encoder, packing: Packing, length: int) -> "Size":
        batches = (survey.sample[start : start + 256] for start in range(0, len(survey.sample), 256))
        lengths = [len(ids) + 1 for batch in batches for ids in encoder(batch)]
        sample_bytes = sum(len(text.encode()) for text in survey.sample)
        tokens = pass_tokens = (sum(lengths) - len(lengths)) * survey.text_bytes / sample_bytes + survey.documents
        if packing != "concat":
            pass_tokens = sum(min(n, length) for n in lengths) * survey.documents / len(lengths)
        rows = survey.documents if packing == "pad" else pass_tokens / length
        return cls(survey.documents, tokens, pass_tokens, rows, estimated=not survey.complete)

    def declared(self, tokens: float | None) -> "Size":
        """The same source, at the size that the config states for it."""
        if tokens is None:
            return self
        scale = tokens / self.tokens
        return Size(self.documents * scale, tokens, self.pass_tokens * scale, self.pass_rows * scale, estimated=False)


@dataclass(frozen=True)
class PlannedSource:
    language: str
    texts: Texts
    validation: Texts | None
    size: Size
    share: float
    lanes: int

    @property
    def name(self) -> str:
        return self.texts.name


@dataclass(frozen=True)
class Plan:
    seed: int
    seq_length: int
    packing: Packing
    global_batch_size: int
    lanes: int
    languages: tuple[str, ...]
    language_tokens: bool
    sources: tuple[PlannedSource, ...]
    withheld: frozenset[int]  # hashes of held-out documents that a source with a smaller holdout could also hold

    def training_texts(self, source: PlannedSource) -> Texts:
        return replace(source.texts, withheld=self.withheld)

    def describe(self, steps: int | None) -> str:
        """A table of each source's size, share and expected epochs."""
        rows = [
            (
                source.name,
                source.language,
                str(len(source.texts.shards)),
                f"{'~' if source.size.estimated else ''}{source.size.tokens:,.0f}",
                f"{source.share:.2%}",
                f"{source.share * steps * self.global_batch_size / source.size.pass_rows:.2f}" if steps else "-",
            )
            for source in self.sources
        ]
        text = table(("source", "language", "shards", "tokens", "share", "epochs"), rows, labels=2)
        estimated = any(source.size.estimated for source in self.sources)
        return text + ("\n~ an estimate, from file sizes and a sample" if estimated else "")

    def save(self, folder: Path) -> None:
        write_versioned(folder / PLAN_FILE, _VERSION, TypeAdapter(Plan).dump_python(self, mode="json"))

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        saved = read_versioned(folder / PLAN_FILE, _VERSION)
        with blame(f"{folder / PLAN_FILE} is damaged"):
            return TypeAdapter(cls).validate_python(saved)
