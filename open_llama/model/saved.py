"""A model in its files, whose weights are read, changed and written a few rows at a time, and never held whole."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import load_state_dict

from open_llama import compat
from open_llama.base_model import model_file, tensors_in, weight_files
from open_llama.checkpoints.damage import verify_model
from open_llama.errors import UserError, as_user_error, from_folder_or_hub
from open_llama.model.overrides import with_fields

PART_SIZE = 1 << 20  # the entries of a weight that are handled at once
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "F8_E8M0": torch.float8_e8m0fnu},
}


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that is made when its rows are asked for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Callable[[slice], Tensor]  # a scalar counts as one row. The result must not be changed in place.

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, torch.atleast_1d(tensor.detach()).__getitem__)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def spans(self, ids: Tensor | None = None) -> Iterator[slice]:
        """Yield the rows of each of its parts, or of those parts that have any of these rows."""
        height = max(1, PART_SIZE // max(1, math.prod(self.shape[1:])))
        firsts = range(0, len(self), height) if ids is None else (ids // height * height).unique().tolist()
        return (slice(first, min(first + height, len(self))) for first in firsts)

    def parts(self) -> Iterator[Tensor]:
        return map(self.rows, self.spans())

    def whole(self) -> Tensor:
        """Return the tensor, which is a copy."""
        found = self.rows(slice(0, 0)).new_empty(len(self), *self.shape[1:])
        for span in self.spans():
            found[span] = self.rows(span)
        return found.view(self.shape)

    def at(self, ids: Tensor) -> Tensor:
        """Return the rows with these numbers."""
        found = self.rows(slice(0, 0)).new_empty(len(ids), *self.shape[1:])
        for span in self.spans(ids):
            inside = (ids >= span.start) & (ids < span.stop)
            found[inside] = self.rows(span)[ids[inside] - span.start]
        return found

    def to(self, dtype: torch.dtype | None) -> "Weight":
        """Return a floating-point weight in `dtype`, and any other as it is."""
        if dtype is None or not self.dtype.is_floating_point:
            return self
        return Weight(self.shape, dtype, lambda rows: self.rows(rows).to(dtype))


def set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    for each in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        each.dtype = dtype


def untie(model: PreTrainedModel, config: PreTrainedConfig) -> tuple[str, str]:
    """Mark `config` as untied, and return the name of the output layer's weight in the files, and in the model."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    [key] = (f"{name}.weight" for name, each in model.named_modules() if each is model.get_output_embeddings())
    [name] = compat.as_in_files(model, {key: model.get_parameter(key)})
    return name, key


def auto_class(architecture: PreTrainedConfig, whole: bool) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    """Return the class that loads such a model. Unless it must be `whole`, that may leave out a vision tower."""
    has_tower = architecture.get_text_config() is not architecture
    if has_tower and type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        causal = type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return AutoModelForCausalLM if causal and not whole else AutoModelForImageTextToText
    return AutoModelForCausalLM


@dataclass(frozen=True)
class SavedModel:
    """A model's settings, and its weights under the names that its files have."""

    name: str
    config: PreTrainedConfig
    generation_config: GenerationConfig | None  # None if it has no such file
    weights: dict[str, Weight]
    trust_remote_code: bool
    revision: str | None
    is_overridden: bool = False  # whether its config is no longer that in its files

    @classmethod
    def open(cls, name: str, trust_remote_code: bool, revision: str | None = None, key: str = "model") -> Self:
        with from_folder_or_hub(key, name) as path:
            verify_model(Path(path), key)
            config = AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=trust_remote_code)
            if not (files := weight_files(name, key=key, revision=revision)):
                raise UserError(f"{key}: {name} holds no weights")
            weights = {weight_name: weight for file in files for weight_name, weight in _weights_in(file).items()}
            return cls(name, config, generation_settings(name, key, revision), weights, trust_remote_code, revision)

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model without values, in the class that it was saved from."""
        return self.built(self.config)

    def built(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Return a model without values, in the class that this one was saved from."""
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        with as_user_error(f"model: cannot load {self.name}"), torch.device("meta"):
            if kind and isinstance(config, kind.config_class) and not hasattr(config, "auto_map"):
                return kind(config)
            return auto_class(config, whole=True).from_config(config, trust_remote_code=self.trust_remote_code)

    @cached_property
    def model_names(self) -> dict[str, tuple[str, bool]]:
        """What `compat.names_in_model` says of the `skeleton`."""
        return compat.names_in_model(self.skeleton, self.weights)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The precision of most of its weights. The config's own field may not tell the truth."""
        sizes: dict[torch.dtype, int] = {torch.float32: 0}
        for weight in self.weights.values():
            sizes[weight.dtype] = sizes.get(weight.dtype, 0) + math.prod(weight.shape) * weight.dtype.is_floating_point
        return max(sizes, key=sizes.__getitem__)

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    def complete(self) -> Self:
        """Return the model, or refuse it if its files lack a weight."""
        state, names = self.skeleton.state_dict(keep_vars=True), self.model_names.values()
        given = {state[key] for key, _ in names}  # a tied weight is saved once
        reshaped = {key.rsplit(".", 2)[0] for key, converted in names if converted}  # may fill their neighbours too
        missing = [key for key, weight in self.skeleton.named_parameters() if weight not in given]
        if missing := [key for key in missing if not (self.is_quantized or key.startswith(tuple(reshaped)))]:
            raise UserError(f"model: {self.name} lacks weights that would be left random: {', '.join(missing[:3])}")
        return self

    def originals(self, model: PreTrainedModel) -> dict[Tensor, Weight]:
        """Return, for each weight that was loaded into `model` as it is, that in the files.

        Reading there spares the memory of a mapped file, and gives the values from before any quantization.
        """
        state, names = model.state_dict(keep_vars=True), compat.names_in_model(model, self.weights)
        plain = {name: key for name, (key, converted) in names.items() if not (converted or self.is_quantized)}
        return {state[key]: self.weights[name] for name, key in reversed(plain.items())}

    def with_fields(self, changes: Mapping[str, Any] | None) -> Self:
        return replace(self, config=with_fields(self.config, changes), is_overridden=True) if changes else self

    def with_weights(self, weights: Mapping[str, Weight], config: PreTrainedConfig | None = None) -> Self:
        return replace(self, weights=self.weights | dict(weights), config=config or self.config)

    def stopping_at(self, ids: list[int]) -> Self:
        """Return the model with these among its stop tokens. One without generation settings gets its config's."""
        if not ids:
            return self
        add_stop_tokens(settings := self.generation_config or GenerationConfig.from_model_config(self.config), ids)
        return replace(self, generation_config=settings)

    def save(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Write a plain model into `folder`, with each weight in `dtype` or else in its own."""
        set_dtype(self.config, dtype or self.dtype)
        self.config.save_pretrained(folder)
        if self.generation_config:  # `save_pretrained` refuses settings that published models have
            self.generation_config.to_json_file(folder / "generation_config.json")
        if hasattr(self.config, "auto_map") and self.skeleton.is_remote_code():
            transformers.dynamic_module_utils.custom_object_save(self.skeleton, folder)
        _write(folder / "model.safetensors", {name: weight.to(dtype) for name, weight in self.weights.items()})


def generation_settings(model: str, key: str, revision: str | None = None) -> GenerationConfig | None:
    """Return the generation settings in the files of a model or an adapter, if it has any."""
    file = model_file(model, "generation_config.json", key, revision)
    with as_user_error(f"{key}: cannot load {file}"):
        return GenerationConfig.from_pretrained(os.path.dirname(file)) if file else None


def add_stop_tokens(settings: GenerationConfig, ids: Iterable[int]) -> None:
    """Make generation stop at these tokens too. The settings' own stay, and stay first."""
    own = [settings.eos_token_id] if isinstance(settings.eos_token_id, int) else settings.eos_token_id or []
    if new := [index for index in dict.fromkeys(ids) if index not in own]:
        settings.eos_token_id = [*own, *new]


def _weights_in(path: str) -> dict[str, Weight]:
    """Return the weights in a safetensors file or a pickle."""
    if not path.endswith(".safetensors"):
        return {name: Weight.of(tensor) for name, tensor in load_state_dict(path).items()}
    return {
        name: Weight(shape, _DTYPES[code], partial(_read_rows, path, place.start, shape, _DTYPES[code]))
        for name, code, shape, place in tensors_in(path)
    }


def _read_rows(path: str, start: int, shape: tuple[int, ...], dtype: torch.dtype, rows: slice) -> Tensor:
    """Read rows of a tensor. The safetensors library would map the file, and keep all that was read in memory."""
    first, end, _ = rows.indices(shape[0] if shape else 1)
    found = torch.empty(max(0, end - first), *shape[1:], dtype=dtype)
    with as_user_error(f"cannot read {path}"), open(path, "rb") as file:
        file.seek(start + first * math.prod(shape[1:]) * dtype.itemsize)
        if file.readinto(_bytes_of(found)) != found.nbytes:
            raise OSError("it has become shorter")
    return found


def _write(path: Path, weights: Mapping[str, Weight]) -> None:
    """Write a safetensors file part by part. The library takes only whole tensors, and all of them at once."""
    codes, end = {dtype: code for code, dtype in _DTYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    order = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)  # which keeps each one aligned
    for name in order:
        weight, start = weights[name], end
        end += math.prod(weight.shape) * weight.dtype.itemsize
        header[name] = {"dtype": codes[weight.dtype], "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            for part in weights[name].parts():
                file.write(_bytes_of(part.cpu().contiguous()))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
