"""fastokens beside tokenizers."""

import pickle
import random

import numpy as np
import pytest
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from benchmarks.exactness import odd_texts
from open_llama.errors import UserError
from open_llama.tokenizer.bpe import train_tokenizer
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.fast import FastEncoder
from tests.support import documents, ids

TEXTS = [*odd_texts(3000, random.Random(0)), *documents("text", 300), " ".join(documents("book", 2000))]


@pytest.mark.parametrize("kind", ["GPT-2's", "ours", "NFC", "added tokens", "lower case"])
def test_the_ids_are_those_of_tokenizers(tokenizer_folder, kind):
    tokenizer = (
        train_tokenizer({"x": TEXTS[::5]}, 900) if kind == "ours" else AutoTokenizer.from_pretrained(tokenizer_folder)
    )
    if kind in ("NFC", "lower case"):
        tokenizer.backend_tokenizer.normalizer = normalizers.NFC() if kind == "NFC" else normalizers.Lowercase()
    if kind == "added tokens":
        tokenizer.add_tokens(["  ", AddedToken("ka", single_word=True), AddedToken("語", lstrip=True, rstrip=True)])
    encoder = Encoder(tokenizer)
    expected = [ids(tokenizer, text) for text in TEXTS]
    assert [each.tolist() for each in encoder(TEXTS)] == expected
    assert kind == "added tokens" or bool(encoder._fast) == (kind != "lower case")
    assert [each.tolist() for each in pickle.loads(pickle.dumps(encoder))(TEXTS)] == expected


def test_a_text_that_it_refuses_goes_to_tokenizers(tokenizer, monkeypatch):
    own = FastEncoder._ids
    monkeypatch.setattr(FastEncoder, "_ids", lambda self, text: None if "1" in text else own(self, text))
    assert [each.tolist() for each in Encoder(tokenizer)(TEXTS)] == [ids(tokenizer, text) for text in TEXTS]


def test_a_wrong_id_in_the_trial_keeps_it_out_and_one_on_real_text_stops_the_work(tokenizer, monkeypatch):
    own, texts = FastEncoder._ids, documents("text", 3000)
    monkeypatch.setattr(FastEncoder, "_ids", lambda self, text: np.append(own(self, text), 1))
    assert Encoder(tokenizer)(texts)[0].tolist() == ids(tokenizer, texts[0])
    monkeypatch.setattr(FastEncoder, "_ids", lambda self, text: own(self, text)[text.startswith("text") :])
    with pytest.raises(UserError, match="fastokens gives other ids"):
        Encoder(tokenizer)(texts)


def test_a_forked_worker_goes_on_with_it(project, forks):
    project.source("en", documents("en", 6000))
    project.data.update(max_cached_bytes=0, seq_length=512, global_batch_size=32)
    project.training.update(max_steps=8, eval_strategy="no")
    project.train("training.output_dir=alone")
    forks.run(project.path, "training.dataloader_num_workers=1")
    assert [line["loss"] for line in project.metrics("loss")] == [
        line["loss"] for line in project.metrics("loss", "alone")
    ]
