"""The page as Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import tool
from tests.support.corpora import word_order_task
from tests.support.runs import write_run

HOSTILE = ["<script>document.title='x'</script>", "</svg><img src=x>", "$\\nope{$ & _co", "ខ្មែរ"]
PROBE = """<meta charset="utf-8"><pre id="found"></pre><iframe src="report.html" width="1200" height="900" onload="
const page = this.contentDocument, all = (query, root = page) => [...root.querySelectorAll(query)];
const rows = table => all('tr', table).slice(1).map(row => all('td', row).map(cell => cell.textContent));
const labels = all('text', page.querySelector('h2 + svg')).filter(text => /^l[0-9]+$/.test(text.textContent));
found.textContent = JSON.stringify({
  title: page.title, runs: rows(page.querySelector('table')),
  languages: Object.fromEntries(all('section').map(part => [part.querySelector('h3').textContent, rows(part)])),
  all: all('.all-languages').flatMap(rows),
  charts: all('svg:not(.spark)').map(chart => chart.getBoundingClientRect().height),
  texts: all('h2 + svg text').map(text => text.textContent),
  labels: labels.map(text => text.getBoundingClientRect()).map(box => [box.top, box.bottom]),
  marks: ['stage', 'resume'].map(kind => all(`[id=${kind}-mark]`, page.querySelector('svg')).length),
  tasks: Object.fromEntries(all('.task').map(part => [part.querySelector('h3').textContent, rows(part)])),
  chances: all('[id=chance]').length, differences: all('.differences').flatMap(rows),
  samples: all('.samples p').map(text => [text.textContent, page.defaultView.getComputedStyle(text).direction,
    text.querySelector('b').getBoundingClientRect().left - text.getBoundingClientRect().left]),
  foreign: all('script, img, link, iframe').length, loaded: this.contentWindow.performance.getEntriesByType('resource'),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth})"></iframe>"""


def in_a_browser(*runs):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not (browser or os.environ.get("CI")):
        pytest.skip("needs chromium on the PATH")
    assert tool("report", *runs, "--output=report.html") == "report.html\n"
    Path("probe.html").write_text(PROBE)
    flags = "headless disable-gpu no-first-run disable-background-networking disable-component-update dump-dom"
    flags += " allow-file-access-from-files user-data-dir=profile" + " no-sandbox" * (os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [browser, *(f"--{flag}" for flag in flags.split()), offline, Path("probe.html").absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    found = json.loads(html.unescape(re.search('<pre id="found">(.*?)</pre>', dom)[1]))
    assert (found["foreign"], found["loaded"], found["overflow"]) == (0, [], 0)
    assert min(found["charts"]) > 100
    return found


def test_a_live_run_beside_a_resumed_one_with_a_stage(trilingual):
    trilingual.data |= {"mixture": {"weights": {"en": 2, "fr": 1, "om": 1}}}
    trilingual.data["stages"] = [{"start_step": 2, "weights": {"om": 1}}]
    trilingual.training["eval_on_start"] = False
    for output in ("out", "live"):
        trilingual.train("time_limit=0.001", f"training.output_dir={output}")
    trilingual.train()
    assert json.loads(Path("out/resumes.json").read_text()) == {"format_version": 1, "steps": [1]}
    with Path("live/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    found = in_a_browser("out", "live")
    assert [row[:4] for row in found["runs"]] == [["■ out", "4 of 4", "1", "1,024"], ["■ live", "1 of 4", "0", "256"]]
    scores, size = trilingual.metrics("eval_loss")[-1], trilingual.resolve().plan.sources[2].size.tokens
    expected = [
        "62.50%",
        "62.50%",
        "640",
        f"{640 / size:.2f}",
        *(f"{scores[f'eval_om_{k}']:.4f}" for k in ("loss", "bpb")),  # a single document has no standard error
    ]
    assert found["languages"]["om"][0][1:] == [*expected, *expected[-2:], "4"]  # the last are the best
    assert found["languages"]["om"][1][1:4] == ["25.00%", "25.00%", "64"]
    assert found["marks"] == [4, 4] and len(found["charts"]) == 2 + 3


def test_tasks_samples_and_the_differences_between_runs(trilingual):
    prompts = ["LibreOffice مرحبا بكم", "<script>document.title='x'</script>"]
    trilingual.config.update(tasks={"<i>pairs": word_order_task(trilingual)}, samples={"en": prompts})
    trilingual.training.update(max_steps=20, eval_steps=20)
    trilingual.train()
    trilingual.train("training.output_dir=untrained", "training.learning_rate=0")
    trilingual.train("training.output_dir=other", "training.max_steps=1", "data.max_validation_documents=2")
    found, scores = in_a_browser("untrained", "out", "other"), trilingual.metrics("eval_loss")[-1]
    accuracy = "{:.1%} ± {:.1%}".format(*(scores[f"eval_task_<i>pairs_acc{end}"] for end in ("", "_stderr")))
    assert found["tasks"]["<i>pairs"][1][:5] == ["■ out", "40", "0", "50.0%", accuracy] and found["chances"] == 6
    verdicts = {(score, run): verdict for score, run, *_, verdict in found["differences"]}
    assert verdicts["en, bits per byte", "■ out"] == "better" and ("en, bits per byte", "■ other") not in verdicts
    assert verdicts["om, bits per byte", "■ out"] == "within the noise"  # of which one document says nothing
    assert "scores of other cannot be paired" in Path("report.html").read_text()
    for prompt, direction in zip(prompts, ("rtl", "ltr"), strict=True):
        shown = [each for text, *each in found["samples"] if text.startswith(prompt)]
        assert len(shown) == 6 and all(way == direction and (left > 300) == (way == "rtl") for way, left in shown)


def test_a_branch_is_drawn_from_where_it_leaves_its_parent(trilingual, monkeypatch):
    from matplotlib.axes import Axes

    trilingual.training.update(save_steps=3, eval_strategy="no")
    trilingual.train()
    trilingual.train("branch_from=out/checkpoint-3", "training.output_dir=branch", "training.max_steps=6")
    drawn, plot = [], Axes.plot
    monkeypatch.setattr(
        Axes, "plot", lambda self, x, *rest, **style: drawn.append(list(x)) or plot(self, x, *rest, **style)
    )
    assert [row[:3] for row in in_a_browser("out", "branch")["runs"]] == [
        ["■ out", "4 of 4", "0"],
        ["■ branch", "6 of 6", "0"],
    ]
    assert (
        drawn[:2] == [[256, 512, 768, 1024], [768, 1024, 1280, 1536]]
        and "branch-mark" in Path("report.html").read_text()
    )
    drawn.clear()
    tool("report", "branch")
    assert drawn[0] == [256 * step for step in range(1, 7)]


@pytest.mark.slow
def test_of_hundreds_of_languages_a_few_have_charts_and_all_a_line(project, refusal):
    names = [*HOSTILE, *(f"l{number}" for number in range(496))]
    run = write_run("run", [(500 - number) / 125_250 for number in range(500)], range(1, 501), languages=names)
    found = in_a_browser(run)
    assert list(found["languages"]) == [*HOSTILE, "l492", "l493", "l494", "l495"]
    assert [row[0] for row in found["all"]] == names and found["all"][-1][3::3] == ["8", "500.0000", "0"]
    assert Path("report.html").stat().st_size < 1_000_000
    assert list(in_a_browser(run, "--languages", "l7")["languages"]) == ["l7"]
    assert "no run has xx" in refusal(tool, "report", run, "--languages", "xx")


@pytest.mark.slow
def test_fifty_languages_stay_readable_and_their_names_stay_text(project):
    names = [*HOSTILE, *(f"l{number}" for number in range(46))]
    found = in_a_browser(write_run("<b>run&amp;", [0.01] * 50, range(51, 101), languages=names))
    assert found["title"] == "<b>run&amp;" and list(found["languages"]) == names
    assert set(HOSTILE[1:]) <= set(found["texts"])
    assert found["languages"]["l45"][0][1:8] == ["-", "1.00%", "10,000", "-", "207.9442", "100.0000", "9.0000"]
    tops, bottoms = zip(*found["labels"], strict=True)
    assert len(tops) == 46 and bottoms[0] - tops[0] >= 11
    assert all(bottom <= top for bottom, top in zip(bottoms, tops[1:], strict=False))


def test_a_run_that_has_logged_nothing_and_a_file_that_is_in_the_way(project, refusal):
    project.file("new/metrics.jsonl", b"")
    for _ in range(2):
        assert tool("report", "new") == "new/report.html\n"
    mine = project.file("mine.html", b"<p>mine")
    assert "is no report" in refusal(tool, "report", "new", "--output", mine)
    assert Path(mine).read_bytes() == b"<p>mine"
    assert "has no metrics.jsonl" in refusal(tool, "report", ".")
