"""FSDP2, DDP and the Accelerate configs, on real gloo ranks."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import FSDP2, ROOT, mostly_slow, weights
from tests.support.runs import assert_same_run, go_back, steps_saved


def assert_same_weights(folder, tolerance=1e-4):
    expected = AutoModelForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected, atol=tolerance, rtol=0
    )


@pytest.fixture
def plain(trilingual):
    trilingual.training.update(
        max_steps=6, save_steps=2, eval_steps=3, learning_rate=1e-3, per_device_train_batch_size=2
    )
    return trilingual


@pytest.mark.parametrize("tied", mostly_slow([True, False]))
def test_fsdp2_matches_one_rank_and_a_run_moves_between_them(plain, forks, tied):
    plain.config["model"]["config"]["tie_word_embeddings"] = tied
    plain.train()
    sharded = [plain.path, "training.output_dir=sharded", f"training.activation_checkpointing={tied}"]
    assert "sharded by FSDP" in forks.run(*sharded, ranks=2, env=FSDP2).stderr
    assert_same_run(plain, "sharded")
    assert_same_weights("sharded")
    unbroken = weights("sharded")
    go_back("sharded", 4)
    forks.run(*sharded, ranks=2, env=FSDP2)
    assert weights("sharded") == unbroken

    go_back("sharded", 2)
    plain.train("training.output_dir=sharded", "time_limit=0.001")
    forks.run(*sharded, ranks=2, env=FSDP2)
    assert_same_run(plain, "sharded")
    assert_same_weights("sharded")


def test_under_fsdp2_bf16_keeps_fp32_weights_and_sums(plain, forks):
    plain.training.update(bf16=True, max_steps=2)
    plain.train()
    forks.run(plain.path, "training.output_dir=sharded", ranks=2, env=FSDP2)
    for key in ("loss", "eval_om_loss"):
        sharded, expected = ([line[key] for line in plain.metrics(key, folder)] for folder in ("sharded", "out"))
        assert sharded == pytest.approx(expected, abs=1e-3)  # a sum rounded to bf16 would be off by 1e-2
    assert AutoModelForCausalLM.from_pretrained("sharded").dtype == torch.float32


@pytest.mark.slow
def test_under_fsdp2_only_rank_0_loads_weights_and_a_gradient_stays_whole_only_where_it_fits(plain, forks):
    plain.train("training.output_dir=base", "model.config.hidden_size=30", "model.config.num_attention_heads=3")
    plain.config["model"] = "base"
    plain.data["global_batch_size"] = 12  # three ranks, which no weight of this model divides evenly
    plain.train()
    watch = """
import os, transformers
from torch.distributed.tensor import DTensor
if os.environ["RANK"] != "0":
    transformers.PreTrainedModel.from_pretrained = None
def between_micro_batches(self, args, state, control, model, **_):
    print("sharded gradients", sum(isinstance(weight.grad, DTensor) for weight in model.parameters()))
transformers.DefaultFlowCallback.on_substep_end = between_micro_batches
"""
    little = "import psutil; host = psutil.virtual_memory(); psutil.virtual_memory = lambda: host._replace(total=10**6)"
    # With little memory all 21 gradients are exchanged and sharded between micro-batches, and else none is.
    for folder, memory, exchanged in (("tight", little, "21"), ("roomy", "", "0")):
        done = forks.run(plain.path, f"training.output_dir={folder}", ranks=3, env=FSDP2, before=watch + memory)
        assert re.findall(r"sharded gradients (\d+)", done.stdout) == [exchanged] * 6
        assert_same_run(plain, folder)
        assert_same_weights(folder)


SAVED_BYTES = """
import torch
from torch._dynamo.utils import counters
from open_llama.training.trainer import MixtureTrainer
plain = MixtureTrainer.compute_loss
def counted(*args, **kwargs):
    sizes = []
    def pack(tensor):
        sizes.append(tensor.nbytes * (128 in tensor.shape or 256 in tensor.shape))  # activations, and no weights
        return tensor
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = plain(*args, **kwargs)
    print("saved", sum(sizes), "graphs", counters["stats"]["unique_graphs"])
    return loss
MixtureTrainer.compute_loss = counted
"""


@pytest.mark.parametrize("layout", ["one rank", "fsdp2", "fsdp2's own"])
@pytest.mark.slow
def test_compiled_layers_are_checkpointed_and_the_log_says_so(plain, forks, layout):
    plain.data.update(seq_length=128, global_batch_size=4)
    plain.config["model"]["config"]["num_hidden_layers"] = 4
    plain.training.update(max_steps=2, eval_strategy="no")

    def saved_bytes_and_graphs(done):
        return map(int, re.findall(r"saved (\d+) graphs (\d+)", done.stdout)[-1])

    unchecked, _ = saved_bytes_and_graphs(forks.run(plain.path, before=SAVED_BYTES))
    own = layout == "fsdp2's own"
    ranks = {} if layout == "one rank" else {"ranks": 2, "env": FSDP2 | {"FSDP_ACTIVATION_CHECKPOINTING": own}}
    both = [f"training.activation_checkpointing={not own}", "training.torch_compile_backend=aot_eager"]
    done = forks.run(plain.path, "training.output_dir=both", *both, before=SAVED_BYTES, **ranks)
    saved, graphs = saved_bytes_and_graphs(done)
    assert saved < unchecked / 5 and graphs > 0
    assert "4 layers compiled; 4 layers checkpointed" in done.stderr
    assert_same_run(plain, "both")


def test_ddp_searches_for_unused_weights_only_where_there_are_some(plain, forks):
    tell = "import transformers as t; t.DefaultFlowCallback.on_train_begin = lambda _, args, *a, **k: print(args)"
    plain.training.update(max_steps=2)
    done = forks.run(plain.path, ranks=2, before=tell)
    assert "ddp_find_unused_parameters=False" in done.stdout and "find_unused_parameters" not in done.stderr
    # Its cross-attention is never called, so without the search DDP would raise at the second step.
    unused = "model.config={model_type: gpt2, n_embd: 16, n_layer: 1, n_head: 2, add_cross_attention: true}"
    done = forks.run(plain.path, unused, "training.output_dir=unused", ranks=2, before=tell)
    assert "ddp_find_unused_parameters=True" in done.stdout


def test_one_rank_then_two_then_one_with_other_workers(plain, forks):
    plain.train()
    elastic = [plain.path, "training.output_dir=elastic", "time_limit=0.001", "training.eval_on_start=false"]
    plain.train(*elastic[1:])
    forks.run(*elastic, "training.dataloader_num_workers=2", ranks=2)
    plain.train("training.output_dir=elastic", "training.dataloader_num_workers=1")
    assert steps_saved("elastic") == [1, 2, 4, 6]
    for line, expected in zip(plain.metrics("loss", "elastic"), plain.metrics("loss"), strict=True):
        assert (line["loss"], line["tokens_seen_om"]) == (
            pytest.approx(expected["loss"], abs=1e-4),
            expected["tokens_seen_om"],
        )


@pytest.mark.parametrize("path", sorted((ROOT / "accelerate_configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_config(path):
    from accelerate.commands.config.config_args import load_config_from_file

    kinds = {"single_device": "NO", "fsdp2": "FSDP", "deepspeed_zero2": "DEEPSPEED"}
    assert load_config_from_file(str(path)).distributed_type == kinds.get(path.stem, "MULTI_GPU")
