"""Tasks and the prompts of samples: their items, and the batches of tokens in which they are scored or continued."""

import itertools
import logging
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from open_llama.config.schema import Config, Task
from open_llama.config.source_keys import Reading
from open_llama.data.data_plan import checksum
from open_llama.data.documents import IGNORED
from open_llama.data.fields import Fields
from open_llama.data.formats import reading_function
from open_llama.data.listing import file_shards
from open_llama.data.records import Layout, Malformed, ShardReader
from open_llama.errors import UserError, under_key
from open_llama.evaluation.harness import Item, harness_items
from open_llama.evaluation.metrics import Floats, ScoredItem
from open_llama.tokenizer.encoding import Encoder, Ids
from open_llama.tokenizer.run_tokenizer import Delimiters, RunTokenizer

logger = logging.getLogger(__name__)

SAMPLE_TOKENS = 48
# Batches follow from the config's tasks alone. So a score is the same to the last bit at any batch or world size.
_BATCH_TOKENS = 2048
_TRANSLATED_TOKENS = 8192
_SPARE_TOKENS = 16  # a translation may have twice the tokens of its reference, and so many more
_LIKE_CONTEXT = {"context", "ctx", "passage", "premise", "prompt", "query", "question"}
_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "KHMER", "LAO", "MYANMAR", "THAI", "TIBETAN")  # as Unicode names them
_FIELDS = Layout(("context", "choices", "answer", "reference"), "line", "\n")

Longs = NDArray[np.int64]


def task_items(config: Config, examples: bool = True) -> dict[str, list[Item]]:
    """Load and check the items of every task. Without `examples`, a harness task gets none before its questions."""
    items = {}
    for name, task in (config.tasks or {}).items():
        with under_key(f"tasks.{name}"):
            found = harness_items(task.lm_eval, task.max_items, examples) if task.lm_eval else _items_in_files(task)
            items[name] = list(itertools.islice(found, task.max_items))
            if not items[name]:
                raise UserError("the task has no items")
            for item in (item for item in items[name] if translates(item) != translates(items[name][0])):
                raise UserError(f"{item.origin}: either all items have a reference, or all have choices")
        if (
            task.files
            and not translates(items[name][0])
            and 2 * sum(map(_lacks_its_space, items[name])) > len(items[name])
        ):
            logger.warning("tasks.%s: the choices are joined to the context's last word; begin each with a space", name)
    return items


def translates(item: Item) -> bool:
    """Return whether an item is one to translate. It then has its reference as its only choice."""
    return len(item.choices) == 1 and not item.as_harness


def _lacks_its_space(item: Item) -> bool:
    """Return whether every choice runs on from a word, in a script that has spaces between its words."""
    return all(
        context.count(" ") > 1
        and all(
            c.isalnum() and not unicodedata.name(c, "").startswith(_WITHOUT_SPACES) for c in context[-1] + choice[0]
        )
        for context, choice in item.choices
    )


def _items_in_files(task: Task) -> Iterator[Item]:
    templates = {
        key: Fields(Reading(template=given)) for key in ("context", "reference") if (given := getattr(task, key))
    }
    names = tuple(name for each in templates.values() for name in each.names)
    for shard in file_shards(task.files or (), "files"):
        reader = ShardReader(shard, reading_function(shard), _FIELDS._replace(fields=names or _FIELDS.fields))
        for _, unit, number, record in reader:
            if templates:
                made = {key: each.text(record) for key, each in templates.items()}
                if not all(made.values()):  # half of a translation, as in a source
                    continue
                record = next((each for each in made.values() if isinstance(each, Malformed)), made)
            if fault := _fault(record):
                raise UserError(f"{reader.place(unit, number)}: {fault}")
            choices, context = record.get("choices") or [record["reference"]], record.get("context") or ""
            sizes, answer = (
                [len(choice.encode()) for choice in choices],
                int(record["answer"]) if len(choices) > 1 else 0,
            )
            yield Item([(context, choice) for choice in choices], sizes, [answer], reader.place(unit, number))


def _fault(record: object) -> str | None:
    if not isinstance(record, dict):
        return record.reason if isinstance(record, Malformed) else "expected JSON Lines, with choices and an answer"
    context, choices, answer, reference = map(record.get, _FIELDS.fields)
    if choices is None and "reference" in record:
        if not all(isinstance(each, str) and each.strip() for each in (context, reference)):
            return "context and reference must be strings that are not empty"
        choices, answer = [reference, reference], 0
    if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(each, str) and each for each in choices)):
        return "choices must be a list of two or more strings that are not empty; a translation has a reference"
    if not isinstance(context, str | None):
        return "context must be a string"
    if "context" not in record and (meant := [key for key in record if key.strip().lower() in _LIKE_CONTEXT]):
        return f"{meant[0]} would not be read; call it context, or add an empty context for a minimal pair"
    if type(answer) not in (int, float) or answer not in range(len(choices)):
        return (
            f"answer must be the index of the right choice, a number from 0 to {len(choices) - 1}, not {answer!r:.40}"
        )
    if any("\ud800" <= character <= "\udfff" for character in "".join([context or "", *choices])):
        return "the text holds half of a surrogate pair, so it is not valid Unicode"
    return None


class ChoiceBatch(NamedTuple):
    """Rows of tokens, and the targets that are scored in each. A row serves all choices that have its inputs."""

    inputs: dict[str, Longs]  # `input_ids` and `lang_code`; `shift_labels`, and the `scored_places` that predict them
    choices: Longs  # for each of those targets, the number of its choice among those of all tasks


class Prompt(NamedTuple):
    language: str
    text: str
    code: int
    ids: Ids  # with the start token
    eos: int
    room: int  # for new tokens
    is_line: bool = False  # whether a line break ends it


class TranslationTask(NamedTuple):
    name: str
    references: list[str]
    prompts: list[Prompt]
    truncated: list[bool]  # for each, whether it has lost its beginning
    checksum: str
    start: int

    @property
    def batches(self) -> list[list[int]]:
        """The numbers of the prompts that are continued together."""
        return list(_in_batches([len(each.ids) + each.room for each in self.prompts], _TRANSLATED_TOKENS))


class _EncodedChoice(NamedTuple):
    ids: Ids  # of the context and the choice together
    scored: int  # how many of them, from the end
    context_bytes: int = 0  # the part of the context that those cover


@dataclass(frozen=True)
class EncodedTask:
    name: str
    items: list[Item]
    first_choice: int  # its number among those of all tasks
    context_bytes: list[list[int]]  # for each choice of each item, the part of the context that is scored with it
    truncated: list[bool]  # for each item, whether its context has lost its beginning
    start: int  # the id that they are scored after

    @cached_property
    def checksum(self) -> str:
        return checksum([(item.choices, item.answers) for item in self.items])

    def scored_items(self, likelihoods: Floats) -> list[ScoredItem]:
        """Return the items with the log-likelihoods of their choices, given those of the choices of all tasks."""
        scored, first = [], self.first_choice
        for item, context_bytes, truncated in zip(self.items, self.context_bytes, self.truncated, strict=True):
            own, first = likelihoods[first : first + len(item.choices)], first + len(item.choices)
            text_bytes = np.add(context_bytes, [len(choice.encode()) for _, choice in item.choices])
            sizes = text_bytes if any(context_bytes) else np.array(item.sizes)
            scored.append(ScoredItem(own, text_bytes, sizes, item.answers, item.as_harness, truncated))
        return scored


@dataclass(frozen=True)
class TaskSet:
    """All that a validation does besides scoring documents."""

    tasks: tuple[EncodedTask, ...] = ()
    batches: tuple[ChoiceBatch, ...] = ()
    prompts: tuple[tuple[Prompt, ...], ...] = ()  # in batches
    translations: tuple[TranslationTask, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.tasks or self.prompts or self.translations)

    @property
    def of_both_kinds(self) -> list[EncodedTask | TranslationTask]:
        return [*self.tasks, *self.translations]

    @property
    def translates(self) -> dict[str, bool]:
        """For each task, whether it is one of translation."""
        return {each.name: isinstance(each, TranslationTask) for each in self.of_both_kinds}

    @classmethod
    def build(
        cls, config: Config, items: Mapping[str, list[Item]], languages: Sequence[str], tokenizer: RunTokenizer
    ) -> "TaskSet":
        length, tasks, translations, choice = config.data.seq_length, [], [], 0
        rows: dict[tuple[int, bytes], list[tuple[int, int, int]]] = {}  # by language and inputs: place, target, choice
        for name, task in (config.tasks or {}).items():
            code, delimiters = _language(f"tasks.{name}.lang", task.lang, languages, tokenizer)
            if translates(items[name][0]):
                translations.append(
                    _translation(name, task.lang, items[name], code, delimiters, tokenizer.encode, length)
                )
                _warn_of_truncation(name, translations[-1].truncated)
                continue
            first, context_bytes, truncated = choice, [], []
            for item, encoded in zip(items[name], _encoded(items[name], tokenizer.encode), strict=True):
                truncated.append(any(len(each.ids) > length for each in encoded))
                context_bytes.append([each.context_bytes for each in encoded])
                for ids, count, _ in encoded:
                    if not count:
                        raise UserError(f"tasks.{name}: {item.origin}: a choice has no tokens")
                    for end in range(len(ids), len(ids) - count, -length):  # a choice may be longer than a row
                        inputs = _last_inputs(ids[: end - 1], delimiters, length)
                        scored = ids[max(len(ids) - count, end - length) : end]
                        targets = enumerate(scored.tolist(), len(inputs) - len(scored))
                        rows.setdefault((code, inputs.tobytes()), []).extend((*target, choice) for target in targets)
                    choice += 1
            _warn_of_truncation(name, truncated)
            tasks.append(EncodedTask(name, items[name], first, context_bytes, truncated, delimiters.start))
        lines = [(np.frombuffer(inputs, np.int32), code, targets) for (code, inputs), targets in rows.items()]
        groups = _in_batches([len(inputs) for inputs, _, _ in lines])
        batches = tuple(_choice_batch([lines[index] for index in group]) for group in groups)
        new_tokens = min(SAMPLE_TOKENS, length // 2)
        return cls(tuple(tasks), batches, _prompts(config, languages, tokenizer, new_tokens), tuple(translations))


def _warn_of_truncation(name: str, truncated: Sequence[bool]) -> None:
    if any(truncated):
        message = "tasks.%s: %d of %d items are longer than data.seq_length, and lose context"
        logger.warning(message, name, sum(truncated), len(truncated))


def _translation(
    name: str, language: str, items: Sequence[Item], code: int, delimiters: Delimiters, encoder: Encoder, length: int
) -> TranslationTask:
    """A context loses its beginning only if it leaves less room than its reference takes, or than half of a row."""
    contexts, references = map(list, zip(*(item.choices[0] for item in items), strict=True))
    prompts, truncated = [], []
    for text, ids, wanted in zip(contexts, encoder.each(contexts), map(len, encoder.each(references)), strict=True):
        inputs = _last_inputs(ids, delimiters, length + 1 - min(wanted + 1, length // 2))
        room = min(2 * wanted + _SPARE_TOKENS, length + 1 - len(inputs))
        prompts.append(Prompt(language, text, code, inputs, delimiters.eos, room, is_line=True))
        truncated.append(len(inputs) <= len(ids))
    return TranslationTask(name, references, prompts, truncated, checksum([contexts, references]), delimiters.start)


def _language(key: str, language: str, languages: Sequence[str], tokenizer: RunTokenizer) -> tuple[int, Delimiters]:
    """Return a language's code and delimiters. Without language tokens, it need not be one that the run trains."""
    found = tokenizer.delimiters.get(language) or next(iter(tokenizer.delimiters.values()))
    if found.start_opens_rows and language not in tokenizer.delimiters:
        raise UserError(f"{key}: there is no language token for {language}; add it to data.languages in a new run")
    return languages.index(language) if language in languages else 0, found


def _encoded(items: Sequence[Item], encoder: Encoder) -> Iterator[list[_EncodedChoice]]:
    """Yield the choices of each item. A context and a choice are tokenized as one text, as in training."""
    texts = list({text: None for item in items for start, end in item.choices for text in (start, start + end)})
    ids = dict(zip(texts, encoder.each(texts), strict=True))
    for item in items:
        pairs = [(ids[context], ids[context + choice]) for context, choice in item.choices]
        if all(np.array_equal(context, whole[:-1][: len(context)]) for context, whole in pairs):
            yield [_EncodedChoice(whole, len(whole) - len(context)) for context, whole in pairs]
        else:
            yield _from_common_start(pairs, encoder)


def _from_common_start(pairs: Sequence[tuple[Ids, Ids]], encoder: Encoder) -> list[_EncodedChoice]:
    """Return the choices of an item in which a token spans the end of the context, given its ids without and with each.

    All are scored from where their ids part, so that the scores differ as the likelihoods of the whole texts do.
    """
    columns = zip(*(ids.tolist() for context, whole in pairs for ids in (context, whole[:-1])), strict=False)
    common = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    contexts = [encoder.decode(context.tolist()) for context, _ in pairs]
    while not contexts[0].startswith(unscored := encoder.decode(common)):  # a token may end inside a character
        common.pop()
    return [
        _EncodedChoice(whole, len(whole) - len(common), len(context[len(unscored) :].encode()))
        for context, (_, whole) in zip(contexts, pairs, strict=True)
    ]


def _last_inputs(ids: Ids, delimiters: Delimiters, length: int) -> Ids:
    """Return the start token and the ids or, if they are too many, their end as a row of training would have it."""
    inputs = np.insert(ids, 0, delimiters.start)[-length:]
    if delimiters.start_opens_rows:
        inputs[0] = delimiters.start
    return inputs


def _in_batches(lengths: Sequence[int], tokens: int = _BATCH_TOKENS) -> Iterator[list[int]]:
    """Yield the indices of rows of like length, the longest first, so that a batch needs little padding."""
    order, first = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    while first < len(order):
        count = max(1, tokens // lengths[order[first]])
        yield order[first : first + count]
        first += count


def padded(rows: Sequence[Ids | list[int]], value: int, width: int | None = None) -> Longs:
    lines = np.full((len(rows), width or max(map(len, rows))), value, dtype=np.int64)
    for line, row in zip(lines, rows, strict=True):
        line[: len(row)] = row
    return lines


def _choice_batch(lines: Sequence[tuple[Ids, int, list[tuple[int, int, int]]]]) -> ChoiceBatch:
    rows, codes, targets = zip(*lines, strict=True)
    places, labels, choices = ([[target[column] for target in row] for row in targets] for column in range(3))
    inputs = {"input_ids": padded(rows, 0), "lang_code": np.array(codes)[:, None]}
    inputs |= {"scored_places": padded(places, 0), "shift_labels": padded(labels, IGNORED)}
    return ChoiceBatch(inputs, padded(choices, -1))


def _prompts(
    config: Config, languages: Sequence[str], tokenizer: RunTokenizer, new_tokens: int
) -> tuple[tuple[Prompt, ...], ...]:
    prompts = []
    for language, texts in (config.samples or {}).items():
        code, delimiters = _language(f"samples.{language}", language, languages, tokenizer)
        for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
            inputs = _last_inputs(ids, delimiters, config.data.seq_length - new_tokens + 1)
            prompts.append(Prompt(language, text, code, inputs, delimiters.eos, new_tokens))
    size = max(1, _BATCH_TOKENS // (new_tokens + max((len(prompt.ids) for prompt in prompts), default=0)))
    return tuple(tuple(prompts[first : first + size]) for first in range(0, len(prompts), size))
