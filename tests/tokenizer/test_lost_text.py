"""No text is lost on the way to ids. The expected ids are those of `sentencepiece` and of stock transformers."""

import itertools
import json
import random
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from open_llama.data.cache import cache_folder, cached
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.run_tokenizer import load_tokenizer
from tests.support import EOS, documents, ids, tool
from tests.support.corpora import sentencepiece_folder

SYMBOLS = [*"0123456789", "\n", "<sep>"]
PLAIN = {"normalization_rule_name": "identity", "hard_vocab_limit": False}
YEARS = [f"kalo {year}\nmi<sep>ka" for year in range(2000, 2040)]
HARD = [
    *YEARS[:2],
    "2024 first, then  two spaces \n\n and\ta tab\r\n",
    " ka lo ",
    "\u200b",
    "Kalo \ufb01 \uff21\u0301 \u2460\u00a0I\u0307 <0x41> \uff76\uff9e \uff5e",
    unicodedata.normalize("NFD", "Tiếng Việt 한국어 কোন"),
    "\u00ea\u0301 \u0628\u0651\u064e \u0e17\u0e33",  # NFC would compose or reorder these, and SentencePiece does not
]


def rows(project, *overrides):
    """The ids of each document of an epoch of the only source, without the end token."""
    previewed = project.preview(5, "data.packing=pad", "data.seq_length=200", *overrides)
    return {tuple(token for token in row["shift_labels"] if token != -100)[:-1] for row in previewed}


def as_set(encoded):
    return set(map(tuple, encoded))


def prepare(project, *overrides):
    tool("prepare", project.path, "--output=data", "corpus.jobs.tasks=1", *overrides)
    [file] = Path("data/tokens/x/train").glob("*.ds")
    parts = np.split(np.fromfile(file, "<u2"), np.fromfile(f"{file}.index", "<i8"))[:-1]
    return as_set(each.tolist()[:-1] for each in parts)


MODELS = list(
    itertools.product(
        ["nmt_nfkc", "identity", "nfkc", "nmt_nfkc_cf", "nfkc_cf"], ["unigram", "bpe"], *[[True, False]] * 3
    )
)


@pytest.mark.parametrize(
    ("rule", "kind", "fallback", "prefix", "squeeze"),
    [
        pytest.param(*each, marks=[] if n in (0, 7, 9, 14, 17, 28) else pytest.mark.slow)
        for n, each in enumerate(MODELS)
    ],
)
def test_a_lone_sentencepiece_model_has_its_own_ids_also_once_saved(tmp_path, rule, kind, fallback, prefix, squeeze):
    options = {"normalization_rule_name": rule, "model_type": kind, "byte_fallback": fallback}
    options |= {"add_dummy_prefix": prefix, "remove_extra_whitespaces": squeeze, "user_defined_symbols": SYMBOLS}
    reference = sentencepiece_folder(tmp_path / "model", "llama", **PLAIN | options)
    draw = random.Random(0)
    texts = [*HARD, *documents("unseen", 5), *("".join(draw.choices("".join(HARD), k=9)) for _ in range(200))]
    tokenizer = load_tokenizer(str(tmp_path / "model"))
    assert [each.tolist() for each in Encoder(tokenizer)(texts)] == reference.encode(texts)
    tokenizer.save_pretrained(tmp_path / "saved")
    assert ids(AutoTokenizer.from_pretrained(tmp_path / "saved"), texts) == reference.encode(texts)


@pytest.mark.parametrize("options", [{"model_type": "char"}, {"treat_whitespace_as_suffix": True}, {}])
def test_rarer_models_and_rules_of_ones_own_have_their_ids(project, options):
    rules = project.file("rules.tsv", b"6B 61\t6D\n4B\t6B\n")  # ka becomes m, and K becomes k
    reference = sentencepiece_folder(
        Path("sp"), "llama", normalization_rule_tsv=rules, hard_vocab_limit=False, **options
    )
    assert [each.tolist() for each in Encoder(load_tokenizer("sp"))(HARD)] == reference.encode(HARD)


@pytest.mark.parametrize("model_type", [None, "llama", "gemma", "mistral", "qwen3"])
def test_the_class_that_a_config_implies_does_not_matter(project, model_type):
    reference = sentencepiece_folder(Path("sp"), "llama", model_type="unigram", add_dummy_prefix=False, **PLAIN)
    Path("sp/tokenizer_config.json").unlink()
    if model_type:
        project.file("sp/config.json", json.dumps({"model_type": model_type}).encode())
    assert [each.tolist() for each in Encoder(load_tokenizer("sp"))(HARD)] == reference.encode(HARD)


def test_the_settings_and_added_tokens_beside_a_model_are_kept(project):
    reference = sentencepiece_folder(Path("sp"), "llama", remove_extra_whitespaces=False, **PLAIN)
    turn = len(reference)
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True, "chat_template": "hi"}
    settings["added_tokens_decoder"] = {turn: {"content": "<|turn|>", "special": True}}
    project.file("sp/tokenizer_config.json", json.dumps(settings).encode())
    tokenizer = load_tokenizer("sp")
    assert tokenizer("ka<|turn|>lo")["input_ids"] == AutoTokenizer.from_pretrained("sp")("ka<|turn|>lo")["input_ids"]
    assert (ids(tokenizer, " ka"), tokenizer.chat_template) == (reference.encode(" ka"), "hi")
    assert turn not in Encoder(tokenizer)(["<|turn|>"])[0]


def test_a_model_of_words_is_refused(project, refusal):
    sentencepiece_folder(Path("sp"), "llama", model_type="word", byte_fallback=False, **PLAIN)
    project.source("x", YEARS)
    assert "model_type word" in refusal(project.preview, 1, "tokenizer=sp")


def test_symbols_are_trained_scored_prepared_and_saved(project):
    reference = sentencepiece_folder(Path("sp"), "llama", byte_fallback=False, user_defined_symbols=SYMBOLS, **PLAIN)
    project.source("x", YEARS, validation=["mi 1999"])
    project.config["tokenizer"] = "sp"
    assert rows(project) == prepare(project) == as_set(reference.encode(YEARS))
    project.train("training.max_steps=1")
    assert project.metrics("eval_x_tokens")[-1]["eval_x_tokens"] == len(reference.encode("mi 1999"))
    assert ids(AutoTokenizer.from_pretrained("out"), YEARS) == reference.encode(YEARS)


@pytest.mark.parametrize("command", [["trim"], ["extend", "--new-tokens=3"]])
def test_symbols_survive_an_edit_of_the_vocabulary(project, command):
    reference = sentencepiece_folder(Path("sp"), "llama", byte_fallback=False, user_defined_symbols=SYMBOLS, **PLAIN)
    project.source("x", ["ααβ ββα kalo"] * 50)
    tool("tokenizer", *command, project.path, "tokenizer=sp", "--output=edited")
    edited = load_tokenizer("edited")
    [encoded] = Encoder(edited)(["2024\n<sep>7"])
    assert edited.convert_ids_to_tokens(encoded) == reference.encode("2024\n<sep>7", out_type=str)


def test_symbols_that_llamas_class_has_saved_as_special_tokens_are_text(project):
    sentencepiece_folder(Path("sp"), "llama", byte_fallback=False, user_defined_symbols=SYMBOLS, **PLAIN)
    (stock := AutoTokenizer.from_pretrained("sp")).save_pretrained("saved")
    project.source("x", YEARS)
    assert rows(project, "tokenizer=saved") == prepare(project, "tokenizer=saved") == as_set(ids(stock, YEARS))


def test_a_character_that_is_the_pad_token_is_text(project, tokenizer_folder):
    (stock := AutoTokenizer.from_pretrained(tokenizer_folder, pad_token="!")).save_pretrained("padded")
    project.source("x", ["kalo! mi!"])
    assert rows(project, "tokenizer=padded") == as_set(ids(stock, ["kalo! mi!"]))


def test_a_slow_tokenizer_gives_its_added_words():
    (stock := ByT5Tokenizer()).add_tokens(["kalo"])
    word, spelt_out = Encoder(stock)(["kalo", "</s>"])
    assert word.tolist() == ids(stock, "kalo")
    assert stock.eos_token_id not in spelt_out


def test_ids_that_an_earlier_release_has_cached_are_not_used(project, tokenizer):
    project.source("x", texts := ["cached 1", "cached 2"])
    counted = project.resolve().plan.sources[0].training.counted
    shutil.rmtree(cache_folder() / "tokens")
    project.resolve("data.sources.x.max_documents=1")
    [other_ids] = (entry for entry in (cache_folder() / "tokens").iterdir() if entry.is_dir())
    cached("tokens", [counted.digest, counted.tokenizer, False], other_ids.rename, Path.stat)  # that release's key
    assert rows(project) == as_set(ids(tokenizer, texts))


def test_a_token_folder_that_llamas_class_made_opens_unless_it_cuts_text_otherwise(project, refusal):
    project.source("x", YEARS)
    for name, squeeze in (("alike", False), ("unlike", True)):
        sentencepiece_folder(Path(name), "llama", remove_extra_whitespaces=squeeze, **PLAIN)
        AutoTokenizer.from_pretrained(name).save_pretrained(f"{name} by class")
        tool("prepare", project.path, f"tokenizer={name} by class", f"--output={name} data", "corpus.jobs.tasks=1")
    assert tool("preview", "alike data/run.yaml", "tokenizer=alike") == tool("preview", "alike data/run.yaml")
    assert "tokenize the text again" in refusal(tool, "preview", "unlike data/run.yaml", "tokenizer=unlike")


def letters(folder, alphabet, unknown=None, normalizer=None):
    """A tokenizer that has a token for each of these characters, and no other."""
    vocabulary = {piece: index for index, piece in enumerate([EOS, "<unk>", *alphabet])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token=unknown))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.Split(" ", "isolated")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, unk_token=unknown).save_pretrained(folder)


@pytest.mark.parametrize("overrides", [[], ["data.max_cached_bytes=100"]])
def test_a_source_whose_text_would_vanish_is_refused_by_name(project, refusal, overrides):
    letters("letters", "kalomi<sep> \n")
    project.source("fine", ["kalo mi"] * 40)
    project.source("x", YEARS)
    message = refusal(project.train, "tokenizer=letters", *overrides)
    assert "drops" in message and "data.sources.x, such as" in message and "'2'" in message
    assert not project.output.exists()


def test_prepare_refuses_it_before_it_samples_and_then_takes_another_tokenizer(project, refusal, tokenizer):
    letters("letters", "kalomi<sep> \n0123456789", normalizer=normalizers.Replace("2", ""))
    project.source("x", YEARS)
    assert "data.sources.x, such as '2'" in refusal(prepare, project, "tokenizer=letters")
    assert not any(Path("data", name).exists() for name in ("sample", "tokens", "unfinished"))
    assert prepare(project) == as_set(ids(tokenizer, YEARS))


def test_a_source_that_joins_a_run_is_checked_too(project, refusal):
    letters("letters", "kalomi<sep> \n")
    project.source("fine", ["kalo mi"] * 40)
    project.train("tokenizer=letters", "training.max_steps=1")
    project.source("x", YEARS)
    assert "data.sources.x, such as" in refusal(project.train, "tokenizer=letters")


def test_a_source_whose_script_is_unknown_is_refused(project, refusal):
    letters("letters", "kalomi ", "<unk>")
    project.source("x", ["kalo жжжжж"] * 40)
    assert "unknown token for 50% of the characters" in refusal(tool, "preview", project.path, "tokenizer=letters")


def test_a_run_of_an_earlier_release_is_told_which_symbols_it_has_lacked(project, capsys):
    letters("letters", "kalomi !")
    AutoTokenizer.from_pretrained("letters", pad_token="!").save_pretrained("letters")
    project.source("x", ["kalo mi!"] * 40)
    project.train("tokenizer=letters", "training.max_steps=1")
    assert "earlier release" not in capsys.readouterr().err
    (project.output / "run_id.json").unlink()
    project.train("tokenizer=letters", "training.max_steps=2")
    assert "began this run without '!'" in capsys.readouterr().err


@pytest.mark.parametrize(("unknown", "words"), [(None, "drops characters"), ("<unk>", "unknown token for characters")])
def test_a_rare_loss_and_unknown_characters_are_named(project, capsys, unknown, words):
    letters("letters", "kalomi ", unknown)
    project.source("x", ["kalo mi"] * 40 + ["kalo ж"])
    project.preview(1, "tokenizer=letters")
    assert f"{words} of x, such as 'ж'" in capsys.readouterr().err


@pytest.mark.parametrize("command", [rows, prepare])
def test_ids_other_than_those_of_sentencepiece_are_refused(project, refusal, command):
    reference = sentencepiece_folder(Path("sp"), "llama", model_type="unigram", **PLAIN)
    proto = ModelProto.FromString(reference.serialized_model_proto())
    proto.pieces[max(reference.encode("kalo mi"), key=lambda i: len(reference.id_to_piece(i)))].type = 5  # unused
    project.file("sp/tokenizer.model", proto.SerializeToString())
    project.source("x", ["kalo mi"])
    assert "where sentencepiece gives" in refusal(command, project, "tokenizer=sp")


def test_ids_other_than_the_stock_ones_are_refused_but_a_typed_control_token_is_no_fault(project, refusal, tokenizer):
    texts = [f"{text} {EOS}" for text in documents("train", 20)]
    project.source("x", texts)
    assert {tokenizer.decode(each) for each in rows(project)} == set(texts)
    piece = next(each for each in tokenizer.tokenize(texts[0]) if len(each) > 1 and each.startswith("Ġ"))
    AutoTokenizer.from_pretrained(project.config["tokenizer"], pad_token=piece).save_pretrained("odd")
    assert "where transformers gives" in refusal(rows, project, "tokenizer=odd")
