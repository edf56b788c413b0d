import datasets
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from open_llama import UserError, construct_dataset
from tests.support import TINY_LLAMA, documents, ids

PILE, WUDAO = documents("pile", 300, words=(1, 25)), documents("wudao", 500, words=(1, 25))


@pytest.fixture
def config(project):
    project.source("pile", PILE[:100], PILE[100:200], PILE[200:])
    project.source("wudao", WUDAO)
    return {
        "mode": "pretrain",
        "data": {"pile": "pile/*.jsonl", "wudao": "wudao/*.jsonl"},
        "seq_length": 32,
        "concat_multiple_sequence": False,
        "num_sequences": 10,
    }


def test_raw_text_is_mixed_by_shard_count_and_ends_with_its_first_source(config):
    dataset = construct_dataset(config, None, return_raw_text=True)
    texts = [row["text"] for row in dataset]
    assert isinstance(dataset, datasets.IterableDataset)
    assert sorted(text for text in texts if text.startswith("pile")) == sorted(PILE)
    assert len(set(texts)) == len(texts) == pytest.approx(400, abs=3)


def test_padded_rows_keep_their_eos_label_and_suit_a_stock_model(config, tokenizer):
    config["data"].pop("wudao")
    dataset = construct_dataset(config, tokenizer)
    expected = [[*ids(tokenizer, text), tokenizer.eos_token_id, *[-100] * 32][:32] for text in PILE]
    assert sorted(row["labels"].tolist() for row in dataset) == sorted(expected)
    batch = next(iter(DataLoader(dataset, batch_size=16)))
    assert torch.equal(batch["input_ids"], batch["labels"].where(batch["labels"] != -100, tokenizer.eos_token_id))
    loss = LlamaForCausalLM(LlamaConfig(vocab_size=400, **TINY_LLAMA))(**batch).loss
    assert loss.item() == pytest.approx(5.99, abs=0.1)  # ln 400


def test_concatenated_rows_lose_no_remainder(config, tokenizer):
    config.update(data={"pile": "pile/*.jsonl"}, concat_multiple_sequence=True, seq_length=128)
    labels = torch.cat([row["labels"] for row in construct_dataset(config, tokenizer)])
    assert sorted(tokenizer.decode(labels[labels != -100]).split(tokenizer.eos_token)[:-1]) == sorted(PILE)


def test_another_field_can_be_named_and_bad_rows_skipped(project):
    config = {
        "mode": "pretrain",
        "data": {"x": project.file("x.jsonl", b'{"body": "kept"}\n{"bo')},
        "text_field": "body",
    }
    with pytest.raises(UserError, match=r"line 2.*skip_bad_rows"):
        construct_dataset(config, None, return_raw_text=True)
    assert list(construct_dataset(config | {"skip_bad_rows": True}, None, return_raw_text=True)) == [{"text": "kept"}]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("lane_bytes", "shards"), [(1000, 4), (10**6, 1)])
def test_workers_neither_lose_nor_repeat_a_row(config, tokenizer, monkeypatch, lane_bytes, shards):
    monkeypatch.setattr("open_llama.data.streams._LANE_BYTES", lane_bytes)
    dataset = construct_dataset(config, tokenizer)
    assert dataset.num_shards == shards
    loaded = [row["labels"].tolist() for row in DataLoader(dataset, batch_size=None, num_workers=3)]
    assert sorted(loaded) == sorted(row["labels"].tolist() for row in dataset)
    assert len(loaded) > 300


@pytest.mark.parametrize(
    ("change", "message"),
    [({"mode": "instruct"}, "mode"), ({"data": {"x": "absent/*"}}, "no file matches"), ({"seq_len": 8}, "seq_length")],
)
def test_a_bad_config_is_refused_at_once(config, tokenizer, change, message):
    with pytest.raises(UserError, match=message):
        construct_dataset(config | change, tokenizer)
