"""A corpus config in miniature, to try its data, tokenizer and executor before the real run."""

import math
from typing import Any

from data_tools.preparation.config import CorpusConfig
from open_llama.config.base_model import tokenizer_choice
from open_llama.config.loading import validated

_DOCUMENTS = 2000
_MODEL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def in_miniature(config: CorpusConfig) -> CorpusConfig:
    """The first documents of two languages: the smallest, where sizes are given. A budget keeps half of each."""
    data, corpus, root = config.data, config.corpus, config.root / "rehearsal"
    sizes = corpus.budget.sizes if corpus.budget else corpus.keep
    by_language = {data.language_of(name): name for name in reversed(data.sources)}
    chosen = sorted(
        filter(lambda name: name in by_language.values(), data.sources), key=lambda n: sizes.get(n, math.inf)
    )
    sources = {
        name: data.sources[name].model_dump(mode="json", exclude_unset=True, exclude={"weight", "size"})
        | {"max_documents": min(_DOCUMENTS, data.sources[name].max_documents or _DOCUMENTS)}
        | {"validation": data.validation_of(name).model_dump(mode="json", exclude_none=True)}
        for name in chosen[:2]
    }
    jobs: dict[str, Any] = corpus.jobs.model_dump(mode="json", exclude_unset=True) | {"tasks": 2}
    for stage in ("download", "sample", "tokenize"):
        jobs.get(stage, {}).pop("tasks", None)
    tree = config.model_dump(mode="json", exclude_unset=True, include={"tokenizer", "trust_remote_code"})
    if config.tokenizer is None or isinstance(config.model, str):
        tree["tokenizer"] = tokenizer_choice(config)[1]
    tree["model"] = {"config": {"model_type": "llama", "tie_word_embeddings": True, **_MODEL}}
    tree["data"] = {"seq_length": 128, "global_batch_size": 8, "max_validation_documents": 10, "sources": sources}
    tree["data"] |= {"skip_bad_rows": data.skip_bad_rows, "language_tokens": data.language_tokens}
    tree["corpus"] = {"output_dir": str(root), "executor": corpus.executor, "sample": corpus.sample, "jobs": jobs}
    tree["corpus"] |= {"shard_size": "1MB"} | ({"budget": {"total": "1GB", "alpha": 1}} if corpus.sample else {})
    training = {"output_dir": str(root / "run"), "max_steps": 10, "eval_steps": 10, "seed": config.seed}
    return validated(CorpusConfig, tree | {"training": training})
