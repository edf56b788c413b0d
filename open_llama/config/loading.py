"""Loading a config from YAML or a dict, applying `key.path=value` overrides, and explaining its mistakes."""

import functools
import io
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from open_llama.config.schema import Config
from open_llama.config.source_keys import SourceKeys
from open_llama.config.training_fields import Training, training_field_types, unknown_keys
from open_llama.console import listed
from open_llama.credentials import keys_with_credentials, masked
from open_llama.errors import UserError, near_matches, unknown_key
from open_llama.sections import UnknownKey, merged_fields
from open_llama.storage import read_text

SMOKE_RECIPE = Path(__file__).with_name("smoke.yaml")
Schema = TypeVar("Schema", bound=BaseModel)
ConfigInput = str | os.PathLike[str] | Mapping[str, Any] | Config
_WITHOUT_CREDENTIALS = (
    "a password, token or signature in a URL would be saved and pushed with the run, so take it out. "
    "For HTTP, write `machine HOST login USER_OR_TOKEN password PASSWORD` in ~/.netrc and "
    """export FSSPEC_HTTP='{"client_kwargs": {"trust_env": true}}'. In place of a signed URL, download the file. """
    "A run that has begun goes on with the new location. Other ways are in docs/hub.md"
)
_NAMED_ENTRIES = ("data.sources", "tasks", "samples")  # of which the override NAME=null removes one
_NO_BREAK_SPACES = "it has no-break spaces, as text from a web page does; replace them with plain ones"
# What to do about a problem that the YAML parser reports in these words.
_YAML_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the ``` lines around it",
    "undefined alias": "put a value that starts with * in quotes",
    "escape": "put a value with backslashes in single quotes",
    "<block": "check the indentation",
    "mapping values are not allowed": "check the indentation, and that each key above has a colon and a space",
}
_EXAMPLES = {
    "mixture": "{policy: alpha, alpha: 0.3}",
    "validation": "{holdout: 0.01}",
    "lora": "{r: 16}",
    "teacher": "{model: NAME_OR_FOLDER, weight: 0.9}",
    "repeat": "{field: minhash_cluster_size, times: {1: 1, 2: 2}}",
    "config_overrides": "{rope_parameters: {rope_theta: 1e6}}",
}
# What a key is called here, and the names that it has in other tools or had in transformers.
_USUAL_GUESSES = {
    "model": "base_model model_name model_name_or_path pretrained_model_name_or_path",
    "tokenizer": "tokenizer_name tokenizer_name_or_path tokenizer_path",
    "data.sources.NAME.path for a dataset, or data.sources.NAME.files": "dataset datasets dataset_name dataset_path",
    "data.sources.NAME.files": "file filename file_path glob url train_file train_files data_path data.train",
    "data.sources.NAME.lang": "language",
    "data.sources.NAME.name": "subset config_name dataset_config dataset_config_name",
    "data.sources.NAME.text_field": "column field text_column text_column_name text_key dataset_text_field",
    "data.sources.NAME.max_documents": "max_samples max_train_samples",
    "data.seq_length": "max_length max_len max_seq_length max_seq_len seq_len block_size context_length",
    "data.global_batch_size or training.per_device_train_batch_size": "batch_size train_batch_size",
    "data.validation": "val valid eval_dataset validation_file validation_split test_size",
    "data.mixture.alpha, which is 1 / temperature": "data.temperature data.mixture.temperature",
    "data.sources.NAME.filters": "filter where",
    "data.sources.NAME.train_on": "assistant_only_loss completion_only_loss train_on_inputs roles_to_train",
    "training": "train trainer training_args",
    "training.per_device_train_batch_size": "micro_batch_size",
    "training.learning_rate": "lr",
    "training.lr_scheduler_type": "scheduler lr_scheduler",
    "training.optim": "optimizer",
    "training.output_dir": "output out_dir save_dir",
    "training.eval_strategy": "evaluation_strategy",
    "training.max_steps, since a run is measured in steps": "steps num_steps train_steps epochs num_epochs",
    "training.max_tokens": "tokens num_tokens train_tokens total_tokens",
    "training.warmup_steps, which also takes a fraction": "warmup_ratio",
    "a new training.output_dir to start again, since a run resumes": "overwrite_output_dir",
}


def config_tree(config: ConfigInput, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return a config as plain dicts and lists with the overrides applied. Only credentials are refused yet."""
    if isinstance(config, Config):
        tree = config.model_dump(exclude_unset=True)
    elif isinstance(config, Mapping):
        tree = _plain(config)
    elif isinstance(config, str | os.PathLike):
        tree = read_yaml(_config_file(os.fspath(config)))
    else:
        raise UserError(f"the config must be the path of a YAML file or a dict, not {type(config).__name__}")
    if isinstance(overrides, Mapping):
        raise UserError("overrides must be a list of strings of the form key.path=value, not a dict")
    overrides = [overrides] if isinstance(overrides, str) else list(overrides or ())
    before = _source_names(tree)
    tree = _plain(functools.reduce(_overridden, overrides, tree))  # a copy, since YAML anchors share nodes
    if isinstance(teacher := tree.get("teacher"), dict) and isinstance(taught := teacher.get("sources"), list):
        removed = before - _source_names(tree)  # a source that an override removes leaves the teacher's list too
        kept = [name for name in taught if str(name) not in removed]
        tree["teacher"] = teacher | {"sources": kept} if kept or not taught else None
    _refuse_credentials(tree)
    return tree


def validated(schema: type[Schema], tree: Mapping[str, Any]) -> Schema:
    """Return `tree` as an instance of `schema`. A mistake, or a URL with credentials, raises a `UserError`."""
    plain = _plain(tree)
    _refuse_credentials(plain)
    return _validated(schema, plain)


def check_training_keys(training: Training) -> None:
    for key in unknown_keys(training):
        raise UserError(_explain_unknown_key("training", key, list(training_field_types())))


def stored_config(path: Path, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> Config:
    """Return the config that a run has saved, with any credentials masked. `convert` brings it into today's form."""
    return _validated(Config, convert(_plain(_stored_tree(read_text(path), path))))


@functools.lru_cache(maxsize=2)
def _stored_tree(text: str, path: Path) -> Any:
    """Parse a saved config only once: every checkpoint reads it, and a thousand sources take a second."""
    return masked(_mapping(text, path))


def _source_names(tree: Mapping[str, Any]) -> set[str]:
    sources = data.get("sources") if isinstance(data := tree.get("data"), Mapping) else None
    return set(map(str, sources)) if isinstance(sources, Mapping) else set()


def read_yaml(path: Path, extended_by: Sequence[Path] = ()) -> dict[str, Any]:
    """Return the mapping in a YAML file, laid over that of any file which it `extends`. A null removes an entry."""
    if path.resolve() in extended_by:
        raise UserError(f"extends: {path} extends itself")
    tree = _mapping(read_text(path), path)
    if (parent := tree.pop("extends", None)) is None:
        return tree
    if not isinstance(parent, str):
        raise UserError(f"{path}: extends: expected the path of one YAML file")
    tree = merged_fields(read_yaml(path.parent / os.path.expanduser(parent), [*extended_by, path.resolve()]), tree)
    for *sections, key in (each.split(".") for each in _NAMED_ENTRIES):
        holder = tree.get(sections[0]) if sections else tree
        if isinstance(holder, dict) and isinstance(holder.get(key), dict):
            holder[key] = {name: entry for name, entry in holder[key].items() if entry is not None}
    return tree


def extended_files(path: Path) -> Iterator[Path]:
    """Yield the file that a valid config `extends`, then the one which that extends, and so on."""
    while parent := _mapping(read_text(path), path).get("extends"):
        yield (path := path.parent / os.path.expanduser(parent))


def _mapping(text: str, path: Path) -> dict[str, Any]:
    tree = _parse(text, str(path))
    if not isinstance(tree, dict):
        raise UserError(
            f"{path}: {'is empty; ' if tree is None else ''}expected a mapping with the keys model, data and training"
        )
    return tree


def dump_yaml(tree: dict[str, Any]) -> str:
    """Return `tree` as YAML, with its keys in their order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]  # source order sets language codes
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(tree, text)
    return text.getvalue()


def _config_file(name: str) -> Path:
    """Return the path of a config file, after refusing what is often given in its place."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        inside = next((each for each in (path / "run.yaml", path / "run_config.yaml") if each.exists()), None)
        raise UserError(f"{name} is a folder; give a YAML file" + (f", such as {inside}" if inside else ""))
    if path.suffix in (".jsonl", ".parquet", ".gz", ".zst"):
        raise UserError(f"{name} is data; give a YAML config that names it under data.sources")
    if not os.path.exists(path) and "\n" in name:
        raise UserError("the config must be the path of a YAML file or a dict, not the text of one")
    if not os.path.exists(path) and "=" in name:
        raise UserError(f"{name.partition('=')[0]}=...: give the config's YAML file before its overrides")
    return path


def _plain(value: Any) -> Any:
    """Return a copy of `value` made of dicts, lists and Python's own scalars, as YAML would give it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # such as numpy's
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _Constructor(SafeConstructor):
    """A YAML constructor that leaves dates as text: no key takes one, and runs are often named after them."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _parse(text: str, origin: str) -> Any:
    """Return the value of a text in YAML 1.2, in which `no` is Norwegian and `3e-4` is a number.

    The parser's own messages are not passed on whole, because they quote lines, which may hold a token.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        problem = error.problem.split(" with value ")[0] if isinstance(error, DuplicateKeyError) else error.problem
        hint = next((f"; {hint}" for sign, hint in _YAML_HINTS.items() if sign in problem), "")
        if "\xa0" in text:
            hint += f"; {_NO_BREAK_SPACES}"
        raise UserError(f"{origin}, line {error.problem_mark.line + 1}: not valid YAML: {problem}{hint}") from None
    except (YAMLError, ValueError, TypeError):
        raise UserError(f"{origin}: not valid YAML") from None


def _overridden(tree: dict[str, Any], override: str) -> dict[str, Any]:
    """Return a copy of `tree` with one `key.path=value` applied. Missing sections on the way are created."""
    if not isinstance(override, str):
        raise UserError(f"an override is a string of the form key.path=value, not {type(override).__name__}")
    path, equals, text = override.partition("=")
    keys = path.strip().split(".")
    if not equals or not all(keys):
        hint = "give one YAML file, before the overrides; " if path.endswith((".yaml", ".yml")) else ""
        raise UserError(f"{path}: {hint}an override has the form key.path=value, with no spaces around the =")
    value = _parse(text, f"the override of {path}")
    keys = _with_dotted_names(keys, value, tree)
    _refuse_credentials({path: value})  # even if a later override replaces it, since wandb records the command line

    def assign(node: Any, depth: int) -> Any:
        if depth == len(keys):
            return value
        if isinstance(node, list) and keys[depth] in map(str, range(len(node))):
            return [assign(item, depth + 1) if str(index) == keys[depth] else item for index, item in enumerate(node)]
        if isinstance(node, list) and keys[depth].isdigit():
            raise UserError(f"{path}: {'.'.join(keys[:depth])} has {len(node)} entries, which count from 0")
        if not isinstance(node, dict | None):
            raise UserError(f"{path}: {'.'.join(keys[:depth])} is no mapping, so override it whole")
        node = {str(key): child for key, child in (node or {}).items()}  # a copy, since YAML anchors share nodes
        if value is None and depth == len(keys) - 1 and ".".join(keys[:depth]) in _NAMED_ENTRIES:
            if keys[depth] not in node:
                raise UserError(f"{path}: there is no such entry to remove, only {listed(list(node)) or 'none'}")
            return {key: child for key, child in node.items() if key != keys[depth]}
        return {**node, keys[depth]: assign(node.get(keys[depth]), depth + 1)}

    return assign(tree, 0)


def _with_dotted_names(keys: list[str], value: object, tree: dict[str, Any]) -> list[str]:
    """Join the two keys of an override that name one language of an entry, as in `data.sources.web.ga.weight`."""
    match keys, tree:
        case ["data", "stages", _, "sources", _, _], _:
            return [*keys[:4], ".".join(keys[4:])]
        case ["data", "sources", entry, language, *rest], {"data": {"sources": {**sources}}}:
            known, name = [*SourceKeys.model_fields, "languages"], f"{entry}.{language}"
            is_key = near_matches(language, known) or not (rest or isinstance(value, dict | None))
            if name in sources or ("{lang}" in str(sources.get(entry)) and not is_key):
                return [*keys[:2], name, *rest]
    return keys


def _refuse_credentials(tree: dict[str, Any]) -> None:
    for key in keys_with_credentials(tree):
        raise UserError(f"{key or 'the config'}: {_WITHOUT_CREDENTIALS}")


def _validated(schema: type[Schema], tree: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        # A value that may take two forms fails as both. The deeper failure is about the form that the user meant.
        problems = [_describe(schema, tree, problem) for problem in error.errors()]
        raise UserError(max(problems, key=lambda problem: problem[0])[1]) from None


def _describe(schema: type[BaseModel], tree: Any, problem: Mapping[str, Any]) -> tuple[int, str]:
    """Return how deep in the user's tree a pydantic error lies, and our message for it."""
    keys = []
    for key in problem["loc"]:  # also holds the names of union members, which are no keys of the user's
        if (isinstance(tree, dict) and key in tree) or (isinstance(tree, list) and isinstance(key, int)):
            keys.append(str(key))
            tree = tree[key]
    path, cause = ".".join(keys), problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        in_run_config = issubclass(schema, Config) and keys[:1] != ["corpus"]
        explain = _explain_unknown_key if in_run_config else unknown_key
        return len(keys) + 1, explain(path, cause.key, cause.known)
    if problem["type"] == "missing":
        return len(keys) + 1, ".".join([*keys, str(problem["loc"][-1])]) + ": required"
    message = str(cause or problem["msg"])
    if problem["type"] in ("model_type", "dict_type"):
        message = "expected a mapping"
        if keys[:2] == ["data", "sources"] and len(keys) <= 3:
            message += "; write sources as {en: {files: en.jsonl}, fr: {path: ACCOUNT/DATASET}}"
        elif keys and keys[-1] in _EXAMPLES:
            message += f", such as {_EXAMPLES[keys[-1]]}"
    elif problem["type"] == "list_type":
        message = "expected a list, as in [a, b]"
    if isinstance(tree, dict) and list(tree.values()) == [None] and problem["type"] in ("list_type", "string_type"):
        message = "a text that begins with { needs quotes"
    if tree is None:
        message = f"has no value; {message}"
    return len(keys), message if message.startswith(("data.", "corpus.", "teacher.")) else f"{path}: {message}"


def _explain_unknown_key(path: str, key: str, known: list[str]) -> str:
    """Return the message for an unknown key of a run config, which may be a usual guess or belong elsewhere."""
    dotted = f"{path}.{key}".lstrip(".")
    if "\xa0" in key:
        return f"{re.split('[:=]', dotted)[0].strip()}: {_NO_BREAK_SPACES}"
    if ":" in key or "=" in key:  # the rest of it may be a token
        return f"{re.split('[:=]', dotted)[0]}: write it as `key: value`, with a colon and a space"
    if path == "model" and key not in Config.model_fields and not near_matches(key, known):
        return f"{dotted}: unknown key; write model: NAME_OR_FOLDER, or model: {{config: {{hidden_size: 512, ...}}}}"
    for meant, guesses in _USUAL_GUESSES.items():
        if {key, dotted} & set(guesses.split()):
            return f"{dotted}: unknown key; use {meant}"
    if "." in key:
        return f"{dotted}: unknown key; dots are for overrides, so nest the keys here"
    if key in Config.model_fields or not near_matches(key, known):
        if homes := [each for each in _dotted_keys(Config) if each.rpartition(".")[2] == key]:
            homes = (
                [each for each in homes if not each.startswith("tasks.")]
                if path != "tasks" and len(homes) > 1
                else homes
            )
            home = min(homes, key=lambda each: each.replace(".NAME", "").count("."))
            return f"{dotted}: unknown key; it belongs at {home if '.' in home else 'the top of the config'}"
        if key in training_field_types():
            return f"{dotted}: unknown key; it belongs at training.{key}"
    return unknown_key(path, key, known)


def _dotted_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """Yield every key of the schema below a type, with NAME for a key that the user chooses."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for key, field in annotation.model_fields.items():
            if not field.exclude:
                yield prefix + key
                yield from _dotted_keys(field.annotation, f"{prefix}{key}.")
    below = {dict: "NAME.", list: "0."}.get(get_origin(annotation), "")
    for argument in get_args(annotation):
        yield from _dotted_keys(argument, prefix + below)
