import json
import random
from collections import Counter

import numpy as np
import pytest

from data_tools.preparation import sampling
from tests.support import documents, texts_in, tool


def size(texts):
    return len("".join(texts).encode())


def test_each_language_keeps_its_budget_to_within_a_document(corpus):
    texts = {"en": documents("en", 900), "web": documents("web", 200), "books": documents("books", 100)}
    for name, each in texts.items():
        corpus.project.source(name, each[::2], each[1::2], lang="en" if name == "en" else "fr")
    corpus.section["budget"] = {"total": "60KB", "alpha": 0.5}
    roots = {"en": size(texts["en"]) ** 0.5, "fr": size(texts["web"] + texts["books"]) ** 0.5}
    expected = {"en": 60_000 * roots["en"] / sum(roots.values())}
    expected |= {name: (60_000 - expected["en"]) * size(texts[name]) / roots["fr"] ** 2 for name in ("web", "books")}
    printed = json.loads(corpus.run("budget", "--json"))["keep"]
    assert {name: gb * 1e9 for name, gb in printed.items()} == pytest.approx(expected)

    corpus.run("sample")
    for name, each in texts.items():
        kept = corpus.texts(f"sample/{name}/train")
        assert len(set(kept)) == len(kept)
        assert set(kept) < set(each)
        assert 0 <= expected[name] - size(kept) < max(len(text.encode()) for text in each)


def test_the_sample_is_uniform_shuffled_and_seeded(corpus):
    texts = [f"{number:05} {'x' * (number % 2 * 40)}" for number in range(8000)]
    corpus.project.source("x", texts[:7000], texts[7000:7100], texts[7100:])
    corpus.section.update(keep={"x": "52KB"}, shard_size="20KB")
    corpus.run("sample")
    numbers = [int(text[:5]) for text in corpus.texts("sample/x/train")]
    # A quarter is kept. The bounds are four standard deviations.
    assert all(abs(count - 250) < 55 for count in Counter(number // 1000 for number in numbers).values())
    assert abs(np.mean([number % 2 for number in numbers]) - 0.5) < 0.045
    assert abs(np.corrcoef(numbers, range(len(numbers)))[0, 1]) < 0.09
    assert abs(np.corrcoef(numbers[:-1], numbers[1:])[0, 1]) < 0.09

    corpus.run("sample", "--output=larger_shards", "corpus.shard_size=1MB")
    assert corpus.texts("../larger_shards/sample/x/train") == corpus.texts("sample/x/train")
    corpus.run("sample", "--output=other", "training.seed=1")
    shared = set(corpus.texts("../other/sample/x/train")) & set(corpus.texts("sample/x/train"))
    assert abs(len(shared) - 500) < 90


def test_no_copy_of_a_validation_document_is_left_to_train_on(corpus):
    texts = documents("x", 300)
    corpus.project.source("x", texts, texts[::-1])
    corpus.project.source("y", texts, lang="x")
    corpus.project.data.update(validation={"holdout": 0.1}, max_validation_documents=None)
    corpus.run("sample")
    held, kept = corpus.texts("sample/x/validation"), corpus.texts("sample/x/train")
    assert 15 < len(set(held)) < 50
    assert Counter(held * 2 + kept) == Counter(texts * 2)
    assert not set(held) & {*kept, *corpus.texts("sample/y/train")}


def test_text_is_stored_unchanged(corpus):
    texts = [" a\r\nb\u2028\x00\x85 ", '"\\n', "\ufeff😀", "123", "null"]
    corpus.project.source("x", [*texts, "", "  "])
    corpus.run("sample")
    assert sorted(corpus.texts("sample/x/train")) == sorted(texts)


@pytest.mark.parametrize("seed", range(8))
def test_records_come_out_in_key_order_however_little_memory_there_is(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(sampling, "_MEMORY", draw.choice([1, 2000, 50_000]))
    keys = range(start := draw.randrange(2**63), start + draw.choice([5, 1000, 2**63]))
    records = [(draw.randrange(keys.start, keys.stop), draw.randbytes(draw.randrange(50))) for _ in range(400)]
    assert list(sampling.in_key_order(iter(records), keys, tmp_path)) == sorted(records, key=lambda record: record[0])


def test_an_impossible_budget_is_refused_with_the_range_and_can_be_corrected(corpus, refusal):
    corpus.project.source("x", ["a" * 1000] * 3)
    corpus.project.source("y", ["b" * 1000] * 9)
    corpus.section["budget"] = {"total": "1MB", "alpha": 0.3, "min": "2KB", "max": "5KB"}
    message = "corpus.budget.total: 0.001 GB cannot be met; the possible range is 4e-06 GB to 8e-06 GB"
    assert message in refusal(corpus.run, "sample")
    corpus.run("sample", "corpus.budget.total=8KB")
    assert [len(corpus.texts(f"sample/{name}/train")) for name in "xy"] == [3, 5]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("corpus.budget.total=576", "corpus.budget.total: give bytes with a unit"),
        ("corpus.budget.total=5Gb", "corpus.budget.total: give bytes with a unit"),
        ("corpus.budget.sizes.fr=1GB", "corpus.budget.sizes.fr: unknown key"),
        ("corpus.keep.en=1GB", "give budget or keep"),
        ("corpus.sample=false", "need the sample stage"),
        ("corpus.executer=ray", "did you mean corpus.executor?"),
        ("corpus.jobs.tokenize.time=20", "corpus.jobs.tokenize.time: expected HH:MM:SS"),
        ('corpus.jobs.partition="a\\n#SBATCH -x"', "corpus.jobs.partition: may hold only"),
        ("corpus.jobs.account=$(id)", "corpus.jobs.account: may hold only"),
        ('corpus.output_dir="a\\nb"', "corpus.output_dir: expected a local folder"),
        ("data.sources={../x: {files: a}}", "data.sources.../x: the name of a folder"),
        ("data.sources.x.tokens=a", "data.sources.x: is tokenized already"),
        ("data.sources.om.text_field=body", "no field 'body'"),
        ("data.sources.om.files=nothing/*", "no file matches"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(bilingual, refusal, override, message):
    assert message in refusal(bilingual.run, "prepare", override)
    assert not bilingual.root.exists()


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_copy_of_a_held_out_text_in_another_source_is_not_trained(project, tokenizer, holdout):
    texts = documents("x", 30)
    project.source("a", texts, lang="x")
    project.source("b", texts, lang="x")
    project.data.update(packing="pad", seq_length=256)
    fractions = ("data.sources.a.validation.holdout=0.3", f"data.sources.b.validation.holdout={holdout}")
    tool("prepare", project.path, *fractions, "--output=data", "corpus.jobs.tasks=1")
    rows = [json.loads(line) for line in tool("preview", "data/run.yaml", "--jsonl", "--steps=10").splitlines()]
    held = {tokenizer.decode(row["shift_labels"]) for row in project.resolve(*fractions).validation}
    assert held and set(texts_in([row for row in rows if row["source"] == "b"], tokenizer)) == set(texts) - held
