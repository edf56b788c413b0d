"""Small models whose tokenizers are laid out like published ones, and model-written nonsense for them to read."""

import json
import random
from pathlib import Path

import sentencepiece
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.support import EOS, TINY_LLAMA

LLAMA_3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _texts(name, count, syllables, separators):
    lexicon = random.Random(0)
    words = ["".join(lexicon.choices(syllables, k=lexicon.randint(1, 3))) for _ in range(60)]
    draw = random.Random(name)
    return [
        "".join(word + draw.choice(separators) for word in draw.choices(words, k=draw.randint(5, 30))).strip()
        for _ in range(count)
    ]


def khmer(name, count):
    return _texts(name, count, ["កា", "ខ្មែ", "រី", "សុ", "ន", "បំ", "ទេ"], [" ", "\u200b", "។ "])


def prose(name, count):
    return _texts(name, count, ["the", "in", "or", "at", "pre", "st", "ly"], [" ", " ", ", ", " 12 ", " “"])


def byte_level(kind, texts):
    backend = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
    if kind == "llama3":
        split = pre_tokenizers.Split(Regex(LLAMA_3), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=360, initial_alphabet=alphabet))
    backend.add_special_tokens([EOS, "<|begin|>"])  # after the model's entries, and not among them
    special = [("<|begin|>", backend.token_to_id("<|begin|>"))]
    backend.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=special)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, bos_token="<|begin|>", chat_template="hi")


def from_sentencepiece(kind, texts, folder):
    file, name, options = {
        "unigram": ("spiece.model", "T5Tokenizer", {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}),
        "llama2": ("tokenizer.model", "LlamaTokenizer", {"model_type": "bpe", "byte_fallback": True}),
    }[kind]
    options |= {"vocab_size": 380, "hard_vocab_limit": False, "character_coverage": 1, "minloglevel": 2}
    with (folder / file).open("wb") as writer:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=writer, **options)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, "extra_ids": 0}))
    return AutoTokenizer.from_pretrained(folder)


def save_base(kind="gpt2", texts=None, folder="base", spare_rows=0, seed=0, model_type="llama", **fields):
    folder, texts = Path(folder), texts or prose("base", 200)
    folder.mkdir()
    tokenizer = from_sentencepiece(kind, texts, folder) if kind in ("llama2", "unigram") else byte_level(kind, texts)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    fields = {**TINY_LLAMA, "num_key_value_heads": 2, "initializer_range": 0.1, **ids, **fields}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer) + spare_rows, **fields)
    model = AutoModelForCausalLM.from_config(config)
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return load(folder)


def load(folder):
    return AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
