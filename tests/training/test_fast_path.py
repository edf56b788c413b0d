"""Attention by document and compiled layers. A naive kernel stands in for flash attention, which has none for a CPU."""

import itertools
import logging
import re

import pytest
import torch
import torch.nn.attention.varlen
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from open_llama.model import attention
from open_llama.model.attention import (
    BOUNDS,
    Layout,
    attention_layouts,
    by_document,
    document_attention,
    document_bounds,
    fastest_kernel,
)
from open_llama.model.loss import LossHooks
from open_llama.model.probes import logit_transform
from open_llama.training import fast_path
from tests.support.families import save_family
from tests.support.models import build, packed_batch, stock_row_sums
from tests.support.runs import assert_same_run

CPU = torch.device("cpu")
WINDOWED = {"sliding_window": 9, "num_key_value_heads": 1}


def naive_flash(query, key, value, bounds, scale, window):
    """By the definition in the documentation of `varlen_attn`: a token sees window[0] before it and window[1] after."""
    place = torch.arange(len(query))
    document, ahead = torch.bucketize(place, bounds, right=True), place[None] - place[:, None]
    seen = (document[None] == document[:, None]) & (ahead <= (window[1] if window[1] >= 0 else len(query)))
    seen &= -ahead <= (window[0] if window[0] >= 0 else len(query))
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value).contiguous(), weights, key, value


@torch.library.register_kernel("torch_attn::_varlen_attn", "cpu")
def _(query, key, value, bounds, key_bounds, longest, longest_key, causal=False, scale=None, window=None, *_):
    assert bounds.dtype == torch.int32 and bounds.diff().max() <= longest and causal == (window[0] == -1)
    result = naive_flash(query, key, value, bounds, scale, window)[0]
    return result, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


@torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu")
def _(d_result, query, key, value, result, lse, bounds, key_bounds, longest, longest_key, causal, rng, scale, window):
    _, weights, keys, values = naive_flash(query, key, value, bounds, scale, window)
    d_weights = torch.einsum("qhd,khd->hqk", d_result, values)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * (scale or query.shape[-1] ** -0.5)
    shared = torch.einsum("hqk,qhd->khd", d_scores, query), torch.einsum("hqk,qhd->khd", weights, d_result)
    d_key, d_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared)
    gradients = torch.einsum("hqk,khd->qhd", d_scores, keys), d_key, d_value
    return tuple(torch.empty_like(like).copy_(each) for like, each in zip((query, key, value), gradients, strict=True))


@pytest.mark.parametrize("kernel", [attention.loop_kernel, attention.flash_kernel, attention.masked_kernel])
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("llama", {}), ("qwen3", {}), ("gpt_neox", {}), ("mistral", WINDOWED), ("gemma3_text", WINDOWED)],
)
def test_loss_and_gradients_equal_those_of_each_document_alone(model_type, fields, kernel):
    model, stock, batch = build(model_type, **fields), build(model_type, **fields), packed_batch()
    assert isinstance(attention_layouts(model, 100), set)
    LossHooks(model, logit_transform(model))
    with by_document(model, document_attention(kernel)):
        ours = model(**batch, **{BOUNDS: document_bounds(batch["position_ids"])})["nll"]
    expected = stock_row_sums(stock, batch).sum()
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad(nll / 275, each.parameters()) for nll, each in ((ours, model), (expected, stock)))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert model.config._attn_implementation == "sdpa"


def test_no_tensor_is_as_large_as_a_mask():
    shapes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            shapes.append(getattr(result, "shape", ())[-2:])
            return result

    model, positions = build("llama"), packed_batch()["position_ids"]
    with Watch():
        model(input_ids=positions, position_ids=positions, use_cache=False)
        masked = len(shapes)
        with by_document(model, document_attention(attention.loop_kernel)):
            model(input_ids=positions, position_ids=positions, use_cache=False, **{BOUNDS: document_bounds(positions)})
    assert (100, 100) in shapes[:masked] and (100, 100) not in shapes[masked:]


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("llama", {"attn_implementation": "eager"}, "uses eager"),
        ("llama", {"attention_chunk_size": 50}, "in chunks"),
        ("llama", {"sliding_window": 50}, "only in the mask"),
        ("gemma2", {}, "uses eager"),
        ("falcon", {}, "no keywords"),
    ],
)
def test_other_attention_keeps_the_mask(model_type, fields, reason):
    model, state = build(model_type, **fields), torch.get_rng_state()
    assert reason in attention_layouts(model, 100)
    assert not model.training and torch.equal(torch.get_rng_state(), state)


def test_the_first_kernel_that_passes_a_trial_is_chosen(monkeypatch):
    layout = Layout(((4, 8), (2, 8), (2, 8)), window=512)
    kernels = {"broken": lambda *_: 1 / 0, "flash": attention.flash_kernel}
    monkeypatch.setitem(attention.KERNELS, "cpu", kernels)
    assert fastest_kernel([layout], CPU, torch.bfloat16) == ("flash", attention.flash_kernel)
    real = torch.nn.attention.varlen.varlen_attn
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", lambda *a, **k: real(*a, **k | {"scale": None}))
    assert fastest_kernel([layout], CPU, torch.bfloat16) == "the kernel's results are wrong here"
    assert "no kernel for mps" in fastest_kernel([layout], torch.device("mps"), torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize(("heads", "size"), [(8, 64), (2, 64), (1, 128)])
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        *itertools.product([attention.flash_kernel], [torch.bfloat16, torch.float16]),
        *itertools.product([attention.masked_kernel], [torch.float16, torch.float32]),
    ],
)
def test_gpu_kernels_give_attention_by_its_definition(kernel, dtype, heads, size, window):
    if kernel is attention.flash_kernel and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("flash attention needs Ampere or later")
    torch.manual_seed(0)
    bounds, upstream = torch.tensor([0, 1, 300, 301, 512, 1024], dtype=torch.int32), torch.randn(1024, 8, size)
    given = [torch.randn(1024, count, size).to(dtype) for count in (8, heads, heads)]
    exact, ours = [each.double().requires_grad_() for each in given], [each.cuda().requires_grad_() for each in given]
    expected = naive_flash(*exact, bounds, 0.1, (window - 1 if window else -1, 0))[0]
    result = kernel(*ours, bounds.cuda(), 512, 0.1, window)
    with torch.no_grad():
        scored = kernel(*ours, bounds.cuda(), 512, 0.1, window)
    found = result, scored, *torch.autograd.grad(result, ours, upstream.to(result))
    wanted = expected, expected, *torch.autograd.grad(expected, exact, upstream.to(dtype).double())
    for one, other in zip(found, wanted, strict=True):
        assert (one.cpu() - other).norm() < max(1e-5, 2 * torch.finfo(dtype).eps) * other.norm()


@pytest.mark.device
@pytest.mark.parametrize("packing", ["concat", "pad"])
def test_without_flash_attention_no_grouped_heads_reach_torch(trilingual, monkeypatch, device, packing):
    """On a T4 only the math kernel takes them. There, rows of one document are not left to transformers either."""
    monkeypatch.setitem(attention.KERNELS, device, {"by document (masked kernel)": attention.masked_kernel})
    trilingual.config["model"]["config"].update(num_key_value_heads=1)
    trilingual.training.update(bf16=False, learning_rate=1e-3)
    trilingual.data["packing"] = packing
    trilingual.train("attn_implementation=eager")
    calls = []

    def memory_efficient(query, key, value, mask, **options):
        if torch.is_grad_enabled() and query.shape[2] == 32:
            calls.append((key.shape[1], mask is None))
        backends = [SDPBackend.EFFICIENT_ATTENTION] if query.is_cuda else [SDPBackend.MATH]
        with sdpa_kernel(backends):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", memory_efficient)
    monkeypatch.setattr(fast_path, "_ALL_ROWS_BY_DOCUMENT", {device})
    trilingual.train("training.output_dir=t4")
    assert set(calls) == {(2, packing == "pad")}
    assert_same_run(trilingual, "t4")


@pytest.mark.slow
def test_layers_that_fail_to_compile_run_as_they_are_and_the_log_says_so(trilingual, refusal, monkeypatch, capsys):
    @torch._dynamo.register_backend
    def broken_backend(graph, inputs):
        raise RuntimeError("no compiler here")

    assert "no compiler here" in refusal(trilingual.train, "training.torch_compile_backend=broken_backend")
    monkeypatch.setattr(fast_path, "suits_by_default", lambda *_: True)
    monkeypatch.setattr(fast_path, "_BACKEND", "broken_backend")
    trilingual.train()
    errors = capsys.readouterr().err
    assert "compiling fails here" in errors and "no layers compiled" in errors


@pytest.mark.device
@pytest.mark.parametrize("kernel", [attention.flash_kernel, attention.masked_kernel])
@pytest.mark.slow
def test_layers_compile_once_however_documents_vary(trilingual, kernel, monkeypatch, caplog):
    monkeypatch.setitem(attention.KERNELS, "cpu", {"by document": kernel})
    trilingual.training.update(bf16=False, activation_checkpointing=True)
    trilingual.training.update(max_steps=8, eval_steps=4, per_device_train_batch_size=4, learning_rate=1e-3)
    trilingual.train()
    torch._dynamo.reset()
    counters.clear()
    with caplog.at_level(logging.INFO):
        trilingual.train("training.output_dir=compiled", "training.torch_compile_backend=aot_eager")
    assert re.search("attention by document.*; 2 layers compiled; 2 layers checkpointed", caplog.text)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert_same_run(trilingual, "compiled")
    documents = [sum(row["position_ids"].count(0) for row in rows) for rows in by_step(trilingual.preview(8))]
    assert len(set(documents)) > 2


@pytest.mark.device
@pytest.mark.parametrize("precision", ["training.bf16=true", "training.bf16=false", "lora.quantize=nf4"])
@pytest.mark.slow
def test_under_lora_more_layers_need_no_more_graphs(trilingual, precision, monkeypatch, caplog):
    monkeypatch.setitem(attention.KERNELS, "cpu", {"by document": attention.masked_kernel})
    trilingual.config.update(model="base", tokenizer=None, lora={"r": 2})
    trilingual.training.update(max_steps=1, eval_strategy="no", eval_on_start=False, torch_compile_backend="eager")
    graphs = []
    for layers in (3, 10):  # Dynamo's limit is 8
        save_family("llama 3", num_hidden_layers=layers)
        torch._dynamo.reset()
        counters.clear()
        with caplog.at_level(logging.INFO):
            trilingual.train(precision, f"training.output_dir=out{layers}")
        assert f"; {layers} layers compiled" in caplog.text
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1]
    assert graphs[0] == 2 or precision != "training.bf16=true"  # only the first layer's input needs no gradient


def by_step(rows):
    return [list(group) for _, group in itertools.groupby(rows, key=lambda row: row["step"])]


@pytest.mark.slow
def test_200_steps_follow_the_curve_of_the_stock_loss(trilingual):
    trilingual.train("training.max_steps=1", "training.learning_rate=0", "training.output_dir=start")
    settings = {"max_steps": 200, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "weight_decay": 0}
    trilingual.training.update(settings, eval_strategy="no", repeat_regularization=False)
    trilingual.train("model=start")
    model, losses = AutoModelForCausalLM.from_pretrained("start"), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0)
    for rows in by_step(trilingual.preview(200)):
        batch = {key: torch.tensor([row[key] for row in rows]) for key in ("input_ids", "shift_labels", "position_ids")}
        loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [line["loss"] for line in trilingual.metrics("loss")] == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0] - 1


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal):
    """With the arguments of the flash-attn package."""
    assert causal and cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q.diff().max() <= max_seqlen_q
    return naive_flash(q, k, v, cu_seqlens_q, softmax_scale, (-1, 0))[0]


def flash_attn_func(q, k, v, softmax_scale, causal):
    rows, length = q.shape[:2]
    bounds, flat = torch.arange(rows + 1).int() * length, [each.flatten(0, 1) for each in (q, k, v)]
    return flash_attn_varlen_func(*flat, bounds, bounds, length, length, softmax_scale, causal).view(q.shape)


def test_flash_attention_by_name_keeps_the_documents_of_several_rows_apart(trilingual, monkeypatch, refusal, capsys):
    """The code of transformers, around a naive kernel."""
    from transformers import PreTrainedModel, modeling_flash_attention_utils

    trilingual.training.update(bf16=True, max_steps=2, learning_rate=1e-3)
    trilingual.train()
    named = ["attn_implementation=flash_attention_2", "training.output_dir=flash"]
    assert "flash_attention_2 needs a GPU and mixed precision" in refusal(trilingual.train, *named)
    functions = flash_attn_func, flash_attn_varlen_func, None, None, None
    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(PreTrainedModel, "_check_and_adjust_attn_implementation", lambda _, name, **__: name or "sdpa")
    monkeypatch.setattr(fast_path, "_refuse_unfit_device", lambda *_: None)
    trilingual.train(*named)
    assert "attention by flash_attention_2 of transformers" in capsys.readouterr().err
    for key in ("grad_norm", "eval_loss"):
        found, expected = ([line[key] for line in trilingual.metrics(key, each)] for each in ("flash", "out"))
        assert found == pytest.approx(expected, rel=2e-3)
    assert AutoModelForCausalLM.from_pretrained("flash").config._attn_implementation == "sdpa"

    monkeypatch.setattr(fast_path, "document_bounds", lambda positions: torch.arange(3).int() * positions.shape[1])
    assert "attends across the documents" in refusal(trilingual.train, named[0], "training.output_dir=leaky")


def test_an_attention_is_named_as_in_transformers_and_may_change_on_a_resume(trilingual, refusal, capsys):
    trilingual.training.update(learning_rate=1e-3, eval_on_start=False)
    trilingual.train()
    named = "training.output_dir=named"
    message = refusal(trilingual.train, named, "attn_implementation=spda", "data.sources.en.files=missing")
    assert "error: attn_implementation" in message and "eager" in message and "did you mean sdpa?" in message
    assert "no backward pass on a CPU" in refusal(trilingual.train, named, "attn_implementation=flex_attention")
    trilingual.train(named, "attn_implementation=eager", "time_limit=0.001")
    assert "attention by eager of transformers" in capsys.readouterr().err
    trilingual.train(named, "attn_implementation=sdpa")
    assert_same_run(trilingual, "named")
    expected = trilingual.metrics("eval_loss")[-1]["eval_loss"]
    assert trilingual.evaluate("model=out", "attn_implementation=eager")["eval_loss"] == pytest.approx(expected)
