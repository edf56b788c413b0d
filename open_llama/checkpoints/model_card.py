"""The model card: languages, the mixture that was trained, scores, and how to load the model."""

import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from open_llama.base_model import AdapterBase, saved_fields, saved_languages
from open_llama.checkpoints.folder import CONFIG_FILE, RunFolder, history_of, stored_plan
from open_llama.checkpoints.history import History, public_name
from open_llama.checkpoints.iso_codes import iso_codes
from open_llama.checkpoints.origin import Origin
from open_llama.checkpoints.resume import leaves
from open_llama.config.schema import SOURCE, Config
from open_llama.console import MANY, listed
from open_llama.data.data_plan import DataPlan
from open_llama.errors import UserError
from open_llama.evaluation.metrics import (
    ACCURACY,
    CHRF,
    ERROR,
    MACRO,
    SCORES,
    TASK_METRICS,
    language_scores,
    task_metrics_in,
    task_names,
)
from open_llama.evaluation.metrics_file import BEST_STEP, best_scores, last_with
from open_llama.evaluation.score_tables import Column, Values, most_and_least_trained, rows, token_columns
from open_llama.mixture.policies import with_company
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.run_tokenizer import (
    LANGUAGE_TOKEN_PREFIX,
    DocumentStart,
    language_token,
    missing_language_tokens,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CARD_FILE = "README.md"
_FROM_SCRATCH = "It was pretrained with open_llama, and is not tuned to follow instructions.\n"
_IN_FOUR_BITS = "It was trained and scored on its base in 4 bits (nf4). On the original weights its scores differ.\n"
_REGULARISED = "These sources were repeated, and so trained with noise on their inputs: "
_CAUSAL = "AutoModelForCausalLM"
_OWN_START = "tokenizer.bos_token or tokenizer.eos_token"
_MARK = "<!-- Written by open_llama, which replaces this file for as long as it holds this line. -->"


def run_card(run: Path, step: int, repo: str | None, model: Path) -> str:
    """Return the card of a run's model after `step` steps, in Markdown.

    `model` is the folder that holds it, and `repo` its name on the Hub, if any.
    """
    plan, adapter, origin = RunFolder(run).plan(), AdapterBase.load(model), Origin.load(model)
    languages = list(dict.fromkeys(source.language for source in plan.sources))
    scores, name = last_with(run, SCORES, step), repo.rpartition("/")[2] if repo else None
    config = RunFolder(run).saved_config()
    continued = isinstance(config.model, str)
    chats = continued and _has_chat_template(model)
    start, plain = _start(plan, languages[0]), plan.document_tokens and plan.document_tokens.start
    settings = (model / "generation_config.json").exists()
    repeated = plan.mixture_plan(step, config).regularised if step else ()
    lines = [
        _header(_codes(languages, run), origin or Origin(), adapter, _model_index(name or "model", config, scores)),
        f"# {_escaped(name or 'Language model')}\n",
        f"A language model after {step:,} steps{', lately' * any(stage.shape for stage in plan.stages)} of "
        f"{plan.global_batch_size:,} rows of {plan.seq_length:,} tokens.",
        *(_descent("continued", origin or Origin(), chats) if continued else [_FROM_SCRATCH]),
        *([_IN_FOUR_BITS] if config.lora and config.lora.quantize else []),
        *_teacher_note(config),
        *([f"{_REGULARISED}{listed(list(map(_escaped, repeated)))}.\n"] if repeated else []),
        "## Languages\n",
        *_language_table(plan, last_with(run, "tokens_seen", step), scores, best_scores(run, step)),
        *_task_table(scores),
        *_history(history if len(history := history_of([str(model)])) > 1 else ()),
        "## Loading\n",
        *([_adapter_note(adapter)] if adapter else []),
        *_loading_example(repo, _auto_class(model, adapter), adapter is not None, chats, start, plain, settings),
        *(['\nEarlier checkpoints have tags: add `revision="step-N"` for the one after N steps.'] if repo else []),
        *(_harness_commands(plan.start, plan.seq_length, repo, adapter) if plan.start else []),
    ]
    return "\n".join(lines) + "\n"


def derived_card(
    model: Path, how: str, source: str, tokenizer: "PreTrainedTokenizerBase", details: Sequence[str] = ()
) -> str:
    """Return the card of the model in a folder, which a tool made from `source`. `how` is a verb, as "merged"."""
    origin, chats, languages = Origin.load(model) or Origin(), _has_chat_template(model), saved_languages(source)
    start, plain = trained_start(source, tokenizer), DocumentTokens.as_trained(tokenizer).start
    history = history_of([str(model)])
    length = next((phase.seq_length for phase in reversed(history) if phase.seq_length), None)
    lines = [
        _header(_codes(languages, Path(source).expanduser()), origin, None, []),
        "# Language model\n",
        *_descent(how, origin, chats, ours=any(phase.how == "pretrained" for phase in history)),
        *(f"- {_escaped(line)}" for line in details),
        *_history(history),
        "\n## Loading\n",
        *_loading_example(None, _auto_class(model, None), False, chats, ascii(start.token if start else plain), plain),
        *(_harness_commands(start, length, None, None) if start else []),
    ]
    return "\n".join(lines) + "\n"


def _history(history: History) -> Iterator[str]:
    """Yield a table of the phases, and one of the tokens that each trained by language and source."""
    if not history:
        return
    yield "\n## History\n\n| Phase | How | From | Steps | Context | Tokens |\n|---|---|---|---:|---:|---:|"
    for phase in history:
        names = phase.name, phase.how, ", ".join(phase.parents) or "-"
        tokens = sum(count for by_source in phase.tokens.values() for count in by_source.values())
        figures = (
            ("{:,} to {:,}".format(*phase.steps), f"{phase.seq_length:,}", f"{tokens:,}") if phase.steps else ("-",) * 3
        )
        yield f"| {' | '.join([*map(_escaped, names), *figures])} |"
    for phase in (phase for phase in history if phase.config_overrides):
        changes = ", ".join(f"{key} to {value}" for key, value in leaves(phase.config_overrides))
        yield f"\n{_escaped(f'The phase {phase.name} set {changes}.')}"
    trained = [phase for phase in history if phase.tokens]
    sources: dict[str, dict[str, None]] = {}
    for language, by_source in (each for phase in trained for each in phase.tokens.items()):
        sources.setdefault(language, {}).update(dict.fromkeys(by_source))
    if not (lines := [(name, source) for name, own in sources.items() for source in (*[None] * (len(own) > 1), *own)]):
        return
    yield "\n<details><summary>Tokens by language and source</summary>\n" if len(lines) > MANY else ""
    headings = " | ".join(_escaped(each.name) for each in trained)
    yield f"| Language | Source | {headings} |\n|---|---|{'---:|' * len(trained)}"
    for language, source in lines:
        own = [phase.tokens.get(language, {}) for phase in trained]
        counts = (f"{each.get(source, 0) if source else sum(each.values()):,}" for each in own)
        yield f"| {_escaped(language)} | {_escaped(source or 'all')} | {' | '.join(counts)} |"
    yield "\n</details>\n" if len(lines) > MANY else ""


def trained_start(source: str, tokenizer: "PreTrainedTokenizerBase") -> DocumentStart | None:
    """Return how the documents of the model at `source` began, in the ids of `tokenizer`, if it was trained here."""
    if not (languages := saved_languages(source)):
        return None
    plan = stored_plan(Path(source).expanduser())
    by_language = plan.language_tokens if plan else not missing_language_tokens(tokenizer, languages)
    language = plan.sources[0].language if plan and by_language else languages[0]
    return DocumentStart.of(tokenizer, language, DocumentTokens.as_trained(tokenizer), by_language)


def is_users_card(folder: Path) -> bool:
    """Return whether the folder has a card that the user wrote or took over, which must not be replaced."""
    path = folder / CARD_FILE
    return path.exists() and _MARK.encode() not in path.read_bytes()


def _has_chat_template(model: Path) -> bool:
    return (model / "chat_template.jinja").exists()


def _descent(how: str, origin: Origin, chats: bool, ours: bool = False) -> list[str]:
    """Return the sentences on where a model comes from, and under which licences."""
    names = ", ".join(map(_escaped, origin.models)) or ("the runs below" if ours else "an existing model")
    licences = [_escaped(each.get("license_name") or each.get("license", "")) for each in origin.licences]
    return [
        f"It was {how} with open_llama, and descends from {names}.",
        *([f"The licence of its base applies to it: {', '.join(licences)}."] if licences else []),
        *(["It has the chat template of its base. How well it chats is not measured here."] if chats else []),
        "",
    ]


def _codes(languages: Sequence[str], folder: Path) -> list[str]:
    """Return the codes among the languages of a run or a model. Its config, if at hand, says which were declared."""
    run = next((each for each in (folder, folder.parent) if (each / CONFIG_FILE).exists()), None)
    sources = RunFolder(run).saved_config().data.sources.values() if run else ()
    return iso_codes(languages, declared={source.lang for source in sources if source.lang})


def _header(codes: list[str], origin: Origin, adapter: AdapterBase | None, index: list[object]) -> str:
    """Return the YAML header that the Hub reads. Its values are JSON, so that `no` stays Norwegian."""
    library = "peft" if adapter else "transformers"
    header: dict[str, object] = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["open_llama"]}
    if bases := [name for name in ([adapter.model] if adapter else origin.models) if not os.path.isabs(name)]:
        header["base_model"] = bases[0] if len(bases) == 1 else bases
    header |= origin.licences[0] if origin.licences else {}
    header |= {"language": codes} if codes else {}
    header |= {"model-index": index} if index else {}
    return "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + f"---\n{_MARK}\n"


def _model_index(name: str, config: Config, scores: Values) -> list[object]:
    """Return the scores of the tasks in the form from which the Hub shows them."""
    results, tasks = [], config.tasks or {}
    labels: dict[str, str] = {}
    for metric in sorted(TASK_METRICS, key=lambda each: not each.better):
        if "model-index" not in metric.hidden_in:
            labels |= {metric.name: metric.label} | ({metric.name + ERROR: "standard error"} if metric.is_main else {})
    kinds = {"multiple-choice": ACCURACY, "translation": CHRF}
    for task, (kind_of_task, main) in itertools.product(task_names(scores), kinds.items()):
        if not math.isfinite(scores.get(main.key(task), math.nan)):
            continue
        given = tasks[task].lm_eval if task in tasks else None
        identifier = re.sub(r"[^\w.-]", "_", Path(given).stem if given else task, flags=re.ASCII)
        metrics = [
            {"type": kind, "name": label, "value": round(value, 4)}
            for kind, label in labels.items()
            if math.isfinite(value := scores.get(f"{ACCURACY.prefix}{task}_{kind}", math.nan))
        ]
        dataset = {"name": task, "type": identifier}
        results.append({"task": {"type": kind_of_task}, "dataset": dataset, "metrics": metrics})
    return [{"name": name, "results": results}] if results else []


def _task_table(scores: Values) -> Iterator[str]:
    if names := task_names(scores):
        shown = (metric for metric in task_metrics_in(scores) if "card" not in metric.hidden_in)
        columns = [Column(each.heading or each.label, scores, each.key, each.style, shows_error=True) for each in shown]
        yield from (
            "## Tasks\n",
            _table("task", columns, rows(names, columns, _escaped)),
            "\n± gives one standard error.\n",
        )


def _language_table(plan: DataPlan, counts: Values, scores: Values, best: Values) -> Iterator[str]:
    """Yield a table of each language's tokens, epochs and scores, from two lines of the metrics, and its best scores.

    Of many languages it shows those with the most and the fewest tokens, and all in a section that is folded.
    """
    shown, languages = [each for each in language_scores() if "card" not in each.hidden_in], list(plan.epoch_tokens)
    of_sources = {each.name: each.size.epoch_tokens for each in plan.sources}
    sizes = plan.epoch_tokens | {SOURCE + name: of_sources[name] for name in with_company(plan.language_of_sources)}
    epochs = {name: counts[key] / size for name, size in sizes.items() if (key := f"tokens_seen_{name}") in counts}
    columns = token_columns("tokens trained", counts)
    columns += [Column(each.heading or each.label, scores, each.key, each.style) for each in shown]
    columns += [Column(f"best {each.heading or each.label}", best, each.key, each.style) for each in shown]
    columns += [Column("best step", best, BEST_STEP.format, ","), Column("epochs", epochs, str, ".2f")]
    mean = rows([MACRO] if "eval_loss" in scores else [], columns, _escaped)
    yield _table("language", columns, most_and_least_trained(languages, columns, counts, _escaped) + mean)
    if len(languages) > MANY:
        yield f"\n<details><summary>All {len(languages):,} languages</summary>\n"
        yield _table("language", columns, rows(languages, columns, _escaped)) + "\n\n</details>"
    if sources := [name for name in sizes if name not in plan.epoch_tokens]:
        body = rows(sources, columns, lambda name: _escaped(name.removeprefix(SOURCE)))
        folded = "\n<details><summary>By source</summary>\n\n{}\n\n</details>" if len(sources) > MANY else "\n{}"
        yield folded.format(_table("source", columns, body))
    origins = {"Token counts": counts, "Scores": scores}
    notes = [f"{what} are those of step {line['step']:,}." for what, line in origins.items() if line]
    yield f"\n{' '.join(notes)}\n"


def _teacher_note(config: Config) -> Iterator[str]:
    if config.teacher and config.teacher_weights:
        name, sources = _escaped(public_name(config.teacher_name)), listed(list(map(_escaped, config.teacher_weights)))
        yield f"Its teacher was {name}, with a weight of {config.teacher.weight:g} in the loss on: {sources}.\n"


def _table(first: str, columns: Sequence[Column], body: Sequence[Sequence[str]]) -> str:
    headings = [each[0].upper() + each[1:] for each in (first, *(column.heading for column in columns))]
    header, *lines = (f"| {' | '.join(cells)} |" for cells in (headings, *body))
    return "\n".join([header, "|---|" + "---:|" * len(columns), *lines])


def _harness_commands(
    start: DocumentStart, length: int | None, repo: str | None, adapter: AdapterBase | None
) -> list[str]:
    """Return the lines that say how lm-evaluation-harness gets the scores that training reported.

    The harness puts a token of its own before a document, and none before a question. No tokenizer suits both.
    """
    model = "PATH_OF_THE_EXPORT" if adapter else repo or "PATH_OF_THIS_FOLDER"
    shared = [f"pretrained={model}", *([f"max_length={length}"] if length else [])]
    plain = [f"prefix_token_id={start.id}"] if start.id != start.default_id else []
    plain += ["add_bos_token=False"] if start.added else []
    opens_itself = start.added == (start.id,)
    choices = [",".join(shared)] if opens_itself else [",".join(shared + plain), "--system_instruction", start.token]
    other = f" That is for {_escaped(start.language)}; for another, put in its token and its id from tokenizer.json."
    by_language = LANGUAGE_TOKEN_PREFIX in start.token
    return [
        "\n## Scoring with lm-evaluation-harness\n",
        f"These begin each text with the token that training did.{other if by_language else ''}\n",
        "```bash\n# Multiple-choice tasks",
        shlex.join(["lm_eval", "--tasks", "TASK", "--model_args", *choices]),
        "# Perplexity and bits per byte",
        shlex.join(["lm_eval", "--tasks", "TASK", "--model_args", ",".join(shared + plain)]),
        "```",
        *([] if opens_itself else ["\nIf a task has a `description`, the harness puts a blank line after that token."]),
    ]


def _adapter_note(adapter: AdapterBase) -> str:
    local = os.path.isabs(adapter.model)
    base = f"the local folder {_escaped(os.path.basename(adapter.model))}" if local else _escaped(adapter.model)
    fields = (
        f" Load the base with these fields in its config: {_escaped(json.dumps(adapter.overrides))}."
        if adapter.overrides
        else ""
    )
    return f"This is a LoRA adapter, and needs its base: {base}. `open-llama export` merges the two.{fields}\n"


def _start(plan: DataPlan, language: str) -> str:
    """Return the token that the documents of a language began with, as an expression in Python."""
    if plan.language_tokens:
        return ascii(language_token(language))
    return ascii(plan.start.token) if plan.start and plan.start.id != plan.start.default_id else _OWN_START


def _auto_class(model: Path, adapter: AdapterBase | None) -> str:
    """Return the name of the class that loads a model or an adapter's base. A vision tower may need another."""
    if not any(model.glob("*processor_config.json")):
        return _CAUSAL
    from transformers.models.auto import modeling_auto as auto

    kind = _type_of_base(adapter.model) if adapter else saved_fields(str(model)).get("model_type")
    with_tower = kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return (
        "AutoModelForImageTextToText" if with_tower and kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else _CAUSAL
    )


@lru_cache(1)  # or the Hub would be asked at every save
def _type_of_base(name: str) -> str | None:
    with suppress(UserError):  # it has moved
        return saved_fields(name).get("model_type")
    return None


def _loading_example(
    repo: str | None,
    auto_class: str,
    is_adapter: bool,
    chats: bool,
    start: str,
    plain: str | None,
    settings: bool = False,
) -> list[str]:
    """Return the lines of a program that loads the model, and has it answer a message or continue a text.

    `start` is an expression for the first token. If that is a language's, it has taken the place of `plain`.
    """
    by_peft = is_adapter and auto_class == _CAUSAL  # it has no such class for the others
    name = ascii("PATH_OF_THE_EXPORT" if is_adapter and not by_peft else repo or "PATH_OF_THIS_FOLDER")
    by_language = LANGUAGE_TOKEN_PREFIX in start
    opening = f"start = {start}  # the token that opens a document{'; each language has its own' * by_language}"
    question = 'messages = [{"role": "user", "content": "Your question"}]'
    template = "tokenizer.apply_chat_template(messages, add_generation_prompt=True, {})".format
    encoding = 'inputs = tokenizer(start + {}, add_special_tokens=False, return_tensors="pt")'.format
    if not chats:
        prompt = [opening, encoding('"Your text"')]
    elif by_language:
        own = ascii(plain) if plain else _OWN_START
        prompt = [opening, question, f"text = {template('tokenize=False')}", encoding(f"text.removeprefix({own})")]
    else:
        prompt = [question, "inputs = " + template('return_tensors="pt"')]
    stops = ""
    if by_peft and settings:  # peft would take the base's, which lack any new stop token
        prompt += ["from transformers import GenerationConfig", f"settings = GenerationConfig.from_pretrained({name})"]
        stops = ", generation_config=settings"
    return [
        "```python\nfrom peft import AutoPeftModelForCausalLM" if by_peft else "```python",
        f"from transformers import {'' if by_peft else f'{auto_class}, '}AutoTokenizer\n",
        f"tokenizer = AutoTokenizer.from_pretrained({name})",
        f"model = {'AutoPeftModelForCausalLM' if by_peft else auto_class}.from_pretrained({name})",
        *prompt,
        f"print(tokenizer.decode(model.generate(**inputs, max_new_tokens=30{stops})[0]))\n```",
    ]


def _escaped(text: str) -> str:
    """Return `text` with every character escaped that Markdown, its tables or HTML would take as markup."""
    return re.sub(r"[^\w .,/-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", text)
