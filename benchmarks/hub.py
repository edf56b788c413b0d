"""Bytes and requests for streaming Parquet from a loopback Hub that has the limits of an anonymous user."""

import io
import itertools
import json
import math
import os
import random
import subprocess
import sys
import time

import pyarrow.parquet

from benchmarks.corpus import corpus_parser, empty_cache, read_texts, training_files
from open_llama.console import table
from tests.support.hub_server import Hub

GROUP = 1000  # documents, as in FineWeb-2
REPOSITORY = "someone/web"
# One rank, which reads its rows and prints how many documents end in them. It needs no model.
RANK = """
import sys
from open_llama import MixtureLoader, load_config
loader = MixtureLoader(load_config(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
print(sum(int((batch["shift_labels"] == loader.tokenizer.eos_token_id).sum()) for batch in loader))
"""


def parquet_file(pages: list[str], documents: int, seed: int) -> bytes:
    draw, file = random.Random(seed), io.BytesIO()
    texts = [f"{number} {page}" for number, page in enumerate(draw.choices(pages, k=documents))]
    columns = {"text": texts, "url": [f"{draw.getrandbits(400):x}" for _ in texts], "id": range(documents)}
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=GROUP)
    return file.getvalue()


def repository(files: dict[str, list[bytes]]) -> dict[str, bytes]:
    configs = [{"config_name": name, "data_files": [{"split": "train", "path": f"data/{name}/*"}]} for name in files]
    content = {f"data/{name}/{number}.parquet": file for name in files for number, file in enumerate(files[name])}
    return content | {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}


def streamed(
    hub: Hub, files: dict[str, bytes], tokenizer: str, ranks: int, steps: int, **keys: int
) -> tuple[int, float]:
    """Read a run's rows in a process for each rank, from an empty cache. Return its documents and seconds."""
    hub.reset()
    hub.datasets[REPOSITORY], hub.limits = files, {"api": (500, 300), "resolvers": (3000, 300)}
    with empty_cache() as folder:
        data = {"sources": {"web": {"path": REPOSITORY, "name": "{lang}"}}, "mixture": {"alpha": 0}}
        data |= {"seq_length": 2048, "global_batch_size": 64, **keys}
        (folder / "run.yaml").write_text(
            json.dumps({"tokenizer": tokenizer, "data": data, "training": {"max_steps": steps}})
        )
        start, env = time.perf_counter(), os.environ | hub.env(folder / "home")
        commands = ([sys.executable, "-c", RANK, f"{folder}/run.yaml", str(rank), str(ranks)] for rank in range(ranks))
        processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
        return sum(int(process.communicate()[0]) for process in processes), time.perf_counter() - start


def main() -> None:
    from transformers import AutoTokenizer

    parser = corpus_parser(__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--languages", type=int, default=1000, help="for the last line (default: %(default)s)")
    args = parser.parse_args()
    pages = read_texts(itertools.chain(*(training_files(args.corpus)[name] for name in ("en", "es", "fr"))))
    parts = [parquet_file(pages, 40 * GROUP, seed) for seed in range(4)]
    metadata = pyarrow.parquet.read_metadata(io.BytesIO(parts[0]))
    group = sum(metadata.row_group(number).column(0).total_compressed_size for number in range(40)) / 40
    sizes = {"large": parts * 4, "medium": parts[:2], "small": [parquet_file(pages, 6 * GROUP, 4)]}
    lines = []
    with Hub() as hub, empty_cache() as folder:
        AutoTokenizer.from_pretrained(args.model).save_pretrained(folder)
        cases = {f"3 languages, {ranks} rank(s)": (repository(sizes), ranks) for ranks in (1, 8)}
        for label, (files, ranks) in cases.items():
            documents, seconds = streamed(hub, files, str(folder), ranks, args.steps)
            lanes = sum(_lanes(sum(map(len, each)), sum(map(_groups, each))) for each in sizes.values())
            used = documents / GROUP * group
            figures = (f"{size / 1e6:.1f}" for size in (used, 1.5 * used + lanes * group, hub.sent.total()))
            lines.append((label, *figures, *_requests(hub), f"{seconds:.0f}"))
        tiny = [parquet_file(pages, 30, seed) for seed in range(args.languages)]
        files = repository({f"l{number:04}": [file] for number, file in enumerate(tiny)})
        _, seconds = streamed(hub, files, str(folder), 1, 1)
        lines.append(
            (
                f"{len(tiny):,} languages, to step 1",
                "-",
                "-",
                f"{hub.sent.total() / 1e6:.1f}",
                *_requests(hub),
                f"{seconds:.0f}",
            )
        )
    print(table(("case", "MB used", "allowed", "fetched", "API calls", "file requests", "429s", "seconds"), lines))


def _groups(file: bytes) -> int:
    return pyarrow.parquet.read_metadata(io.BytesIO(file)).num_row_groups


def _lanes(size: int, groups: int) -> int:
    """Return the lanes that docs/data.md gives a remote Parquet source, of eight at most."""
    return 2 ** int(math.log2(max(1, min(8, size // 8_000_000, groups // 16))))


def _requests(hub: Hub) -> list[str]:
    return [str(hub.requests[kind]) for kind in ("api", "resolvers", "refused")]


if __name__ == "__main__":
    main()
