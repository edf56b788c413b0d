"""The model of a run: building and loading it, LoRA, attention, the loss, and probes of how it behaves."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from peft import PeftModel
    from torch import Tensor
    from transformers import PreTrainedModel

Model: TypeAlias = "PreTrainedModel | PeftModel"  # a model by itself, or with an adapter


def local_part(tensor: "Tensor") -> "Tensor":
    """Return this rank's shard of a tensor under FSDP2, and else the tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
