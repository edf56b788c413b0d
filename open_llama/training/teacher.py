"""A frozen model whose predictions are part of the loss on the rows of some sources. No checkpoint holds it."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainingArguments

from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.errors import UserError
from open_llama.loader import Batch
from open_llama.model.building import scored_model
from open_llama.model.frozen import round_frozen_layers
from open_llama.model.loss import head_parameters, matmul_dtype, takes_lang_code
from open_llama.model.loss_kernels import SoftTargets
from open_llama.model.vocabulary import add_rows, parts_of_tokens, vocabulary_size
from open_llama.run_data import RunData
from open_llama.tokenizer.run_tokenizer import load_tokenizer
from open_llama.training.fast_path import FastPath, ModelTraits
from open_llama.training.weights import LoadedModel

logger = logging.getLogger(__name__)


def announce_teacher(config: Config, own: PreTrainedTokenizerBase) -> int | None:
    """Say what the teacher teaches, and return the first id of the run's tokenizer that it lacks, if any."""
    taught, unknown = config.teacher_weights, _first_unknown_id(config, own)
    logger.info("%s teaches with a weight of %g: %s", config.teacher_name, max(taught.values()), listed(list(taught)))
    lacks_words = unknown and not own.added_tokens_decoder.keys() >= set(range(unknown, len(own)))
    if config.teacher and not config.teacher.sources and (lacks_words or config.teacher_name == config.model):
        logger.warning(
            "teacher.sources: is not set, so on every source the model is held to %s. To learn a new language, list "
            "only the sources that are replayed",
            "a teacher that never predicts its new tokens" if lacks_words else "its own start",
        )
    return unknown


def _first_unknown_id(config: Config, own: PreTrainedTokenizerBase) -> int | None:
    """Return the first id of the run's tokenizer that the teacher's lacks, if any. Refuse two that disagree."""
    name = config.teacher_name
    try:
        tokenizer = load_tokenizer(name, config.trust_remote_code, "teacher.model")
    except UserError as error:
        if name == config.model:  # which the run reads with its own tokenizer too
            return None
        raise UserError(str(error).replace("name one with the tokenizer key", "save its tokenizer there")) from None
    ours, theirs = ({index: token for token, index in each.get_vocab().items()} for each in (own, tokenizer))
    end, control = max(theirs) + 1, tokenizer.added_tokens_decoder
    for index in range(end):
        if ours.get(index) != theirs.get(index) and (index in ours or index not in control):
            found = (repr(each[index]) if index in each else "no token" for each in (theirs, ours))
            raise UserError(
                f"teacher.model: the vocabularies disagree, since id {index} is {next(found)} in {name}, and "
                f"{next(found)} in this run. Train with the teacher's tokenizer, or with one that extends it"
            )
    return end if max(ours) >= end else None


class Teacher:
    """The config's teacher, which every rank holds whole and in the precision of its files."""

    def __init__(self, config: Config, args: TrainingArguments, data: RunData, student: LoadedModel) -> None:
        weights, packed = config.teacher_weights, data.plan.packs_documents
        self._share = max(weights.values())
        self._teaches = torch.tensor([source.name in weights for source in data.plan.sources])
        unknown = data.first_untaught
        is_base = config.lora is not None and config.teacher_name == config.model
        own = config if config.teacher_name == config.model else config.replaced(config_overrides=None)
        quantize = is_base and bool(config.lora and config.lora.quantize)
        with _about_the_teacher(), torch.random.fork_rng(devices=[]):
            self._model = model = scored_model(config.teacher_name, own, 0, args.device, quantize).to(args.device)
            first = min(vocabulary_size(model), unknown or data.tokenizer.size)
            self._known = min(vocabulary_size(student.model), vocabulary_size(model), unknown or sys.maxsize)
            if first < data.tokenizer.size:  # so that it can read the ids that it never predicts
                add_rows(model, first, parts_of_tokens(data.tokenizer.load(config.trust_remote_code), first))
            self.traits = ModelTraits.of(model, config.data.seq_length, packed)
        if is_base:
            _share_frozen_weights(model, student.model.get_base_model())
        head = model.get_output_embeddings()
        if not (student.traits.transform and self.traits.transform and (parameters := head_parameters(head))):
            raise UserError("teacher: both models need a linear output layer, without dropout")
        self._transform, self._output_layer = self.traits.transform, parameters
        self._fast = FastPath(model, self.traits, config.replaced(attn_implementation=None), args, packed)
        if args.bf16 or args.fp16:
            round_frozen_layers(model, torch.bfloat16 if args.bf16 else torch.float16)
        self._hidden: list[Tensor] = []
        head.forward = self._keep_hidden

    def lesson(self, batch: Batch, sources: Tensor) -> "_Lesson | None":
        """Return the lesson for a batch on the host, unless none of its rows is from a source that has the teacher."""
        if not (taught := self._teaches[sources]).any():
            return None
        keys = batch.keys() - {"shift_labels", *([] if takes_lang_code(self._model) else ["lang_code"])}
        inputs = self._fast.on_device({key: batch[key][taught] for key in keys})
        return _Lesson(self, inputs, *(each.nonzero()[:, 0].to(self._model.device) for each in (taught, ~taught)))

    @torch.no_grad()
    def soft_targets(self, inputs: dict[str, Any]) -> SoftTargets:
        with self._fast.running():
            self._model(**inputs, use_cache=False)
        hidden = self._hidden.pop().flatten(0, 1)
        weight, bias, _ = self._output_layer(dtype := matmul_dtype(hidden))
        weight, bias = weight[: self._known].to(dtype), None if bias is None else bias[: self._known]
        return SoftTargets(hidden.to(dtype), weight, bias, self._transform, self._share)

    def _keep_hidden(self, hidden: Tensor) -> Tensor:
        """Stand in for the output layer, so that no logits are computed for the whole batch."""
        self._hidden.append(hidden)
        return hidden[..., :1]


class _Lesson:
    """The teacher runs only when the student's loss asks for it, and so in the student's precision."""

    def __init__(self, teacher: Teacher, inputs: dict[str, Any], taught: Tensor, others: Tensor) -> None:
        self._teacher, self._inputs, self.taught, self.others = teacher, inputs, taught, others

    def soft_targets(self) -> SoftTargets:
        return self._teacher.soft_targets(self._inputs)


def _share_frozen_weights(teacher: nn.Module, base: nn.Module) -> None:
    """Give the teacher the frozen weights under an adapter for its own. A layer with trained rows has other names."""
    frozen = {name.replace(".base_layer", ""): each for name, each in base.named_parameters() if not each.requires_grad}
    for name, weight in list(teacher.named_parameters()):
        same = frozen.get(name, weight)
        if (same.shape, same.dtype, same.device) == (weight.shape, weight.dtype, weight.device):
            weight.data = same.data


@contextmanager
def _about_the_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"teacher.model: {re.sub('^model: ', '', str(error))}") from None
