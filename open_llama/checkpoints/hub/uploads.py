"""Uploading a run's snapshots while it trains, and how much of the Hub's storage they will take."""

import logging
import threading
from dataclasses import dataclass

from open_llama.checkpoints.hub.repository import Repository, WouldReplace
from open_llama.checkpoints.hub.snapshots import Snapshot
from open_llama.errors import UserError, is_transient

logger = logging.getLogger(__name__)

FREE_PRIVATE_BYTES = 100e9  # the quota of a free account, for all its private repositories together
# The end of a run waits for its uploads as long as they would take on a slow line, plus these seconds.
_UPLOAD_SECONDS = 90
_SLOW_BYTES_PER_SECOND = 250_000


class Uploads:
    """A background thread that uploads snapshots one after another, so that training does not wait for the Hub."""

    def __init__(self, repository: Repository, drops: bool = False) -> None:
        """If it `drops`, a checkpoint that is still waiting gives way to the next one, unless it is spared."""
        self._repository, self._drops = repository, drops
        self._waiting: list[Snapshot] = []  # the first is being uploaded
        self._failed: list[str] = []
        self._cleaning = False
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, snapshot: Snapshot) -> None:
        with self._changed:
            self._waiting.append(snapshot)
            spared = snapshot.spared.among([each.step for each in self._waiting])
            for old in self._waiting[1:-1] if self._drops and snapshot.is_checkpoint else ():
                if old.step not in spared:
                    logger.warning("uploads are slower than saves, so %s gives way to %s", old.title, snapshot.title)
                    self._waiting.remove(old)
                    old.remove()
            self._changed.notify_all()

    def wait(self) -> list[str]:
        """Wait a limited time for the uploads, and return the titles of the snapshots that have not arrived."""
        with self._changed:
            size = sum(path.stat().st_size for snapshot in self._waiting for path in snapshot.files.values())
            if self._waiting:
                logger.info("waiting for uploads of %.1f MB", size / 1e6)
            self._changed.wait_for(
                lambda: not (self._waiting or self._cleaning), _UPLOAD_SECONDS + size / _SLOW_BYTES_PER_SECOND
            )
            return [*self._failed, *(snapshot.title for snapshot in self._waiting)]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                snapshot = self._waiting[0]
            reachable = True
            try:
                self._repository.create()
                self._repository.check_replaces_nothing(snapshot)
                self._repository.upload(snapshot)
            except UserError as error:
                logger.warning("%s", error)
                self._failed.append(snapshot.title)
                reachable = self._repository.created and not (is_transient(error) or isinstance(error, WouldReplace))
            with self._changed:
                snapshot.remove()
                self._waiting.pop(0)
                self._cleaning = reachable
            if reachable:  # after a refusal too, whose cause may be a full quota
                self._repository.clean_up(snapshot.spared)
            with self._changed:
                self._cleaning = False
                self._changed.notify_all()


@dataclass(frozen=True)
class ExpectedSize:
    """How much of the Hub's storage a run will take."""

    models: int  # how many stay on the Hub
    states: int  # and how many optimizer states
    model_bytes: int
    state_bytes: int
    temporary_bytes: int  # extra during a push: a new checkpoint arrives before the old one is deleted

    @classmethod
    def of(
        cls, strategy: str | None, keep_tags: int | None, saves: int, model_bytes: int, state_bytes: int, spared: int
    ) -> "ExpectedSize":
        """Return the size after `saves` checkpoints, of which so many are `spared`. The final model equals one's."""
        if strategy == "end" or not saves:
            return cls(1, 0, model_bytes, state_bytes, 0)
        if strategy == "all_checkpoints":
            return cls(saves, saves, model_bytes, state_bytes, 0)
        models = min(saves, (keep_tags or saves) + spared)
        states = 0 if strategy == "every_save" else min(saves, 1 + spared)
        temporary = (models < saves) * model_bytes + (0 < states < saves) * state_bytes
        return cls(models, states, model_bytes, state_bytes, temporary)

    @property
    def total(self) -> int:
        return self.models * self.model_bytes + self.states * self.state_bytes

    @property
    def peak(self) -> int:
        return self.total + self.temporary_bytes

    def __str__(self) -> str:
        text = f"about {_amount(self.total)}: {self.models} × {_amount(self.model_bytes)} of weights"
        text += f" and {self.states} × {_amount(self.state_bytes)} of optimizer state" if self.states else ""
        return text + (f"; {_amount(self.peak)} during a push" if self.temporary_bytes else "")


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"
