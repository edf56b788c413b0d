"""The recipe "add a language" in short: what a chat model learns of Khmer, and what it forgets.

Every model is exported, and scored by stock transformers. The chats in chats.jsonl and the prompts here are
model-written. The chats that are replayed are the base's own replies, so that no data set has to be downloaded.
"""

import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.corpus import SMOLLM2, corpus_parser, read_texts, sources
from open_llama.console import table

RECIPE = Path(__file__).parents[1] / "recipes" / "configs" / "add_language.yaml"
LENGTH, END_OF_TEXT, HELD_OUT = 256, "<|endoftext|>", 16
ASKS = (
    *("Tell me about {}.", "Write a short story about {}.", "What should a beginner know about {}?"),
    *("Give me three tips on {}.", "Write an email to a friend about {}.", "What is the history of {}?"),
)
TOPICS = "gardening chess volcanoes jazz sailing coffee bees football painting trains sleep maps deserts film tea ice"
Scored = list[tuple[str, str]]  # what a text follows, and the text


def python(*arguments: Any) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)


def prompt(tokenizer: Any, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def write_own_chats(name: str, path: Path) -> None:
    """Sample the model's replies. One that has not ended in time is cut after its last whole sentence."""
    tokenizer, model = AutoTokenizer.from_pretrained(name, padding_side="left"), load(name)
    questions = [ask.format(topic) for ask, topic in itertools.product(ASKS, TOPICS.split())]
    random.Random(0).shuffle(questions)
    inputs = tokenizer([prompt(tokenizer, each) for each in questions], padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = model.generate(**inputs, max_new_tokens=120, do_sample=True, temperature=0.7)[
        :, inputs["input_ids"].shape[1] :
    ]
    with path.open("w", encoding="utf-8") as file:
        for question, text in zip(questions, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True):
            turns = {"user": question, "assistant": text[: text.rfind(".") + 1] or text}
            print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns.items()]}), file=file)


def load(name: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def bits_per_byte(model: Any, tokenizer: Any, texts: Scored) -> float:
    nll = 0.0
    for before, text in texts:
        context, tokens = (tokenizer(each, add_special_tokens=False)["input_ids"] for each in (before, text))
        logits = model(torch.tensor([context + tokens[:-1]])).logits[0, len(context) - 1 :]
        nll += torch.nn.functional.cross_entropy(logits, torch.tensor(tokens), reduction="sum").item()
    return nll / math.log(2) / sum(len(text.encode()) for _, text in texts)


def scored_texts(args: Any, own_chats: list[str]) -> dict[str, Scored]:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    written = map(json.loads, Path(__file__).with_name("chats.jsonl").read_text(encoding="utf-8").splitlines())
    own = ([turn["content"] for turn in json.loads(line)["messages"]] for line in own_chats)
    prose = [
        " ".join(each.partition("\t--")[0].split()) for each in args.prose.read_text(encoding="utf-8").split("\n%\n")
    ]
    return {
        "Khmer": [(END_OF_TEXT, text[:200]) for text in read_texts([args.corpus / "km" / "validation.jsonl.zst"])[:16]],
        "chat replies": [
            (prompt(tokenizer, each["question"]), each["reply"] + tokenizer.eos_token) for each in written
        ],
        "the base's own replies": [(prompt(tokenizer, question), reply) for question, reply in own],
        "English prose": [(END_OF_TEXT, text) for text in prose if len(text) > 250][:30],
    }


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.set_defaults(model=f"{SMOLLM2}-Instruct")
    parser.add_argument("overrides", nargs="*", help="of the recipe, for both runs")
    parser.add_argument("--steps", type=int, default=80, help=f"of 4 rows of {LENGTH} tokens")
    prose = Path("/usr/share/games/fortunes/literature")
    parser.add_argument(
        "--prose", type=Path, default=prose, help="texts between lines of %% (default: from fortunes-min)"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work here, and go on with what is there already")
    args = parser.parse_intermixed_args()
    if not args.prose.exists():
        raise SystemExit(f"there is no {args.prose}; install Debian's fortunes-min, or give --prose")
    with tempfile.TemporaryDirectory() as name:
        (folder := args.keep or Path(name)).mkdir(exist_ok=True)
        if not (folder / "own.jsonl").exists():
            write_own_chats(args.model, folder / "own.jsonl")
        chats = (folder / "own.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
        (folder / "replayed.jsonl").write_text("".join(chats[HELD_OUT:]), encoding="utf-8")
        text = {key: sources(args.corpus)[key] | {"weight": weight} for key, weight in (("km", 6), ("en", 1))}
        chat = {"chat": {"files": str(folder / "replayed.jsonl"), "text_field": "messages", "weight": 1}}
        short = [RECIPE, f"model={args.model}", f"data.sources={json.dumps(text | chat)}", f"data.seq_length={LENGTH}"]
        short += [
            "data.global_batch_size=4",
            f"training.max_steps={args.steps}",
            f"lora.rows_only_steps={args.steps // 10}",
        ]
        short += args.overrides

        def tool(output: str, *arguments: Any) -> None:
            if not (folder / output).exists():
                python("-m", "data_tools", *arguments, "--output", folder / output)

        for output, options in {"extended": ["--portable"], "whole words": []}.items():
            tool(output, "tokenizer", "extend", *short, "--languages=km", "--new-tokens=1000", *options)
        text["en"]["weight"] = 2
        runs = {
            "recipe": [f"model={folder / 'extended'}"],
            "recipe without --portable": [f"model={folder / 'whole words'}"],
            "plain LoRA": ["lora.rows_only_steps=0", f"data.sources={json.dumps(text)}"],
        }
        for label, overrides in runs.items():
            python("-m", "open_llama.pretrain", *short, *overrides, f"training.output_dir={folder / 'runs' / label}")
            tool(label, "export", folder / "runs" / label, *["--gguf"] * (label == "recipe"))
        tool("merge", "merge", folder / "recipe", args.model, "--weights", 0.7, 0.3)
        texts, scores = scored_texts(args, chats[:HELD_OUT]), {}
        for label in ("base", "plain LoRA", "recipe", "merge", "recipe without --portable"):
            place = args.model if label == "base" else folder / label
            model, tokenizer = load(place), AutoTokenizer.from_pretrained(place)
            scores[label] = [bits_per_byte(model, tokenizer, each) for each in texts.values()]
            scores[label].append(sum(len(tokenizer.tokenize(text)) for _, text in texts["Khmer"]))
    rows = [
        (label, *(f"{score:.4g} ({score / base - 1:+.1%})" for score, base in zip(each, scores["base"], strict=True)))
        for label, each in scores.items()
    ]
    print(table(("bits per byte", *texts, "tokens of the Khmer"), rows))


if __name__ == "__main__":
    main()
