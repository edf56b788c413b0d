"""Training's side of token folders. The folders here are made by plain datatrove."""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from datatrove.pipeline.tokens import DocumentTokenizerMerger

from open_llama.data.shuffling import permuted
from open_llama.mixture.schedule import Schedule
from tests.support import (
    EOS,
    documents,
    ids,
    mostly_slow,
    naive_rows,
    naive_scores,
    rows_of,
    save_tokenizer,
    texts_in,
    tool,
    weights,
)
from tests.support.corpora import datatrove, with_template

TEXTS = [*documents("fr", 40), *documents("long", 2, words=(90, 99))]


@pytest.fixture
def french(project, tokenizer_folder):
    project.data["sources"]["fr"] = {"tokens": datatrove("fr", tokenizer_folder, TEXTS[:15], [], TEXTS[15:])}
    return project


@pytest.mark.parametrize("template", [f"$A {EOS}", "<s> $A", f"<s> $A {EOS}", "$A"])
@pytest.mark.parametrize(
    ("unused", "language_tokens"), mostly_slow([(0, False), (0, True), (70_000, False)], 2, several=True)
)
def test_a_folder_has_the_rows_of_its_text_whatever_surrounds_the_documents(
    project, tokenizer_folder, template, unused, language_tokens
):
    with_template(tokenizer_folder, template, unused)
    folder = datatrove("fr-tokens", "templated", TEXTS[:1], [], TEXTS[1:30], TEXTS[30:], eos_token=None)
    assert Path(folder, "00000_unshuffled.ds.metadata").read_text().split("\n")[0].endswith("|4" if unused else "|2")
    project.config["tokenizer"] = "templated"
    project.data["language_tokens"] = language_tokens
    project.source("fr", TEXTS)
    assert project.preview(20, "data.sources.fr={tokens: fr-tokens}") == project.preview(20)


def test_a_folder_shorter_than_a_row_fills_it(project, tokenizer_folder, tokenizer):
    project.data["sources"]["fr"] = {"tokens": datatrove("fr", tokenizer_folder, ["kalo mine"])}
    assert rows_of(project.preview(1)) == naive_rows(tokenizer, ["kalo mine"] * 256, 32, tokenizer.eos_token_id)[:8]


def test_shuffled_and_merged_folders_hold_the_same_documents(project, tokenizer_folder, tokenizer):
    datatrove("parts", tokenizer_folder, TEXTS[:20], TEXTS[20:], shuffle_documents=True, max_tokens_per_file=500)
    DocumentTokenizerMerger(os.path.abspath("parts"), os.path.abspath("merged"), "fr", seed=0, progress=False).run()
    expected = Counter(token for text in TEXTS for token in [*ids(tokenizer, text), tokenizer.eos_token_id])
    project.data.update(seq_length=expected.total(), global_batch_size=1)
    for folder in ("parts", "merged"):
        project.data["sources"] = {"fr": {"tokens": folder}}
        assert Counter(project.preview(1)[0]["shift_labels"]) == expected


@pytest.mark.parametrize("seed", range(20))
def test_rows_counted_in_closed_form_are_those_dealt_step_by_step(seed):
    draw = random.Random(seed)
    shares = [draw.choice([0, 1, 1, draw.random(), 1e-3]) for _ in range(draw.randint(0, 6))] + [1]
    schedule, start = Schedule(shares, draw.choice([1, 3, 8, 24, 1000])), draw.choice([0, 7, 10**12])
    dealt = Counter(source for step in range(start, start + 300) for source in schedule.sources(step))
    assert schedule.rows(start, start + 300) == [dealt[index] for index in range(len(shares))]


def test_the_keyed_order_is_a_permutation_that_puts_a_row_anywhere():
    for size in (1, 2, 3, 10, 16, 17, 1000):
        assert sorted(permuted(index, size, size) for index in range(size)) == list(range(size))
    places = Counter(permuted(0, 10, seed * 2**40 + seed) for seed in range(5000))
    assert all(420 < places[place] < 580 for place in range(10))
    order = [permuted(index, 10**9, 1) for index in range(2000)]
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.08


def test_a_sorted_folder_of_many_blocks_is_mixed_from_the_first_step_and_trained_once(project, tokenizer_folder):
    numbers = np.arange(100_000)
    ids = np.column_stack([1 + numbers // 300, 1 + numbers % 300, numbers * 0]).astype("<u2")
    Path("sorted").mkdir()
    for number, part in enumerate(np.split(ids, [7, 60_000])):
        part.tofile(f"sorted/{number}.ds")
        (3 * np.arange(1, len(part) + 1, dtype="<u8")).tofile(f"sorted/{number}.ds.index")
        Path(f"sorted/{number}.ds.metadata").write_text(f"{tokenizer_folder}|2\n")
    project.data.update(sources={"x": {"tokens": "sorted"}}, seq_length=3000, global_batch_size=1)
    rows = np.array([row["shift_labels"] for row in project.preview(100)]).reshape(100, 1000, 3)
    seen = (rows[..., 0] - 1) * 300 + rows[..., 1] - 1
    assert sorted(seen.ravel()) == numbers.tolist()
    assert all(60 < count < 140 for count in np.bincount(seen[0] // 10_000, minlength=10))


def test_a_trillion_tokens_reach_a_late_step(project, tokenizer_folder):
    Path("huge").mkdir()
    for number in range(10):
        with open(f"huge/{number}.ds", "wb") as file:
            file.truncate(2 * 10**11)
        (np.arange(1, 1001, dtype="<u8") * 10**8).tofile(f"huge/{number}.ds.index")
        Path(f"huge/{number}.ds.metadata").write_text(f"{tokenizer_folder}|2\n")
    project.data["sources"]["huge"] = {"tokens": "huge"}
    assert project.resolve().plan.sources[0].size.tokens == 10**12
    assert [row["step"] for row in project.preview(1, "--start-step", 3 * 10**9)] == [3 * 10**9] * 8


@pytest.mark.slow
def test_more_files_are_read_than_may_be_open(project, tokenizer_folder, forks):
    datatrove("one", tokenizer_folder, *([text] for text in documents("one", 20, words=(20, 30))))
    for number in range(60):
        project.data["sources"][f"tokens{number}"] = {"tokens": shutil.copytree("one", f"copy{number}")}
        project.source(f"text{number}", documents("text", 3), weight=1)
        project.source(f"more{number}", documents("more", 3), weight=1)
        project.data["sources"][f"tokens{number}"]["weight"] = 5
    limited = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))"
    small_blocks = "from open_llama.data import streams; streams._BLOCK_DOCUMENTS = 1"  # so no file is read to its end
    done = forks.run(
        "preview", project.path, "--jsonl", "--steps", 150, module="data_tools", before=f"{limited}; {small_blocks}"
    )
    assert len({json.loads(line)["source"] for line in done.stdout.splitlines()}) == 180


def test_a_large_folder_holds_out_documents_from_all_over_and_has_no_bits_per_byte(
    project, tokenizer_folder, monkeypatch
):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("open_llama.data.holdout._DECODED_BYTES", 0)
    tokenizer, texts = with_template(tokenizer_folder, "<s> $A"), documents("fr", 220, words=(1, 5))
    folder = datatrove("fr", "templated", texts[:180], texts[180:], eos_token=None)
    project.config["tokenizer"] = "templated"
    project.data["sources"]["fr"] = {"tokens": folder, "max_documents": 200, "validation": {"holdout": 0.2}}
    project.source("en", documents("en", 30), validation=documents("validation", 2))
    project.data["packing"] = "pad"
    trained = set(texts_in([row for row in project.preview(60) if row["source"] == "fr"], tokenizer))
    held_out = [text for text in texts[:200] if text not in trained]
    assert len(held_out) == 40 and len(trained) == 160
    assert {texts.index(text) // 40 for text in held_out} == set(range(5))

    project.train("training.save_steps=2")
    last = project.metrics("eval_loss")[-1]
    naive = naive_scores(AutoModelForCausalLM.from_pretrained("out"), tokenizer, held_out, 32, tokenizer.bos_token_id)
    assert (last["eval_fr_loss"], last["eval_fr_tokens"]) == (pytest.approx(naive["loss"], abs=1e-5), naive["tokens"])
    assert [key for key in last if key.endswith("bpb")] == ["eval_en_bpb"]
    assert project.evaluate()["eval_fr_loss"] == pytest.approx(naive["loss"], abs=1e-5)
    previewed = Counter()
    for row in project.preview(4):
        previewed[row["lang"]] += sum(token != -100 for token in row["shift_labels"])
    assert {lang: project.metrics("loss")[-1][f"tokens_seen_{lang}"] for lang in previewed} == previewed

    unbroken = weights("out")
    shutil.rmtree("out/checkpoint-4")
    Path("out/cursor.json").unlink()
    project.train("training.save_steps=2")
    assert weights("out") == unbroken


def cut(name, size):
    Path("fr", name).write_bytes(Path("fr", name).read_bytes()[:size])


FIRST = "00000_unshuffled.ds"
FAULTS = {
    "no index": (lambda: Path("fr", f"{FIRST}.index").unlink(), f"{FIRST} is unfinished"),
    "an empty file with no index": (
        lambda: Path("fr/00009_unshuffled.ds").touch(),
        "00009_unshuffled.ds is unfinished",
    ),
    "no metadata for one": (lambda: Path("fr", f"{FIRST}.metadata").unlink(), "unfinished, or mixes"),
    "no tokens": (lambda: Path("fr", FIRST).unlink(), f"{FIRST} is missing"),
    "tokens cut": (lambda: cut(FIRST, -2), "truncated"),
    "tokens cut in half": (lambda: cut(FIRST, Path("fr", FIRST).stat().st_size // 2), "truncated"),
    "a mask cut": (lambda: Path("fr", f"{FIRST}.loss").write_bytes(b"\1"), f"{FIRST}.loss is truncated"),
    "index cut": (lambda: cut(f"{FIRST}.index", -8), "truncated"),
    "an id too large": (lambda: Path("fr", FIRST).write_bytes(b"\xff" * Path("fr", FIRST).stat().st_size), "id 65535"),
    "killed while shuffling": (
        lambda: [
            shutil.copy(f"fr/{FIRST}{suffix}", f"fr/00000_00000_doc_shuffled.ds{suffix}")
            for suffix in ("", ".index", ".metadata")
        ],
        "beside a shuffled copy",
    ),
    "gone": (lambda: shutil.rmtree("fr"), "there is no folder fr"),
    "a level too high": (
        lambda: (Path("fr").rename("train"), Path("fr").mkdir(), Path("train").rename("fr/train")),
        "did you mean",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_folder_that_is_not_whole_is_refused_by_name(french, refusal, fault):
    damage, message = FAULTS[fault]
    damage()
    error = refusal(french.preview, 9)
    assert message in error
    assert "/fr" in error or "folder fr" in error


def test_a_foreign_folder_is_checked_by_the_tokenizer_that_its_metadata_names(
    french, tokenizer_folder, refusal, capsys
):
    other = save_tokenizer(french.folder / "other", documents("other words", 30))
    assert "fr was made with another tokenizer" in refusal(french.preview, 1, f"tokenizer={other}")
    assert "name its tokenizer" in refusal(french.preview, 1, "tokenizer={train: {vocab_size: 300}}")
    assert french.preview(1, f"tokenizer={shutil.copytree(tokenizer_folder, 'copy')}") == french.preview(1)
    assert "cannot check" not in capsys.readouterr().err

    for path in Path("fr").glob("*.metadata"):
        path.write_text("/a/former/cluster/tokenizer.json|2\n")
    assert len(french.preview(1)) == 8
    assert "cannot check that it was made with" in capsys.readouterr().err
    with_template(tokenizer_folder, "$A", unused=70_000)
    assert "2 bytes a token" in refusal(french.preview, 1, "tokenizer=templated")


def test_the_plan_counts_a_folder_exactly(french, tokenizer):
    tokens = sum(len(ids(tokenizer, text)) + 1 for text in TEXTS)
    plan = json.loads(tool("plan", french.path, "--json"))
    assert plan["epochs"]["fr"] == pytest.approx(4 * 8 * 32 / tokens)
