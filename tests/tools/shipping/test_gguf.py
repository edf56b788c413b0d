"""The real llama.cpp opens what `export --gguf` writes, and gives the ids and the logits of transformers."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from sentencepiece import SentencePieceProcessor
from transformers import AddedToken, AutoTokenizer

from tests.support import documents, ids, mostly_slow, tool
from tests.support.bases import khmer, prose, save_base
from tests.support.corpora import sentencepiece_folder
from tests.support.families import FAMILIES, chat_tokenizer, logits, save_family, stock
from tests.support.llama_cpp import program, served

HARD = "It's 12345 o'clock, DON'T!\n\n\n    indented\tx  y\r\n हिन्दी क्\u200dष ខ្មែរ\u200bកា 語。😀 ? <|im_end|>z "


def texts():
    draw = random.Random(0)
    return [
        HARD,
        *prose("unseen", 9),
        *khmer("unseen", 9),
        *("x" + "".join(draw.choices(HARD, k=40)) for _ in range(40)),
    ]


def assert_same_ids(ask, tokenizer, with_bos=True):
    spaces_after_controls = "▁" in tokenizer.tokenize("the")[0]  # as llama.cpp reads Llama 2's kind
    for text in texts():
        text = text.replace("<|im_end|>", "") if spaces_after_controls else text
        expected = tokenizer(text, add_special_tokens=with_bos)["input_ids"]
        assert ask("tokenize", content=text, add_special=True)["tokens"] == expected, text


def assert_same_logits(ask, model, tokens, tolerance):
    reply = ask("completion", prompt=tokens, n_predict=1, n_probs=20, temperature=0, grammar='root ::= "a"')
    best = reply["completion_probabilities"][0]["top_logprobs"]
    expected = logits(model, tokens)[-1].log_softmax(0)[[each["id"] for each in best]]
    torch.testing.assert_close(torch.tensor([each["logprob"] for each in best]), expected, atol=tolerance, rtol=0)


def tokenized(file, text):
    command = [program("llama-tokenize"), "-m", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def extend(project, *arguments):
    return tool(
        "tokenizer", "extend", project.path, "--languages=km", "--new-tokens=25", "--output=extended", *arguments
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_extended_portably_has_its_ids_logits_and_chat_settings(bilingual, family):
    old, _ = save_family(family)
    extend(bilingual, "--portable")
    tool("export", "extended", "--output=plain", "--gguf")
    tokenizer, model = stock("plain")
    for text in (*prose("unseen", 9), "a\n\n    b 12345.\n"):
        assert ids(tokenizer, text) == ids(old, text)
    assert len(ids(tokenizer, khmer("unseen", 1)[0])) < 0.6 * len(ids(old, khmer("unseen", 1)[0]))
    with served("plain/model.gguf") as ask:
        assert_same_ids(ask, tokenizer)
        assert_same_logits(ask, model, tokenizer(" ".join(khmer("unseen", 3)))["input_ids"][:60], 0.02)
        messages = [{"role": "user", "content": "the"}]
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert expected.endswith(ask("apply-template", messages=messages)["prompt"])
        assert ask("props")["default_generation_settings"]["params"]["temperature"] == pytest.approx(0.6)
    assert gguf.GGUFReader("plain/model.gguf").fields["general.license.name"].contents() == "tiny-licence"


@pytest.mark.parametrize(
    "rope", mostly_slow([{"rope_type": "yarn", "original_max_position_embeddings": 128}, {"rope_type": "linear"}], 0)
)
def test_scaled_positions_in_8_bits(project, rope):
    tokenizer, model = save_family("qwen 3", rope_parameters={"rope_theta": 100.0, "factor": 4.0, **rope})
    tool("export", "base", "--output=plain", "--gguf=q8_0")
    assert {each.tensor_type.name for each in gguf.GGUFReader("plain/model.gguf").tensors} == {"Q8_0", "F32"}
    with served("plain/model.gguf") as ask:
        assert_same_logits(ask, model, ids(tokenizer, " ".join(prose("unseen", 9)))[:200], 0.1)


PROPORTIONAL = {"rope_type": "proportional", "factor": 4.0, "partial_rotary_factor": 0.5, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 100.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (
            "gemma 4",
            {
                "rope_parameters": {
                    "full_attention": PROPORTIONAL,
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
                }
            },
        ),
        ("gemma 3 text", {"layer_types": ["full_attention"] * 2}),
        ("gemma 3 text", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 256}),
        ("qwen 3.5", {"rope_parameters": YARN | {"mrope_section": [2, 1, 1]}}),
    ],
)
def test_unusual_settings_keep_their_logits(project, family, fields):
    tokenizer, model = save_family(family, **fields)
    tool("export", "base", "--output=plain", "--gguf")
    with served("plain/model.gguf") as ask:
        assert_same_logits(ask, model, ids(tokenizer, " ".join(prose("unseen", 9)))[:100], 0.03)


@pytest.mark.parametrize(("model_type", "by_language"), [("llama", True), ("qwen2", False)])
def test_a_run_from_scratch_with_a_trained_tokenizer_ships(project, model_type, by_language):
    """A model whose documents began with a language token has never seen BOS, and gets none."""
    project.source("x", [*documents("x", 200), *khmer("x", 50), *[HARD] * 9])
    project.config["tokenizer"] = {"train": {"vocab_size": 500}}
    project.config["model"]["config"] |= {"model_type": model_type, "num_key_value_heads": 2}
    project.data["language_tokens"] = by_language
    project.train("training.max_steps=20")
    tool("export", "out", "--output=plain", "--gguf", "q8_0")
    tokenizer, model = stock("plain")
    assert len(tokenizer) == 500 + by_language
    assert tokenized("plain/model.gguf", HARD) == [tokenizer.bos_token_id] * (not by_language) + ids(tokenizer, HARD)
    with served("plain/model.gguf") as ask:
        assert_same_ids(ask, tokenizer, with_bos=not by_language)
        assert_same_logits(ask, model, ids(tokenizer, "<|lang:x|>x 7 kalo"), 0.1)


def test_an_extension_that_llama_cpp_would_misread_is_refused_and_the_remedy_says_its_cost(bilingual, refusal):
    save_family("llama 3", tokenizer=chat_tokenizer("smollm"))
    free = int(extend(bilingual).splitlines()[1].split()[3].replace(",", ""))
    assert "extend the base again with --portable" in refusal(tool, "export", "extended", "--output=plain", "--gguf")
    assert not Path("plain").exists()
    row = extend(bilingual, "--portable", "--output=portable").splitlines()[1].split()
    count = sum(len(ids(stock("portable")[0], text)) for text in khmer("km validation", 10))
    assert count > free and [row[3], *row[-2:]] == [f"{count:,}", f"{free:,}", f"{count / free - 1:+.1%}"]
    tool("export", "portable", "--output=plain", "--gguf")
    with served("plain/model.gguf") as ask:
        assert_same_ids(ask, stock("plain")[0])


def test_qwen_3_gets_whole_words_unless_an_old_language_would_get_other_ids(bilingual):
    thai = ["กิน ดี ที่นี่ " * 3] * 50
    save_family("qwen 3", texts=[*prose("base", 200), *thai], tokenizer=None)
    extend(bilingual, "--portable")
    assert len(stock("extended")[0].backend_tokenizer.pre_tokenizer.pre_tokenize_str("ខ្មែរ")) == 1
    bilingual.source("th", thai, weight=1)
    extend(bilingual, "--portable", "--output=with thai")
    assert ids(stock("with thai")[0], thai[0]) == ids(stock("base")[0], thai[0])


def test_a_context_that_ends_at_the_sliding_window_is_named(project, capsys):
    save_family("mistral", sliding_window=64)
    tool("export", "base", "--output=plain", "--gguf")
    assert "context ends at 64 tokens" in capsys.readouterr().err


def test_what_llama_cpp_cannot_run_is_refused_by_name(bilingual, refusal):
    save_base("llama3")
    assert "--portable: llama.cpp gives other ids than the base's" in refusal(extend, bilingual, "--portable")
    save_base(folder="phi", model_type="phi")
    save_base("unigram", folder="unigram")
    save_family("llama 3", "gelu", hidden_act="gelu")
    save_family("mistral", "mistral")
    bilingual.source("km", ["ααββ αββ ααβ αα ββ αβ " * 9] * 9, weight=1)  # with several ways to make a token
    extend(bilingual, "model=mistral", "--new-tokens=8")
    cases = {"phi": "this one is phi", "unigram": "Unigram", "gelu": "hidden_act is gelu", "extended": "--portable"}
    for folder, message in cases.items():
        assert message in refusal(tool, "export", folder, "--output=plain", "--gguf")
    extend(bilingual, "model=mistral", "--new-tokens=8", "--portable", "--output=portable")
    tool("export", "portable", "--output=plain", "--gguf")
    with served("plain/model.gguf") as ask:
        for text in ("".join(random.Random(seed).choices("αβ ", k=20)).strip() for seed in range(50)):
            assert ask("tokenize", content=text)["tokens"] == ids(stock("plain")[0], text), text


@pytest.mark.parametrize(("flag", "special"), [("lstrip", True), ("rstrip", False), ("single_word", False)])
def test_an_added_token_whose_flags_a_file_cannot_say_is_refused(project, refusal, flag, special):
    tokenizer = chat_tokenizer("smollm")
    tokenizer.add_tokens([AddedToken("<x>", special=special, **{flag: True})])
    save_family("llama 3", tokenizer=tokenizer)
    said = refusal(tool, "export", "base", "--output=plain", "--gguf")
    assert f"its token '<x>' has {flag} set" in said and "--portable" not in said
    assert not Path("plain").exists()


def test_an_added_word_after_which_llama_cpp_would_put_a_space_is_refused(project, refusal):
    tokenizer = chat_tokenizer("llama2")
    tokenizer.add_tokens(["zxqv"])
    save_family("mistral", tokenizer=tokenizer)
    assert "a space after its added token 'zxqv'" in refusal(tool, "export", "base", "--output=plain", "--gguf")


def test_the_name_of_the_output_does_not_change_the_ids(project):
    tokenizer, _ = save_family("mistral", tokenizer=chat_tokenizer("smollm"))
    tool("export", "base", "--output=Phi-3 distilled", "--gguf")
    text = "a<|im_end|>  the"
    assert tokenized("Phi-3 distilled/model.gguf", text) == tokenizer(text)["input_ids"]


def test_a_lone_sentencepiece_model_ships_with_its_own_ids_or_is_refused(project, refusal):
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "hard_vocab_limit": False}
    cases = {"digits": {}, "word": {"user_defined_symbols": ["<sep>"]}, "squeezed": {"remove_extra_whitespaces": True}}
    for name, changes in cases.items():
        sentencepiece_folder(Path(name), "llama", **options | {"user_defined_symbols": [*"0123456789\n"]} | changes)
        save_family("mistral", "model", tokenizer=AutoTokenizer.from_pretrained(name))
        for file in ("config.json", "model.safetensors"):
            shutil.move(f"model/{file}", name)
    tool("export", "digits", "--output=plain", "--gguf")
    text, reference = " kalo 2024\n mi  7x", SentencePieceProcessor("digits/tokenizer.model")
    assert tokenized("plain/model.gguf", text) == reference.encode(text)
    assert "its symbol '<sep>'" in refusal(tool, "export", "word", "--output=other", "--gguf")
    assert "prepares text in another way" in refusal(tool, "export", "squeezed", "--output=other", "--gguf")
