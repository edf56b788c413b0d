"""Telling a run's own files and commits on the Hub from those of another run.

A run gets a random id when it begins or branches, and pushes it with its model. A run of an earlier release has none.
It is known by the first line that it added to its metrics, whose timings no other run repeats.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff
from huggingface_hub.utils.sha import git_hash

from open_llama.checkpoints.folder import ID_FILE, RunFolder
from open_llama.evaluation.metrics_file import METRICS_FILE, metrics_lines
from open_llama.storage import finite


@dataclass(frozen=True)
class Owner:
    """The run in a folder, as the owner of a part of a repository. `files` are a commit's hashes, by path."""

    repo: str
    run: RunFolder
    _known: dict[str, bool] = field(default_factory=dict)  # by the hash of a commit's metrics

    def has_model_in(self, commit: str, files: Mapping[str, str]) -> bool:
        """Return whether the model that a commit holds is this run's, whoever made the commit."""
        if self.run.id():
            return files.get(ID_FILE) == git_hash((self.run.path / ID_FILE).read_bytes())
        if ID_FILE in files or METRICS_FILE not in files:
            return False
        if files[METRICS_FILE] not in self._known:
            self._known[files[METRICS_FILE]] = self._began_alike(commit)
        return self._known[files[METRICS_FILE]]

    def pushed(self, commit: str, files: Mapping[str, str], message: str) -> bool:
        """Return whether this run made a commit that is open_llama's. An earlier release leaves the id's file alone."""
        return own in message if (own := self.run.id()) else self.has_model_in(commit, files)

    def _began_alike(self, commit: str) -> bool:
        """Compare the first own line of the run's metrics with that of a commit's, without downloading the rest."""
        parent = self.run.saved_config().branch_from
        inherited = int(parent.rstrip("/").rpartition("-")[2]) if parent else -1
        url = hf_hub_url(self.repo, METRICS_FILE, revision=commit)
        with http_stream_backoff("GET", url, headers=build_hf_headers(), max_retries=0) as response:
            hf_raise_for_status(response)
            try:
                held = _first_after(inherited, response.iter_lines())
            except (ValueError, KeyError, TypeError):  # some other program's file
                return False
        return held == _first_after(inherited, (line.text for line in metrics_lines(self.run.path)))


def _first_after(step: int, lines: Iterable[str]) -> object:
    return next((finite(line) for line in map(json.loads, lines) if line["step"] > step), None)
