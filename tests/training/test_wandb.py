"""The real wandb client, offline."""

import json
import re
from pathlib import Path

from tests.support.corpora import word_order_task
from tests.support.hub_server import TOKEN


def chart(launch, name):
    """The last table behind a chart, as {line: [(step, value)]}."""
    tables = sorted(
        launch.glob(f"files/media/table/languages/{name}_table_*"), key=lambda path: int(path.name.split("_")[-2])
    )
    lines = {}
    for step, line, value in json.loads(tables[-1].read_text())["data"]:
        lines.setdefault(line, []).append((step, value))
    return lines


def test_a_resume_continues_the_same_run_whose_charts_hold_the_numbers_of_the_metrics(trilingual, forks):
    trilingual.training.update(report_to="wandb", eval_steps=2, eval_on_start=False)
    trilingual.config.update(tasks={"pairs": word_order_task(trilingual)}, samples={"fr": "<b>مرحبا"})
    forks.run(trilingual.path, "time_limit=0.001", f"training.hub_token={TOKEN}")
    # Online, with no account: the server that it would call is a closed local port.
    no_account = {"WANDB_MODE": "online", "WANDB_BASE_URL": "http://127.0.0.1:9", "NETRC": "absent"}
    assert "wandb logs offline" in forks.run(trilingual.path, env=no_account).stderr
    first, second = sorted(Path("out/wandb").glob("offline-run-*"))
    # The name is offline-run-TIME-ID, and wandb adds -1 to it for a second launch within the same second.
    assert first.name.split("-")[3] == second.name.split("-")[3]

    def logged(key):
        return [(line["step"], line[key]) for line in trilingual.metrics(key)]

    losses = {name: logged(f"eval_{name}_loss") for name in ("en", "fr", "om")}
    assert chart(second, "validation_loss") == {"(overall)": logged("eval_loss"), **losses}
    assert chart(second, "realised_shares") == {name: logged(f"share_{name}") for name in ("en", "fr", "om")}
    record = next(second.glob("*.wandb")).read_bytes()
    assert re.search(rb"wandb/lineseries/v0", record)
    assert b"train/tokens_per_second" in record and b"eval/task_pairs_acc_stderr" in record
    pages = [path.read_text(encoding="utf-8") for path in second.glob("files/media/html/samples/*")]
    assert pages and all(re.search('<p dir="rtl"[^>]*><b>&lt;b&gt;مرحبا</b>', page) for page in pages)
    assert not [path for path in Path("out").rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
