"""Every kernel of the loss beside torch's cross-entropy over whole logits."""

import itertools
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from open_llama.model import loss, loss_kernels
from open_llama.model.loss import LogitTransform, LossHooks, chosen_kernel, summed_nll, token_nll
from open_llama.model.loss_kernels import Gradients, nll_by_chunks
from open_llama.model.probes import logit_transform
from tests.support import ROOT, mostly_slow, python
from tests.support.models import build, packed_batch, stock_row_sums

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
TRANSFORMS = [LogitTransform(), LogitTransform(0.3), LogitTransform(2, cap=3)]


def stock_nll(hidden, weight, bias, targets, transform):
    logits = torch.nn.functional.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
    logits = logits * transform.scale
    logits = logits if transform.cap is None else transform.cap * torch.tanh(logits / transform.cap)
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def check_kernel(kernel, dtype, transform, tokens, vocabulary, with_bias, device="cpu"):
    torch.manual_seed(tokens)
    hidden, weight, bias = torch.randn(tokens, 16), torch.randn(vocabulary, 16) / 4, torch.randn(vocabulary)
    hidden, weight, bias = (each.to(device) for each in (hidden, weight, bias))
    trained = [each.requires_grad_() for each in (hidden, weight, bias)[: 2 + with_bias]]
    targets = torch.randint(vocabulary, (tokens,), device=device)
    targets[0], targets[1::5] = vocabulary - 1, -100
    arguments = hidden, weight, bias if with_bias else None, targets, transform
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        ours, each = summed_nll(*arguments, kernel), token_nll(*arguments)
    exact, tolerance = stock_nll(*arguments), TOLERANCES[dtype]
    assert ours.dtype == each.dtype == torch.float32
    assert ours.item() == pytest.approx(exact.sum().item(), rel=tolerance / 4)
    torch.testing.assert_close(each, exact.float(), atol=3 * tolerance, rtol=tolerance)
    scale = 65536 / 500 / 8  # fp16's first loss scale, over the targets of a step
    gradients = (torch.autograd.grad(total * scale, trained) for total in (ours, exact.sum()))
    for gradient, reference in zip(*gradients, strict=True):
        assert (gradient - reference).norm() < tolerance * reference.norm()


def check_model(kernel, model_type, lora=False):
    def made():
        model = build(model_type)
        config = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        return get_peft_model(model, config).eval() if lora else model

    model, stock, batch = made(), made(), packed_batch()
    LossHooks(model, logit_transform(model), lambda: kernel)
    ours, expected = model(**batch)["nll"], stock_row_sums(stock, batch).sum()
    torch.testing.assert_close(ours, expected)
    gradients = (
        torch.autograd.grad(total / 275, [weight for weight in each.parameters() if weight.requires_grad])
        for total, each in ((ours, model), (expected, stock))
    )
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [*itertools.product(["chunks"], TOLERANCES), ("tiles", torch.float32), ("tiles", torch.bfloat16)],
)
def test_loss_and_gradients_at_any_size(kernel, dtype, transform, monkeypatch):
    monkeypatch.setattr(loss_kernels, "_TILE", 1 << 11)
    draw = random.Random(f"{kernel} {dtype} {transform}")
    for tokens, vocabulary in [(1, 65), (320, 128), *((draw.randint(2, 700), draw.randint(2, 700)) for _ in range(4))]:
        check_kernel(kernel, dtype, transform, tokens, vocabulary, draw.random() < 0.5)


@pytest.mark.cuda
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [*itertools.product(["chunks", "fused"], TOLERANCES), ("liger", torch.float32), ("liger", torch.bfloat16)],
)
def test_loss_and_gradients_on_a_gpu(kernel, dtype, transform):
    if kernel == "liger":
        pytest.importorskip("liger_kernel")
    torch.compiler.reset()
    for tokens, vocabulary, with_bias in [(1, 65, False), (5000, 1001, True), (2048, 32_000, False)]:
        check_kernel(kernel, dtype, transform, tokens, vocabulary, with_bias, "cuda")


@pytest.mark.parametrize("kernel", ["chunks", "tiles"])
@pytest.mark.parametrize(("model_type", "lora"), [("qwen3", False), ("gemma2", False), ("phi", True)])
def test_tied_weights_a_cap_a_bias_and_lora_on_the_head(kernel, model_type, lora):
    check_model(kernel, model_type, lora)


@pytest.mark.parametrize("kernel", ["chunks", "tiles"])
def test_extreme_logits_and_a_batch_of_padding(kernel, monkeypatch):
    monkeypatch.setattr(loss_kernels, "_TILE", 1)
    hidden, weight = torch.tensor([[1.0], [-1.0]], requires_grad=True), torch.linspace(-1000, 1000, 201)[:, None]
    total = summed_nll(hidden, weight, None, torch.tensor([0, 0]), LogitTransform(), kernel)
    assert total.item() == pytest.approx(2000)
    assert torch.autograd.grad(total, hidden)[0].flatten().tolist() == pytest.approx([2000, 0], abs=0.2)
    total = summed_nll(hidden, weight, None, torch.tensor([-100, -100]), LogitTransform(), kernel)
    assert total == 0 and not torch.autograd.grad(total, hidden)[0].any()


@pytest.mark.parametrize("offset", [-120, -44, 33, 120])
def test_tiles_are_exact_however_far_all_logits_lie_from_zero(offset, monkeypatch):
    monkeypatch.setattr(loss_kernels, "_TILE", 1)
    torch.manual_seed(0)
    layer = [
        each.requires_grad_() for each in (torch.randn(200, 8), torch.randn(200, 8) / 3, torch.randn(200) + offset)
    ]
    arguments = *layer, torch.arange(200), LogitTransform()
    torch.testing.assert_close(token_nll(*arguments), stock_nll(*arguments).float(), atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(each, layer) for each in (summed_nll(*arguments), stock_nll(*arguments).sum()))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_in_bf16_a_token_that_is_nearly_certain_keeps_its_small_gradient():
    weight, targets = torch.eye(100).mul(3).bfloat16().float(), torch.arange(100)
    hidden = torch.eye(100).mul(4).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        ours = summed_nll(hidden, weight, None, targets, LogitTransform(), "tiles")
    exact = stock_nll(hidden, weight, None, targets, LogitTransform()).sum()
    [gradient], [reference] = (torch.autograd.grad(total, hidden) for total in (ours, exact))
    assert (gradient - reference).norm() < 0.01 * reference.norm()


@pytest.mark.parametrize("transform", mostly_slow(TRANSFORMS[::-1]))
def test_the_fused_kernel_is_one_graph_for_any_number_of_tokens(transform, monkeypatch):
    graphs = []
    compiled = torch.compile(
        loss_kernels._into_gradient, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    monkeypatch.setattr(loss_kernels, "_compiled", lambda: compiled)
    for tokens in (300, 70):
        check_kernel("fused", torch.bfloat16, transform, tokens, 65, with_bias=True)
    assert len(graphs) == 1


def test_a_vocabulary_is_padded_for_the_matrix_products_and_not_in_the_result(monkeypatch):
    monkeypatch.setattr(loss_kernels, "_ALIGNED_VOCABULARY", {"cpu": 64})
    for transform, with_bias in itertools.product(TRANSFORMS, (True, False)):
        check_kernel("chunks", torch.float32, transform, 200, 65, with_bias)


def test_the_kernel_for_accelerators_never_reads_a_value_back():
    """The meta device has no values, so any wait for one would raise."""
    layer = [torch.empty(size, device="meta") for size in ((3000, 8), (50, 8), 50)]
    targets, sums = torch.empty(3000, dtype=torch.int64, device="meta"), Gradients(*map(torch.zeros_like, layer))
    assert nll_by_chunks(*layer, targets, TRANSFORMS[2], sums).shape == (3000,)


def test_the_choice_of_a_kernel(monkeypatch, caplog):
    cpu, gpu, plain = torch.device("cpu"), torch.device("cuda"), LogitTransform()
    assert [chosen_kernel(cpu, dtype, plain) for dtype in TOLERANCES] == ["tiles", "tiles", "chunks"]
    assert chosen_kernel(gpu, torch.bfloat16, plain) == "chunks"  # there is no GPU to pass the trial on
    assert "Liger's loss is not used" in caplog.text
    monkeypatch.setattr(loss, "_check_liger", lambda *_: None)
    assert chosen_kernel(gpu, torch.bfloat16, plain) == "liger"
    assert chosen_kernel(gpu, torch.float16, plain) == "chunks"


@pytest.mark.slow
def test_ligers_kernel_under_tritons_interpreter():
    python("-m", "tests.model.test_loss_kernels", env={"TRITON_INTERPRET": "1"}, cwd=ROOT)


if __name__ == "__main__":
    import triton.language
    from liger_kernel.ops import cross_entropy

    cross_entropy.tanh = lambda x: 2 / (1 + triton.language.exp(-2 * x)) - 1  # the interpreter has no tanh
    for each_dtype, each_transform in itertools.product((torch.float32, torch.float16), TRANSFORMS):
        check_kernel("liger", each_dtype, each_transform, 9, 70, with_bias=each_transform.scale != 1)
    loss._check_liger(torch.device("cpu"), torch.float32, TRANSFORMS[2])
    check_model("liger", "qwen3")
    check_model("liger", "phi", lora=True)
