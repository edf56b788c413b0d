"""An output layer as one matrix and a bias, be it plain or wrapped by peft."""

from typing import Any

from torch import Tensor, nn


def head_parameters(head: Any) -> tuple[Tensor, Tensor | None] | None:
    """With gradients to whatever is trained. None for a layer that is no such map, as under dropout."""
    if getattr(type(head), "forward", None) is nn.Linear.forward:  # FSDP gives the layer a subclass
        return head.weight, head.bias
    if not type(head).__module__.startswith("peft."):
        return None
    if hasattr(head, "token_adapter"):
        return (head.weight, head.original_module.bias) if type(head.original_module) is nn.Linear else None
    if hasattr(head, "modules_to_save"):
        return head_parameters(head.modules_to_save["default"])
    plain = hasattr(head, "lora_A") and not (head.lora_variant or head.lora_bias["default"])
    if plain and type(head.base_layer) is nn.Linear and type(head.lora_dropout["default"]) is nn.Identity:
        return head.base_layer.weight + head.get_delta_weight("default"), head.base_layer.bias
    return None
