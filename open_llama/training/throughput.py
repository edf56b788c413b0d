"""How fast a run goes: tokens a second, model FLOP utilisation, and the time that it waits for rows."""

import logging
import time
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from open_llama.corpus.documents import Texts
from open_llama.data.plan import Plan
from open_llama.training.flops import ModelFlops

logger = logging.getLogger(__name__)

# A warning needs this much waiting since the first step of the launch, which always waits.
_STARVED_FRACTION = 0.1
_STARVED_SECONDS = 5.0


class Throughput(TrainerCallback):
    """The clock runs outside validation and saving."""

    def __init__(self, plan: Plan, flops: ModelFlops, peak: float) -> None:
        self._plan, self._flops, self._peak = plan, flops, peak
        self._since = time.perf_counter()
        self._waits: list[float] = []  # for each step since the last log
        self._durations: list[float] = []
        self._tokens = self._pairs = 0
        self._first, self._warned = True, False
        self._all_waited = self._all_seconds = 0.0

    def add(self, waited: float, tokens: int, pairs: int) -> None:
        """This rank's part of a step."""
        self._waits.append(waited)
        self._tokens += tokens
        self._pairs += pairs

    def read(self, args: Any) -> dict[str, float]:
        """Since the last reading. Every rank must call this."""
        waits, durations, skip = self._waits, self._durations, int(self._first)
        own = self._tokens, self._pairs, sum(waits) / sum(durations), sum(waits[skip:]), sum(durations[skip:])
        tokens, pairs, fractions, waited, seconds = zip(*gather_object([own]), strict=True)
        self._waits, self._durations, self._tokens, self._pairs, self._first = [], [], 0, 0, False
        self._all_waited += max(waited)
        self._all_seconds += max(seconds)
        if not self._warned and self._all_waited > max(_STARVED_SECONDS, _STARVED_FRACTION * self._all_seconds):
            self._warned = True
            share = self._all_waited / self._all_seconds
            logger.warning("training waits for data %.0f%% of the time; %s", 100 * share, self._advice(args))
        flops = sum(tokens) * self._flops.per_token + sum(pairs) * self._flops.per_pair
        return {
            "tokens_per_second": sum(tokens) / sum(durations),
            "mfu_over_runtime": flops / sum(durations) / (self._peak * len(tokens)),
            "data_wait_over_runtime": max(fractions),
        }

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._durations.append(time.perf_counter() - self._since)
        self._restart_clock()

    def _restart_clock(self, *_: Any, **__: Any) -> None:
        self._since = time.perf_counter()

    on_train_begin = on_evaluate = on_save = _restart_clock

    def _advice(self, args: Any) -> str:
        workers = args.dataloader_num_workers
        more = f"set training.dataloader_num_workers={max(2, 2 * workers)} if there are cores to spare"
        streams = [source for source in self._plan.sources if isinstance(source.texts, Texts)]
        if not streams:
            return f"{more}, or copy the token folders to a faster disk"
        prepare = "tokenize beforehand with `open-llama prepare`"
        if 2 * workers > sum(max(1, source.lanes // args.world_size) for source in streams):
            return f"more workers would have no lanes to read, so {prepare}, or raise data.lanes in a new run"
        return f"{more}, or {prepare}"
