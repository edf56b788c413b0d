"""A sweep trains small runs on a designed set of mixtures.

Its folder holds the design, which is made once, a tokenizer if one is trained, and the config and the folder of each
run.
"""

import contextlib
import gc
import logging
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import qmc

from data_tools.folders import SWEEP_FILE, checked_output, new_output
from data_tools.search.laws import Array
from open_llama.checkpoints import migrate
from open_llama.checkpoints.folder import RunFolder
from open_llama.checkpoints.resume import leaves
from open_llama.config.loading import dump_yaml
from open_llama.config.resolving import check_trainable, resolve
from open_llama.config.schema import Config, FromScratch, TrainedTokenizer, global_batch_size, with_training
from open_llama.credentials import has_credentials
from open_llama.errors import UserError, as_user_error
from open_llama.mixture.policies import normalised
from open_llama.run_config import load_config
from open_llama.run_data import new_run_data
from open_llama.storage import read_versioned, write_versioned, write_whole

logger = logging.getLogger("open_llama.sweep")

_VERSION = 4
_TOKENIZER = "tokenizer"
_FEWEST_STEPS = 10
_SBATCH_HEADER = (
    "#!/bin/bash",
    "#SBATCH --job-name=open_llama_sweep",
    "#SBATCH --signal=B:USR1@120",
    "#SBATCH --requeue",
)
# Prefixes of the settings that change no result, and so may differ when a sweep continues.
_FREE_SETTINGS = (
    "tasks",
    "samples",
    "time_limit",
    "training.per_device_",
    "training.dataloader_",
    "training.save_",
    "training.report_to",
)
# Prefixes of the training keys that the runs cannot share, and that are left out of their configs.
_DROPPED_KEYS = ("output_dir", "run_name", "push_to_hub", "hub_", "resume_from_checkpoint")
_REACH = 2.5  # how far beyond its proportional and its equal share a language's weight goes
_FEWEST_ROWS = 8  # that a language should get in a run
_CANDIDATES = 300


@dataclass(frozen=True)
class Design:
    """What `sweep.json` stores: the length, the optimizer and the mixture of each run."""

    settings: dict[str, Any]  # that decide the results, by dotted key
    steps: int
    batch_size: int
    mixtures: list[dict[str, float]]
    optimizer: dict[str, Any]  # the defaults when the sweep began


@dataclass(frozen=True)
class Sweep:
    folder: Path
    config: Config
    design: Design

    @classmethod
    def open(cls, folder: Path, config: Config, runs: int, budget: float | None) -> "Sweep":
        """Return the sweep in `folder`, after creating it if there is none. Other settings than it has are refused."""
        settings = {key: value for key, value in leaves(_tree(config)) if not key.startswith(_FREE_SETTINGS)}
        settings |= {"--runs": runs, "--budget": budget or "not set"}
        if not (folder / SWEEP_FILE).exists():
            _create(checked_output(folder), config, settings, runs, budget)
        with as_user_error(f"{folder / SWEEP_FILE} is damaged"):
            saved = read_versioned(folder / SWEEP_FILE, _VERSION)
            design = Design(**migrate.sweep(saved, bool(config.lora) or not isinstance(config.model, str)))
        for key in settings | design.settings:
            now, before = (each.get(key, "not set") for each in (settings, design.settings))
            if now != before and not has_credentials(before):  # a config can no longer hold credentials
                raise UserError(f"{key}: is {now}, and was {before} in the sweep in {folder}; choose another --output")
        return cls(folder, config, design)

    def run_folder(self, number: int) -> Path:
        return self.folder / f"run-{number:02}"

    def finished(self, number: int) -> bool:
        return RunFolder(self.run_folder(number)).has_final_model()

    def write_config(self, number: int) -> Path:
        tree, design = _tree(self.config), self.design
        if (self.folder / _TOKENIZER).exists():
            tree["tokenizer"] = str(self.folder / _TOKENIZER)
        for source in tree["data"]["sources"].values():
            source.pop("weight", None)
        tree["data"].pop("stages", None)
        tree["training"].pop("max_tokens", None)
        tree["data"] |= {"global_batch_size": design.batch_size, "mixture": {"weights": design.mixtures[number]}}
        defaults = {"eval_steps": design.steps, "eval_on_start": False, "save_total_limit": 1}
        fixed = {"output_dir": str(self.run_folder(number)), "max_steps": design.steps, "eval_strategy": "steps"}
        tree["training"] = defaults | design.optimizer | tree["training"] | fixed
        path = self.folder / "configs" / f"{self.run_folder(number).name}.yaml"
        write_whole(path, dump_yaml(tree))
        return path

    def train(self, configs: Mapping[int, Path], started: float) -> bool:
        """Train the runs whose configs are given by number, one after another. Return whether all have finished."""
        for number, path in configs.items():
            from open_llama.training.run import train  # here, because only training needs torch

            logger.info("run %d of %d, in %s", number + 1, len(self.design.mixtures), self.run_folder(number))
            with contextlib.redirect_stdout(sys.stderr):
                train(load_config(path), started=started)
            if not self.finished(number):  # it was stopped, and has said so
                return False
            gc.collect()  # the model's hooks form a reference cycle, which keeps it on the device
        return True

    def submit(self, configs: Mapping[int, Path], options: str) -> None:
        """Submit the runs whose configs are given by number as a Slurm array. `options` are those of sbatch."""
        launch = shlex.join([sys.executable, "-m", "open_llama.pretrain"])
        cases = (f"  {number}) exec {launch} {shlex.quote(str(path))} ;;" for number, path in configs.items())
        script = self.folder / "sweep.sbatch"
        write_whole(script, "\n".join([*_SBATCH_HEADER, 'case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac", ""]))
        logs = self.folder / "logs"
        ours = [f"--array={','.join(map(str, configs))}", f"--output={str(logs).replace('%', '%%')}/%A_%a.out"]
        with as_user_error("--slurm: cannot submit the runs"):
            logs.mkdir(exist_ok=True)
            done = subprocess.run(["sbatch", *ours, *shlex.split(options), script], capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"--slurm: sbatch says: {done.stderr.strip()}")
        logger.info(
            "%s. Its logs are in %s; the same command submits what is then unfinished", done.stdout.strip(), logs
        )


def _tree(config: Config) -> dict[str, Any]:
    tree = config.model_dump(mode="json", exclude_unset=True)
    tree["training"] = {key: value for key, value in config.training.items() if not key.startswith(_DROPPED_KEYS)}
    return tree


def _create(folder: Path, config: Config, settings: dict[str, Any], runs: int, budget: float | None) -> None:
    if len(config.data.source_languages) < 2:
        raise UserError("data.sources: a sweep needs two languages or more")
    if config.branch_from:
        raise UserError("branch_from: the runs of a sweep start at step 0; add branch_from=null")
    if config.data.packing == "pad":
        raise UserError("data.packing: under pad, runs of other mixtures get other numbers of tokens; use concat")
    batch_size = global_batch_size(config, ranks=1)
    if budget:
        step = runs * batch_size * config.data.seq_length
        if budget < _FEWEST_STEPS * step:
            raise UserError(f"--budget: {runs} runs of {_FEWEST_STEPS} steps need {_FEWEST_STEPS * step:,} tokens")
        config = with_training(config, max_tokens=None, max_steps=int(budget // step))
    from open_llama.training.optimizers import new_settings  # here, because it needs torch

    check_trainable(config)
    config = resolve(config)
    steps, optimizer = config.training.max_steps, new_settings(config)
    if config.data.stages:
        logger.warning("data.stages is ignored: each run of a sweep has one mixture")

    data = new_run_data(config, ranks=1)
    sizes = dict.fromkeys(config.data.source_languages, 0.0)
    for source in data.plan.sources:
        sizes[source.language] += source.size.tokens
    scored = {language: data.validation.text_bytes[language] for language in data.plan.languages}
    if missing := [language for language in sizes if scored[language] == 0]:
        raise UserError(f"data.validation: a sweep needs scores of every language, and lacks {', '.join(missing)}")
    mixtures = designed_mixtures(sizes, runs, steps * batch_size, config.seed)
    design = Design(settings, steps, batch_size, mixtures, optimizer)
    with new_output(folder) as new:
        # If each run trained a tokenizer on its own mixture, their scores could not be compared.
        if isinstance(config.tokenizer, TrainedTokenizer) and isinstance(config.model, FromScratch):
            (new / _TOKENIZER).mkdir()
            data.tokenizer.save_pretrained(str(new / _TOKENIZER))
        write_versioned(new / SWEEP_FILE, _VERSION, asdict(design))


def designed_mixtures(sizes: Mapping[str, float], runs: int, rows: int, seed: int) -> list[dict[str, float]]:
    """Return a mixture for each of `runs` runs of `rows` rows, from a Latin hypercube over the weights' logarithms.

    So each language meets every part of its range once. Of many such designs, the one with the highest `_merit` is
    chosen.
    """
    natural, equal = np.array(list(normalised(sizes).values())), 1 / len(sizes)
    low = np.maximum(np.minimum(natural, equal) / _REACH, min(equal / _REACH, _FEWEST_ROWS / rows))
    high = np.maximum(natural, equal) * _REACH
    cubes = qmc.LatinHypercube(len(sizes), scramble=False, rng=seed)
    weights = (low * (high / low) ** cubes.random(runs) for _ in range(_CANDIDATES))
    shares = max((each / each.sum(1, keepdims=True) for each in weights), key=_merit)
    return [{name: float(f"{share:.4g}") for name, share in zip(sizes, run, strict=True)} for run in shares]


def _merit(shares: Array) -> float:
    """Return a figure that is high if every share varies widely and no two move together, so their effects come apart.

    It judges shares and not weights, because weights that rise together leave their shares as they were.
    """
    odds = np.log(shares / (1 - shares))
    narrowest = odds.std(0).min()
    return narrowest * np.exp(-np.mean(np.corrcoef(odds.T) ** 2)) if narrowest > 1e-9 else 0
