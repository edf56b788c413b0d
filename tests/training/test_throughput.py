import logging

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from open_llama import loader
from open_llama.data.batches import warn_of_repeated_work
from open_llama.model.probes import ModelFlops
from open_llama.training import logs, trainer
from open_llama.training.logs import peak_flops, tokens_and_pairs
from tests.support import documents
from tests.support.models import LENGTHS, build, packed_batch


@pytest.mark.parametrize(("model_type", "frozen"), [("llama", False), ("qwen3", False), ("llama", True)])
def test_flops_are_those_that_torch_counts(model_type, frozen):
    model, tokens = build(model_type, attn_implementation="eager"), torch.zeros(1, 20, dtype=torch.int64)
    model.model.layers.requires_grad_(not frozen)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, labels=tokens).loss.backward()
    ours = ModelFlops.of(model)
    # Eager attention computes all pairs. The rest is the outer product of the rotary embedding.
    assert 20 * ours.per_token + 20**2 * ours.per_pair == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_only_the_experts_of_a_token_count():
    few, more = (ModelFlops.of(build("mixtral", num_experts_per_tok=count)) for count in (1, 3))
    assert more.per_token - few.per_token == 6 * 2 * 2 * 3 * 32 * 48  # layers, experts, matrices


def test_padding_and_other_documents_do_not_count():
    pairs = sum(length * (length + 1) // 2 for row in LENGTHS for length in row)
    assert tokens_and_pairs(packed_batch(), padded=True) == (275, pairs)


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-40GB", 312), ("Tesla T4", 65)],
)
def test_known_gpus_have_the_peak_of_their_data_sheet(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda"), torch.bfloat16) == peak * 1e12


@pytest.mark.parametrize("wait", [0.01, 3])
def test_the_log_has_speed_utilisation_and_waiting_and_a_slow_loader_is_named(trilingual, monkeypatch, caplog, wait):
    """On a clock that moves by `wait` for a step's rows, and by one second for its passes."""

    class Clock:
        now = 0
        perf_counter = classmethod(lambda cls: cls.now)

    def taking(seconds, work):
        def slow(*arguments, **options):
            Clock.now += seconds
            return work(*arguments, **options)

        return slow

    for module in (logs, trainer):
        monkeypatch.setattr(module, "time", Clock)
    peaks = iter([1e3, 1e9])  # the first trial was disturbed
    monkeypatch.setattr(trainer, "peak_flops", lambda *_: next(peaks))
    monkeypatch.setattr(ModelFlops, "of", lambda model: ModelFlops(1e6, 0))
    monkeypatch.setattr("open_llama.training.rank_loader.collate_rows", taking(wait, loader.collate_rows))
    monkeypatch.setattr(trainer.MixtureTrainer, "compute_loss", taking(1, trainer.MixtureTrainer.compute_loss))
    trilingual.train("training.logging_steps=2", "training.max_steps=6")
    keys = ("tokens_per_second", "mfu_over_runtime", "data_wait_over_runtime")
    expected = [each / (1 + wait) for each in (256, 0.256, wait)]
    assert [[line[key] for key in keys] for line in trilingual.metrics("loss")] == [pytest.approx(expected)] * 3
    warnings = [line for line in caplog.messages if "waits for data" in line]
    assert len(warnings) == (wait > 1)
    assert all("75% of the time" in line and "set training.dataloader_num_workers=2" in line for line in warnings)


@pytest.mark.parametrize(("ranks", "repeats"), [(1, 0), (4, 0), (3, 3), (12, 3), (24, 6)])
def test_ranks_that_repeat_each_other_are_told_to_leave_the_lanes_out(project, small_lanes, caplog, ranks, repeats):
    project.source("x", documents("x", 300))
    plan = project.resolve("data.global_batch_size=24", "data.lanes=4").plan
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        warn_of_repeated_work(plan, ranks)
    assert len(caplog.messages) == bool(repeats)
    assert all(f" {repeats} ranks read" in line and "leave data.lanes out" in line for line in caplog.messages)
