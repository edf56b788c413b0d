"""Whether llama.cpp gives our ids for every validation document, and our greedy text.

Its programs must be on the PATH.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.corpus import SMOLLM2, corpus_parser, read_texts, sources
from open_llama.console import table

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
QUESTIONS = ("What is the capital of France?", "Write a haiku about rain.", "Name three fruits.")
NEW_TOKENS = 32


def output_of(*command: Any, text: str = "") -> str:
    done = subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode(errors="replace")[-3000:])
    return done.stdout.decode(errors="replace")


def same_ids(folder: Path, texts: list[str]) -> int:
    """Return how many texts get our ids. They go through one call, with a control token after each."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    command = ("llama-tokenize", "-m", folder / "model.gguf", "--stdin", "--ids", "--no-bos", "--no-escape")
    found: list[list[int]] = [[]]
    for index in json.loads(output_of(*command, text="".join(text + tokenizer.eos_token for text in texts))):
        found.append([]) if index == tokenizer.eos_token_id else found[-1].append(index)
    ours = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return sum(one == other for one, other in zip(ours, found[:-1], strict=True))


def greedy_departures(folder: Path, prompts: list[str]) -> list[float]:
    """Return, for each prompt whose text differs, the smallest lead of our token over the next best until then."""
    tokenizer, margins = AutoTokenizer.from_pretrained(folder), []
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    command = ("llama-completion", "-m", folder / "model.gguf", "-n", NEW_TOKENS, "--temp", 0, "-no-cnv", "--offline")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 512, "--no-display-prompt", "--no-escape")
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        ours = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        new = ours.sequences[0, inputs["input_ids"].shape[1] :]
        texts = [tokenizer.decode(new[: end + 1], skip_special_tokens=True).strip() for end in range(len(new))]
        theirs = output_of(*command, *exact, "-p", prompt).replace("[end of text]", "").strip()
        if theirs != texts[-1]:
            step = next((n for n, text in enumerate(texts) if not theirs.startswith(text.rstrip("\ufffd"))), len(new))
            margins.append(float(torch.cat(ours.logits[: step + 1]).topk(2).values.diff().abs().min()))
    return margins


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.set_defaults(model=f"{SMOLLM2}-Instruct")
    parser.add_argument("--also", type=Path, nargs="*", default=[], metavar="DIR", help="exports with a model.gguf")
    args = parser.parse_args()
    validation = {name: read_texts([args.corpus / name / "validation.jsonl.zst"]) for name in sources(args.corpus)}
    texts, lines = [text for each in validation.values() for text in each], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = {"sources": sources(args.corpus), "seq_length": 128, "global_batch_size": 8}
        config = {"model": {"config": TINY}, "tokenizer": {"train": {"vocab_size": 8192}}, "data": data}
        (run := folder / "run.yaml").write_text(
            json.dumps(config | {"training": {"max_steps": 100, "output_dir": f"{name}/run"}})
        )
        tool = (sys.executable, "-m", "data_tools")
        output_of(sys.executable, "-m", "open_llama.pretrain", run)
        extend = (
            "tokenizer",
            "extend",
            run,
            f"model={args.model}",
            "tokenizer=null",
            "--portable",
            "--new-tokens=1500",
        )
        print(output_of(*tool, *extend, "--languages", "hi", "km", "--output", folder / "extension"))
        for source, target in (("run", "trained"), ("extension", "extended")):
            output_of(*tool, "export", folder / source, "--output", folder / target, "--gguf")
        for export in (folder / "trained", folder / "extended", *args.also):
            tokenizer = AutoTokenizer.from_pretrained(export)
            prompts = [validation[language][0][:30] for language in ("en", "fr", "hi", "km", "ja")]
            for question in QUESTIONS if tokenizer.chat_template else ():
                messages = [{"role": "user", "content": question}]
                prompts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
            margins = greedy_departures(export, prompts)
            same = f"{same_ids(export, texts):,} of {len(texts):,}", f"{len(prompts) - len(margins)} of {len(prompts)}"
            lines.append((export.name, *same, ", ".join(f"{each:.4f}" for each in margins)))
    header = "model", "documents with our ids", "prompts with our greedy text", "closest call before they part"
    print(table(header, lines))


if __name__ == "__main__":
    main()
