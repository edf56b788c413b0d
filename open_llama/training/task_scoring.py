"""Scoring the choices of tasks and writing samples, with the model as it is wrapped, and on every rank."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from accelerate.utils import gather_object
from numpy.typing import NDArray

from open_llama.evaluation.item_scores import mean_error
from open_llama.evaluation.samples import Sample
from open_llama.evaluation.tasks import ChoiceBatch, EncodedTask, Prompt, TaskSet, padded
from open_llama.tokenizer.encoding import Encoder

Batch = TypeVar("Batch")
Result = TypeVar("Result")
Floats = NDArray[np.float64]


class Ranks(NamedTuple):
    """How a Trainer runs its model without gradients."""

    forward: Callable[[dict[str, torch.Tensor]], Any]
    after_batch: Callable[[], object]  # which may raise, on all ranks together, to stop the run
    rank: int
    world_size: int

    def results(self, batches: Sequence[Batch], work: Callable[[Batch], Result]) -> list[Result]:
        """Return the result of every batch. The ranks take them in turn.

        All do equally many, since a sharded model needs them all for each forward pass.
        """
        own = []
        for index in range(self.rank, -(-len(batches) // self.world_size) * self.world_size, self.world_size):
            own.append((index, work(batches[min(index, len(batches) - 1)])))
            self.after_batch()
        found = dict(gather_object(own))
        return [found[index] for index in range(len(batches))]


def log_likelihoods(tasks: TaskSet, ranks: Ranks) -> Floats:
    """Return the score of each choice of every task."""

    def losses(batch: ChoiceBatch) -> NDArray[Any]:
        inputs = {key: torch.from_numpy(value) for key, value in batch.inputs.items()}
        return ranks.forward(inputs)["nll"].float().cpu().numpy()[batch.choices >= 0]

    choices = np.concatenate([batch.choices[batch.choices >= 0] for batch in tasks.batches])
    return -np.bincount(choices, weights=np.concatenate(ranks.results(tasks.batches, losses))).astype(np.float64)


def task_scores(task: EncodedTask, likelihoods: Floats) -> tuple[dict[str, float], list[float]]:
    """Return a task's metrics, and the credit that each item has earned towards its accuracy."""
    credits: dict[str, list[float]] = {"acc": [], "acc_bytes": []}
    first, nll, answer_bytes = task.first_choice, 0.0, 0
    for item, context_bytes in zip(task.items, task.context_bytes, strict=True):
        scores, first = likelihoods[first : first + len(item.choices)], first + len(item.choices)
        scored_bytes = np.add(context_bytes, [len(choice.encode()) for _, choice in item.choices])
        by_bytes = scores / (scored_bytes if any(context_bytes) else item.sizes)
        for kind, ranked in zip(credits, (scores, by_bytes), strict=True):
            # Choices tie where a tokenizer cannot tell them apart. Taking the first could then look like skill.
            best = [ranked.argmax()] if item.as_harness else np.flatnonzero(ranked == ranked.max())
            credits[kind].append(float(np.isin(best, item.answers).mean()) if np.isfinite(ranked).all() else math.nan)
        nll -= scores[item.answers[0]]
        answer_bytes += int(scored_bytes[item.answers[0]])
    metrics = {"answer_bits": float(nll) / math.log(2) / answer_bytes}
    for kind, each in credits.items():
        metrics |= {kind: float(np.mean(each)), f"{kind}_stderr": mean_error(each)}
    chance = float(np.mean([len(item.answers) / len(item.choices) for item in task.items]))
    metrics |= {"chance": chance, "items": len(task.items), "truncated": task.truncated}
    return {f"eval_task_{task.name}_{key}": value for key, value in metrics.items()}, credits["acc"]


def samples(tasks: TaskSet, ranks: Ranks, encoder: Encoder, step: int | None) -> Iterator[Sample]:
    """Continue each prompt greedily, up to its first EOS.

    There is no cache of keys and values, which not every model and wrapper takes. The texts are too short to miss it.
    """

    def continued(prompts: Sequence[Prompt]) -> list[list[int]]:
        lengths = torch.tensor([len(prompt.ids) for prompt in prompts])[:, None]
        longest, codes = int(lengths.max()), torch.tensor([prompt.code for prompt in prompts])[:, None]
        rows = torch.from_numpy(padded([prompt.ids for prompt in prompts], 0, longest + tasks.new_tokens))
        for done in range(tasks.new_tokens):
            inputs = {"input_ids": rows[:, : longest + done], "lang_code": codes, "scored_places": lengths + done - 1}
            rows.scatter_(1, lengths + done, ranks.forward(inputs).logits.argmax(-1).cpu())
        return rows.gather(1, lengths + torch.arange(tasks.new_tokens)).tolist()

    for prompts, results in zip(tasks.prompts, ranks.results(tasks.prompts, continued), strict=True):
        for prompt, new in zip(prompts, results, strict=True):
            # Decoded alone, a continuation could lose the space before its first word.
            given, new = prompt.ids[1:].tolist(), new[: [*new, prompt.eos].index(prompt.eos)]
            yield Sample(step, prompt.language, prompt.text, encoder.decode(given + new)[len(encoder.decode(given)) :])
