"""Tokenizers, token folders and dataset cards as other tools make them, and reading batches on any layout."""

import itertools
import json
import os
from pathlib import Path

import sentencepiece
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from open_llama.data.cursor import Cursor
from tests.support import EOS, documents

C4_CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/c4-train.*.json.gz}
  - {split: validation, path: en/c4-validation.*.json.gz}
- config_name: 'no'
  data_files:
  - {split: train, path: multilingual/c4-no.*.json.gz}
  - {split: validation, path: multilingual/c4-no-validation.*.json.gz}
---
"""


def datatrove(folder, tokenizer_folder, *files, **options):
    options = {"eos_token": EOS, "shuffle_documents": False, "seed": 0} | options
    for rank, texts in enumerate(files):
        step = DocumentTokenizer(os.path.abspath(folder), str(Path(tokenizer_folder, "tokenizer.json")), **options)
        step.run((Document(text, str(number)) for number, text in enumerate(texts)), rank)
    return str(folder)


def with_template(tokenizer_folder, template, unused=0):
    """With a BOS of its own. `unused` entries come before it, so its ids can need four bytes."""
    spec = json.loads((tokenizer_folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    spec["model"]["vocab"] = {piece: index + unused * (index > 99) for piece, index in vocab.items()}
    spec["model"]["vocab"] |= {f"unused{number}": 100 + number for number in range(unused)}
    backend = Tokenizer.from_str(json.dumps(spec))
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[(token, backend.token_to_id(token)) for token in ("<s>", EOS)]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=EOS).save_pretrained("templated")
    return AutoTokenizer.from_pretrained("templated")


def sentencepiece_folder(folder, kind, **changes):
    """A `.model` file and no `tokenizer.json`, as mT5 and Open-Llama are published."""
    file, tokenizer_class, options = {
        "mt5": (
            "spiece.model",
            "T5Tokenizer",
            {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 100},
        ),
        "llama": ("tokenizer.model", "LlamaTokenizer", {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400}),
    }[kind]
    folder.mkdir()
    with (folder / file).open("wb") as writer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(documents("sp", 300)),
            model_writer=writer,
            character_coverage=1,
            minloglevel=2,
            **options | changes,
        )
    settings = {"tokenizer_class": tokenizer_class, **({"extra_ids": 0} if kind == "mt5" else {})}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / file))


def read_batches(batches, cursor, steps, ranks=1, workers=1):
    """The global batches, and the cursor after them."""
    cursor, rows = Cursor(cursor.step, dict(cursor.positions)), {}
    streams = [
        batches.parts(cursor, rank, ranks, worker, workers) for rank in range(ranks) for worker in range(workers)
    ]
    for part in [part for stream in streams for part in itertools.islice(stream, steps)]:
        for slot, source, row in part.rows:
            assert (part.step, slot) not in rows
            rows[part.step, slot] = source, [column.tolist() for column in row]
        cursor.positions |= part.positions
    return rows, Cursor(cursor.step + steps, cursor.positions)


def word_order_task(project, lang="en", count=40):
    """Minimal pairs, with the right choice first in every other one."""
    pairs = [[text, " ".join(text.split()[::-1])] for text in documents(lang, 1000 + count, words=(2, 4))[1000:]]
    items = [{"choices": pair[::-1] if n % 2 else pair, "answer": n % 2} for n, pair in enumerate(pairs)]
    return {"files": project.file(f"{lang}-pairs.jsonl", "\n".join(map(json.dumps, items)).encode()), "lang": lang}
