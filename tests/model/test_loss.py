"""Our loss on packed rows against the stock loss on each document alone."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from open_llama import UserError
from open_llama.model.loss import LogitTransform, LossHooks, summed_nll
from open_llama.model.probes import check_causal, keeps_documents_apart, logit_transform
from tests.support.models import ARCHITECTURES, VOCABULARY, build, packed_batch, stock_row_sums


def assert_like_stock(model, transform):
    stock, batch = copy.deepcopy(model), packed_batch()
    LossHooks(model, transform)
    expected, ours = stock_row_sums(stock, batch), model(**batch)["nll"]
    (expected.sum() / 275).backward()
    (ours / 275).backward()
    torch.testing.assert_close(ours, expected.sum())
    for (name, parameter), reference in zip(model.named_parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, reference.grad, atol=1e-5, rtol=1e-4, msg=name)
    with torch.no_grad():
        torch.testing.assert_close(model(**batch)["nll"], expected)
        torch.testing.assert_close(model(batch["input_ids"]).logits, stock(batch["input_ids"]).logits)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_loss_and_gradients_equal_the_stock_ones(model_type):
    model = build(model_type)
    check_causal(model, 100)
    assert keeps_documents_apart(model, 100)
    transform = logit_transform(model)
    assert transform is not None
    assert_like_stock(model, transform)


def test_a_model_with_weights_after_its_output_layer_falls_back_to_whole_logits(caplog):
    def add_bias(module, args, output):
        output.logits = output.logits + module.late_bias

    model = build("llama")
    model.late_bias = torch.nn.Parameter(torch.zeros(VOCABULARY))  # zeros, so only its gradient gives it away
    model.register_forward_hook(add_bias)
    assert_like_stock(model, logit_transform(model))
    assert "whole logits" in caplog.text


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_mixed_precision_gives_an_fp32_loss_and_gradients_close_to_exact(dtype, tolerance):
    torch.manual_seed(0)
    hidden, weight = torch.randn(300, 16, requires_grad=True), (torch.randn(500, 16) / 4).requires_grad_()
    targets, scale = torch.randint(500, (300,)), 65536  # the scale of fp16 training
    with torch.autocast("cpu", dtype):
        ours = summed_nll(hidden, weight, None, targets, LogitTransform())
    exact = torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    torch.testing.assert_close(ours, exact, rtol=1e-3, atol=0)
    gradients = (torch.autograd.grad(loss * scale, (hidden, weight)) for loss in (ours, exact))
    for gradient, reference in zip(*gradients, strict=True):
        assert (gradient - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize("kernel", ["tiles", "chunks"])
@pytest.mark.parametrize("tied", [True, False])
def test_only_the_rows_of_new_tokens_get_a_gradient_and_it_is_pefts(kernel, tied, monkeypatch):
    from peft import LoraConfig, get_peft_model

    monkeypatch.setattr("open_llama.model.loss_kernels._TILE", 64 * 75)  # so that the rows span three tiles
    ends = ["embed_tokens"] if tied else ["embed_tokens", "lm_head"]
    config = LoraConfig(
        target_modules=["v_proj"], trainable_token_indices={end: [60, *range(100, 140)] for end in ends}
    )
    model, batch = get_peft_model(build("gemma2", tie_word_embeddings=tied), config).eval(), packed_batch()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data += torch.randn_like(weight) / 9
    expected = torch.autograd.grad(stock_row_sums(model, batch).sum(), trained)
    LossHooks(model, logit_transform(model), lambda: kernel)
    torch.testing.assert_close(torch.autograd.grad(model(**batch)["nll"], trained), expected, atol=2e-3, rtol=1e-3)


def test_no_tensor_is_as_large_as_the_logits_of_a_batch():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model = build("llama")
    model.resize_token_embeddings(20_000, mean_resizing=False)
    LossHooks(model, logit_transform(model))
    rows = torch.randint(20_000, (8, 256))
    with Watch():
        model(input_ids=rows, shift_labels=rows)["nll"].backward()
        with torch.no_grad():
            model(input_ids=rows, shift_labels=rows)
    assert 20_000 < max(sizes) <= rows.numel() * 20_000 / 16


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("bloom", {}),
        ("mamba", {}),
        ("lfm2", {"full_attn_idxs": [1], "num_key_value_heads": 1, "initializer_range": 1e-3}),
    ],
)
def test_a_model_that_carries_anything_into_the_next_document_is_found_however_little_it_is(model_type, fields):
    check_causal(model := build(model_type, **fields), 100)
    assert not keeps_documents_apart(model, 100)


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UserError, match="not a causal language model"):
        check_causal(build("bert"), 100)
