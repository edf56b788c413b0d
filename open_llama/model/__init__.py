"""The model of a run: building and loading it, LoRA, attention, the loss, and probes of how it behaves."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

Model: TypeAlias = "PreTrainedModel | PeftModel"  # a model by itself, or with an adapter
