"""The weights that have a row for each token: finding them, and giving them more rows or fewer.

Besides the embeddings and the output layer a model may have others, such as Gemma 4's embeddings for each layer.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from open_llama.config.schema import Config
from open_llama.errors import UserError, as_user_error
from open_llama.model import Model
from open_llama.model.saved import SavedModel, Weight
from open_llama.tokenizer.run_tokenizer import load_tokenizer

Parts = Sequence[Sequence[int]]  # for each new token, the old tokens that it replaces


def vocabulary_size(model: Model) -> int:
    return model.config.get_text_config().vocab_size


def set_vocabulary_size(config: PreTrainedConfig, size: int) -> None:
    """Set every field of a model's config that counts its tokens."""
    for holder in (config, config.get_text_config()):
        for key, value in list(vars(holder).items()):
            if key.startswith("vocab_size") and value:
                setattr(holder, key, size)
    config.get_text_config().vocab_size = size


def token_weights(model: PreTrainedModel) -> list[str]:
    """Return the names of the weights that have a row for each token: those that grow with the config's vocabulary."""
    shapes = []
    for size in (vocabulary_size(model), vocabulary_size(model) + 4096):
        set_vocabulary_size(config := copy.deepcopy(model.config), size)
        with as_user_error("model: cannot resize its vocabulary"), torch.device("meta"):
            shapes.append({name: weight.shape for name, weight in type(model)(config).state_dict().items()})
    names = [name for name, shape in shapes[0].items() if shape != shapes[1][name]]
    for name in (name for name in names if shapes[0][name][1:] != shapes[1][name][1:]):
        raise UserError(f"model: cannot resize its vocabulary, because {name} does not have a row for each token")
    return names


def with_new_rows(weight: Weight, first: int, parts: Parts) -> Weight:
    """Return the weight with a row for each new token from the id `first` on: the mean of those that it replaces.

    One that replaces none gets the mean of all. The spare rows of a padded vocabulary are used first.
    """
    first, parts = min(first, len(weight)), [*[()] * (first - len(weight)), *parts]
    ids = sorted({index for each in parts for index in each if index < first})
    old = dict(zip(ids, weight.at(torch.tensor(ids, dtype=torch.int64)).float(), strict=True))
    mean = torch.zeros(weight.shape[1:])
    if not all(each and old.keys() >= set(each) for each in parts):
        for span in weight.spans():
            mean += weight.rows(span)[: max(0, first - span.start)].float().sum(0).cpu() / first
    new = weight.rows(slice(0, 0)).new_empty(len(parts), *weight.shape[1:])
    for row, each in enumerate(parts):
        rows = [old[index] for index in each if index in old] or [mean]
        new[row] = torch.stack(rows).mean(0) if weight.dtype.is_floating_point else rows[0]
    end = first + len(new)

    def rows_of(span: slice) -> Tensor:
        low, high = span.start, span.stop
        before, after = slice(min(low, first), min(high, first)), slice(max(low, end), max(high, end))
        return torch.cat([weight.rows(before), new[max(0, low - first) : max(0, high - first)], weight.rows(after)])

    return Weight((max(len(weight), end), *weight.shape[1:]), weight.dtype, rows_of)


def with_only_rows(weight: Weight, kept: Sequence[int]) -> Weight:
    ids = torch.tensor(kept)
    return Weight((len(kept), *weight.shape[1:]), weight.dtype, lambda span: weight.at(ids[span]))


def saved_token_weights(saved: SavedModel) -> list[str]:
    """Return the names that the `token_weights` have in the model's files.

    A tensor that transformers does not load, such as a head for a second token, is known by its shape.
    """
    state, names = saved.skeleton.state_dict(), saved.model_names
    shapes = {key: tuple(state[key].shape) for key in token_weights(saved.skeleton)}
    return [
        name
        for name, weight in saved.weights.items()
        if (names[name][0] in shapes if name in names else weight.shape in shapes.values())
    ]


def with_other_tokens(saved: SavedModel, change: Callable[[Weight], Weight]) -> SavedModel:
    """Return the saved model with `change` applied to each weight that has a row for each token."""
    changed = {name: change(saved.weights[name]) for name in saved_token_weights(saved)}
    set_vocabulary_size(config := copy.deepcopy(saved.config), max(map(len, changed.values())))
    return saved.with_weights(changed, config)


def add_rows(
    model: PreTrainedModel, first: int, parts: Parts, originals: Mapping[Tensor, Weight] | None = None
) -> None:
    """Give a loaded model the rows of `with_new_rows`, made from the `originals` if given. Tied weights stay tied."""
    if not parts:
        return
    grown: dict[Tensor, nn.Parameter] = {}
    before, size = vocabulary_size(model), max(vocabulary_size(model), first + len(parts))
    for owner, _, attribute in (name.rpartition(".") for name in token_weights(model)):
        old = getattr(layer := model.get_submodule(owner), attribute)
        if old not in grown:
            source = (originals or {}).get(old) or Weight.of(old)
            grown[old] = nn.Parameter(with_new_rows(source, first, parts).whole().to(old), old.requires_grad)
        setattr(layer, attribute, grown[old] if isinstance(old, nn.Parameter) else grown[old].data)
        vars(layer).update({key: size for key in ("num_embeddings", "out_features") if key in vars(layer)})
    for module in (each for each in model.modules() if vars(each).get("vocab_size") == before):
        module.vocab_size = size
    set_vocabulary_size(model.config, size)


def first_untrained(config: Config, tokenizer: PreTrainedTokenizerBase, rows: int, added_now: int = 0) -> int:
    """Return the id from which on the config's model has never seen a token. Refuse another model's larger tokenizer.

    The model has so many `rows`, and the run has just added the tokenizer's last `added_now` tokens.
    """
    vocabulary = tokenizer.get_vocab()
    known = max(vocabulary.values()) + 1 - added_now
    if not isinstance(config.tokenizer, str) or config.tokenizer == config.model:
        return min(rows, known)
    try:
        own = load_tokenizer(str(config.model), config.trust_remote_code).get_vocab()
        if own.items() <= vocabulary.items():
            return min(rows, max(own.values()) + 1)
    except UserError:  # the model comes without one
        if tokenizer.added_tokens_decoder.keys() >= set(range(rows, known)):
            return min(rows, known + added_now)
    if known > rows:
        raise UserError(
            f"tokenizer: it has {known} entries, and the model's embeddings only {rows}. Rows are added only if it "
            "keeps all ids of the model's own tokenizer, as one from `open-llama tokenizer extend` does"
        )
    return min(rows, known + added_now)  # nothing says that any of its rows is untrained


def parts_of_tokens(tokenizer: PreTrainedTokenizerBase, first: int) -> Parts:
    """Return for each token from the id `first` on how it is cut without those. A control token replaces none."""
    pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
    ids, added = range(first, max(pieces) + 1), tokenizer.added_tokens_decoder
    if not (ids and hasattr(tokenizer, "backend_tokenizer")):
        return [()] * len(ids)
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"post_processor": None, "padding": None}
    model = spec["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = model["vocab"][:first]
    else:
        known = model["vocab"] = {piece: index for piece, index in model["vocab"].items() if index < first}
        model["merges"] = [pair for pair in model.get("merges", ()) if known.keys() >= {*pair, "".join(pair)}]
    old = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))

    def parts(index: int) -> Sequence[int]:
        if index in added:
            return () if added[index].special else old.encode(added[index].content).ids
        return [token.id for token in old.model.tokenize(pieces.get(index, ""))]

    return list(map(parts, ids))
