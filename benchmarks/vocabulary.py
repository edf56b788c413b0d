"""Extending SmolLM2's tokenizer for Khmer and trimming XLM-R's to three languages, judged by stock `AutoTokenizer`."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.corpus import corpus_parser, read_texts, sources
from data_tools.__main__ import main as open_llama

XLM_R = "FacebookAI/xlm-roberta-base"
KEPT = ("en", "fr", "km")


def encoded(name: str, texts: list[str]) -> list[list[int]]:
    return AutoTokenizer.from_pretrained(name)(texts, add_special_tokens=False, verbose=False)["input_ids"]


def token_ratio(new: str, old: str, texts: list[str]) -> float:
    return sum(map(len, encoded(new, texts))) / sum(map(len, encoded(old, texts)))


def judge_extension(new: str, old: str, corpus: Path) -> None:
    english, everything = (read_texts(corpus.glob(f"{folder}/*.jsonl.zst")) for folder in ("en", "*"))
    tokenizer = AutoTokenizer.from_pretrained(new)
    same = sum(a == b for a, b in zip(encoded(new, english), encoded(old, english), strict=True))
    back = sum(tokenizer.decode(ids) == text for ids, text in zip(encoded(new, everything), everything, strict=True))
    ratio = token_ratio(new, old, read_texts([corpus / "km" / "validation.jsonl.zst"]))
    print(f"extended: validation Khmer takes {ratio:.3f} of the tokens")
    print(f"extended: {same:,} of {len(english):,} English documents keep their ids")
    print(f"extended: {back:,} of {len(everything):,} documents of all languages come back exactly")


def judge_trimming(new: str, old: str, corpus: Path) -> None:
    sizes = [len(AutoTokenizer.from_pretrained(name)) for name in (new, old)]
    held_out = {language: read_texts([corpus / language / "validation.jsonl.zst"]) for language in KEPT}
    more = ", ".join(f"{name} {token_ratio(new, old, texts) - 1:+.2%}" for name, texts in held_out.items())
    print(f"{old} trimmed: {sizes[0]:,} of {sizes[1]:,} entries; validation tokens {more}")


@torch.no_grad()
def judge_logits(new: str, old: str) -> None:
    tokenizer, vocabulary = AutoTokenizer.from_pretrained(new), AutoTokenizer.from_pretrained(old).get_vocab()
    former = torch.tensor([vocabulary[piece] for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))])
    tokens = tokenizer("Choose the cells that you want to format.", return_tensors="pt")["input_ids"]
    trimmed, whole = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (new, old))
    gap = (trimmed(tokens).logits - whole(former[tokens]).logits[..., former]).abs().max()
    print(f"{old} trimmed: the logits of kept tokens differ by at most {gap:.1e}")


def main() -> None:
    args = corpus_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "run.yaml")
        config.write_text(json.dumps({"data": {"sources": {name: sources(args.corpus)[name] for name in KEPT}}}))

        def made(output: str, tool: str, *arguments: str) -> str:
            with contextlib.redirect_stdout(sys.stderr):
                open_llama(["tokenizer", tool, str(config), *arguments, f"--output={folder}/{output}"])
            return f"{folder}/{output}"

        extended = made("extended", "extend", f"model={args.model}", "--languages=km", "--new-tokens=2000")
        judge_extension(extended, args.model, args.corpus)
        judge_trimming(made("used", "trim", f"model={XLM_R}"), XLM_R, args.corpus)
        judge_trimming(made("fifth", "trim", f"tokenizer={XLM_R}", "--vocab-size=50000"), XLM_R, args.corpus)
        trimmed = made("causal", "trim", f"model={args.model}")
        judge_trimming(trimmed, args.model, args.corpus)
        judge_logits(trimmed, args.model)


if __name__ == "__main__":
    main()
