"""A tokenizer that costs each language the same, and the audit that shows it. The text is model-written nonsense."""

import json
import random
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import ids, jsonl, tool

SYLLABLES = {
    "en": ["ka", "lo", "mi", "ne", "su", "ta", "ri", "po"],
    "ru": ["жа", "ду", "ли", "шо", "ве", "гы", "ця", "фю"],
}
SYLLABLES["hi"] = ["हि", "न्दी", "का", "मे", "रु", "सु", "पो", "ती"]
PATTERN = "news/{lang}.jsonl"


def sentences(language, seed, count):
    """Sentence n of a seed has the same words in every language, each spelt in the language's own syllables."""
    draw, lexicon = random.Random(seed), random.Random(language)
    words = ["".join(lexicon.choices(SYLLABLES[language], k=3)) for _ in range(300)]
    return [" ".join(draw.choices(words, [1 / (n + 1) for n in range(300)], k=12)) for _ in range(count)]


def premiums(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    costs = {name: sum(len(ids(tokenizer, text)) for text in sentences(name, "unseen", 200)) for name in SYLLABLES}
    return {name: cost / min(costs.values()) for name, cost in costs.items()}


@pytest.fixture
def uneven(project):
    for language, count in {"en": 2000, "ru": 200, "hi": 100}.items():
        project.source(language, sentences(language, language, count), weight=count)
        project.file(f"news/{language}.jsonl", jsonl(sentences(language, "news", 100)))
        project.file(f"unseen/{language}.jsonl", jsonl(sentences(language, "unseen", 200)))
    project.config["tokenizer"] = {"train": {"vocab_size": 500}}
    return project


def test_parity_evens_out_what_plain_bpe_charges_and_the_audit_shows_both(uneven):
    tool("tokenizer", "train", uneven.path, "--output=plain")
    tool("tokenizer", "train", uneven.path, "--output=even", "--parity", PATTERN)
    assert max(premiums("plain").values()) > 2 and max(premiums("even").values()) < 1.1
    audit = ("tokenizer", "audit", uneven.path, "--tokenizer", "plain", "even", "--parallel=unseen/{lang}.jsonl")
    for name, languages in json.loads(tool(*audit, "--json")).items():
        assert {language: each["premium"] for language, each in languages.items()} == pytest.approx(premiums(name))
    assert f"{premiums('plain')['hi']:.2f}" in tool(*audit)


def test_a_run_trains_the_same_plain_tokenizer_which_loses_no_text_and_exports(uneven):
    tool("tokenizer", "train", uneven.path, "--output=even", "--parity", PATTERN)
    uneven.train(f"tokenizer.train.parity='{PATTERN}'")
    tokenizer, text = AutoTokenizer.from_pretrained("out"), "語 \x00 é\r\n🙂  हि"
    assert tokenizer.get_vocab() == AutoTokenizer.from_pretrained("even").get_vocab()
    assert sorted(tokenizer.get_vocab().values()) == list(range(500))
    assert tokenizer.decode(tokenizer(text)["input_ids"]) == f"<s>{text}"
    tool("export", "out", "--output=export", "--gguf")
    assert Path("export/model.gguf").read_bytes()[:4] == b"GGUF"


def test_text_that_is_not_parallel_is_refused(uneven, refusal):
    def train(pattern):
        return refusal(tool, "tokenizer", "train", uneven.path, "--output=even", "--parity", pattern)

    assert "needs {lang}" in train("news/en.jsonl")
    uneven.file("news/ru.jsonl", jsonl(sentences("ru", "news", 99)))
    assert "ru has 99 documents where en has 100" in train(PATTERN)
    Path("news/hi.jsonl").unlink()
    assert "cannot read the parallel text of hi" in (message := train(PATTERN)) and "data.sources" not in message
    assert not Path("even").exists()


def test_prepare_notices_parallel_text_that_has_changed(uneven, refusal):
    prepare = (
        "prepare",
        uneven.path,
        f"tokenizer.train.parity='{PATTERN}'",
        "corpus.jobs.tasks=1",
        "--output=prepared",
    )
    tool(*prepare)
    assert max(premiums("prepared/tokenizer").values()) < 1.1
    uneven.file("news/ru.jsonl", jsonl(sentences("ru", "other news", 100)))
    assert "is another tokenizer than the one that made" in refusal(tool, *prepare)
