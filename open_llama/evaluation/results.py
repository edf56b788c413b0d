"""The files of results besides `metrics.jsonl`: samples, the score of each item, and what `evaluate.py` has found."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import NamedTuple

import xxhash

from open_llama.data.data_plan import PLAN_FILE
from open_llama.errors import UserError, as_user_error
from open_llama.evaluation.metrics import ItemScores, Scores, texts_of
from open_llama.evaluation.metrics_file import FORMAT_VERSION
from open_llama.storage import read_text, read_versioned, write_versioned, write_whole

logger = logging.getLogger(__name__)

SAMPLES_FILE = "samples.jsonl"
ITEM_SCORES_FILE = "item_scores.json"
RESULTS_FILE = "eval_results.json"
TEXTS = "texts"  # in both of those, the key of what each score was taken on
_OTHER_MODELS = "other_models"


class Sample(NamedTuple):
    """What the model made of a prompt in one validation."""

    step: int | None  # None for one from `evaluate.py`
    lang: str
    prompt: str
    text: str  # what follows the prompt

    @property
    def html(self) -> str:
        """A paragraph that runs in the direction of most of the prompt's words, or else of the continuation's."""
        direction = "rtl" if (_rightward_words(self.prompt) or _rightward_words(self.text)) < 0 else "ltr"
        style = "white-space: pre-wrap; text-align: start; color: inherit"
        return f'<p dir="{direction}" style="{style}"><b>{escape(self.prompt)}</b>{escape(self.text)}</p>'


def _rightward_words(text: str) -> int:
    """Return how many more words run from left to right than the other way."""
    kinds = ({unicodedata.bidirectional(character) for character in word} for word in text.split())
    return sum(-1 if each & {"R", "AL"} else "L" in each for each in kinds)


def read_samples(folder: Path) -> list[Sample]:
    path, samples = folder / SAMPLES_FILE, []
    for number, text in enumerate(read_text(path).split("\n") if path.exists() else (), 1):
        if text.strip():
            with as_user_error(f"{path}, line {number}"):
                line = json.loads(text)
                if line.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                    raise UserError(f"{path} has format version {line['format_version']}: upgrade open_llama")
                samples.append(Sample(*(line[key] for key in Sample._fields)))
    return samples


def write_samples(folder: Path, samples: Iterable[Sample]) -> None:
    version = {"format_version": FORMAT_VERSION}
    lines = [json.dumps(each._asdict() | version, ensure_ascii=False) + "\n" for each in samples]
    if lines or (folder / SAMPLES_FILE).exists():
        write_whole(folder / SAMPLES_FILE, lines)


def add_samples(folder: Path, samples: list[Sample]) -> None:
    """Add those of one validation, in place of any earlier ones of its step."""
    if samples:
        write_samples(folder, [*(each for each in read_samples(folder) if each.step != samples[0].step), *samples])


def samples_up_to(folder: Path, step: int) -> list[Sample]:
    return [each for each in read_samples(folder) if each.step is None or each.step <= step]


def save_item_scores(run: Path, step: int, scores: Scores) -> None:
    """Keep the scores of each document and item of the run's last validation, so that runs can be paired."""
    content = {"step": step, "scores": {key: asdict(each) for key, each in scores.by_item.items()}, TEXTS: scores.texts}
    write_versioned(run / ITEM_SCORES_FILE, FORMAT_VERSION, content, compact=True)


def load_item_scores(run: Path, step: int | None) -> tuple[dict[str, ItemScores], dict[str, str]]:
    """Return the scores of the validation at `step`, and what they were taken on. Those of another are not kept."""
    path = run / ITEM_SCORES_FILE
    saved = read_versioned(path, FORMAT_VERSION) if path.exists() else {}
    if not saved or saved.get("step") != step:
        return {}, {}
    with as_user_error(f"{path} is damaged"):
        scores = {key: ItemScores(**each) for key, each in saved["scores"].items()}
    return scores, {key: texts_of(each.sizes, each.checksum) for key, each in scores.items()} | saved.get(TEXTS, {})


def results_in(folder: Path) -> list[Path]:
    """Return the files of scores that `evaluate.py` has written into a folder."""
    return [*folder.glob(RESULTS_FILE), *sorted(folder.glob(f"{_OTHER_MODELS}/*/{RESULTS_FILE}"))]


class ScoredModel(NamedTuple):
    """The keys by which a file of results names its model, and says how that was run."""

    model: str  # an absolute path, or a name on the Hub. It is empty for a file that does not tell.
    model_checksum: str  # of the weights, since those under one name can change
    seq_length: int | None = None
    config_overrides: dict[str, object] | None = None  # if they made it another model than the saved one

    def folder_in(self, output: Path) -> Path:
        name = re.sub(r"[^\w.-]", "_", Path(self.model).name[-50:]) or "unnamed"
        return (
            output / _OTHER_MODELS / f"{name}-{xxhash.xxh32_hexdigest(json.dumps(self[1:], sort_keys=True).encode())}"
        )


def save_results(
    output: Path, model: ScoredModel, scores: Mapping[str, object], samples: Sequence[Sample], trained_here: bool
) -> Path:
    """Write a model's results so that they replace no other model's, and return their folder.

    The top of `output` is for the model that was `trained_here`, or else for the first that was scored into it. Every
    other model gets a folder of its own, to which its results move if they have to make room.
    """
    folder, earlier = output, _model_in(output / RESULTS_FILE)
    if earlier and earlier != model:
        taken = earlier.model != model.model if earlier.model else (output / PLAN_FILE).exists()
        if taken and not trained_here:
            folder = model.folder_in(output)
            logger.info("%s holds the scores of another model, and stays as it is", output / RESULTS_FILE)
        else:
            _move_results(output, earlier.folder_in(output))
    named = {key: value for key, value in model._asdict().items() if value is not None}
    write_versioned(folder / RESULTS_FILE, FORMAT_VERSION, {**named, **scores})
    add_samples(folder, [each._replace(step=None) for each in samples])
    return folder


def _model_in(path: Path) -> ScoredModel | None:
    """Return the model whose results are in a file, if that exists. Another program's file may name none."""
    if not path.exists():
        return None
    with as_user_error(f"cannot read {path}"):
        content = path.read_bytes()
    try:
        saved = json.loads(content)
        return ScoredModel(str(saved["model"]), str(saved["model_checksum"]), *map(saved.get, ScoredModel._fields[2:]))
    except (ValueError, LookupError, TypeError):
        return ScoredModel("", xxhash.xxh3_64_hexdigest(content))


def _move_results(output: Path, folder: Path) -> None:
    """Move the scores and their samples. Those samples that have a step are the run's, and stay."""
    samples = read_samples(output)
    add_samples(folder, [each for each in samples if each.step is None])
    write_samples(output, [each for each in samples if each.step is not None])
    with as_user_error(f"cannot write {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        (output / RESULTS_FILE).replace(folder / RESULTS_FILE)
    logger.info("the earlier results are kept in %s", folder)
