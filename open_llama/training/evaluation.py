"""Scoring any causal model on a config's validation data, as training would."""

import logging
from pathlib import Path

from open_llama.config.base_model import language_list, saved_languages, tokenizer_choice
from open_llama.config.schema import Config
from open_llama.corpus.run_tokenizer import RunTokenizer
from open_llama.corpus.sources import validation_source
from open_llama.corpus.token_match import TokenMatch
from open_llama.corpus.tokenizer import load_tokenizer, missing_language_tokens
from open_llama.data.run_folder import RunFolder
from open_llama.data.validation import ValidationSet, validation_documents
from open_llama.errors import UserError
from open_llama.storage import write_versioned
from open_llama.training.arguments import evaluation_arguments
from open_llama.training.metrics import FORMAT_VERSION
from open_llama.training.model import load_model
from open_llama.training.probes import check_attention
from open_llama.training.ranks import from_first_rank, leaving_together
from open_llama.training.scores import score_table
from open_llama.training.trainer import ScoringTrainer

logger = logging.getLogger(__name__)


def evaluate(config: Config) -> None:
    """Write `eval_results.json` into `training.output_dir`, and print the scores."""
    args = evaluation_arguments(config)
    folder = RunFolder(Path(args.output_dir))
    with leaving_together(args):
        name = config.model if isinstance(config.model, str) else str(folder.final_model())
        if args.process_index == 0 and folder.has_final_model() and Path(name).resolve() != folder.path.resolve():
            logger.warning(
                "these scores are of %s; for the model trained in %s, add model=%s", name, *[folder.path] * 2
            )
        config = config.model_copy(update={"model": name})
        vocabulary, languages, validation = from_first_rank(args, lambda: _validation(config, name))
        model = load_model(name, config, vocabulary)
        check_attention(model, config.data.seq_length, packed=False)
        folder.create()
        scores = ScoringTrainer(model, args, validation, languages).evaluate()
    if args.process_index == 0:
        results = {key: value for key, value in scores.items() if key.endswith(("_loss", "_bpb", "_tokens"))}
        write_versioned(folder.path / "eval_results.json", FORMAT_VERSION, results)
        print(score_table(languages, results), flush=True)


def _validation(config: Config, model: str) -> tuple[int, tuple[str, ...], ValidationSet]:
    """The size of the vocabulary, the language list and the rows to score."""
    data = config.data
    sources = {name: validation_source(data, name) for name in data.sources}
    nothing = UserError("data.validation: there are no documents to score; give a split, files, tokens or a holdout")
    if not any(sources.values()):
        raise nothing
    # A model of ours has the tokenizer that it was trained with, which may differ from the one that its run began with.
    key, choice = ("model", model) if saved_languages(model) else tokenizer_choice(config)
    logger.info("scoring %s with the tokenizer of %s", model, choice)
    tokenizer = load_tokenizer(str(choice), config.trust_remote_code, key)
    if data.language_tokens and (missing := missing_language_tokens(tokenizer, data.source_languages)):
        raise UserError(
            f"data.language_tokens: {model} has no token {missing[0]}; score it with data.language_tokens=false"
        )
    tokenizer = RunTokenizer.of(tokenizer, data.source_languages, data.language_tokens)
    documents = validation_documents(data, TokenMatch(tokenizer, str(choice)).all(sources))
    if not any(documents.values()):
        raise nothing
    languages = language_list(config)
    return tokenizer.size, languages, ValidationSet.build(data, documents, languages, tokenizer)
