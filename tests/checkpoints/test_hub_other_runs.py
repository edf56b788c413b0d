"""What a push must not lose: another run's model, and the checkpoints that the run folder's rotation spares."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import documents, mostly_slow, weights
from tests.support.forks import wait_until
from tests.support.hub_repo import LARGE, Repo
from tests.support.hub_server import TOKEN
from tests.support.runs import at_step, steps_saved

NAME = "lab/a"
AFRESH = "training.resume_from_checkpoint=false"
SECOND = ("training.output_dir=second", "training.learning_rate=0.02")
STOP = "time_limit=0.001"  # after the first step
DECAY = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 3}}


@pytest.fixture
def hub(project, forks, fork_server):
    project.source("en", documents("en", 60), validation=documents("valid", 2))
    project.training.update(push_to_hub=True, hub_model_id=NAME, hub_token=TOKEN, hub_always_push=True)
    project.training.update(save_steps=2, eval_strategy="no", lr_scheduler_type="constant")
    return fork_server[1]


@pytest.fixture
def push(forks):
    return lambda *arguments, status=0: forks.run(
        "push", *arguments, module="data_tools", env={"HF_TOKEN": TOKEN}, status=status
    )


def state(hub):
    repo = hub.repos[NAME]
    return dict(repo.refs), set(repo.large_files)


def holds(hub, folder, revision="main"):
    return hub.repos[NAME].files(revision)["model.safetensors"] == Path(folder, "model.safetensors").read_bytes()


def as_released(hub, *folders):
    """Take out the ids, which the released version wrote neither in a folder nor on the Hub."""
    for folder in folders:
        Path(folder, "run_id.json").unlink(missing_ok=True)
    for commit in hub.repos[NAME].commits.values():
        object.__setattr__(commit, "description", commit.description.partition(" Run ")[0])
        for name in [name for name in commit.files if name.endswith("run_id.json")]:
            del commit.files[name]
        if "resume.json" in commit.files:
            commit.files["resume.json"] = commit.files["resume.json"].replace(b',\n  "run_id.json"', b"")


@pytest.mark.parametrize(
    ("strategy", "released"),
    mostly_slow([("every_save", False), ("every_save", True), ("end", False), ("end", True)], several=True),
)
def test_a_new_run_replaces_another_only_if_told_to_and_deletes_none_of_it(project, hub, forks, strategy, released):
    project.training.update(hub_strategy=strategy)
    forks.run(project.path)
    if released:
        as_released(hub)
    before = state(hub)
    assert AFRESH in forks.run(project.path, *SECOND, status=2).stderr
    assert state(hub) == before and not Path("second").exists()
    forks.run(project.path, *SECOND, AFRESH, "training.save_steps=3", "training.hub_keep_tags=1")
    assert holds(hub, "second") and before[1] < state(hub)[1]
    if strategy == "every_save":
        assert hub.repos[NAME].tags == {"step-2", "step-4"} and holds(hub, "out/checkpoint-2", "step-2")


@pytest.mark.parametrize("name", mostly_slow(["model.safetensors", "pytorch_model.bin", "q4/model.gguf"]))
def test_a_plain_model_is_not_replaced(project, hub, forks, name):
    hub.repos[NAME] = Repo()
    hub.repos[NAME].commit("Upload", {name: b"x" * (LARGE + 1)})
    before = state(hub)
    assert "holds another run or model" in forks.run(project.path, status=2).stderr
    assert state(hub) == before


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["checkpoint", "all_checkpoints"])
def test_a_run_on_other_text_takes_nothing_from_the_repository(project, hub, forks, strategy):
    project.training.update(hub_strategy=strategy)
    forks.run(project.path)
    before = state(hub)
    project.source("en", documents("other", 60), validation=documents("valid", 2))
    assert AFRESH in forks.run(project.path, *SECOND, status=2).stderr
    assert state(hub) == before and not Path("second").exists()


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_a_run_keeps_its_repository_through_a_kill_a_stop_and_a_move(project, hub, forks, released):
    project.training.update(hub_strategy="every_save", hub_keep_tags=1)
    hub.repos[NAME] = Repo()
    hub.repos[NAME].commit("Prepare", {"README.md": b"Soon", "LICENSE": b"Mine", "tokenizer.json": b"{}"})
    forks.run(project.path, before=at_step(2, "os._exit(9)"), status=9)
    forks.run(project.path, STOP)
    if released:
        as_released(hub, "out")
    os.rename("out", "moved")
    forks.run(project.path, "training.output_dir=moved")
    assert holds(hub, "moved") and hub.repos[NAME].tags == {"step-4"} and len(state(hub)[1]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_neither_a_resumed_run_nor_push_replaces_another_run(project, hub, forks, push, released):
    forks.run(project.path, "training.max_steps=2")
    forks.run(project.path, *SECOND, "training.push_to_hub=false")
    branch = ("training.output_dir=branch", "branch_from=out/checkpoint-2")
    forks.run(project.path, *branch, "training.push_to_hub=false")
    if released:
        as_released(hub, "out", "second", "branch")
    before = state(hub)
    assert "--replace" in forks.run(project.path, *SECOND, "training.max_steps=6", status=2).stderr
    assert steps_saved("second") == [2, 4]
    for folder in ("second", "branch"):
        assert "holds another run" in push(folder, "--keep-tags=1", status=2).stderr
    assert state(hub) == before
    push("second", "--replace", "--keep-tags=1")
    assert holds(hub, "second") and before[1] < state(hub)[1]


@pytest.mark.slow
def test_of_two_runs_that_began_on_an_empty_repository_the_later_one_pushes_nothing(project, hub, forks):
    project.training.update(hub_strategy="end")
    waiting = at_step(2, "open('begun', 'w'); [time.sleep(0.1) for _ in iter(lambda: os.path.exists('go'), True)]")
    later = forks.start(project.path, *SECOND, before=waiting)
    wait_until(Path("begun").exists)
    forks.run(project.path)
    Path("go").touch()
    assert "holds another run" in later.wait(status=2).stderr
    assert holds(hub, "out")


@pytest.mark.slow
def test_a_run_that_starts_afresh_may_push_in_a_later_launch_and_leaves_nothing_to_resume(project, hub, forks):
    forks.run(project.path, "training.max_steps=6")
    hub.repos[NAME].commit("Add", {"adapter_config.json": b"{}", "LICENSE": b"Mine"})
    forks.run(project.path, *SECOND, "training.hub_strategy=end", AFRESH, STOP)
    forks.run(project.path, *SECOND, "training.hub_strategy=end")
    assert holds(hub, "second")
    assert hub.models[NAME].keys() & {"adapter_config.json", "LICENSE", "resume.json"} == {"LICENSE"}
    forks.run(project.path, "training.max_steps=6", status=2)


@pytest.mark.slow
def test_a_checkpoint_that_the_released_version_pushed_a_model_over_is_not_resumed(project, hub, forks):
    forks.run(project.path)
    as_released(hub)
    hub.repos[NAME].commit("Add the final model", {"model.safetensors": b"other", "metrics.jsonl": b'{"step": 1}'})
    assert "holds another run" in forks.run(project.path, *SECOND, status=2).stderr
    assert not Path("second").exists()


@pytest.mark.slow
def test_a_branch_needs_a_repository_or_a_revision_of_its_own(project, hub, forks, push):
    forks.run(project.path, "training.push_to_hub=false")
    push("out")
    before, branch = state(hub), (*SECOND, "branch_from=out/checkpoint-2")
    assert "holds another run" in forks.run(project.path, *branch, status=2).stderr
    assert state(hub) == before and not Path("second").exists()
    forks.run(project.path, *branch, "training.hub_revision=trial", "training.hub_keep_tags=1")
    assert holds(hub, "out") and holds(hub, "second", "trial") and before[1] < state(hub)[1]
    forks.run(project.path, *branch, "training.output_dir=third", AFRESH)
    assert holds(hub, "third")


@pytest.fixture
def decaying(project, hub):
    """The decay follows step 3. The best checkpoint is the first, because the highest loss counts."""
    project.training.update(DECAY, max_steps=6, save_total_limit=1, hub_keep_tags=1, eval_strategy="steps")
    project.training.update(eval_steps=2, load_best_model_at_end=True, greater_is_better=True)


def test_the_hub_keeps_what_the_rotation_keeps_and_a_new_machine_gets_it_back(project, hub, forks, decaying):
    forks.run(project.path)
    assert steps_saved() == [2, 3, 6] and hub.repos[NAME].tags == {"step-2", "step-3", "step-6"}
    os.rename("out", "lost")
    forks.run(project.path)
    assert steps_saved() == [2, 3, 6] and weights("out") == weights("lost/checkpoint-2")
    for name in ("checkpoint-2/optimizer.pt", "checkpoint-3/optimizer.pt"):
        assert Path("out", name).read_bytes() == Path("lost", name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["checkpoint", "every_save", "all_checkpoints"])
def test_push_keeps_the_spared_tags_even_if_the_folder_has_lost_its_checkpoints(
    project, hub, forks, push, decaying, strategy
):
    forks.run(project.path, "training.hub_keep_tags=null", f"training.hub_strategy={strategy}")
    for step in steps_saved():
        shutil.rmtree(f"out/checkpoint-{step}")
    push("out", "--keep-tags=1")
    repo = hub.repos[NAME]
    assert repo.tags == {"step-2", "step-3", "step-6"}
    assert all(repo.has(content) for tag in repo.tags for content in repo.files(tag).values())


@pytest.mark.slow
def test_slow_uploads_do_not_drop_the_checkpoint_from_before_the_decay(project, hub, forks, decaying):
    hub.answering.clear()
    process = forks.start(project.path, "training.hub_always_push=false", "training.hub_keep_tags=null")
    wait_until(Path("out/cursor.json").exists)
    hub.answering.set()
    process.wait()
    assert hub.repos[NAME].tags == {"step-2", "step-3", "step-6"}
