"""Tiny models of many architectures, a packed batch, and the stock model's loss on it."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 211


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


ARCHITECTURES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True, "num_key_value_heads": 1, "head_dim": 16},
    "gpt2": {},
    "gpt_neox": {},
    "phi": {},  # a bias in the output layer
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "gemma2": {"final_logit_softcapping": 2.0, "num_key_value_heads": 1, "head_dim": 16},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 4, "router_aux_loss_coef": 0.0},
}


LENGTHS = [[70, 1, 29], [100], [40, 35]]  # of the documents in each row; the last row is padded


def build(model_type, **fields):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **SIZES, **tokens, **ARCHITECTURES.get(model_type, {}) | fields)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.get_output_embeddings().parameters():
            parameter.normal_(std=0.3)  # logits large enough for a cap to change them
    return model


def packed_batch():
    inputs, targets = torch.randint(VOCABULARY, (2, 3, 100), generator=torch.Generator().manual_seed(1))
    targets[2, 75:] = -100
    positions = [[place for length in row for place in range(length)] for row in LENGTHS]
    positions[2] += range(35, 60)
    codes = torch.zeros(3, 1, dtype=torch.int64)
    return {"input_ids": inputs, "shift_labels": targets, "position_ids": torch.tensor(positions), "lang_code": codes}


def stock_row_sums(model, batch):
    sums = []
    for inputs, targets, lengths in zip(batch["input_ids"], batch["shift_labels"], LENGTHS, strict=True):
        logits = torch.cat([model(input_ids=part[None]).logits[0] for part in inputs[: sum(lengths)].split(lengths)])
        sums.append(torch.nn.functional.cross_entropy(logits, targets[: sum(lengths)], reduction="sum"))
    return torch.stack(sums)
