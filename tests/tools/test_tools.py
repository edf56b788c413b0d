import json
import subprocess
import sys

import pytest

from data_tools.__main__ import main
from data_tools.folders import checked_output, new_output
from open_llama import UserError, load_config
from tests.support import documents, python, tool


def test_preview_starts_at_any_step_and_writes_nothing(trilingual):
    rows = trilingual.preview(5)
    assert trilingual.preview(2, "--start-step", 3) == rows[24:]
    assert [row["step"] for row in rows] == [step for step in range(5) for _ in range(8)]
    assert list(rows[0]) == ["step", "source", "lang", "lang_code", "input_ids", "shift_labels", "position_ids"]
    assert not trilingual.output.exists()


def test_preview_shows_text_and_escapes_control_characters(project):
    project.source("x", ["kalo \x1b[2J mi"])
    assert "\nkalo \\x1b[2J mi<|endoftext|>\n" in tool("preview", project.path)


@pytest.mark.slow
def test_preview_works_in_an_ascii_locale(project):
    project.source("x", ["kalo 語"])
    done = python("-m", "data_tools", "preview", project.path, env={"PYTHONIOENCODING": "ascii"})
    assert "kalo \\u8a9e" in done.stdout


def test_preview_of_a_run_that_has_begun_uses_what_it_resolved(trilingual):
    before = trilingual.preview(2)
    trilingual.train()
    trilingual.source("om", documents("om", 20), documents("more", 500), validation=documents("om validation", 1))
    assert trilingual.preview(2) == before != trilingual.preview(2, "training.output_dir=new")


@pytest.mark.slow
def test_preview_ends_quietly_when_its_reader_does(trilingual):
    command = [sys.executable, "-m", "data_tools", "preview", trilingual.path, "--steps=5000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("--- step 0, row 0: en")
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0


def test_demo_writes_about_ten_thousand_real_texts_and_a_config_that_finds_them(project):
    tool("demo", "my [demo]")
    sources = load_config("my [demo]/run.yaml").data.sources
    texts = {}
    for language, source in sources.items():
        with open(source.files[0], encoding="utf-8") as file:
            texts[language] = [json.loads(line)["text"] for line in file]
    sizes = sorted(map(len, texts.values()))
    assert len(sizes) >= 12 and 8000 < sum(sizes) < 13_000 and sizes[-1] > 2 * sizes[0]
    assert "Monday" in texts["en"] and "lundi" in texts["fr"] and "Jumatatu" in texts["sw"]


def test_demo_can_be_repeated_but_overwrites_nothing(project, refusal):
    assert tool("demo", "demo") == tool("demo", "demo")
    project.file("demo/run.yaml", b"mine")
    assert "run.yaml exists with other content" in refusal(main, ["demo", "demo"])
    assert (project.folder / "demo/run.yaml").read_bytes() == b"mine"


def test_help_does_not_wait_for_torch():
    for module in ("data_tools", "open_llama.pretrain", "open_llama.evaluate"):
        done = python("-X", "importtime", "-m", module, "--help")
        assert done.stdout.startswith("usage:")
        assert " torch\n" not in done.stderr


def test_an_output_that_is_filled_while_a_command_works_is_not_replaced(project):
    output = checked_output(project.folder / "new")
    with pytest.raises(UserError, match="exists and is not an empty folder"), new_output(output) as staged:
        (staged / "ours.txt").write_text("ours")
        project.file("new/mine.txt", b"mine")
    assert [path.name for path in output.iterdir()] == ["mine.txt"]
    assert not list(project.folder.glob(".new*"))
