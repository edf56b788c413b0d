import itertools
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from data_tools.vocabulary.new_merges import GAP, merges
from tests.support import ids, tool
from tests.support.bases import contents, khmer, load, prose, save_base


def extend(project, *arguments, count=60, output="extended"):
    return tool("tokenizer", "extend", project.path, "--new-tokens", count, "--output", output, *arguments)


def naive_merges(words, first):
    """Count every pair anew, and join the most frequent."""

    def joined(word, pair):
        result, word = [], list(word)
        while word:
            result.append(first if tuple(word[:2]) == pair else word[0])
            del word[: 2 if result[-1] == first else 1]
        return result

    while pairs := {pair for word in words for pair in itertools.pairwise(word)}:
        counts = Counter({pair: sum(len(word) - len(joined(word, pair)) for word in words) for pair in sorted(pairs)})
        [(pair, count)] = counts.most_common(1)
        if count < 2:
            return
        yield count, *pair
        words, first = [joined(word, pair) for word in words], first + 1


@pytest.mark.parametrize("seed", range(20))
def test_the_merges_are_those_of_textbook_bpe(seed):
    draw = random.Random(seed)
    words = [draw.choices(range(draw.randint(1, 4)), k=draw.randint(1, 14)) for _ in range(25)]
    tokens = np.array([GAP, *(token for word in words for token in (*word, GAP))], np.int32)
    found = merges(tokens, 10, lambda left, right, places: len(places) * (len(places) > 1))
    assert list(found) == list(naive_merges(words, 10))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gpt2", {"tie_word_embeddings": True}),
        ("llama3", {"spare_rows": 7}),
        ("llama2", {"spare_rows": 100}),
        ("prefix space", {"model_type": "phi"}),
    ],
)
def test_a_new_script_gets_reachable_tokens_and_english_keeps_its_ids_and_logits(bilingual, kind, fields):
    old, old_model = save_base(kind, **fields)
    before = contents("base")
    table = extend(bilingual, "--languages", "km")
    new, model = load("extended")
    assert contents("base") == before
    assert len(new) == len(old) + 60
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert (new.special_tokens_map, new.chat_template) == (old.special_tokens_map, old.chat_template)

    for text in [*prose("unseen", 20), "zxqv zxqv café\n\t it's  2024 <|endoftext|>"]:
        assert new(text)["input_ids"] == old(text)["input_ids"]
    texts = khmer("km validation", 10)
    counts = [sum(len(ids(each, text)) for text in texts) for each in (old, new)]
    assert counts[1] < counts[0] / 4
    assert table.splitlines()[1].split()[:4] == ["km", "10", *(f"{count:,}" for count in counts)]
    for text in [*texts, "ា្ ឯ 😀 e\u0301"]:
        assert new.decode(ids(new, text)) == old.decode(ids(old, text))
    spec = json.loads(Path("extended/tokenizer.json").read_text())
    spec["model"]["ignore_merges"] = False
    bpe, added = Tokenizer.from_str(json.dumps(spec)).model, range(len(old), len(new))
    assert [[token.id for token in bpe.tokenize(new.convert_ids_to_tokens(i))] for i in added] == [[i] for i in added]
    assert any("កា" in new.decode([index]) for index in added)  # a letter with its vowel sign

    assert model.config.vocab_size == len(old) + max(60, fields.get("spare_rows", 0))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (kind == "gpt2")
    for name, weight in model.state_dict().items():
        original = old_model.state_dict()[name]
        assert torch.equal(weight[: len(old)], original[: len(old)])
        for index in added if "embed" in name or "lm_head" in name else ():
            pieces = [token.id for token in old.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(index))]
            torch.testing.assert_close(weight[index], original[pieces].mean(0))


def test_a_latin_script_language_gets_ascii_tokens_and_a_report_on_english(project):
    old, _ = save_base()
    project.source("sw", [f"habari yako rafiki {'and of ' * (i % 3)}" for i in range(30)])
    table = extend(project, "model=base", "tokenizer=null", count=20)
    new, _ = load("extended")
    assert len(ids(new, " rafiki")) == 1 < len(ids(old, " rafiki"))
    [english] = [line for line in table.splitlines() if "English" in line]
    assert float(english.split()[-1].rstrip("%")) < 50


def test_the_mixture_decides_whose_words_become_tokens(project):
    save_base()
    project.source("el", ["αβγδ"] * 5)
    project.source("ru", ["жзик"] * 500)
    project.config.update(model="base", tokenizer=None)
    for favoured, word in (("el", "αβγδ"), ("ru", "жзик")):
        weights = json.dumps({"el": 1, "ru": 1} | {favoured: 9})
        extend(project, f"data.mixture.weights={weights}", count=7, output=f"for {favoured}")
        assert len(ids(load(f"for {favoured}")[0], word)) == 1


def test_a_model_type_whose_pre_tokenizer_is_fixed_gets_tokens_that_it_can_reach(bilingual, capsys):
    old, _ = save_base("llama3", model_type="qwen2")
    extend(bilingual, "--languages=km", count=25)
    assert "cannot be changed for this type of model" in capsys.readouterr().err
    new, _ = load("extended")
    used = {index for text in khmer("km", 150) for index in ids(new, text)}
    assert len(used - set(range(len(old)))) > 12


def test_refusals_leave_nothing_behind(bilingual, refusal):
    save_base()
    save_base("unigram", folder="t5")
    bilingual.file("taken/mine.txt", b"mine")
    bilingual.path  # noqa: B018
    before = sorted(bilingual.folder.rglob("*"))
    for arguments, message in (
        (["--new-tokens=5000"], "too small for 5,000 tokens"),
        (["--output=base"], "is the input"),
        (["--output=./base/../base/inner"], "lies in the input"),
        (["--output=taken"], "exists and is not an empty folder"),
        (["--languages=sw"], "has no sw, only km, en"),
        (["--languages=en", "data.mixture.weights={km: 1}"], "gives en no weight"),
        (["model=t5"], "is of the type Unigram"),
        (["data.sources.km={tokens: x, weight: 1}"], "data.sources.km: is a token folder"),
    ):
        assert message in refusal(extend, bilingual, *arguments)
    assert sorted(bilingual.folder.rglob("*")) == before


def test_token_folders_from_before_the_extension_are_refused(bilingual, refusal):
    save_base()
    tool("prepare", bilingual.path, "--output=data", "corpus.jobs.tasks=1")
    extend(bilingual, "--languages=km")
    stale = ["model=extended", "data.sources.km={tokens: data/tokens/km/train, weight: 1}"]
    assert "data/tokens/km/train was made with another tokenizer" in refusal(bilingual.train, *stale)
