"""What streaming from the Hub costs, against a loopback Hub that limits requests as the real one does."""

import io
import json
import random
import uuid

import pyarrow.parquet
import pytest

from tests.support import documents, mostly_slow, parquet, texts_in

GROUP = 200  # documents
SMALL_LANES = "from tests.support import use_small_lanes; use_small_lanes()"


def dataset(project, hub, languages, files, groups):
    """Lay out a repository like FineWeb-2, with a column beside the text that is larger than it."""
    draw, repository = random.Random(0), {}
    for language in languages:
        for number in range(files):
            texts = documents(f"{language}.{number}", GROUP * groups, words=(3, 9))
            columns = {"text": texts, "url": [f"{draw.getrandbits(400):x}" for _ in texts]}
            content = parquet(columns, row_group_size=GROUP, write_statistics=False)
            repository[f"data/{language}/train/{number:03}.parquet"] = content
    configs = [{"config_name": n, "data_files": [{"split": "train", "path": f"data/{n}/train/*"}]} for n in languages]
    name = f"someone/{uuid.uuid4().hex}"  # so that no earlier test has filled the cache
    hub.datasets[name] = repository | {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}
    project.data.update(sources={"web": {"path": name, "name": "{lang}"}}, packing="pad", seq_length=64)
    return repository


@pytest.mark.parametrize(("ranks", "lanes"), mostly_slow([(2, 4), (1, 4), (2, 1)], several=True))
def test_a_run_fetches_the_text_that_it_uses_and_a_row_group_for_each_lane(project, forks, fork_server, ranks, lanes):
    hub = fork_server[1]
    files = dataset(project, hub, ["sw"], files=2, groups=40)
    project.data.update(global_batch_size=200, lanes=lanes, max_cached_bytes=0)
    project.training.update(max_steps=15, per_device_train_batch_size=100)
    forks.run(project.path, ranks=ranks, before=SMALL_LANES)
    assert json.loads((project.output / "data_plan.json").read_text())["sources"][0]["lanes"] == lanes
    metadata = pyarrow.parquet.read_metadata(io.BytesIO(files["data/sw/train/000.parquet"]))
    group = max(metadata.row_group(number).column(0).total_compressed_size for number in range(40))
    fetched = sum(size for path, size in hub.sent.items() if path in files)
    assert 14 * group < fetched <= 1.5 * 15 * group + lanes * group
    assert hub.requests["api"] <= 1 + ranks and hub.requests["resolvers"] <= 15 + 2 * lanes + 8


@pytest.mark.slow
def test_batches_and_validation_come_from_many_shards_for_little_more_than_is_used(
    project, forks, fork_server, tokenizer
):
    hub = fork_server[1]
    files = dataset(project, hub, ["sw"], files=64, groups=10)
    project.data.update(global_batch_size=400, max_cached_bytes=0, lanes=4)
    done = forks.run("preview", project.path, "--jsonl", "--steps=120", module="data_tools", before=SMALL_LANES)
    shards = [text.split()[0] for text in texts_in(map(json.loads, done.stdout.splitlines()), tokenizer)]
    assert len(set(shards[:400])) == 4 and len(set(shards[-400:])) >= 16
    metadata = pyarrow.parquet.read_metadata(io.BytesIO(files["data/sw/train/000.parquet"]))
    group, footers = metadata.row_group(0).column(0).total_compressed_size, len(set(shards)) * 2 * 2**14
    assert sum(size for path, size in hub.sent.items() if path in files) <= (1.5 * 240 + 4) * group + footers

    scored = "from tests.support import *; from open_llama import load_config; from open_llama.run_data import *\n"
    scored += f"data = new_run_data(load_config({project.path!r}, ['data.validation.holdout=0.05']), 1)\n"
    scored += "print(len({data.tokenizer.encode.decode(each.targets).split()[0] for each in data.validation.windows}))"
    assert forks.run("--help", module="data_tools", before=scored).stdout.startswith("16\n")


def test_an_epoch_of_remote_row_groups_is_whole_and_its_size_is_near(project, forks, fork_server, tokenizer):
    dataset(project, fork_server[1], ["sw"], files=3, groups=4)
    project.data.update(global_batch_size=200, max_cached_bytes=0)
    done = forks.run("preview", project.path, "--jsonl", "--steps=12", module="data_tools")
    expected = [text for number in range(3) for text in documents(f"sw.{number}", GROUP * 4, words=(3, 9))]
    assert sorted(texts_in(map(json.loads, done.stdout.splitlines()), tokenizer)) == sorted(expected)
    size = json.loads(forks.run("plan", project.path, "--json", module="data_tools").stdout)["sizes"]["web.sw"]
    assert size == pytest.approx(sum(len(ids) + 1 for ids in tokenizer(expected)["input_ids"]), rel=0.05)


@pytest.mark.parametrize("by_files", [False, True])
def test_many_languages_take_a_few_calls_of_the_api(project, forks, fork_server, by_files):
    hub, languages = fork_server[1], [f"l{number:02}" for number in range(40)]
    dataset(project, hub, languages, files=1, groups=1)
    if by_files:
        name = project.data["sources"]["web"]["path"]
        project.data["sources"]["web"] = {"files": f"hf://datasets/{name}/data/{{lang}}/train/*.parquet"}
    done = forks.run("plan", project.path, "--json", module="data_tools")
    assert list(json.loads(done.stdout)["languages"]["shares"]) == languages
    assert hub.requests["api"] <= 10 and hub.requests["resolvers"] <= 2 * 40 + 2


@pytest.mark.parametrize(("kind", "quota"), mostly_slow([("api", 1), ("resolvers", 3)], several=True))
def test_a_429_is_waited_out_for_as_long_as_its_headers_say(project, forks, fork_server, kind, quota):
    hub = fork_server[1]
    dataset(project, hub, ["sw"], files=1, groups=1)
    hub.limits[kind] = (quota, 3)
    assert forks.run("preview", project.path, "--jsonl", module="data_tools").stdout.count("\n") == 8
    assert hub.requests["refused"] == 1  # a pause of its own choice would have been too short


def test_a_429_on_the_first_call_is_waited_out_too(project, forks, fork_server):
    hub = fork_server[1]
    dataset(project, hub, ["sw"], files=1, groups=1)
    answer, waits = hub.seconds_to_wait, [2]
    hub.seconds_to_wait = lambda kind: waits.pop() if waits else answer(kind)
    hub.limits["api"] = (500, 300)
    try:
        assert "trying again in 3 s" in forks.run("plan", project.path, module="data_tools").stderr
    finally:
        del hub.seconds_to_wait
