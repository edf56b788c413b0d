"""LoRA through peft: make an adapter, and put a saved one back on its base."""

import dataclasses
import logging
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_llama.base_model import AdapterBase
from open_llama.config.schema import Lora
from open_llama.errors import UserError, as_user_error, unknown_key
from open_llama.fingerprint import weights_checksum
from open_llama.model import Model
from open_llama.model.frozen import widen_on_use
from open_llama.model.probes import towers
from open_llama.model.saved import Weight
from open_llama.model.vocabulary import Parts, add_rows, token_weights

if TYPE_CHECKING:
    from peft import LoraConfig, PeftConfig, PeftModel

logger = logging.getLogger(__name__)

_OWN_KEYS = {"rows_only_steps", "quantize"}
# The fields of `LoraConfig` that are restricted, each with the values allowed and the reason to refuse others.
_FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "init_lora_weights": ((True, False, "gaussian", "orthogonal"), "it changes the base, or has to read data first"),
    "layer_replication": ((None,), "the result would not be a model of the base's shape"),
    "alora_invocation_tokens": ((None,), "such an adapter cannot be merged"),
    "inference_mode": ((False,), "nothing would be trained"),
    "task_type": (("CAUSAL_LM",), "this trains a causal language model"),
}


def lora_config(lora: Lora) -> "LoraConfig":
    """Return peft's `LoraConfig` for the config's `lora` section, or raise a `UserError` that names the bad key."""
    from peft import LoraConfig  # importing peft takes a second, which runs without LoRA are spared

    given, fields = lora.model_dump(exclude=_OWN_KEYS), {f.name: f for f in dataclasses.fields(LoraConfig)}
    for key, value in given.items():
        if key not in fields:
            hint = "lora.rank: unknown key; did you mean lora.r?" if key == "rank" else None
            raise UserError(hint or unknown_key("lora", key, [*fields, *_OWN_KEYS]))
        if key in _FIXED and value not in _FIXED[key][0]:
            raise UserError(f"lora.{key}: refused, because {_FIXED[key][1]}")
        if type(default := fields[key].default) in (int, float, bool) and key not in _FIXED:
            try:
                given[key] = TypeAdapter(int | float if key == "lora_alpha" else type(default)).validate_python(value)
            except ValidationError as error:
                raise UserError(f"lora.{key}: {error.errors()[0]['msg']}") from None
    with as_user_error("lora"):
        return LoraConfig(**{"task_type": "CAUSAL_LM", **given})


def model_checksum(model: PreTrainedModel, originals: Mapping[Tensor, Weight]) -> str:
    """Return a checksum of the weights in fp32. It ignores their names, which releases of transformers change."""
    weights = []
    for key, weight in model.named_parameters():
        if hasattr(weight, "quant_state") and originals and weight not in originals:
            raise UserError(f"lora.quantize: cannot find {key} in the model's files; leave the key out")
        parts = (originals[weight] if weight in originals else Weight.of(weight)).parts()
        weights.append(part.cpu().float().contiguous().numpy().data for part in parts)
    return weights_checksum(weights)


def with_new_adapter(
    model: PreTrainedModel, lora: Lora, base: AdapterBase, new_ids: Set[int], added_words: Set[int]
) -> "PeftModel":
    """Return the model with a new adapter, which also trains each weight's rows for the tokens in `new_ids`.

    LoRA alone would leave those as they began. `added_words` are trained too if they can be: a user who has added them
    to the model's own tokenizer has left no sign of whether they are new.
    """
    from peft import get_peft_model

    config = lora_config(lora)
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embeddings.weight is head.weight
    adapts_ends = _targets(config, [names[embeddings], names[head]])
    new_ids = new_ids if adapts_ends or isinstance(config.trainable_token_indices, dict) else new_ids | added_words
    owners = dict.fromkeys(name.rpartition(".")[0] for name in (token_weights(model) if new_ids else ()))
    tables = [name for name in owners if isinstance(model.get_submodule(name), nn.Embedding | nn.Linear)]
    whole = {
        name for name in (*tables, names[embeddings], names[head]) if name.endswith(tuple(config.modules_to_save or ()))
    }
    if tied and whole & {names[embeddings], names[head]}:  # train the tied layers as one, or they would drift apart
        config.modules_to_save = [*(config.modules_to_save or ()), *({names[embeddings]} - whole)]
        config.ensure_weight_tying = True
        whole.add(names[embeddings])
    if new_ids:
        given = config.trainable_token_indices or []
        if isinstance(given, dict):
            raise UserError("lora.trainable_token_indices: give a list, since this model has new tokens to train too")
        layers = [name for name in tables if name not in whole and not (tied and name == names[head])]
        config.trainable_token_indices = dict.fromkeys(layers, sorted({*new_ids, *given})) or None
        logger.info("the embeddings of %d new tokens and language tokens are trained with the adapter", len(new_ids))
    if lora.rows_only_steps and not (config.trainable_token_indices or whole):
        raise UserError("lora.rows_only_steps: this model has no new tokens and no language tokens to train")
    if new_ids and adapts_ends:
        raise UserError(
            "lora.target_modules: cannot hold the embeddings or the output layer while new tokens are trained"
        )
    if idle := towers(model):
        others = config.exclude_modules or ()
        patterns = [others] if isinstance(others, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(others)]
        config.exclude_modules = "|".join([*patterns, *(rf"{re.escape(name)}(\..*)?" for name in idle)])
    with as_user_error("lora"):
        return _wrapped(partial(get_peft_model, peft_config=config), model, base, config)


def with_saved_adapter(model: PreTrainedModel, adapter: str, base: AdapterBase) -> "PeftModel":
    """Return the model with the adapter that is saved in `adapter`, ready to be trained further."""
    from peft import PeftConfig, PeftModel

    def check(_: nn.Module, keys: tuple[list[str], list[str]]) -> None:  # peft would only warn, and go on without them
        for fault, names in zip(("lacks", "has no layer for its"), keys, strict=True):
            for name in (name for name in names if ".lora_" in name):
                raise UserError(f"model: the adapter in {adapter} does not fit {base.model}: it {fault} {name}")

    path = os.path.expanduser(adapter)
    with as_user_error(f"cannot load the adapter in {adapter}"), model.register_load_state_dict_post_hook(check):
        load = partial(PeftModel.from_pretrained, model_id=path, is_trainable=True, torch_device="cpu")
        return _wrapped(load, model, base, PeftConfig.from_pretrained(path))


def grow_base(model: PreTrainedModel, first: int, parts: Parts, originals: Mapping[Tensor, Weight]) -> None:
    """Give a base rows for new tokens. The output layer's bias stays, and is zero for more, since no adapter has it."""
    bias = model.get_output_embeddings().bias
    add_rows(model, first, parts, originals)
    if bias is not None and (grown := model.get_output_embeddings().bias) is not bias:
        grown.data = nn.functional.pad(bias.data, (0, len(grown) - len(bias)))


def _wrapped(
    wrap: Callable[[PreTrainedModel], Model], model: PreTrainedModel, base: AdapterBase, config: "PeftConfig"
) -> "PeftModel":
    """Return the peft model that `wrap` makes of a model which has the adapter's vocabulary."""
    model.get_input_embeddings().padding_idx = None  # the pad token may be the start token, or one to train
    model.name_or_path = base.model
    # peft makes its copies of layers in their precision, and DoRA takes the norms of the frozen weights.
    copied, dora = tuple(getattr(config, "modules_to_save", None) or ()), getattr(config, "use_dora", False)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.is_floating_point() and (dora or weight.ndim == 1 or any(f"{each}." in name for each in copied)):
            weight.data = weight.data.float()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        adapted = wrap(model)
    widen_on_use(adapted)
    adapted.peft_config["default"].base_model_name_or_path = base.model
    adapted.save_pretrained = partial(_save, adapted)  # type: ignore[method-assign]
    adapted.adapter_base = base
    return adapted


def _save(adapted: "PeftModel", folder: str, **options: Any) -> None:
    """Save an adapter with its generation settings, whose stop tokens may be more than the base's."""
    # By default peft asks the Hub about the base at every save, and then stores all of a resized embedding.
    type(adapted).save_pretrained(adapted, folder, save_embedding_layers=False, **options)
    if adapted.can_generate():
        adapted.generation_config.to_json_file(os.path.join(folder, "generation_config.json"))


def _targets(config: "LoraConfig", names: Sequence[str]) -> bool:
    """Return whether LoRA would be applied to any of the layers with these names."""
    from peft.tuners.tuners_utils import check_target_module_exists

    return config.target_modules is not None and any(check_target_module_exists(config, name) for name in names)


def weights_besides_embeddings(adapted: "PeftModel") -> list[nn.Parameter]:
    """Return the trained weights outside the embeddings and the output layer. They wait for `rows_only_steps`."""
    tables = [layer for layer in adapted.modules() if hasattr(layer, "token_adapter")]
    ends = {adapted.get_input_embeddings(), adapted.get_output_embeddings(), *tables}
    rows = {weight for layer in ends for weight in layer.parameters()}
    return [weight for weight in adapted.parameters() if weight.requires_grad and weight not in rows]
