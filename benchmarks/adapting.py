"""What does adding a language gain and lose, in how much memory, and does llama.cpp run the result as we do?

The chats in chats.jsonl and the prompts here are model-written.
"""

import itertools
import json
import math
import os
import random
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

from benchmarks.harness import (
    END_OF_TEXT,
    ROOT,
    SMOLLM2,
    XLM_R,
    Bench,
    Line,
    Settings,
    command,
    decoder,
    encoded,
    memory,
    read_records,
    run_cases,
    write_records,
)

INSTRUCT = f"{SMOLLM2}-Instruct"
ASKS = (
    *("Tell me about {}.", "Write a short story about {}.", "What should a beginner know about {}?"),
    *("Give me three tips on {}.", "Write an email to a friend about {}.", "What is the history of {}?"),
)
TOPICS = "gardening chess volcanoes jazz sailing coffee bees football painting trains sleep maps deserts film tea ice"
QUESTIONS = ("What is the capital of France?", "Write a haiku about rain.", "Name three fruits.")
QWEN_3_SMALL = decoder(
    1024, 3072, 28, 16, model_type="qwen3", num_key_value_heads=8, head_dim=128, tie_word_embeddings=True
)
QWEN_2_7B = decoder(3584, 18944, 28, 28, num_key_value_heads=4)
T4_BYTES = 15_360 * 2**20


def load(name: str | Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def prompt(tokenizer: PreTrainedTokenizerFast, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def made(bench: Bench, output: str, name: str, *arguments: object) -> Path:
    """Return the folder that a command writes. One that is there already is kept."""
    if not (bench.folder / output).exists():
        print(command(name, *arguments, "--output", bench.folder / output))
    return bench.folder / output


def vocabulary(bench: Bench) -> Iterator[Line]:
    """Extending SmolLM2's tokenizer for Khmer, and trimming XLM-R's and SmolLM2's, judged by stock `AutoTokenizer`."""
    kept, base, xlm_r = ("en", "fr", "km"), bench.model(), bench.model(XLM_R)
    config = bench.config("run", data={"sources": bench.sources(*kept)})

    def token_ratio(new: PreTrainedTokenizerFast, old: PreTrainedTokenizerFast, language: str) -> float:
        texts = bench.texts(language, split="validation")
        return sum(map(len, encoded(new, texts))) / sum(map(len, encoded(old, texts)))

    extend = ("extend", config, f"model={base}", "--languages=km", f"--new-tokens={bench.size(2000, 20)}")
    new, old = AutoTokenizer.from_pretrained(made(bench, "extended", "tokenizer", *extend)), bench.tokenizer()
    english, everything = bench.texts("en", split=""), bench.texts(split="")
    same = sum(one == other for one, other in zip(encoded(new, english), encoded(old, english), strict=True))
    exact = sum(new.decode(ids) == text for ids, text in zip(encoded(new, everything), everything, strict=True))
    yield {
        "extended: part of the Khmer tokens": f"{token_ratio(new, old, 'km'):.3f}",
        "English documents that keep their ids": f"{same:,} of {len(english):,}",
        "documents that decode exactly": f"{exact:,} of {len(everything):,}",
    }
    for label, (name, *arguments) in {
        "XLM-R": (xlm_r, f"model={xlm_r}"),
        "XLM-R, to a size": (xlm_r, f"tokenizer={xlm_r}", f"--vocab-size={bench.size(50_000, 300)}"),
        "SmolLM2": (base, f"model={base}"),
    }.items():
        new, old = map(
            AutoTokenizer.from_pretrained, (made(bench, label, "tokenizer", "trim", config, *arguments), name)
        )
        more = {f"more tokens, {language}": f"{token_ratio(new, old, language) - 1:+.2%}" for language in kept}
        yield {"trimmed": label, "entries": f"{len(new):,} of {len(old):,}"} | more
    former = torch.tensor(old.convert_tokens_to_ids(new.convert_ids_to_tokens(range(len(new)))))
    ids = new("Choose the cells that you want to format.", return_tensors="pt")["input_ids"]
    gap = load(bench.folder / "SmolLM2")(ids).logits - load(base)(former[ids]).logits[..., former]
    yield {"trimmed": "SmolLM2", "largest difference of a kept token's logit": f"{gap.abs().max():.1e}"}


def own_chats(bench: Bench) -> Iterator[Settings]:
    """Sample the base's replies. One that has not ended in time is cut after its last whole sentence."""
    tokenizer = bench.tokenizer(INSTRUCT)
    questions = [ask.format(topic) for ask, topic in itertools.product(ASKS, TOPICS.split())]
    random.Random(0).shuffle(questions)
    inputs = tokenizer(
        [prompt(tokenizer, each) for each in questions], padding=True, padding_side="left", return_tensors="pt"
    )
    model = load(bench.model(INSTRUCT))
    torch.manual_seed(0)
    ids = model.generate(**inputs, max_new_tokens=bench.size(120, 8), do_sample=True, temperature=0.7)
    replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    for question, reply in zip(questions, replies, strict=True):
        turns = {"user": question, "assistant": reply[: reply.rfind(".") + 1] or reply}
        yield {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


@torch.no_grad()
def bits_per_byte(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, pairs: Sequence[tuple[str, str]]
) -> float:
    """Score the second text of each pair, after the first."""
    nll = 0.0
    for context, tokens in (encoded(tokenizer, pair) for pair in pairs):
        logits = model(torch.tensor([context + tokens[:-1]])).logits[0, len(context) - 1 :]
        nll += torch.nn.functional.cross_entropy(logits, torch.tensor(tokens, dtype=torch.long), reduction="sum").item()
    return nll / math.log(2) / sum(len(text.encode()) for _, text in pairs)


def add_language(bench: Bench) -> Iterator[Line]:
    """The recipe in short: what a chat model learns of Khmer, and what it forgets."""
    if not (bench.options.tiny or bench.options.prose.exists()):
        raise SystemExit(f"there is no {bench.options.prose}; install Debian's fortunes-min, or give --prose")
    folder, base, tokenizer, steps = bench.folder, bench.model(INSTRUCT), bench.tokenizer(INSTRUCT), bench.size(80, 10)
    if not (folder / "own.jsonl").exists():
        write_records(folder / "own.jsonl", list(own_chats(bench)))
    chats = read_records(folder / "own.jsonl")  # the base's own replies are replayed, so no data set is downloaded
    chat = {"files": write_records(folder / "replayed.jsonl", chats[16:]), "text_field": "messages", "weight": 1}

    def sources(english: int, **more: Settings) -> str:
        text = {name: {"files": bench.files(name), "weight": weight} for name, weight in (("km", 6), ("en", english))}
        return f"data.sources={json.dumps(text | more)}"

    short = [ROOT / "recipes/configs/add_language.yaml", f"model={base}", sources(1, chat=chat), "data.seq_length=256"]
    short += ["data.global_batch_size=4", f"training.max_steps={steps}"]
    extend = ("extend", *short, "--languages=km", f"--new-tokens={bench.size(1000, 10)}")
    models: dict[str, str | Path] = {"base": base}
    plain, faster = ["teacher=null", sources(2)], "training.learning_rate=4e-3"
    portable = f"model={made(bench, 'portable', 'tokenizer', *extend, '--portable')}"
    for label, overrides in {
        "the recipe": [portable],
        "at 4e-3": [portable, faster],
        "at 4e-3 without --portable": [f"model={made(bench, 'whole words', 'tokenizer', *extend)}", faster],
        "plain LoRA": [*plain, "training.optim=adamw_torch_fused"],
        "plain LoRA with Muon at 4e-3": [*plain, faster],
    }.items():
        command("pretrain", *short, *overrides, f"training.output_dir={folder / 'runs' / label}")
        models[label] = made(bench, label, "export", folder / "runs" / label, *["--gguf"] * (label == "the recipe"))
    models["the merge"] = made(bench, "merge", "merge", models["at 4e-3"], base, "--weights", 0.7, 0.3)

    passages = (
        bench.texts("en", split="validation")
        if bench.options.tiny
        else bench.options.prose.read_text("utf-8").split("\n%\n")
    )
    prose = [" ".join(each.partition("\t--")[0].split()) for each in passages]
    written = read_records(Path(__file__).with_name("chats.jsonl"))
    own = ([turn["content"] for turn in each["messages"]] for each in chats[:16])
    texts = {
        "Khmer": [(END_OF_TEXT, text[:200]) for text in bench.texts("km", split="validation")[:16]],
        "chat replies": [
            (prompt(tokenizer, each["question"]), each["reply"] + tokenizer.eos_token) for each in written
        ],
        "the base's own replies": [(prompt(tokenizer, question), reply) for question, reply in own if reply],
        "English prose": [(END_OF_TEXT, text) for text in prose if len(text) > 250][:30],
    }
    before: dict[str, float] = {}
    for label, place in models.items():
        model, tokenizer = load(place), AutoTokenizer.from_pretrained(place)
        scores = {name: bits_per_byte(model, tokenizer, pairs) for name, pairs in texts.items()}
        scores["tokens of the Khmer"] = sum(len(tokenizer.tokenize(text)) for _, text in texts["Khmer"])
        before = before or scores
        yield {"model": label} | {name: f"{each:.4g} ({each / before[name] - 1:+.1%})" for name, each in scores.items()}
    yield in_llama_cpp(bench, folder / "the recipe")


def in_llama_cpp(bench: Bench, export: Path) -> Line:
    """Return whether llama.cpp gives our ids for every validation document, and our greedy text."""
    if not shutil.which("llama-tokenize"):
        return {"not measured": "llama.cpp's programs are not on the PATH"}

    def output_of(program: str, *arguments: object, text: str = "") -> str:
        words = [program, "-m", f"{export}/model.gguf", "--no-escape", *map(str, arguments)]
        done = subprocess.run(words, input=text.encode(), capture_output=True)
        if done.returncode:
            raise SystemExit(done.stderr.decode(errors="replace")[-3000:])
        return done.stdout.decode(errors="replace")

    tokenizer, model, texts = AutoTokenizer.from_pretrained(export), load(export), bench.texts(split="validation")
    joined = "".join(text + tokenizer.eos_token for text in texts)  # so that one call is enough
    found: list[list[int]] = [[]]
    for index in json.loads(output_of("llama-tokenize", "--stdin", "--ids", "--no-bos", text=joined)):
        found.append([]) if index == tokenizer.eos_token_id else found[-1].append(index)
    same = sum(one == other for one, other in zip(encoded(tokenizer, texts), found[:-1], strict=True))

    prompts = [bench.texts(language, split="validation")[0][:30] for language in ("en", "fr", "hi", "km", "ja")]
    prompts += [prompt(tokenizer, question) for question in QUESTIONS if tokenizer.chat_template]
    length, margins = bench.size(32, 4), []
    exact = ("--temp", 0, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 512, "-no-cnv", "--offline")
    for text in prompts:
        inputs = tokenizer(text, return_tensors="pt")
        ours = model.generate(
            **inputs, max_new_tokens=length, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        new = ours.sequences[0, inputs["input_ids"].shape[1] :]
        starts = [tokenizer.decode(new[: end + 1], skip_special_tokens=True).strip() for end in range(len(new))]
        theirs = output_of("llama-completion", *exact, "--no-display-prompt", "-n", length, "-p", text)
        if (theirs := theirs.replace("[end of text]", "").strip()) != starts[-1]:
            step = next((n for n, each in enumerate(starts) if not theirs.startswith(each.rstrip("\ufffd"))), len(new))
            margins.append(float(torch.cat(ours.logits[: step + 1]).topk(2).values.diff().abs().min()))
    return {
        "in llama.cpp": export.name,
        "documents with our ids": f"{same:,} of {len(texts):,}",
        "prompts with our greedy text": f"{len(prompts) - len(margins)} of {len(prompts)}",
        "closest call before they part": ", ".join(f"{each:.4f}" for each in margins),
    }


def llama_cpp(bench: Bench) -> Iterator[Line]:
    """Our ids and greedy text in llama.cpp, for a trained tokenizer and for an extended one."""
    data = {"sources": bench.sources(), "seq_length": 128, "global_batch_size": 8}
    model = {"model": {"config": decoder(64, 128, 2, 2)}, "tokenizer": {"train": {"vocab_size": bench.size(8192, 400)}}}
    command("pretrain", config := bench.config("run", **model, data=data, training={"max_steps": bench.size(100, 5)}))
    yield in_llama_cpp(bench, made(bench, "trained", "export", bench.folder / "run", "--gguf"))
    extend = ("extend", config, f"model={bench.model(INSTRUCT)}", "tokenizer=null", "--languages", "hi", "km")
    extension = made(bench, "extension", "tokenizer", *extend, "--portable", f"--new-tokens={bench.size(1500, 10)}")
    yield in_llama_cpp(bench, made(bench, "extended", "export", extension, "--gguf"))


class _Loaded(Exception):
    pass


def peak_of(work: str, *arguments: object) -> int:
    """Return the peak memory beyond the imports of `stock` loading, of our `loading` for a run, or of a command."""
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401

    import data_tools.shipping.merge
    import data_tools.vocabulary.extension  # noqa: F401
    from open_llama import load_config, train

    class Stop(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            raise _Loaded

    before, words = memory("VmRSS"), list(map(str, arguments))
    Path("/proc/self/clear_refs").write_text("5")
    with suppress(_Loaded):
        if work == "stock":
            load(words[0])
        elif work == "loading":
            train(load_config(words[0], words[1:]), [Stop()])
        else:
            command(work, *words)
    return memory("VmHWM") - before


def save_random_model(bench: Bench, folder: Path, fields: Settings) -> None:
    fields = fields | bench.size({"vocab_size": 151_936}, decoder(64, 64, 1, 8, vocab_size=512))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 20).mul(0.02).bfloat16()
    for weight in model.parameters():
        for part in weight.detach().view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.ndim == 1))
    model.save_pretrained(folder)
    bench.tokenizer().save_pretrained(folder)


def lora_config(bench: Bench, name: str, fields: Settings) -> tuple[Path, int]:
    """Extend a random bf16 model for Khmer. Return the config of a step of LoRA on it, and the peak of `extend`."""
    base, extended = bench.folder / name, bench.folder / f"{name} extended"
    bench.apart(save_random_model, bench, base, fields)
    data = {
        "sources": {"km": {"files": bench.files("km"), "max_documents": 200}},
        "global_batch_size": 1,
        "seq_length": 64,
    }
    training = {"max_steps": 1, "warmup_steps": 0, "activation_checkpointing": True}
    config = bench.config(f"{name} run", model=str(extended), lora={"r": 16}, data=data, training=training)
    extend = ("extend", config, f"model={base}", "--portable", f"--new-tokens={bench.size(500, 10)}")
    return config, bench.apart(peak_of, "tokenizer", *extend, "--output", extended)


def tool_memory(bench: Bench) -> Iterator[Line]:
    """The peak memory of each tool, for random bf16 weights in the shape of Qwen3-0.6B."""
    (config, extending), folder, nf4 = lora_config(bench, "base", QWEN_3_SMALL), bench.folder, "lora.quantize=nf4"
    works: dict[str, tuple[object, ...]] = {
        "stock loading in fp32": ("stock", folder / "base"),
        "loading for LoRA": ("loading", config, f"training.output_dir={folder}/loaded"),
        "loading for LoRA in nf4": ("loading", config, f"training.output_dir={folder}/loaded nf4", nf4),
        "a step of LoRA": ("pretrain", config),
        "a step of LoRA in nf4": ("pretrain", config, f"training.output_dir={folder}/nf4", nf4),
        "export --gguf": ("export", folder / "base run", "--output", folder / "plain", "--gguf"),
        "merge of three": ("merge", folder / "plain", folder / "base", folder / "base", "--output", folder / "sum"),
    }
    size = (folder / "base/model.safetensors").stat().st_size
    for label, peak in (
        {"extend": extending} | {label: bench.apart(peak_of, *works[label]) for label in works}
    ).items():
        yield {
            "work": label,
            "peak GB": f"{peak / 1e9:.3g}",
            f"times the file of {size / 1e9:.3g} GB": f"{peak / size:.2f}",
        }


def seven_billion(bench: Bench) -> Iterator[Line]:
    """The memory of a step of Qwen2.5-7B in nf4, worked out from models with one of its layers and with five."""
    peaks: dict[int, float] = {}
    with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(1 << 20)):  # or holes would count, which a GPU reuses
        for layers in (1, 5):
            config, _ = lora_config(bench, str(layers), QWEN_2_7B | {"num_hidden_layers": layers})
            peaks[layers] = bench.apart(peak_of, "pretrain", config, "lora.quantize=nf4", "data.seq_length=512")
    peaks[28] = peaks[1] + 27 * (peaks[5] - peaks[1]) / 4
    for layers, peak in peaks.items():
        yield {"layers": str(layers), "peak GB": f"{peak / 1e9:.3g}", "of a T4": f"{peak / T4_BYTES:.0%}"}


if __name__ == "__main__":
    prose = {"type": Path, "default": Path("/usr/share/games/fortunes/literature"), "metavar": "FILE"}
    flags = {
        "--prose": prose | {"help": "English for `add-language`, between lines of %% (default: from fortunes-min)"},
        "--keep": {"type": Path, "metavar": "FOLDER", "help": "keep the models here, so that `add-language` continues"},
    }
    run_cases(__doc__, [vocabulary, add_language, llama_cpp, tool_memory, seven_billion], flags)
