"""One rank's loader work for its 8 rows of a step, in simulated worlds of up to 1,024 ranks."""

import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.corpus import corpus_parser, read_texts, training_files
from benchmarks.scale import write_text
from benchmarks.token_batches import write_folders
from open_llama.config.schema import Config
from open_llama.console import table
from open_llama.data.cursor import Cursor
from open_llama.run_data import new_run_data

ROWS, LENGTH, WORLDS = 8, 2048, (1, 8, 64, 1024)


def milliseconds(sources: dict[str, Any], tokenizer: str, steps: int) -> list[float]:
    """Of CPU time, for each world. A stream has as many lanes as there are ranks."""
    settings = {"sources": sources, "seq_length": LENGTH, "global_batch_size": ROWS * WORLDS[-1], "lanes": WORLDS[-1]}
    batches = new_run_data(Config.model_validate({"tokenizer": tokenizer, "data": settings}), ranks=1).batches
    times = []
    for ranks in WORLDS:
        planned = tuple(replace(source, lanes=min(source.lanes, ranks)) for source in batches.plan.sources)
        plan = replace(batches.plan, global_batch_size=ROWS * ranks, lanes=ranks, sources=planned)
        parts = replace(batches, plan=plan).parts(Cursor(), ranks // 2, ranks)
        assert all(len(part.rows) == ROWS for part in itertools.islice(parts, steps // 4))
        start = time.process_time()
        assert all(len(part.rows) == ROWS for part in itertools.islice(parts, steps))
        times.append((time.process_time() - start) / steps * 1000)
    return times


def main() -> None:
    args = corpus_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = {"13 token folders": milliseconds(write_folders(args.corpus, args.model, folder), args.model, 8000)}
        write_text(folder / "shard.jsonl.zst", read_texts(itertools.chain(*training_files(args.corpus).values())))
        for count in (1024, 64):
            (folder / str(count)).mkdir()
            for shard in range(count):
                (folder / str(count) / f"{shard}.jsonl.zst").symlink_to(folder / "shard.jsonl.zst")
            stream = {"x": {"files": f"{folder}/{count}/*.zst"}}
            results[f"a stream of {count:,} shards"] = milliseconds(stream, args.model, 240)
    rows = [(label, *(f"{each:.2f} ({each / times[0]:.2f})" for each in times)) for label, times in results.items()]
    print(table(("ms a step (ratio)", *(f"{ranks:,} ranks" for ranks in WORLDS)), rows))


if __name__ == "__main__":
    main()
