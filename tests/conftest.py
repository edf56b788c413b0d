import os
import tempfile

# Before any Hugging Face import: no test may reach the real Hub, or the user's cache and token.
_HOME = tempfile.TemporaryDirectory(prefix="open_llama_tests_")
os.environ.update(HF_HOME=_HOME.name, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "WANDB_API_KEY"):
    os.environ.pop(name, None)

import pytest  # noqa: E402

from tests.forks import Forks  # noqa: E402
from tests.hub_server import Hub  # noqa: E402
from tests.support import Project, documents, save_tokenizer  # noqa: E402


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), documents("train", 200))


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture
def project(tmp_path, tokenizer_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, tokenizer_folder)


@pytest.fixture
def trilingual(project):
    """Three languages of unequal size, each with validation files. Oromo has one validation document."""
    for language, size, validation in (("en", 120, 7), ("fr", 60, 4), ("om", 20, 1)):
        project.source(language, documents(language, size), validation=documents(f"{language} validation", validation))
    return project


@pytest.fixture
def refusal(capsys):
    """Runs a command that must exit with status 2, and gives its stderr."""

    def run(command, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            command(*arguments)
        assert exit.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    """With the Hub that its processes know: the client reads its address when it is imported."""
    with Hub() as hub:
        forks = Forks(hub.env(tmp_path_factory.mktemp("hf")))
        yield forks, hub
        forks.close()


@pytest.fixture
def forks(fork_server):
    yield fork_server[0]
    fork_server[0].kill_all()
    fork_server[1].reset()
