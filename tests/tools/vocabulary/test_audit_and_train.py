import json
import random

import pytest
from transformers import AutoTokenizer

from tests.support import ids, tool
from tests.support.bases import khmer, prose, save_base


def test_the_audit_counts_as_stock_tokenizers_do_and_tells_normalisation_from_loss(bilingual):
    tokenizers = {kind: save_base(kind, folder=kind)[0] for kind in ("gpt2", "llama2", "unigram")}
    english = ["the in or", "the  in\nｏｒ", "the in ~ or"]
    bilingual.source("en", ["the"], validation=english, weight=1)
    command = ["tokenizer", "audit", bilingual.path, "--tokenizer", *tokenizers]
    found = json.loads(tool(*command, "--json"))
    for kind, tokenizer in tokenizers.items():
        texts = khmer("km validation", 10)
        tokens = [index for text in texts for index in ids(tokenizer, text)]
        in_bytes = sum(tokenizer.decode([index]) == "\ufffd" for index in tokens)
        assert found[kind]["km"]["bytes_per_token"] == pytest.approx(len("".join(texts).encode()) / len(tokens))
        assert found[kind]["km"]["unknown_rate"] == pytest.approx(tokens.count(tokenizer.unk_token_id) / len(tokens))
        assert found[kind]["km"]["byte_fallback_rate"] == pytest.approx(in_bytes / len(tokens))
        assert found[kind]["km"]["vocabulary_used"] == len(set(tokens))
    assert found["llama2"]["km"]["byte_fallback_rate"] > 0.9 and found["unigram"]["km"]["unknown_rate"] > 0.3
    assert found["gpt2"]["en"]["round_trip"] == {"exact": 3, "normalised": 0, "lost": 0}
    assert found["unigram"]["en"]["round_trip"] == {"exact": 1, "normalised": 1, "lost": 1}
    assert "en, unigram, lost:\n  text     'the in ~ or'\n  decoded  'the in <unk> or'" in tool(*command)


def train(project, output, *arguments):
    tool("tokenizer", "train", project.path, "--vocab-size=330", f"--output={output}", *arguments)
    return AutoTokenizer.from_pretrained(output)


def test_alpha_shapes_a_lossless_vocabulary_that_keeps_marks_with_letters(project):
    project.source("en", prose("en", 3000))
    project.source("km", khmer("km", 10))
    natural, even = (train(project, f"alpha{alpha}", f"data.mixture.alpha={alpha}") for alpha in (1, 0))
    assert len(natural) == len(even) == 330
    text = " ".join(khmer("unseen", 9))
    assert len(ids(even, text)) < 0.6 * len(ids(natural, text))
    for word in ("ខ្មែរ", "हिन्दी", "ที่นี่", "မြန်မာ", "සිංහල"):
        assert len(even.backend_tokenizer.pre_tokenizer.pre_tokenize_str(word)) == 1
    draw = random.Random(0)
    for _ in range(100):
        text = "".join(chr(draw.choice([draw.randrange(128), draw.randrange(0xD800)])) for _ in range(20))
        assert even.decode(ids(even, text)) == text


@pytest.mark.parametrize("size", [1500, 10**12])
def test_a_sample_that_cannot_fill_the_vocabulary_is_refused(project, refusal, size):
    project.source("en", prose("en", 30))
    assert f"too small for {size:,} entries" in refusal(train, project, "new", f"--vocab-size={size}")
    assert not (project.folder / "new").exists()
