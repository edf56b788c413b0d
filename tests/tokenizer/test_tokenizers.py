import pickle
import shutil

import pytest
from transformers import AutoTokenizer

from open_llama import UserError
from open_llama.tokenizer.bpe import train_tokenizer
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.run_tokenizer import load_tokenizer
from tests.support import EOS, documents, ids
from tests.support.corpora import sentencepiece_folder

TEXTS = documents("sp", 300)


@pytest.mark.parametrize("kind", ["mt5", "llama"])
def test_sentencepiece_rows_have_its_ids_and_one_eos(project, kind):
    reference = sentencepiece_folder(project.folder / kind, kind)
    project.source("x", TEXTS[:1])
    row = project.preview(1, f"tokenizer={kind}", "data.packing=pad", "data.seq_length=300")[0]
    tokens = reference.encode(TEXTS[0])
    start = reference.eos_id() if kind == "mt5" else reference.bos_id()
    assert row["input_ids"][: len(tokens) + 1] == [start, *tokens]
    assert row["shift_labels"][: len(tokens) + 2] == [*tokens, reference.eos_id(), -100]


@pytest.mark.parametrize("kind", ["mt5", "llama"])
def test_a_sentencepiece_run_saves_a_tokenizer_with_the_same_ids(project, kind):
    reference = sentencepiece_folder(project.folder / kind, kind)
    project.source("x", TEXTS)
    project.train(f"tokenizer={kind}", "data.language_tokens=true")
    saved = AutoTokenizer.from_pretrained(project.output)
    assert [ids(saved, text) for text in TEXTS] == reference.encode(TEXTS)
    assert ids(saved, "<|lang:x|>") == [reference.vocab_size()]


@pytest.mark.parametrize("kind", ["mt5", "llama"])
def test_a_control_token_spelt_in_a_document_stays_text_under_sentencepiece(tmp_path, kind):
    reference = sentencepiece_folder(tmp_path / kind, kind)
    [tokens] = Encoder(load_tokenizer(str(tmp_path / kind)))(["ka </s> lo <s> <pad>"])
    assert not any(reference.is_control(token) for token in tokens.tolist())


def test_a_control_token_stays_text_in_a_worker_too(tokenizer):
    text = f"before {EOS} after"
    [tokens] = pickle.loads(pickle.dumps(Encoder(tokenizer)))([text])
    assert tokenizer.eos_token_id not in tokens
    assert tokenizer.decode(tokens) == text
    assert tokenizer.eos_token_id in ids(tokenizer, text)  # the user's own tokenizer is as it was


def test_truncation_and_padding_saved_with_a_tokenizer_do_not_apply(tokenizer_folder, tokenizer):
    altered = AutoTokenizer.from_pretrained(tokenizer_folder)
    altered.backend_tokenizer.enable_truncation(4)
    altered.backend_tokenizer.enable_padding(length=500)
    assert [tokens.tolist() for tokens in Encoder(altered)(TEXTS[:5])] == [ids(tokenizer, text) for text in TEXTS[:5]]


@pytest.mark.parametrize("kind", ["bpe", "mt5", "llama"])
def test_a_long_book_gets_the_ids_that_it_would_get_whole(tmp_path, tokenizer, kind):
    if kind != "bpe":
        sentencepiece_folder(tmp_path / kind, kind)
        tokenizer = load_tokenizer(str(tmp_path / kind))
    book = "\n\n".join(documents("chapter", 4000))
    assert len(book) > 400_000
    assert Encoder(tokenizer)(["short", book])[1].tolist() == ids(tokenizer, book)


def test_a_trained_tokenizer_is_lossless_on_text_that_it_never_saw(tmp_path):
    train_tokenizer({"en": TEXTS}, 300).save_pretrained(tmp_path)
    trained = AutoTokenizer.from_pretrained(tmp_path)
    text = "  ខ្មែរ\t e\u0301 ﬁ 😀 don 't .\r\n"
    assert len(trained) == 300
    assert trained.decode(ids(trained, text)) == text


def test_the_mixture_shapes_a_trained_vocabulary(project):
    project.source("a", [f"alphabetical {i}" for i in range(300)])
    project.source("b", [f"zoogeography {i}" for i in range(300)])
    project.config["tokenizer"] = {"train": {"vocab_size": 269}}
    lengths = [
        len(ids(project.resolve(f"data.mixture.weights={weights}").tokenizer.load(), "alphabetical"))
        for weights in ("{a: 20, b: 1}", "{a: 1, b: 20}")
    ]
    assert lengths[0] <= 2 < 9 <= lengths[1]


def test_a_trained_vocabulary_covers_a_language_that_only_a_later_stage_trains(project):
    project.source("a", [f"alphabetical {i}" for i in range(300)])
    project.source("b", [f"zoogeography {i}" for i in range(300)])
    project.config["tokenizer"] = {"train": {"vocab_size": 290}}
    project.data.update(mixture={"weights": {"a": 1}}, stages=[{"start_step": 2, "weights": {"b": 1}}])
    assert len(ids(project.resolve().tokenizer.load(), "zoogeography")) == 1


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="tokenizer"):
        load_tokenizer(str(tmp_path))


def test_a_tokenizer_without_eos_is_refused(project, tokenizer_folder):
    shutil.copytree(tokenizer_folder, "bare")
    project.file("bare/tokenizer_config.json", b'{"tokenizer_class": "PreTrainedTokenizerFast"}')
    project.source("x", TEXTS)
    with pytest.raises(UserError, match="no EOS"):
        project.resolve("tokenizer=bare")
