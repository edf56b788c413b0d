"""A secret in a URL is refused and never repeated, and the ways that the refusal and the docs name do work."""

import base64
import json
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from benchmarks.faults import outcome
from open_llama import UserError, load_config
from tests.support import documents, jsonl, tool
from tests.support.hub_server import TOKEN

SECRET = "s3cr3t"
BASIC = "Basic " + base64.b64encode(f"{SECRET}:".encode()).decode()  # RFC 7617, for http://SECRET@host
# Earlier releases took these URLs, and saved them as they were.
AS_RELEASED = """
from open_llama.config import loading
from open_llama.data import data_plan as plan
loading.keys_with_credentials, plan.masked = lambda tree: [], lambda tree: tree
"""


@pytest.fixture
def host(project):
    """Serves the folder `served` to those who know the secret."""

    class Guarded(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send_head(self):
            if self.headers["Authorization"] in (BASIC, f"Bearer {SECRET}") or f"sig={SECRET}" in self.path:
                return super().send_head()
            return self.send_error(401)

    project.file("served/en.jsonl", jsonl(documents("en", 60)))
    project.file("served/valid.jsonl", jsonl(documents("valid", 2)))
    with ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Guarded(*given, directory="served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def refused(project, *overrides):
    with pytest.raises(UserError, match="would be saved and pushed") as error:
        load_config(project.path, overrides)
    assert SECRET not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    "url",
    [
        f"http://{SECRET}@127.0.0.1/a.jsonl",
        f"HTTPS://me@lab.invalid:{SECRET}@127.0.0.1/a.jsonl",
        f"sftp://me:{SECRET}@127.0.0.1:22/a.jsonl",
        f"s3://id:with/slash+{SECRET}@bucket/a.jsonl",
        f"zip://*.jsonl::https://{SECRET}@127.0.0.1/a.zip",
        f"simplecache::https://127.0.0.1/a.jsonl?X-Amz-Expires=60&X-Amz-Signature={SECRET}",
        *(
            f"https://127.0.0.1/a.jsonl?download=true&{name}={SECRET}"
            for name in ("sig", "Signature", "X-Goog-Signature", "token", "private_token", "apiKey", "rlkey")
        ),
    ],
)
def test_each_form_of_secret_is_refused_and_masked(project, url):
    project.data["sources"]["en"] = {"files": ["a.jsonl", url]}
    assert refused(project).startswith("data.sources.en.files.1: ")
    assert SECRET not in str(UserError(f"cannot read {url}: 403, url='{url}'"))


@pytest.mark.parametrize(
    "key",
    [
        *(f"data.sources.en.{key}" for key in ("path", "data_dir", "data_files", "data_files.train", "tokens")),
        *("data.validation.files", "data.validation.tokens", "model", "tokenizer", "training.run_name"),
    ],
)
def test_a_secret_is_refused_under_any_key_even_if_it_is_overridden_again(project, key):
    project.data["sources"]["en"] = {"path": "json"}
    assert refused(project, f"{key}=http://{SECRET}@127.0.0.1/a", f"{key}=a").startswith(f"{key}: ")


@pytest.mark.parametrize(
    "url",
    [
        "hf://datasets/lab/x@refs%2Fconvert%2Fparquet/a:b/*.parquet",
        "hf://gpt2@main/a.txt",
        "abfs://container@account.dfs.core.windows.net/a.jsonl",
        "sftp://me@127.0.0.1:22/a@b.jsonl",
        "github://lab:texts@v1/a.jsonl",
        "s3://bucket/part-??/key=en/*.jsonl",
        "http://[::1]:8000/a@b.jsonl",
        "https://127.0.0.1/a.jsonl?download=true&author=me&lang_code=en&tokenizer=bpe",
        "zip://*.jsonl::/data/a@b.zip",
        "zip://?.jsonl::sftp://me@127.0.0.1/a.zip",
    ],
)
def test_a_url_without_a_secret_is_left_alone(project, url):
    project.data["sources"]["en"] = {"files": url}
    assert load_config(project.path).data.sources["en"].files == [url]
    assert str(UserError(f"cannot read {url}: 404")) == f"cannot read {url}: 404"


def test_no_tool_writes_or_repeats_a_secret(project, refusal):
    url = f"http://{SECRET}@127.0.0.1:9/a.jsonl"
    project.data["sources"]["en"] = {"path": "json", "data_files": url}
    for arguments in (
        ["prepare", project.path, "--output=made"],
        ["sweep", project.path, "--output=made"],
        ["export", url, "--output=made"],
        ["preview", url],
        ["push", url],
    ):
        assert SECRET not in refusal(tool, *arguments)
    assert not Path("made").exists()


def advised(project):
    """The environment that the refusal asks for."""
    message = refused(project, f"model=http://{SECRET}@127.0.0.1")
    netrc = re.search(r"`(machine .*?)`", message)[1].replace("HOST", "127.0.0.1")
    netrc = netrc.replace("USER_OR_TOKEN", SECRET).replace("PASSWORD", '""')
    home = Path(project.file("home/.netrc", netrc.encode())).parent
    return {"HOME": str(home), "FSSPEC_HTTP": re.search(r"FSSPEC_HTTP='(.*?)'", message)[1]}


# A fork has imported fsspec already, which is when it reads the environment.
FRESH = "import fsspec.config as c, os; c.set_conf_env(c.conf, os.environ)"


@pytest.mark.parametrize(
    "options", [None, {"headers": {"Authorization": f"Bearer {SECRET}"}}, {"params": {"sig": SECRET}}]
)
@pytest.mark.slow
def test_a_guarded_server_is_read_with_the_secret_in_the_environment(project, host, forks, options):
    url = f"http://{host}/en.jsonl"
    project.data["sources"] = {"a": {"files": f"{url}?download=true"}, "b": {"path": "json", "data_files": url}}
    env = {"FSSPEC_HTTP": json.dumps(options)} if options else advised(project)
    done = forks.run("preview", project.path, "--jsonl", module="data_tools", env=env, before=FRESH)
    assert {json.loads(line)["source"] for line in done.stdout.splitlines()} == {"a", "b"}


@pytest.mark.slow
def test_a_run_saved_with_secrets_is_pushed_without_them_and_resumes_once_they_have_moved(
    project, host, forks, fork_server
):
    sources = project.data["sources"]
    sources["en"] = {"files": f"http://{SECRET}@{host}/en.jsonl"}
    sources["en"]["validation"] = {"files": f"http://{SECRET}@{host}/valid.jsonl"}
    sources["fr"] = {"path": "json", "data_files": f"http://{host}/en.jsonl?sig={SECRET}"}
    project.training.update(hub_model_id="lab/old", eval_on_start=False, eval_steps=4)
    forks.run(project.path, "time_limit=0.001", before=AS_RELEASED)
    assert all(SECRET in Path("out", name).read_text() for name in ("run_config.yaml", "data_plan.json"))

    hub, logged_in = fork_server[1], {"HF_TOKEN": TOKEN}
    said = forks.run("push", "out", module="data_tools", env=logged_in).stderr
    assert "revoke them" in said
    assert "goes on with the new location" in refused(project)

    sources["en"] = {"files": f"http://{host}/valid.jsonl", "validation": {"files": f"http://{host}/valid.jsonl"}}
    sources["fr"]["data_files"] = "served/en.jsonl"
    moved = {"env": advised(project) | logged_in, "before": FRESH}
    said += forks.run(project.path, status=2, **moved).stderr
    assert "no file given is its copy" in said
    sources["en"]["files"] = f"http://{host}/en.jsonl"
    said += forks.run(project.path, **moved).stderr
    shutil.move("out", "resumed")
    said += forks.run(project.path, "training.push_to_hub=true", **moved).stderr
    assert said.count("resuming from") == 2
    forks.run(project.path, "training.output_dir=unbroken", **moved)
    assert outcome(Path("resumed")) == outcome(Path("out")) == outcome(Path("unbroken"))
    kept = [path.read_bytes() for run in ("resumed", "out") for path in Path(run).rglob("*") if path.is_file()]
    pushed = [content for commit in hub.repos["lab/old"].commits.values() for content in commit.files.values()]
    assert not any(SECRET.encode() in content for content in [said.encode(), *kept, *pushed])


def test_a_corpus_and_a_sweep_made_with_a_secret_go_on_without_it(project, host, monkeypatch):
    project.source("fr", documents("fr", 60), validation=documents("valid", 2))
    project.source("en", validation=documents("valid", 2))
    project.training["max_steps"] = 10
    commands = [["download", "--output=corpus", "corpus.jobs.tasks=1"], ["sweep", "--output=sweep", "--write-only"]]
    with monkeypatch.context() as released:
        released.setattr("open_llama.config.loading.keys_with_credentials", lambda tree: [])
        project.data["sources"]["en"]["files"] = f"http://{SECRET}@{host}/en.jsonl"
        for name, *flags in commands:
            tool(name, project.path, *flags)
    project.data["sources"]["en"]["files"] = f"http://{host}/en.jsonl"
    for name, *flags in commands:
        assert SECRET not in tool(name, project.path, *flags)
