"""Tiny random chat models of today's families, from their real classes, and saved as they are published."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.support.bases import from_sentencepiece, prose

CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.1}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LOCAL = {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_SCALED = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SCALED["original_max_position_embeddings"] = 32
_GEMMA_3 = _LOCAL | {"query_pre_attn_scalar": 24}
_GEMMA_4 = _LOCAL | {"num_hidden_layers": 4, "layer_types": _LOCAL["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA_4 |= {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 5.0}
_GEMMA_4 |= {"use_double_wide_mlp": True}
_QWEN_3_5 = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_QWEN_3_5 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN_3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}

# The model type, its kind of tokenizer, the fields of its text config, and those of a vision tower.
FAMILIES = {
    "gemma 4": ("gemma4", "gemma", _GEMMA_4, _VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "qwen 3.5": (
        "qwen3_5",
        "qwen3_5",
        _QWEN_3_5,
        {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64},
    ),
    "qwen 3 moe": ("qwen3_moe", "qwen2", _EXPERTS, None),
    "lfm2": ("lfm2", "llama3", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}, None),
    "llama 3": ("llama", "llama3", {"rope_parameters": _SCALED}, None),
    "qwen 2.5": ("qwen2", "qwen2", {"tie_word_embeddings": True}, None),
    "qwen 3": ("qwen3", "qwen2", {"head_dim": 32}, None),
    "gemma 3": ("gemma3", "gemma", _GEMMA_3, _VISION | {"image_size": 16, "patch_size": 4}),
    "gemma 3 text": ("gemma3_text", "gemma", _GEMMA_3, None),
    "mistral": ("mistral", "llama2", {"sliding_window": None}, None),
    "mistral 3": ("mistral3", "llama2", {"sliding_window": None}, _VISION | {"image_size": 16, "patch_size": 4}),
    "mixtral": ("mixtral", "llama2", {"num_local_experts": 4}, None),
}


def chat_tokenizer(kind, texts=None):
    texts = texts or prose("base", 200)
    if kind in ("llama2", "gemma"):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = from_sentencepiece("llama2", texts, Path(folder))
        model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        if kind == "gemma":
            special = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
            tokenizer = transformers.GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), **special)
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    else:
        backend = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
        steps = [pre_tokenizers.Split(Regex(_LLAMA_3), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if kind == "smollm" else pre_tokenizers.Sequence(steps)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=360, initial_alphabet=alphabet))
        if kind.startswith("qwen"):
            model = json.loads(backend.to_str())["model"]
            kind = transformers.Qwen2Tokenizer if kind == "qwen2" else transformers.Qwen3_5Tokenizer
            tokenizer = kind(model["vocab"], list(map(tuple, model["merges"])), eos_token="<|im_end|>")
            tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
        else:
            bos = "<|im_start|>" if kind == "smollm" else "<|begin_of_text|>"
            backend.add_special_tokens([bos, "<|endoftext|>", "<|im_start|>", "<|im_end|>"])
            if kind == "llama3":
                special = [(bos, backend.token_to_id(bos))]
                backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=special)
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_object=backend, bos_token=bos, eos_token="<|im_end|>"
            )
    tokenizer.chat_template = "{{ bos_token }}" * (kind in ("llama3", "llama2", "gemma")) + CHAT_ML
    return tokenizer


def save_family(name, folder="base", texts=None, seed=0, dtype=torch.bfloat16, tokenizer=None, **fields):
    """Gemma 3's tokenizer has one token more than its model, and Qwen's models have spare rows."""
    model_type, kind, text, vision = FAMILIES[name]
    tokenizer = tokenizer or chat_tokenizer(kind, texts)
    if vision or kind == "gemma":
        tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    size = len(tokenizer) + {"gemma 3 text": -1, "qwen 2.5": 9, "qwen 3.5": 100}.get(name, 0)
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text = {**_TEXT, **text, **ids, "vocab_size": size, **fields}
    text |= {"vocab_size_per_layer_input": size} if model_type == "gemma4" else {}
    torch.manual_seed(seed)
    if vision:
        image = {"image_token_index" if model_type in ("gemma3", "mistral3") else "image_token_id": len(tokenizer) - 1}
        config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **image)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **text))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)  # or a misplaced norm would go unseen
    stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=list(dict.fromkeys(stops)))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "README.md").write_text("---\nlicense: other\nlicense_name: tiny-licence\n---\n# Tiny\n")
    Path(folder, "LICENSE").write_text("The terms.")
    if vision:
        Path(folder, "preprocessor_config.json").write_text('{"do_resize": true}')
    return stock(folder)


def stock(folder):
    """The tokenizer and the model, as stock code loads them in fp32."""
    kind = (
        AutoModelForImageTextToText
        if AutoConfig.from_pretrained(folder).model_type == "mistral3"
        else AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not (report["missing_keys"] or report["mismatched_keys"])
    return AutoTokenizer.from_pretrained(folder), model


@torch.no_grad()
def logits(model, tokens):
    return model.eval()(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0].cpu()


def stock_loss(model, rows):
    """The mean loss of previewed rows, from a stock forward pass over each of their documents alone."""
    total = count = 0
    for row in rows:
        real = sum(target != -100 for target in row["shift_labels"])
        starts = [place for place, position in enumerate(row["position_ids"]) if position == 0]
        for first, end in zip(starts, [*starts[1:], real], strict=True):
            found, targets = logits(model, row["input_ids"][first:end]), torch.tensor(row["shift_labels"][first:end])
            total += torch.nn.functional.cross_entropy(found, targets, reduction="sum").item()
        count += real
    return total / count
