"""The package as users get it, outside the checkout: from a wheel, and from a git URL through the Colab notebook."""

import gzip
import json
import os
import shutil
import subprocess
import sysconfig
import venv

import nbformat
import pytest

from tests.support import ROOT, documents, jsonl, python
from tests.support.bases import khmer, prose
from tests.support.corpora import C4_CARD
from tests.support.families import save_family
from tests.support.hub_server import TOKEN, Hub

# pip reads the first as "build isolation: 0".
NO_DOWNLOADS = {"PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_INDEX": "1"}


@pytest.fixture
def checkout(tmp_path):
    """A git repository with the working tree's package."""
    copy = tmp_path / "checkout"
    for package in ("open_llama", "data_tools"):
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.fixture
def user(tmp_path):
    """Runs commands in an empty folder and a new environment, which borrows our dependencies but not our package."""
    home, work = tmp_path / "venv", tmp_path / "work"
    work.mkdir()
    venv.create(home, symlinks=True)
    next(home.glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run(*command, env=None):
        env = os.environ | NO_DOWNLOADS | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"} | (env or {})
        env.pop("PYTHONPATH", None)
        done = subprocess.run(list(map(str, command)), cwd=work, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    run.work = work
    return run


def scores(folder):
    return [
        line for line in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if "eval_loss" in line
    ]


@pytest.mark.slow
def test_from_a_wheel_the_demo_and_the_smoke_recipe_train(checkout, user):
    python("-m", "build", "--wheel", "--no-isolation", checkout)
    user("python", "-m", "pip", "install", "--no-deps", "--ignore-installed", *checkout.glob("dist/*.whl"))
    assert "/venv/" in user("python", "-c", "import open_llama; print(open_llama.__file__)")
    user("open-llama", "demo", "demo")
    for config, folder in ((["demo/run.yaml"], "demo/run"), ([], "runs/smoke")):
        user(
            "python",
            "-m",
            "accelerate.commands.launch",
            "-m",
            "open_llama.pretrain",
            *config,
            "training.max_steps=10",
            "training.eval_steps=10",
        )
        first, last = scores(user.work / folder)
        losses = [key for key in first if key.endswith("_loss")]
        assert len(losses) == 14 + 2
        assert all(last[key] < first[key] for key in losses)


def run_notebook(user, env=None, name="pretrain", **settings):
    notebook = nbformat.read(ROOT / f"recipes/{name}_colab.ipynb", as_version=4)
    [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    for key, value in settings.items():
        assert f"{key} = " in cell.source
        cell.source += f"\n{key} = {value!r}"
    nbformat.write(notebook, user.work / "colab.ipynb")
    user("python", "-c", "from nbclient.cli import main; main()", "--inplace", "colab.ipynb", env=env)
    cells = nbformat.read(user.work / "colab.ipynb", as_version=4).cells
    return [output for cell in cells for output in cell.get("outputs", [])]


@pytest.mark.slow
def test_the_notebook_installs_from_git_trains_plots_and_generates(checkout, user):
    outputs = run_notebook(user, REPOSITORY=checkout.as_uri(), USE_DEMO_CORPUS=True, STEPS=10)
    first, *_, last = scores(user.work / "runs/colab")
    assert all(last[f"eval_{language}_loss"] < first[f"eval_{language}_loss"] for language in ("en", "es", "fr"))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("<h3>fr</h3><svg" in output.get("data", {}).get("text/html", "") for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert "All holds." in printed and "> Le" in printed
    assert "/venv/" in user("python", "-c", "import open_llama; print(open_llama.__file__)")


@pytest.mark.slow
def test_the_notebook_streams_c4_and_pushes(checkout, user, tmp_path):
    files = {
        f"{folder}.00000-of-00001.json.gz": gzip.compress(jsonl(documents(folder, 20)))
        for folder in ("en/c4-train", "en/c4-validation", "multilingual/c4-no", "multilingual/c4-no-validation")
    }
    with Hub() as hub:
        hub.datasets["allenai/c4"] = {"README.md": C4_CARD, **files}
        env = hub.env(tmp_path / "hf") | {"HF_TOKEN": TOKEN}
        outputs = run_notebook(
            user, env, REPOSITORY=checkout.as_uri(), LANGUAGES=["en", "no"], STEPS=2, HUB_MODEL_ID="lab/c4"
        )
    assert hub.models["lab/c4"]["model.safetensors"] == (user.work / "runs/colab/model.safetensors").read_bytes()
    assert TOKEN not in str(outputs)


@pytest.mark.slow
def test_the_second_notebook_teaches_a_language_and_exports_a_plain_model(checkout, user):
    save_family("qwen 3", user.work / "base")
    turns = (
        [{"role": "user", "content": "the"}, {"role": "assistant", "content": text}] for text in prose("chat", 200)
    )
    (user.work / "chats.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in turns))
    for name, texts in (("my text.txt", khmer("km", 200)), ("english.txt", prose("en", 200))):
        (user.work / name).write_text("\n".join(texts), encoding="utf-8")
    settings = {"MODEL": "base", "FILES": "my text.txt", "ENGLISH_FILES": "english.txt", "PROMPT": "កា"}
    settings["CHAT_FILES"] = "chats.jsonl"
    outputs = run_notebook(
        user, name="add_language", REPOSITORY=checkout.as_uri(), NEW_TOKENS=50, STEPS=10, SEQ_LENGTH=32, **settings
    )
    printed = "".join(output.get("text", "") for output in outputs)
    assert "All holds." in printed and "bpb of base" in printed and "> កា" in printed
    first, *_, last = scores(user.work / "my_language/run")
    assert last["eval_km_bpb"] < first["eval_km_bpb"] and "eval_chat_loss" in last
    assert (user.work / "my_language/model-10/model.gguf").exists()
