import random
import re

import pytest
import torch

from tests.support import ids, tool
from tests.support.bases import contents, khmer, load, prose, save_base

BOTH = [*prose("base", 200), *khmer("base", 200)]


def trim(project, *arguments):
    return tool("tokenizer", "trim", project.path, "--output=trimmed", *arguments)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gpt2", {"tie_word_embeddings": True}),
        ("llama3", {"spare_rows": 7, "model_type": "phi"}),
        ("llama2", {}),
        ("unigram", {}),
    ],
)
def test_the_kept_language_and_its_logits_are_unchanged_and_any_text_still_encodes(bilingual, kind, fields):
    old, old_model = save_base(kind, BOTH, **fields)
    before = contents("base")
    trim(bilingual, "--languages", "en")
    new, model = load("trimmed")
    assert contents("base") == before
    assert model.config.vocab_size == len(new) < len(old) - 30
    former = [old.get_vocab()[new.convert_ids_to_tokens(index)] for index in range(len(new))]
    assert model.config.eos_token_id == model.generation_config.eos_token_id == new.eos_token_id
    for text in prose("en", 20):
        tokens = new(text, return_tensors="pt")["input_ids"]
        assert [former[index] for index in tokens[0]] == old(text)["input_ids"]
        torch.testing.assert_close(model(tokens).logits, old_model(torch.tensor(former)[tokens]).logits[..., former])

    draw, alphabet = random.Random(0), sorted({*"".join(BOTH), "😀", "é"})
    for text in [*khmer("unseen", 5), *("".join(draw.choices(alphabet, k=30)) for _ in range(50))]:
        assert new.decode(ids(new, text)) == old.decode(ids(old, text))


@pytest.mark.parametrize("kind", ["gpt2", "unigram"])
def test_a_size_is_met_exactly_or_refused_with_the_range(bilingual, refusal, kind):
    old, _ = save_base(kind, BOTH)
    low, high = map(int, re.findall(r"(?:from|to) (\d+)", refusal(trim, bilingual, "--vocab-size=5")))
    assert high == len(old) - 1
    for size in (low, low + 12, high):
        trim(bilingual, f"--vocab-size={size}", f"--output=size{size}", "--languages=km")
        new, model = load(f"size{size}")
        assert len(new) == model.config.vocab_size == size
    lengths = [len(ids(load(f"size{size}")[0], " ".join(khmer("unseen", 9)))) for size in (low, low + 12)]
    assert lengths[1] < 0.8 * lengths[0]


def test_a_tokenizer_alone_is_trimmed_alone(bilingual):
    save_base("unigram", BOTH)
    trim(bilingual, "model=null", "tokenizer=base", "--languages=en")
    assert contents("trimmed").keys() == {"tokenizer.json", "tokenizer_config.json"}
