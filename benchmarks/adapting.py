"""The memory of adapting a bf16 model: each tool's peak beyond its imports, and a step of a 7B model in nf4.

It needs Linux. The weights are random. Memory is the resident set, which includes the pages of mapped files.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from benchmarks.corpus import corpus_parser, sources
from open_llama.console import table

QWEN_3_SMALL = {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN_3_SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
QWEN_2_7B = {"model_type": "llama", "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
QWEN_2_7B |= {"num_key_value_heads": 4}
VOCABULARY, LAYERS_OF_7B, T4_BYTES = 151_936, 28, 15_360 * 2**20


class _Loaded(Exception):
    pass


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_of(kind: str, *arguments: Any) -> int:
    """Run a tool, the loading of a run, a whole run or stock loading, and return its peak beyond the imports."""
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401
    import torch
    from transformers import AutoModelForCausalLM, TrainerCallback

    import data_tools.shipping.merge
    import data_tools.vocabulary.extension  # noqa: F401
    import open_llama.training.run  # noqa: F401
    from data_tools.__main__ import main
    from open_llama import load_config, train

    class Stop(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            raise _Loaded

    before, words = resident("VmRSS"), list(map(str, arguments))
    Path("/proc/self/clear_refs").write_text("5")
    with suppress(_Loaded), redirect_stdout(sys.stderr):
        if kind == "tool":
            main(words)
        elif kind == "stock":
            AutoModelForCausalLM.from_pretrained(words[0], dtype=torch.float32)
        else:
            train(load_config(words[0], words[1:]), [Stop()] if kind == "load" else [])
    return resident("VmHWM") - before


def save_model(folder: Path, fields: dict[str, Any], tokenizer: str) -> int:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.for_model(**fields, vocab_size=VOCABULARY)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 20).mul(0.02).bfloat16()
    for weight in model.parameters():
        for part in weight.detach().view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.ndim == 1))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=("tools", "7B"), default=("tools", "7B"))
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        folder = Path(name)
        data = {"sources": {"km": sources(args.corpus)["km"] | {"max_documents": 200}}, "global_batch_size": 1}
        config = {
            "lora": {"r": 16},
            "data": data | {"seq_length": 64},
            "training": {"max_steps": 1, "warmup_steps": 0},
        }
        (run := folder / "run.yaml").write_text(json.dumps(config))

        def peak(*arguments: Any) -> int:
            return fresh.submit(peak_of, *arguments).result()

        def extended(label: str, fields: dict[str, Any]) -> tuple[int, int]:
            size = fresh.submit(save_model, folder / label, fields, args.model).result()
            extend = ("tokenizer", "extend", run, f"model={folder / label}", "--portable", "--new-tokens=500")
            return size, peak("tool", *extend, "--output", folder / f"{label} extended")

        def training(label: str, output: str) -> list[Any]:
            checkpointed = "training.activation_checkpointing=true"
            return [run, f"model={folder / label} extended", f"training.output_dir={folder / output}", checkpointed]

        if "tools" in args.parts:
            size, extending = extended("base", QWEN_3_SMALL)
            peaks = {
                "stock loading in fp32": peak("stock", folder / "base"),
                "extend": extending,
                "loading for LoRA": peak("load", *training("base", "loaded")),
                "loading for LoRA in nf4": peak("load", *training("base", "loaded"), "lora.quantize=nf4"),
                "a step of LoRA": peak("run", *training("base", "run")),
                "a step of LoRA in nf4": peak("run", *training("base", "nf4"), "lora.quantize=nf4"),
                "export --gguf": peak("tool", "export", folder / "run", "--output", folder / "plain", "--gguf"),
                "merge of three": peak(
                    "tool", "merge", folder / "plain", *[folder / "base"] * 2, "--output", folder / "sum"
                ),
            }
            lines = [(label, f"{each / 1e9:.2f}", f"{each / size:.2f}") for label, each in peaks.items()]
            print(table(("work", "peak GB", f"times the file of {size / 1e9:.2f} GB"), lines), flush=True)
        if "7B" in args.parts:
            os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)  # or holes in the heap would count, which a GPU reuses
            steps = {}
            for layers in (1, 5):
                extended(str(layers), QWEN_2_7B | {"num_hidden_layers": layers})
                steps[layers] = peak(
                    "run", *training(str(layers), f"run {layers}"), "lora.quantize=nf4", "data.seq_length=512"
                )
                print(f"a step in nf4 with {layers} of a 7B model's layers: {steps[layers] / 1e9:.2f} GB")
            whole = steps[1] + (LAYERS_OF_7B - 1) * (steps[5] - steps[1]) / 4
            print(f"with all {LAYERS_OF_7B}: {whole / 1e9:.1f} GB, of a T4's {T4_BYTES / 1e9:.1f}")


if __name__ == "__main__":
    main()
