"""What stays in the Hub's storage, with the real client against a loopback server."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants

from open_llama import errors
from open_llama.checkpoints.checkpoint import Spared
from open_llama.checkpoints.hub.repository import Repository
from open_llama.checkpoints.hub.snapshots import Snapshot
from open_llama.checkpoints.hub.uploads import ExpectedSize, Uploads
from open_llama.config.training_fields import Training
from open_llama.errors import UserError
from tests.support import ROOT, weights
from tests.support.hub_repo import LARGE, Repo
from tests.support.hub_server import TOKEN, Hub

NAME = "lab/run"
OPTIMIZER = "last-checkpoint/optimizer.pt"
RUN = ROOT / "tests/released/fixtures/project/finished"  # it has no id, so it is known by its metrics
FIRST_LINE = (RUN / "metrics.jsonl").read_bytes().splitlines(keepends=True)[0]


def large(name):
    return name.encode().ljust(LARGE + 1)


def stored(repo):
    return {content.decode().strip() for content in repo.large_files.values()}


def checkpoint(step, state=OPTIMIZER, first_line=FIRST_LINE):
    """The files of one push, in the layout of docs/hub.md."""
    model, names = large(f"model {step}"), ["model.safetensors", state.removeprefix("last-checkpoint/")]
    resume = json.dumps({"format_version": 1, "step": step, "folder": "last-checkpoint", "files": names})
    files = {"model.safetensors": model, "last-checkpoint/model.safetensors": model, state: large(f"state {step}")}
    return files | {"resume.json": resume.encode(), "metrics.jsonl": first_line + b'{"step": %d}\n' % step}


def push_as_released(repo, step, *options):
    repo.refs[f"refs/tags/step-{step}"] = repo.commit(f"Add checkpoint-{step}", checkpoint(step, *options))


def is_whole(repo):
    """Whether every ref can be downloaded, and main can be resumed from."""
    files = repo.files("main")
    resume = json.loads(files["resume.json"])
    states = [files[f"last-checkpoint/{name}"] for name in resume["files"]]
    downloads = all(repo.has(content) for ref in repo.refs for content in repo.files(ref).values())
    return downloads and states == [large(f"{kind} {resume['step']}") for kind in ("model", "state")]


@pytest.fixture(scope="module")
def server():
    with Hub() as hub:
        yield hub


@pytest.fixture
def hub(server, monkeypatch):
    """A Hub for this process, whose client has been imported already."""
    server.reset()
    server.repos[NAME] = Repo()
    for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
        here = re.sub(r"^\w+://[^/]+", f"http://127.0.0.1:{server.server_port}", getattr(constants, name))
        monkeypatch.setattr(constants, name, here)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(errors, "PAUSES", ())
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return server


@pytest.fixture
def push(hub, tmp_path):
    for name in ("run_config.yaml", "metrics.jsonl"):
        shutil.copy(RUN / name, tmp_path)

    def launch(*steps, state=OPTIMIZER, spared=(), **training):
        """Returns the titles of what did not arrive."""
        repository = Repository.of(Training({"hub_model_id": NAME, **training}), tmp_path)
        repository.create()
        repository.start_afresh(replacing=True)
        uploads = Uploads(repository)
        for step in steps:
            for name, content in checkpoint(step, state.format(step)).items():
                (path := tmp_path / str(step) / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            uploads.add(Snapshot(tmp_path / str(step), f"checkpoint-{step}", step, Spared(*spared), True))
        return uploads.wait()

    return launch


@pytest.mark.parametrize("state", [OPTIMIZER, "last-checkpoint/global_step{}/optim_states.pt"])
def test_one_optimizer_state_stays_and_every_tag_downloads_whole(hub, push, tmp_path, state):
    repo = hub.repos[NAME]
    push_as_released(repo, 1, state.format(1))
    push_as_released(repo, 2, state.format(2))
    pinned = repo.resolve("step-1")
    assert not push(3, 4, state=state)
    assert stored(repo) == {"model 1", "model 2", "model 3", "model 4", "state 4"}
    assert repo.refs.keys() == {"refs/heads/main", *(f"refs/tags/step-{step}" for step in (1, 2, 3, 4))}
    for step in (1, 3):
        folder = HfApi().snapshot_download(NAME, revision=f"step-{step}", local_dir=tmp_path / f"step-{step}")
        assert Path(folder, "model.safetensors").read_bytes() == large(f"model {step}")
    assert is_whole(repo)
    assert repo.files(pinned)["model.safetensors"] == large("model 1")


def test_a_kill_before_any_request_leaves_the_repository_whole_and_the_next_launch_tidies_up(hub, push, tmp_path):
    repo, moments = hub.repos[NAME], []
    push_as_released(repo, 1)
    hub.before_request = lambda request: moments.append(copy.deepcopy(repo))
    push(2)
    hub.before_request = lambda request: None
    distinct = {repr((each.refs, list(each.large_files))): each for each in moments}
    assert len(distinct) > 10
    for left in distinct.values():
        assert is_whole(left)
        hub.repos[NAME] = left
        Repository(NAME, tmp_path).clean_up(Spared())
        newest = json.loads(left.files("main")["resume.json"])["step"]
        assert left.files("step-1")["model.safetensors"] == large("model 1")
        assert is_whole(left)
        assert ("state 1" in stored(left)) == (newest == 1)
        assert [ref for ref in left.refs if "heads" in ref] == ["refs/heads/main"]


def test_nothing_that_a_user_put_there_or_holds_on_to_is_deleted(hub, push):
    repo = hub.repos[NAME]
    push_as_released(repo, 1)
    repo.commit("Back up", {"mine.pt": large("state 1"), "last-checkpoint/notes.bin": large("notes")})
    repo.commit("Add checkpoint-1", {"mine.pt": None, OPTIMIZER: large("own state")})
    repo.refs["refs/tags/step-7"] = repo.commit("Add the final model", {"model.safetensors": large("own model")})
    for step, ref in {2: "refs/tags/paper", 3: "refs/heads/trial", 4: "refs/pr/1"}.items():
        push_as_released(repo, step)
        repo.commit("Edit the card", {"README.md": b"Mine"}, ref)
    repo.commit("Try another", {OPTIMIZER: large("on a branch")}, "refs/heads/other")
    repo.commit("Give up", {OPTIMIZER: None}, "refs/heads/other")
    push_as_released(repo, 5)
    theirs = {ref: at for ref, at in repo.refs.items() if not re.search("step-[1-5]|main", ref)}
    before = stored(repo)
    push(7, 8, hub_keep_tags=1)
    assert before - stored(repo) == {"model 5", "state 5"}
    assert theirs.items() <= repo.refs.items()
    assert repo.tags == {"paper", "step-7", "step-8"}
    assert "last-checkpoint/notes.bin" in repo.files("main")
    assert is_whole(repo)


def test_nothing_of_a_run_that_an_earlier_release_replaced_is_deleted(hub, push):
    repo = hub.repos[NAME]
    for step in (1, 2):
        push_as_released(repo, step, OPTIMIZER, FIRST_LINE.replace(b'"eval_runtime": 0', b'"eval_runtime": 1'))
    push_as_released(repo, 3)
    push(4, hub_keep_tags=1)
    assert repo.tags == {"step-1", "step-2", "step-4"}
    assert stored(repo) == {f"{kind} {step}" for kind in ("model", "state") for step in (1, 2, 4)}


def test_the_spared_checkpoints_stay_whole_until_others_take_their_place(hub, push):
    repo = hub.repos[NAME]
    push(1, 2, spared=(3, 1), hub_keep_tags=1)
    push(4, 5, spared=(3, 1), hub_keep_tags=1)
    assert (repo.files("step-1"), repo.files("step-2")) == (checkpoint(1), checkpoint(2))
    assert stored(repo) == {f"{kind} {step}" for kind in ("model", "state") for step in (1, 2, 5)}
    push(6, spared=(3, 5))
    assert stored(repo) == {"model 1", *(f"{kind} {step}" for kind in ("model", "state") for step in (2, 5, 6))}
    push(7, spared=(3, 1))  # whose optimizer state is gone
    assert is_whole(repo)


def test_a_kill_before_any_request_loses_no_spared_checkpoint(hub, push, tmp_path):
    repo, moments = hub.repos[NAME], {}
    push(1)
    hub.before_request = lambda request: moments.setdefault(repr(repo.refs), copy.deepcopy(repo))
    push(2, spared=(1,), hub_keep_tags=1)
    hub.before_request = lambda request: None
    for left in (each for each in moments.values() if "step-2" in each.tags):
        hub.repos[NAME] = left
        Repository(NAME, tmp_path, keep_tags=1).clean_up(Spared(1))
        assert is_whole(left) and left.files("step-1") == checkpoint(1)


def test_a_tag_that_a_user_makes_during_the_clean_up_keeps_its_files(hub, push):
    repo = hub.repos[NAME]
    first = repo.commit("Add checkpoint-1", checkpoint(1))
    hub.before_request = lambda request: "lfs-files" in request and repo.refs.update({"refs/tags/mine": first})
    push(2)
    assert "mine" in repo.tags
    assert is_whole(repo)


def test_pushing_the_same_checkpoint_again_leaves_its_tag_ours(hub, push):
    repo = hub.repos[NAME]
    push(1)
    repo.commit("Add a licence", {"LICENSE": b"Mine"})
    push(1, 2, hub_keep_tags=1)
    assert (repo.tags, stored(repo)) == ({"step-2"}, {"model 2", "state 2"})


def test_the_tags_that_are_kept_are_the_last_pushed_to_the_runs_own_branch(hub, push):
    repo = hub.repos[NAME]
    push_as_released(repo, 10)
    push(30, hub_revision="lab/trial")
    push(1, 2, hub_revision="lab/trial", hub_keep_tags=1)
    assert repo.tags == {"step-10", "lab/trial-step-2"}
    assert stored(repo) == {"model 10", "state 10", "model 2", "state 2"}


@pytest.mark.parametrize("refused", ["lfs-files/batch", "/branch/", "/commits/"])
def test_a_failed_clean_up_warns_and_the_next_makes_up_for_it(hub, push, caplog, refused):
    repo = hub.repos[NAME]
    push_as_released(repo, 1)
    hub.failures = {refused: [403] * 9}
    assert not push(2)
    assert "old checkpoints still take up storage" in caplog.text
    assert repo.tags == {"step-1", "step-2"}
    hub.failures = {}
    push(3)
    assert stored(repo) == {"model 1", "model 2", "model 3", "state 3"}


def test_a_quota_that_an_earlier_release_filled_is_freed(hub, push):
    repo = hub.repos[NAME]
    for step in (1, 2, 3):
        push_as_released(repo, step)
    hub.quota = repo.used
    assert push(4, 5) == ["checkpoint-4"]
    assert stored(repo) == {"model 1", "model 2", "model 3", "model 5", "state 5"}


@pytest.mark.parametrize(
    ("strategy", "keep_tags", "spared", "total", "peak"),
    [
        (None, None, 0, 60, 70),
        (None, 2, 0, 20, 35),
        (None, 2, 2, 50, 65),
        ("all_checkpoints", 2, 1, 150, 150),
        ("every_save", None, 1, 50, 50),
        ("end", None, 1, 5, 5),
    ],
)
def test_the_expected_size_of_ten_saves_follows_the_strategy(strategy, keep_tags, spared, total, peak):
    size = ExpectedSize.of(strategy, keep_tags, saves=10, model_bytes=5, state_bytes=10, spared=spared)
    assert (size.total, size.peak) == (total, peak)


def test_a_run_takes_the_size_that_it_announced_and_push_keeps_fewer_tags(trilingual, forks, fork_server):
    trilingual.training.update(push_to_hub=True, hub_model_id=NAME, hub_always_push=True, save_steps=2, max_steps=5)
    trilingual.training["eval_strategy"], logged_in = "no", {"HF_TOKEN": TOKEN}
    said = forks.run(trilingual.path, env=logged_in).stderr
    repo = fork_server[1].repos[NAME]
    assert float(re.search(r"will take about ([\d.]+) MB", said)[1]) == pytest.approx(repo.used / 1e6, rel=0.05)
    assert repo.tags == {"step-2", "step-4", "step-5"}
    forks.run("push", "out", "--keep-tags=2", module="data_tools", env=logged_in)
    assert repo.tags == {"step-4", "step-5"}
    kept = ("checkpoint-4/model.safetensors", "model.safetensors", "checkpoint-5/optimizer.pt")
    assert set(repo.large_files.values()) == {Path("out", name).read_bytes() for name in kept}
    forks.run(trilingual.path, "training.max_steps=6", "training.hub_keep_tags=2", env=logged_in)
    assert repo.tags == {"step-5", "step-6"}
    by_step = f"import transformers as t, sys; t.AutoModelForCausalLM.from_pretrained('{NAME}', revision='step-5')"
    forks.run(before=f"{by_step}.save_pretrained('by_step'); sys.exit()", env=logged_in)
    assert weights("by_step") == weights("out/checkpoint-5")


@pytest.mark.parametrize("count", ["0", "true", "all"])
def test_hub_keep_tags_is_a_count(trilingual, count):
    with pytest.raises(UserError, match=r"training\.hub_keep_tags: "):
        trilingual.resolve(f"training.hub_keep_tags={count}")
