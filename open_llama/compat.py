"""Every use of a private name of a dependency, for what has no public counterpart.

Any release may move these names, so tests/test_compat.py has a test for each, and one that no other file uses any.
Importing this module imports neither torch nor transformers.
"""

import gettext
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

_Trainer: Any = object  # the mixin's real base follows it in the bases of our Trainer


class TrainerHooks(_Trainer):
    """A mixin that overrides the private methods of `transformers.Trainer`, and calls public ones of its subclass.

    The Trainers in training/resumable.py and training/trainer.py have those methods, and say what each is for.
    """

    def save_checkpoint(self, interim: bool = False) -> None:
        """Save a checkpoint outside the Trainer's schedule. Unless it is an `interim` one, tell the callbacks."""
        self._save_checkpoint(self.model_wrapped, None, interim)
        if not interim:
            self.callback_handler.on_save(self.args, self.state, self.control)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.staging_folder())

    def _save_checkpoint(self, model: Any, trial: Any, interim: bool = False) -> None:
        with self.saving_checkpoint(interim):
            super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.save_optimizer(Path(output_dir)):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not self.load_optimizer(Path(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Callbacks see the gradient only after clipping, which hides how large it was."""
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        self.before_update(norm)
        return norm

    def _load_scaler(self, checkpoint: str) -> None:
        """Load the loss scale only in fp16. The checkpoint may have been made in another precision."""
        if self.accelerator.scaler is not None:
            super()._load_scaler(checkpoint)

    def _load_from_checkpoint(self, *_: Any) -> None:
        """Do nothing, because the model was loaded from the checkpoint before it was sharded."""

    def _load_best_model(self) -> None:
        """Do nothing, because the final model is copied from the best checkpoint."""

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        """Let a validation that opens a resumed launch count for the scheduler and the best model, as any other."""
        deferred = skip_scheduler and self.state.global_step > 0
        scores = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler and not deferred)
        if deferred:
            self.after_deferred_validation(is_best=self._determine_best_metric(scores, trial))
        return scores

    def _finalize_training(self, *args: Any) -> Any:
        self.after_last_step()
        return super()._finalize_training(*args)


def use_one_gpu(args: Any) -> None:
    """Keep the Trainer from using DataParallel with these `TrainingArguments`, as it does itself for a split model."""
    args._n_gpu = 1


def attention_name(model_config: Any) -> str:
    """Return the name of the attention implementation that the model uses."""
    return model_config._attn_implementation


def set_attention_name(model_config: Any, name: str) -> None:
    """Switch the model's attention at once. The public `set_attn_implementation` checks too much for every step."""
    model_config._attn_implementation = name


def optional_model_file(folder_or_hub_name: str, filename: str, revision: str | None = None) -> str | None:
    """Return the local path of a model's file, downloaded if need be, or None if the model has no such file."""
    from transformers.utils import cached_file

    return cached_file(folder_or_hub_name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)


def names_in_model(model: Any, saved_names: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """Return the weight of the model that each tensor of its files is loaded into, and whether it is reshaped for that.

    An expert's matrix, for one, becomes a part of a stack. A tensor that the model has no use for is left out.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms, state, found = get_model_conversion_mapping(model), model.state_dict(), {}
    rules = [[each for each in transforms if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)]
    for name in saved_names:
        for renamings, converters in (rules, ([], [])):
            key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if key in state:
                found[name] = key, pattern is not None
                break
    return found


def as_in_files(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Return these weights of the model with the names and in the shapes that `save_pretrained` would give them."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, weights)


def reading_without_mapping() -> AbstractContextManager[Any]:
    """Make `from_pretrained` read each tensor by itself. A file that it maps stays in memory beside any copies."""
    from safetensors import safe_open

    return patch("transformers.modeling_utils.safe_open", lambda *a, **k: safe_open(*a, **k | {"backend": "pread"}))


def render_chat(template: str, messages: list[dict[str, Any]], **variables: Any) -> str:
    """Return what `apply_chat_template` would, without the tokenizer."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template([messages], chat_template=template, **variables)[0][0]


def compile_error() -> type[Exception]:
    """Return the base class of what `torch.compile` raises for code that it cannot compile."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def mark_length_as_dynamic(tensor: Any) -> None:
    """Tell `torch.compile` that the tensor's first dimension varies, so that a new length does not compile anew."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, 0)


def has_checkpoint_wrapper(layer: Any) -> bool:
    """Return whether this is the wrapper in which FSDP's own activation checkpointing puts a layer."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

    return isinstance(layer, ActivationWrapper)


def kill_loader_workers(iterator: Any) -> None:
    """End the workers behind an iterator of a `DataLoader`, even those that ignore SIGTERM or wait for the network.

    Do nothing for None, or for an iterator without workers.
    """
    if workers := getattr(iterator, "_workers", None):
        iterator._shutdown_workers()
        for worker in workers:
            worker.kill()


def catalog_messages(translations: gettext.GNUTranslations) -> dict[str | tuple[str, int], str]:
    """Return every translation in a gettext catalog, by its message or, for a plural, by (message, form)."""
    return translations._catalog  # type: ignore[attr-defined]
