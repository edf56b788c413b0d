"""Where `evaluate.py` puts a model's scores and samples, so that they never replace those of another model."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from open_llama.data.data_plan import PLAN_FILE
from open_llama.errors import as_user_error
from open_llama.evaluation.metrics_file import FORMAT_VERSION
from open_llama.evaluation.samples import Sample, add_samples, read_samples, write_samples
from open_llama.storage import write_versioned

logger = logging.getLogger(__name__)

RESULTS_FILE = "eval_results.json"
_OTHER_MODELS = "other_models"


class ScoredModel(NamedTuple):
    """The keys by which a file of results names its model."""

    model: str  # an absolute path, or a name on the Hub. It is empty for a file that does not tell.
    model_checksum: str  # of the weights, since those under one name can change

    def folder_in(self, output: Path) -> Path:
        name = re.sub(r"[^\w.-]", "_", Path(self.model).name[-50:]) or "unnamed"
        return output / _OTHER_MODELS / f"{name}-{self.model_checksum[:8]}"


def save_results(
    output: Path, model: ScoredModel, scores: Mapping[str, float], samples: Sequence[Sample], trained_here: bool
) -> Path:
    """Write a model's results, and return their folder.

    The top of `output` is for the model that was `trained_here`, or else for the first that was scored into it. Every
    other model gets a folder of its own, to which its results move if they have to make room.
    """
    folder, earlier = output, _model_in(output / RESULTS_FILE)
    if earlier and earlier != model:
        taken = earlier.model != model.model if earlier.model else (output / PLAN_FILE).exists()
        if taken and not trained_here:
            folder = model.folder_in(output)
            logger.warning("%s holds the scores of another model, and stays as it is", output / RESULTS_FILE)
        else:
            _move_results(output, earlier.folder_in(output))
    write_versioned(folder / RESULTS_FILE, FORMAT_VERSION, {**model._asdict(), **scores})
    add_samples(folder, [each._replace(step=None) for each in samples])
    return folder


def _model_in(path: Path) -> ScoredModel | None:
    """Return the model whose results are in a file, if that exists. An earlier release or another tool names none."""
    if not path.exists():
        return None
    with as_user_error(f"cannot read {path}"):
        content = path.read_bytes()
    try:
        saved = json.loads(content)
        return ScoredModel(*(str(saved[key]) for key in ScoredModel._fields))
    except (ValueError, LookupError, TypeError):
        return ScoredModel("", xxhash.xxh3_64_hexdigest(content))


def _move_results(output: Path, folder: Path) -> None:
    """Move the scores and their samples. Those samples that have a step are the run's, and stay."""
    samples = read_samples(output)
    add_samples(folder, [each for each in samples if each.step is None])
    write_samples(output, [each for each in samples if each.step is not None])
    with as_user_error(f"cannot write {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        (output / RESULTS_FILE).replace(folder / RESULTS_FILE)
    logger.info("the earlier results are kept in %s", folder)
