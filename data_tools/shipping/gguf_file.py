"""Writing a GGUF file for llama.cpp and Ollama: the tokenizer, the chat settings and the quantized tensors."""

import json
import logging
import re
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from transformers import PreTrainedTokenizerBase

from data_tools.shipping.gguf_layouts import layout_of
from data_tools.vocabulary.portability import KnownTokenizer, known_tokenizer, unwritable_token
from data_tools.vocabulary.spec import BYTE_TOKEN, Spec, spec_of
from open_llama.checkpoints.origin import Origin
from open_llama.errors import UserError, under_key
from open_llama.model.saved import SavedModel, Weight
from open_llama.tokenizer.delimiters import default_template
from open_llama.tokenizer.run_tokenizer import DocumentStart

logger = logging.getLogger("open_llama.export")

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_IN_FP32 = ("ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight")  # as llama.cpp's kernels need them
_STOP_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # llama.cpp stops at each of these, besides EOS
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_ANOTHER_TOKENIZER = (
    "If `tokenizer extend` made it, extend the base again with --portable, and train that. "
    "If an earlier release trained it, train a new one. "
)


def check_portable(model: SavedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a model that llama.cpp would not run as transformers does, or would give other ids."""
    with under_key("--gguf"):
        context = layout_of(model).settings["context_length"]
        spec, _ = _as_known(tokenizer)
    if context < model.config.get_text_config().max_position_embeddings:
        logger.warning("llama.cpp lacks this model's sliding window, so the file's context ends at %d tokens", context)
    if "NFC" in json.dumps(spec["normalizer"]):
        logger.warning("llama.cpp does not normalise text, so bring it into Unicode's form NFC to get this model's ids")


def write_gguf(
    path: Path,
    model: SavedModel,
    tokenizer: PreTrainedTokenizerBase,
    start: DocumentStart | None,
    precision: str,
    name: str,
) -> None:
    """Write the language model of a plain folder, without any vision tower. `precision` is f16 or q8_0.

    `start` says how its documents began, if it was trained here.
    """
    layout = layout_of(model)
    writer = gguf.GGUFWriter(path, layout.architecture)
    # By these names llama.cpp would strip the spaces beside added tokens, whatever the model is.
    writer.add_name(re.sub(r"(?i)(phi)-?(3)|(modern)-(bert)", r"\1\3_\2\4", name))
    writer.add_file_type(_FILE_TYPES[precision])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for licence in (Origin.load(path.parent) or Origin()).licences[:1]:
        for key, value in licence.items():
            writer.add_string(f"general.{key.replace('_', '.')}", value)
    for key, value in layout.settings.items():
        getattr(writer, f"add_{key}")(value)
    _add_tokenizer(writer, tokenizer, start, model.config.get_text_config().vocab_size)
    _add_generation(writer, model, tokenizer)
    types = {key: _tensor_type(key, weight, precision) for key, weight in layout.tensors.items()}
    for key, weight in layout.tensors.items():
        shape = gguf.quant_shape_to_byte_shape(weight.shape, types[key])
        writer.add_tensor_info(key, shape, np.dtype(np.uint8), int(np.prod(shape)), types[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, weight in layout.tensors.items():
            writer.write_tensor_data(_stored(key, weight, types[key]))
    finally:
        writer.close()


def _tensor_type(name: str, weight: Weight, precision: str) -> TensorType:
    if len(weight.shape) < 2 or name.endswith(_IN_FP32):
        return TensorType.F32
    whole_blocks = weight.shape[-1] % gguf.GGML_QUANT_SIZES[TensorType.Q8_0][0] == 0
    return TensorType.Q8_0 if precision == "q8_0" and whole_blocks else TensorType.F16


def _stored(name: str, weight: Weight, kind: TensorType) -> np.ndarray:
    """Return the bytes of a tensor, which is converted part by part."""
    stored = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, kind), np.uint8)
    for span in weight.spans():
        part = weight.rows(span).float()
        if kind == TensorType.F16 and not part.abs().max() <= np.finfo(np.float16).max:
            raise UserError(f"--gguf: {name} has values that do not fit f16")
        stored.reshape(len(weight), -1)[span] = gguf.quantize(part.numpy(), kind).view(np.uint8).reshape(len(part), -1)
    return stored


def _as_known(tokenizer: PreTrainedTokenizerBase) -> tuple[Spec, KnownTokenizer]:
    """Return the tokenizer's spec and its counterpart in llama.cpp, or refuse one that has none."""
    spec = spec_of(tokenizer)
    known = known_tokenizer(spec, adds_bos=tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id])
    if isinstance(known, str):
        remedy = "" if unwritable_token(spec) else _ANOTHER_TOKENIZER  # a new one would keep that token
        raise UserError(
            f"llama.cpp would give other ids than this model's tokenizer: {known}. {remedy}"
            "To export the model for transformers alone, leave out --gguf"
        )
    return spec, known


def _add_tokenizer(
    writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, start: DocumentStart | None, rows: int
) -> None:
    """Add a token for each of the model's rows, spare ones too."""
    spec, known = _as_known(tokenizer)
    pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
    merges = [pair for pair in spec["model"]["merges"] if " " not in "".join(pair)]  # text has no bare space by then
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    added, kinds = tokenizer.added_tokens_decoder, gguf.TokenType

    def kind(index: int) -> int:
        if index not in pieces:
            return kinds.UNUSED
        if index in added and added[index].special and len(pieces[index]) > 1:
            return kinds.CONTROL
        if index in added and not ("▁" in pieces[index] and pieces[index] in ranks):
            return kinds.USER_DEFINED
        return kinds.BYTE if known.model != "gpt2" and BYTE_TOKEN.fullmatch(pieces[index]) else kinds.NORMAL

    tokens = [pieces.get(index, f"[PAD{index}]") for index in range(rows)]
    writer.add_tokenizer_model(known.model)
    writer.add_tokenizer_pre(known.pre)
    writer.add_add_space_prefix(known.adds_space)
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind(index)) for index in range(rows)])
    if known.model == "llama":
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    ids = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk", "pad")}
    if ids["bos"] is None:  # llama.cpp would take token 11 for it
        ids["bos"] = ids["eos"]
    for name, index in ids.items():
        if index is not None and index < rows:
            getattr(writer, f"add_{name}_token_id")(index)
    around = tokenizer("")["input_ids"]
    adds_bos = around[:1] == [tokenizer.bos_token_id]
    opens_otherwise = start is not None and start.id != start.default_id
    writer.add_add_bos_token(adds_bos and not opens_otherwise)
    if start and opens_otherwise:
        forced = "; llama.cpp puts Gemma's BOS before it all the same" if known.model == "gemma4" else ""
        logger.info(
            "the model's documents began with a token such as %s, so begin prompts with it%s", start.token, forced
        )
    writer.add_add_eos_token(around[adds_bos:] == [tokenizer.eos_token_id])
    if template := default_template(tokenizer):
        writer.add_chat_template(template)


def _add_generation(writer: gguf.GGUFWriter, model: SavedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Add the other tokens that end a reply, and the defaults for sampling."""
    settings = model.generation_config.to_diff_dict() if model.generation_config else {}
    stops = [index for index in np.ravel(settings.get("eos_token_id", [])).tolist() if index != tokenizer.eos_token_id]
    if len(stops) > len(_STOP_KEYS):
        raise UserError(f"--gguf: a file has room for {len(_STOP_KEYS) + 1} stop tokens; take some out of eos_token_id")
    for key, index in zip(_STOP_KEYS, stops, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", index)
    for key, name in _SAMPLING.items():
        if settings.get("do_sample") and settings.get(key) is not None:
            getattr(writer, f"add_sampling_{name}")(settings[key])
    if settings.get("repetition_penalty"):
        writer.add_sampling_penalty_repeat(settings["repetition_penalty"])
