"""What the benchmarks share: their command line, the corpus, new processes and tables. It needs Linux.

A case is a function that takes a `Bench` and yields the lines of its table. This module imports nothing of open_llama
when it is loaded, so that a new process can take the package from another checkout.
"""

import argparse
import importlib
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import runpy
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from multiprocessing.context import DefaultContext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import fsspec
import huggingface_hub.constants
import numpy as np
import psutil
import transformers

ROOT = Path(__file__).parents[1]
SMOLLM2, XLM_R = "HuggingFaceTB/SmolLM2-135M", "FacebookAI/xlm-roberta-base"
LANGUAGES = ("en", "zh", "es", "fr", "ru", "ja", "pt", "id", "ca", "hi", "vi", "km", "om")
END_OF_TEXT = "<|endoftext|>"

Settings = dict[str, Any]  # a config, or a section of one
Line = dict[str, str]  # of a table, by column
Value = TypeVar("Value")


class Cost(NamedTuple):
    seconds: float
    peak: int  # resident bytes of the command's own process
    child_peak: int  # of its largest descendant


@dataclass(frozen=True)
class Bench:
    """What a case works with."""

    corpus: Path
    folder: Path  # the case's own
    options: argparse.Namespace

    def size(self, real: Value, tiny: Value) -> Value:
        return tiny if self.options.tiny else real

    def model(self, name: str = SMOLLM2) -> str:
        """Return the name of this published model, or under `--tiny` the folder of the made-up one."""
        return self.size(name, str(self.corpus / "model"))

    def tokenizer(self, name: str = SMOLLM2) -> "transformers.PreTrainedTokenizerFast":
        return transformers.AutoTokenizer.from_pretrained(self.model(name))

    @property
    def languages(self) -> list[str]:
        return sorted({path.parent.name for path in self.corpus.glob("*/train-*.jsonl.zst")})

    def files(self, language: str, split: str = "train") -> list[str]:
        return sorted(map(str, self.corpus.glob(f"{language}/{split}*.jsonl.zst")))

    def texts(self, *languages: str, split: str = "train") -> list[str]:
        """Return the documents of these languages, or of all."""
        paths = (path for language in languages or self.languages for path in self.files(language, split))
        return [record["text"] for path in paths for record in read_records(path)]

    def sources(self, *languages: str, validated: bool = False) -> Settings:
        """Return `data.sources` for these languages, or for all."""
        sources: Settings = {language: {"files": self.files(language)} for language in languages or self.languages}
        for language in sources if validated else ():
            sources[language]["validation"] = {"files": self.files(language, "validation")}
        return sources

    def config(self, name: str, **sections: object) -> Path:
        """Write a config whose run goes to the folder `name`, and return its path."""
        content: Settings = {"training": {}, **sections}
        content["training"] = {"output_dir": str(self.folder / name), **content["training"]}
        (path := self.folder / f"{name}.yaml").write_text(json.dumps(content))
        return path

    def script(self, code: str) -> Path:
        (path := self.folder / "script.py").write_text(code)
        return path

    def _context(self, method: str) -> DefaultContext:
        """Return how to start a process. Under `--tiny` it is the fork of one that has done the slow imports."""
        ours = [] if getattr(self.options, "against", None) else ["open_llama.training.run"]
        multiprocessing.set_forkserver_preload(["torch._dynamo", "transformers.trainer", "datasets", "peft", *ours])
        return cast(DefaultContext, multiprocessing.get_context(self.size(method, "forkserver")))

    def processes(self, count: int | None = 1) -> ProcessPoolExecutor:
        """Return a pool of new processes."""
        return ProcessPoolExecutor(
            count, self._context("spawn"), _prepare_process, (Path(os.environ["HF_ASSETS_CACHE"]),)
        )

    def apart(self, work: Callable[..., Value], *arguments: object) -> Value:
        """Call a function in a new process."""
        with self.processes() as process:
            return process.submit(work, *arguments).result()

    def start(self, *arguments: object, open_files: int = 0) -> multiprocessing.Process:
        """Start Python with these arguments. What it prints goes to the file `log`."""
        (log := self.folder / "log").write_bytes(b"")
        given = list(map(str, arguments)), log, dict(os.environ), open_files, not self.options.tiny
        (process := self._context("fork").Process(target=_become_python, args=given)).start()
        return process

    def run(
        self,
        *arguments: object,
        open_files: int = 0,
        until: str = "",
        watch: Callable[[list[psutil.Process]], None] | None = None,
    ) -> Cost:
        """Run Python with these arguments, to its end or `until` it has printed this text.

        `watch` is called with its descendants twenty times a second.
        """
        start, process, log = time.perf_counter(), self.start(*arguments, open_files=open_files), self.folder / "log"
        own, peaks = psutil.Process(process.pid), Counter[int]()
        try:
            while process.is_alive() and not (until and until.encode() in log.read_bytes()):
                with suppress(psutil.Error):
                    children = own.children(recursive=True)
                    # A fork that has not started a program of its own shares its parent's pages.
                    for each in (own, *(child for child in children if child.cmdline() != own.cmdline())):
                        peaks[each.pid] = memory("VmHWM", each.pid) or peaks[each.pid]
                    if watch:
                        watch(children)
                time.sleep(0.05)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(own.pid, signal.SIGKILL)
        seconds = time.perf_counter() - start
        process.join()
        if until.encode() not in log.read_bytes() if until else process.exitcode:
            raise SystemExit(log.read_text(errors="replace")[-3000:])
        return Cost(seconds, peaks.pop(own.pid), max(peaks.values(), default=0))


Case = Callable[[Bench], Iterator[Line]]


def run_cases(description: str | None, cases: Sequence[Case], flags: Mapping[str, Settings] | None = None) -> None:
    """Run the cases that the command line names, each with an empty cache of tokens, and print their tables."""
    known = {case.__name__.replace("_", "-"): case for case in cases}
    listing = "".join(f"\n  {name:20}{str(case.__doc__).splitlines()[0]}" for name, case in known.items())
    parser = argparse.ArgumentParser(None, None, description, f"cases:{listing}", [], argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    text = parser.add_mutually_exclusive_group(required=True)
    text.add_argument("--corpus", type=Path, help="holds LANG/train-*.jsonl.zst and LANG/validation.jsonl.zst")
    text.add_argument("--tiny", action="store_true", help="try the cases offline, on made-up text and a made-up model")
    for flag, keywords in (flags or {}).items():
        parser.add_argument(flag, **keywords)
    options = parser.parse_intermixed_args()
    if unknown := set(options.cases) - known.keys():
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(known)}")
    if options.corpus and not any(options.corpus.glob("*/train-*.jsonl.zst")):
        parser.error(f"{options.corpus}: no file matches */train-*.jsonl.zst")
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` would report each reading of local files
    if options.tiny:
        os.environ["HF_HUB_OFFLINE"], huggingface_hub.constants.HF_HUB_OFFLINE = "1", True
    with tempfile.TemporaryDirectory() as made_up:
        corpus = _make_up_corpus(Path(made_up)) if options.tiny else options.corpus.absolute()
        for name in options.cases or known:
            start = time.perf_counter()
            with tempfile.TemporaryDirectory() as temporary, redirect_stdout(sys.stderr):
                folder = Path(getattr(options, "keep", None) or temporary, name).absolute()
                folder.mkdir(parents=True, exist_ok=True)
                use_cache(Path(temporary, "cache"))
                found = map(_noted, known[name](Bench(corpus, folder, options)))
                tables = [_table(list(lines)) for _, lines in itertools.groupby(found, list)]
            print(f"## {name}", *tables, sep="\n\n", end="\n\n", flush=True)
            print(f"{name} took {time.perf_counter() - start:.0f} seconds", file=sys.stderr)


def _noted(line: Line) -> Line:
    """Show a line at once, since its case may be long or be cut off."""
    print("measured:", *line.values(), sep="  ", file=sys.stderr, flush=True)
    return line


def _table(lines: Sequence[Line]) -> str:
    widths = [max(len(column), *(len(line[column]) for line in lines)) for column in lines[0]]
    rows = [list(lines[0]), ["-" * width for width in widths], *(line.values() for line in lines)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def compared(work: str, peer: str, ours: float, theirs: float, unit: str, target: str = "") -> Line:
    """Return our figure beside a peer's. The ratio of two times is given as a speed."""
    ratio = theirs / ours if unit == "s" else ours / theirs
    figures = {"open_llama": f"{ours:.3g} {unit}", "peer's": f"{theirs:.3g}", "ratio": f"{ratio:.3g}"}
    return {"work": work, "peer": peer, **figures, "target": target}


def decoder(width: int, inner: int, depth: int, heads: int, **fields: object) -> Settings:
    """Return the `model.config` of a Llama, unless `fields` name another type."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    return {"model_type": "llama", **sizes, "num_attention_heads": heads, **fields}


LLAMA_1B = decoder(2048, 8192, 16, 32, num_key_value_heads=8, vocab_size=128_256, tie_word_embeddings=True)


def read_records(path: str | Path) -> list[Settings]:
    """Read JSON lines without the package's readers, so that the references do not depend on them."""
    with fsspec.open(str(path), "rt", compression="infer", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_records(path: Path, records: Iterable[Mapping[str, object]]) -> str:
    with fsspec.open(str(path), "wt", compression="infer", encoding="utf-8", auto_mkdir=True) as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return str(path)


def write_texts(path: Path, texts: Iterable[str]) -> str:
    return write_records(path, ({"text": text} for text in texts))


def encoded(tokenizer: "transformers.PreTrainedTokenizerFast", texts: Sequence[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def write_token_folders(bench: Bench, texts: Mapping[str, list[str]], longest: int | None = None) -> Settings:
    """Write for each source a file of 50 MB as datatrove does, by repeating its texts, and return `data.sources`.

    With `longest`, the texts are cut into documents of up to so many tokens.
    """
    tokenizer = bench.tokenizer()
    for name, own in texts.items():
        documents = encoded(tokenizer, own)
        if longest:
            documents = [ids[first : first + longest] for ids in documents for first in range(0, len(ids), longest)]
        tokens = np.array([token for ids in documents for token in (*ids, tokenizer.eos_token_id)], "<u2")
        copies = -(-bench.size(25_000_000, 20_000) // len(tokens))
        (bench.folder / "tokens" / name).mkdir(parents=True)
        np.tile(tokens, copies).tofile(path := bench.folder / "tokens" / name / "0.ds")
        np.tile([len(ids) + 1 for ids in documents], copies).cumsum().astype("<u8").tofile(f"{path}.index")
        Path(f"{path}.metadata").write_text(f"{bench.model()}|2\n")
    return {name: {"tokens": str(bench.folder / "tokens" / name)} for name in texts}


def _make_up_corpus(folder: Path) -> Path:
    """Write nonsense in each language, and in `model` a random chat model with a tokenizer for the English of it."""
    scripts = {"km": "កា ខ្មែ រី សុ ន បំ ទេ", "hi": "हि न्दी का मे र सु", "ja": "に ほ ん ご 語 の"}
    for language in reversed(LANGUAGES):
        draw, syllables = random.Random(language), scripts.get(language, f"ka lo mi ne su ta ri {language}").split()
        words = ["".join(draw.choices(syllables, k=draw.randint(1, 4))) for _ in range(200)]
        texts = [" ".join(draw.choices(words, k=draw.randint(40, 120))) for _ in range(46)]
        for name, numbers in (("train-0", range(40)), ("validation", range(40, 46))):
            write_records(folder / language / f"{name}.jsonl.zst", ({"id": n, "text": texts[n]} for n in numbers))
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(texts, 400, show_progress=False)
    turns = "{% for turn in messages %}{{turn.role}}: {{turn.content}}{{eos_token}}{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}assistant:{% endif %}"
    ids = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = transformers.AutoConfig.for_model(**decoder(32, 64, 1, 2, vocab_size=len(tokenizer), **ids))
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=tokenizer.chat_template,
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT),
    ).save_pretrained(folder / "model")
    return folder


def use_cache(folder: Path) -> None:
    """Make this process and its children keep their cache of tokens in this folder."""
    os.environ["HF_ASSETS_CACHE"] = huggingface_hub.constants.HF_ASSETS_CACHE = str(folder)


def _prepare_process(cache: Path) -> None:
    use_cache(cache)
    os.dup2(2, 1)  # stdout is for the tables
    multiprocessing.set_start_method(None, force=True)  # so that loaders start workers as they do in a real run


def command(name: str, *arguments: object) -> str:
    """Run `pretrain`, or a command of `open-llama`, in this process. Return what it prints."""
    module, words = ("open_llama.pretrain", []) if name == "pretrain" else ("data_tools.__main__", [name])
    with redirect_stdout(io.StringIO()) as output:
        importlib.import_module(module).main([*words, *map(str, arguments)])
    return output.getvalue()


def launcher(layout: str) -> list[str]:
    """Return Python's arguments for `accelerate launch` with one of our configs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = f"--main_process_port={free.getsockname()[1]}"
    return ["-m", "accelerate.commands.launch", f"--config_file={ROOT}/accelerate_configs/{layout}.yaml", port]


def memory(field: str, process: int | str = "self", file: str = "status") -> int:
    """Return the bytes of a field in /proc, or 0 if the process has ended. `VmHWM` is its peak resident memory."""
    with suppress(OSError):
        return 1024 * sum(map(int, re.findall(rf"\b{field}:\s*(\d+)", Path(f"/proc/{process}/{file}").read_text())))
    return 0


def _become_python(words: list[str], log: Path, environment: dict[str, str], open_files: int, afresh: bool) -> None:
    """Do what `python WORDS` does, in a process group of its own. Unless `afresh`, what is imported stays."""
    os.setsid()
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    _prepare_process(Path(environment["HF_ASSETS_CACHE"]))
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    if afresh:
        os.execv(sys.executable, [sys.executable, *words])
    sys.argv = words[words[0] == "-m" :]
    (runpy.run_module if words[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")
