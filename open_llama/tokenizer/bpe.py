"""Training a byte-level BPE tokenizer that transformers and llama.cpp both cut text with as it was trained."""

import itertools
import json
import logging
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from open_llama.tokenizer.run_tokenizer import loaded_by_stock_code

logger = logging.getLogger(__name__)

# Qwen 3.5's pattern, which llama.cpp knows as `qwen35`. Combining marks (\p{M}) stay with their letters, where GPT-2's
# pattern would cut Hindi or Khmer at every vowel sign.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_LEARNT_WORD = 256  # bytes. The trainer's time grows with the square of a word's length.
_SPARE_MERGES = 64  # two merges can make the same token
_BOS, _EOS = "<s>", "</s>"


def train_tokenizer(
    texts: Mapping[str, Iterable[str]],
    vocab_size: int,
    pattern: str = WORDS,
    model_type: str | None = None,
    parallel: Mapping[str, Iterable[str]] | None = None,
) -> Any:
    """Train a byte-level BPE on the texts of each language. It has no normaliser, so any text survives a round trip.

    With `parallel` text, each merge is the best one of the language in which that text has the most tokens so far
    (parity-aware BPE, arXiv:2508.04796).

    If transformers gives every model of `model_type` its own pattern and normaliser, those are used.
    """
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    if model_type:
        _take_imposed_steps(backend, model_type)
    steps = backend.pre_tokenizer
    backend = Tokenizer.from_str(backend.to_str())  # or `steps` would change with it
    backend.pre_tokenizer = pre_tokenizers.Sequence([steps, pre_tokenizers.FixedLength(_LONGEST_LEARNT_WORD)])
    if parallel:
        _train_for_parity(backend, texts, parallel, vocab_size)
    else:
        _train(backend, itertools.chain.from_iterable(texts.values()), vocab_size)
    backend.pre_tokenizer = steps
    return _with_bos(backend)


def _train(backend: Tokenizer, texts: Iterable[str], vocab_size: int) -> None:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_BOS, _EOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)


def _train_for_parity(
    backend: Tokenizer, texts: Mapping[str, Iterable[str]], parallel: Mapping[str, Iterable[str]], vocab_size: int
) -> None:
    """This trainer takes no control tokens and no alphabet, so only its merges are used."""
    learner = Tokenizer.from_str(backend.to_str())
    _train(backend, [], 0)
    vocabulary, merges = backend.get_vocab(), []
    wanted = vocab_size - len(vocabulary)
    trainer = trainers.ParityBpeTrainer(num_merges=wanted + _SPARE_MERGES, show_progress=False)
    trainer.train_from_iterator(learner, [iter(texts[key]) for key in texts], [iter(parallel[key]) for key in texts])
    for left, right in json.loads(learner.to_str())["model"]["merges"]:
        if len(vocabulary) < vocab_size:
            vocabulary.setdefault(left + right, len(vocabulary))
            merges.append((left, right))
    backend.model = models.BPE(vocabulary, merges)


def _with_bos(backend: Tokenizer) -> Any:
    from transformers import PreTrainedTokenizerFast

    backend.post_processor = processors.TemplateProcessing(
        single=f"{_BOS} $A", special_tokens=[(_BOS, backend.token_to_id(_BOS))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"bos_token": _BOS, "eos_token": _EOS},
        **{"unk_token": None, "pad_token": None},  # or a model's own class would add tokens for them
        model_input_names=["input_ids", "attention_mask"],
    )


def _take_imposed_steps(backend: Tokenizer, model_type: str) -> None:
    """Give the untrained tokenizer the steps with which transformers would load it for this type of model."""
    trial = Tokenizer.from_str(backend.to_str())
    _train(trial, [], 0)
    with tempfile.TemporaryDirectory() as folder:
        (own := _with_bos(trial)).save_pretrained(folder)
        loaded = loaded_by_stock_code(folder, model_type, trust_remote_code=False)
    if type(loaded) is not type(own) and isinstance(loaded.backend_tokenizer.decoder, decoders.ByteLevel):
        backend.normalizer = loaded.backend_tokenizer.normalizer
        backend.pre_tokenizer = loaded.backend_tokenizer.pre_tokenizer
        logger.warning(
            "transformers loads the tokenizer of every %s model as %s, so it is trained with that class's rules. "
            "Those may cut words at combining marks; model types such as llama and qwen3 keep our own",
            *(model_type, type(loaded).__name__),
        )
