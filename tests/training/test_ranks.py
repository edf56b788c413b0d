"""Real gloo ranks."""

import shutil

import pytest

from tests.support import ROOT, documents, jsonl, launch, mostly_slow, zstd
from tests.support.runs import assert_same_run

PRETRAIN = ROOT / "recipes" / "pretrain.py"


@pytest.mark.parametrize("packing", mostly_slow(["concat", "pad"]))
def test_ranks_workers_and_accumulation_give_the_same_run_even_across_a_resume(trilingual, forks, small_lanes, packing):
    # Large enough for several lanes, so that each rank holds a part of the cursor alone.
    smaller_lanes = "from tests.support import use_small_lanes; use_small_lanes()"
    trilingual.data.update(max_cached_bytes=50_000, lanes=2)
    trilingual.source("big", documents("big", 600, words=(40, 60)) + documents("small", 700, words=(1, 9)), size=9000)
    trilingual.data["packing"] = packing
    trilingual.training.update(max_steps=6, save_steps=3, eval_steps=3, learning_rate=1e-3)
    assert trilingual.resolve().plan.sources[-1].lanes == 2
    trilingual.train()
    trilingual.train("training.output_dir=accumulated", "training.per_device_train_batch_size=2")
    assert_same_run(trilingual, "accumulated")

    layout = ["training.per_device_train_batch_size=2", f"training.dataloader_num_workers={2 * (packing == 'pad')}"]
    done = forks.run(
        trilingual.path, "training.output_dir=two", *layout, ranks=2, before=smaller_lanes, whole_exit=True
    )
    assert "ranks 2 × micro-batches 2 × rows 2" in done.stderr
    assert_same_run(trilingual, "two")

    shutil.rmtree("two/checkpoint-6")
    (trilingual.folder / "two/cursor.json").unlink()
    trilingual.train("training.output_dir=two")
    assert_same_run(trilingual, "two")


def test_a_batch_that_the_ranks_cannot_share_is_refused(trilingual, forks):
    done = forks.run(trilingual.path, "data.global_batch_size=7", ranks=2, status=2)
    assert "error: data.global_batch_size: 2 ranks cannot share 7 rows" in done.stderr
    assert not trilingual.output.exists()


def test_a_mistake_that_only_rank_0_finds_ends_every_rank(trilingual, forks):
    done = forks.run(trilingual.path, "data.sources.om.files=absent/*", ranks=2, status=2)
    assert "error: data.sources.om.files: no file matches" in done.stderr
    assert not any("Traceback" in rank.stderr for rank in forks.started)


@pytest.mark.slow
def test_a_cut_shard_of_a_stream_ends_two_ranks_before_training_with_its_name(project):
    """test_data_faults.py has the faults that only a worker meets."""
    project.source("x", documents("x", 300))
    project.file("x/cut.jsonl.zst", zstd(jsonl(documents("y", 30)))[:-20])
    project.data.update(sources={"x": {"files": "x/*"}}, max_cached_bytes=0)
    done = launch(PRETRAIN, project.path, ranks=2, status=None)  # the launcher ends the other rank
    assert "step 1/" not in done.stderr
    assert f"error: {project.folder}/x/cut.jsonl.zst: this file is truncated" in done.stderr


def two_ranks_running(forks, code):
    """Start two ranks that run `code` with `args`, in a group whose collectives time out after a second."""
    prelude = (
        "import datetime, os, signal, time, types, torch.distributed as dist\n"
        "from accelerate import PartialState\n"
        "from open_llama.training.launch import from_first_rank\n"
        "args = types.SimpleNamespace(world_size=2, process_index=PartialState(cpu=True).process_index)\n"
        "dist.barrier()\n"
        "dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))\n"
        "dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=1))\n"
    )
    return forks.start_ranks(2, before=f"{prelude}{code}\nos._exit(0)")


def test_ranks_wait_for_rank_0_longer_than_a_collective_may_last(project, forks):
    code = "for pause in (0, 2): print(from_first_rank(args, lambda: time.sleep(pause) or os.getpid()), flush=True)"
    first, second = two_ranks_running(forks, code + "\ndist.barrier()")
    assert second.wait().stdout.split()[-2:] == first.wait().stdout.split()[-2:] == [str(first.pid)] * 2


@pytest.mark.parametrize(
    ("work", "message"),
    [("1 / 0", "rank 0 failed with ZeroDivisionError"), ("os.kill(os.getpid(), signal.SIGKILL)", "DistNetworkError")],
)
def test_a_waiting_rank_ends_when_rank_0_raises_or_dies(project, forks, work, message):
    code = f"try: from_first_rank(args, lambda: {work})\nexcept ZeroDivisionError: time.sleep(600)"
    assert message in two_ranks_running(forks, code)[1].wait(1).stderr
