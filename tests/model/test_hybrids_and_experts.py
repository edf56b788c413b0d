"""Models whose layers carry state get each document in a row of its own, and experts get their balance loss."""

import random

import pytest
import torch

from open_llama.training.passes import documents_by_length
from tests.support import FSDP2, documents, mostly_slow
from tests.support.families import FAMILIES, save_family, stock, stock_loss
from tests.support.runs import assert_same_run, in_an_earlier_sweep

pytestmark = pytest.mark.device
QWEN_3_NEXT = {**FAMILIES["qwen 3.5"][2], **FAMILIES["qwen 3 moe"][2], "rope_parameters": None}


@pytest.fixture
def uneven(project):
    """Books beside tweets, asked for in equal shares."""
    project.source("books", documents("book", 4, words=(900, 1000)), weight=1)
    project.source("tweets", documents("tweet", 300, words=(1, 6)), validation=documents("x", 3), weight=1)
    project.config.update(model="base", tokenizer=None)
    project.data["seq_length"] = 64
    project.training.update(per_device_train_batch_size=2, bf16=False, fp16=False)
    return project


@pytest.mark.parametrize("seed", range(10))
def test_unpacking_keeps_every_document_once_with_little_padding(seed):
    draw, positions = random.Random(seed), []
    for _ in range(4):
        row = [place for _ in range(200) for place in range(int(draw.paretovariate(0.7)) % 300)]
        positions.append(row[:200])
    tokens = torch.arange(1, 801).view(4, 200)
    batch = {"input_ids": tokens, "shift_labels": tokens + 1, "position_ids": torch.tensor(positions)}
    origin = torch.tensor([[7, slot, 0] for slot in range(4)])
    groups = documents_by_length(batch | {"lang_code": torch.arange(4)[:, None], "origin": origin})
    for sources, slots, firsts, inputs in ((*group["origin"].T, group["input_ids"]) for group in groups):
        assert (sources == 7).all() and torch.equal(tokens[slots, firsts], inputs[:, 0])
    found = [
        (int(code), inputs[targets != -100].tolist())
        for group in groups
        for inputs, targets, code in zip(group["input_ids"], group["shift_labels"], group["lang_code"], strict=True)
    ]
    assert [token for _, each in sorted(found) for token in each] == list(range(1, 801))
    assert all([positions[code][(token - 1) % 200] for token in each] == list(range(len(each))) for code, each in found)
    assert len(found) == sum(row.count(0) for row in positions)
    assert sum(group["input_ids"].numel() for group in groups) < 1.35 * 800


@pytest.mark.parametrize("env", mostly_slow([{}, FSDP2]), ids=["ddp", "fsdp2"])
def test_a_hybrid_trains_all_text_in_the_right_shares_on_any_number_of_ranks(uneven, forks, two_ranks, env):
    _, model = save_family("lfm2")
    expected = stock_loss(model, uneven.preview(1))
    uneven.train()
    first, *_, last = uneven.metrics("loss")
    assert first["loss"] == pytest.approx(expected, abs=1e-5)
    assert (last["tokens_seen_books"], last["tokens_seen_tweets"]) == (4 * 4 * 64, 4 * 4 * 64)
    forks.run(
        uneven.path, "training.output_dir=two", "training.activation_checkpointing=true", *two_ranks, ranks=2, env=env
    )
    assert_same_run(uneven, "two")


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["lora=null", "lora.r=2"])
@pytest.mark.parametrize("family", ["qwen 3.5", "qwen 3 moe", "gemma 4"])
def test_the_check_finds_the_stock_gradient(uneven, family, lora):
    save_family(family)
    assert uneven.check(lora)["ok"]


def test_experts_get_the_stock_balance_loss_in_a_new_run_only(uneven):
    _, model = save_family("mixtral", router_aux_loss_coef=0.5)
    uneven.data.update(packing="pad", global_batch_size=2)
    uneven.training.update(max_steps=1, eval_strategy="no", eval_on_start=False)
    rows = {key: torch.tensor([row[key] for row in uneven.preview(1)]) for key in ("input_ids", "shift_labels")}
    mask = rows["shift_labels"] != -100
    expected = model(**rows, labels=rows["input_ids"], attention_mask=mask, output_router_logits=True)
    uneven.train()
    assert not mask.all() and expected.aux_loss > 1
    assert uneven.metrics("loss")[0]["loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
    earlier = uneven.training["output_dir"] = in_an_earlier_sweep(uneven)
    uneven.train()
    assert uneven.metrics("loss", earlier)[0]["loss"] == pytest.approx(stock_loss(model, uneven.preview(1)), abs=1e-5)


def expert_run(project, family):
    """One step of plain SGD at rate 1, so that the change in the weights is the gradient."""
    _, model = save_family(family, dtype=torch.float32, router_aux_loss_coef=0.5, pad_token_id=None)
    project.training.update(max_steps=1, eval_strategy="no", eval_on_start=False, optim="sgd", learning_rate=1)
    project.training.update(lr_scheduler_type="constant", max_grad_norm=0, weight_decay=0)
    return model


@pytest.mark.parametrize(("rows", "ranks"), mostly_slow([(8, 1), (1, 1), (2, 2), (4, 2)], quick=3, several=True))
def test_any_micro_batch_and_ranks_give_the_stock_gradient_of_the_whole_batch(uneven, forks, two_ranks, rows, ranks):
    model = expert_run(uneven, "mixtral")
    previewed = uneven.preview(1)
    batch = {
        key: torch.tensor([row[key] for row in previewed]) for key in ("input_ids", "shift_labels", "position_ids")
    }
    loss = model(**batch, labels=batch["input_ids"], use_cache=False, output_router_logits=True).loss
    loss.backward()
    size = f"training.per_device_train_batch_size={rows}"
    forks.run(uneven.path, size, *two_ranks, ranks=2) if ranks == 2 else uneven.train(size)
    assert uneven.metrics("loss")[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for before, after in zip(model.parameters(), stock("out")[1].parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides", "env"),
    [
        ("qwen 3 moe", ["training.activation_checkpointing=true"], FSDP2),
        ("qwen 3 moe", ["lora.r=2", "data.packing=pad"], {}),
        ("qwen 3 next", [], {}),  # whose documents are unpacked
    ],
)
def test_experts_are_balanced_alike_beside_other_features(
    uneven, forks, two_ranks, monkeypatch, family, overrides, env
):
    monkeypatch.setitem(FAMILIES, "qwen 3 next", ("qwen3_next", "qwen2", QWEN_3_NEXT, None))
    expert_run(uneven, family)
    uneven.training.update(max_steps=3, learning_rate=0.1)
    uneven.train(*overrides, "training.per_device_train_batch_size=8")
    forks.run(uneven.path, "training.output_dir=two", *overrides, *two_ranks, ranks=2, env=env)
    assert_same_run(uneven, "two")
