import gc
import os
import tempfile

# Before any Hugging Face import: no test may reach the real Hub, or the user's cache and token.
_HOME = tempfile.TemporaryDirectory(prefix="open_llama_tests_")
os.environ.update(HF_HOME=_HOME.name, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_ASSETS_CACHE", "WANDB_API_KEY", "SLURM_JOB_ID"):
    os.environ.pop(name, None)

gc.set_threshold(50_000)  # at the default of 700, searching for garbage takes a sixth of the time of imports

import pytest  # noqa: E402

from tests.support import Project, documents, save_tokenizer, tool, use_no_copies, use_small_lanes  # noqa: E402
from tests.support.forks import Forks  # noqa: E402
from tests.support.hub_server import Hub  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run only the tests marked `device` or `cuda`, on a CUDA GPU")


def pytest_configure(config):
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the ordinary check would leave CUDA unusable in a fork
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(f"--cuda: torch {torch.__version__} finds no CUDA GPU")


def pytest_collection_modifyitems(config, items):
    def runs(item):
        needs_cuda = item.get_closest_marker("cuda")
        return needs_cuda or item.get_closest_marker("device") if config.getoption("--cuda") else not needs_cuda

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each run collects garbage, which takes a third of a second if it has to search all that has been imported."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report its objects as leaks


@pytest.fixture(scope="session")
def device(pytestconfig):
    return "cuda" if pytestconfig.getoption("--cuda") else "cpu"


@pytest.fixture
def two_ranks(device):
    """The overrides for a run on two ranks. NCCL needs a GPU for each, and over gloo they can share one."""
    import torch

    return ["training.ddp_backend=gloo"] if device == "cuda" and torch.cuda.device_count() < 2 else []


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
def small_lanes(project):
    """Sources of over 4 kB are streamed, in several lanes."""
    project.data["max_cached_bytes"] = 4000
    patch = use_small_lanes()
    yield
    patch.undo()


@pytest.fixture
def no_copies():
    patch = use_no_copies()
    yield
    patch.undo()


@pytest.fixture(params=["copied", "from its files"])
def either_stream(request):
    """Both ways in which a stream is read."""
    if request.param != "copied":
        request.getfixturevalue("no_copies")


@pytest.fixture
def read_as(project, request):
    """Makes the project's sources be read in one of the `WAYS` of tests.support."""

    def choose(way):
        if way in ("copied", "from its files"):
            project.data["max_cached_bytes"] = 0
        if way == "from its files":
            request.addfinalizer(use_no_copies().undo)
        if way.startswith("prepared"):
            tool(
                "prepare", project.path, "--output=corpus", f"corpus.sample={way == 'prepared'}", "corpus.jobs.tasks=1"
            )
            from open_llama import load_config

            prepared = load_config("corpus/run.yaml").model_dump(mode="json", exclude_unset=True)
            project.data["sources"] = prepared["data"]["sources"]
            project.config["tokenizer"] = prepared["tokenizer"]

    return choose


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


@pytest.fixture
def bilingual(project):
    """English, which the bases know, and a script that they do not. Khmer quotes some English, as real text does."""
    from tests.support.bases import khmer, prose

    mixed = [f"{text} zxqv zxqv" for text in khmer("km", 150)]
    project.source("km", mixed, validation=khmer("km validation", 10), weight=3)
    project.source("en", prose("en", 100), validation=prose("en validation", 10), weight=1)
    project.config.update(model="base", tokenizer=None)
    return project
