"""Adapters that peft saved elsewhere. Only their tensors tell what their base was like when they were trained."""

import os
import re
from dataclasses import dataclass
from typing import Self

from torch import nn

from open_llama.base_model import has_tokenizer, weight_files
from open_llama.errors import UserError, as_user_error
from open_llama.model.saved import SavedModel
from open_llama.tokenizer.run_tokenizer import load_tokenizer

_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")  # the other values of `init_lora_weights` may change it


@dataclass(frozen=True)
class PlainAdapter:
    name: str
    shapes: dict[str, tuple[int, ...]]  # of its tensors
    last_trained_id: int  # of the tokens whose embeddings it trains, or else -1
    needs_fp32: bool  # whether peft may compute new values for the base's weights as it loads the adapter

    @classmethod
    def open(cls, name: str) -> Self:
        from peft import PeftConfig, PeftType, load_peft_weights

        if not weight_files(name, "adapter_model"):
            raise UserError(f"model: the adapter in {name} holds no weights")
        with as_user_error(f"cannot load the adapter in {name}"):
            config = PeftConfig.from_pretrained(path := os.path.expanduser(name))
            shapes = {key: tuple(tensor.shape) for key, tensor in load_peft_weights(path, "cpu").items()}
        if config.task_type not in (None, "CAUSAL_LM"):
            raise UserError(f"model: the adapter in {name} is for {config.task_type}, and not for CAUSAL_LM")
        unmergeable = ("layer_replication", "alora_invocation_tokens", "arrow_config")
        kinds = [key for key in unmergeable if getattr(config, key, None)]
        if config.is_prompt_learning or config.is_adaption_prompt or kinds:
            kind = kinds[0] if kinds else PeftType(config.peft_type).value
            raise UserError(f"model: the adapter in {name} uses {kind}, which cannot be merged; load it with peft")
        keeps_base = config.peft_type == "LORA" and config.init_lora_weights in _KEEP_THE_BASE
        trained = getattr(config, "trainable_token_indices", None) or []
        ids = [index for each in trained.values() for index in each] if isinstance(trained, dict) else trained
        return cls(name, shapes, max(ids, default=-1), not keeps_base or bool(getattr(config, "kasa_config", None)))

    @property
    def has_tower(self) -> bool:
        """Whether it was made for the class that also holds the base's vision tower."""
        return any(".language_model." in key for key in self.shapes)

    def vocabulary_size(self, base: SavedModel) -> int:
        """Return how many embeddings its base had. Where no tensor shows that, it may have more tokens."""
        ends = base.skeleton.get_input_embeddings(), base.skeleton.get_output_embeddings()
        names = [name.rpartition(".")[2] for name, layer in base.skeleton.named_modules() if layer in ends]
        by_token = rf"\.({'|'.join(names)}|embed_out)\.((\w+\.)?(base_layer\.)?(?<!lora_A\.)weight|lora_embedding_A)$"
        for key, shape in self.shapes.items():
            if len(shape) == 2 and re.search(by_token, key):
                return shape[key.endswith("lora_embedding_A")]
        own = len(load_tokenizer(self.name, base.trust_remote_code)) if has_tokenizer(self.name) else 0
        return max(own, self.last_trained_id + 1, base.config.get_text_config().vocab_size)

    def widen_replaced(self, model: nn.Module) -> None:
        """Put into fp32 the weights of the base that the adapter brings anew, since loading would round them."""
        replaced = {_last_names(key) for key in self.shapes}
        for name, weight in model.named_parameters(remove_duplicate=False):
            if _last_names(name) in replaced and weight.is_floating_point():
                weight.data = weight.data.float()


def _last_names(key: str) -> tuple[str, ...]:
    return tuple(name for name in key.split(".") if name not in ("base_layer", "token_adapter"))[-2:]
