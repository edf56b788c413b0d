"""Makes the config's settings hold after a resume, where the Trainer would silently keep the checkpoint's."""

import logging
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

logger = logging.getLogger(__name__)

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")  # other keys of a parameter group may be state


class ConfiguredSettings(TrainerCallback):
    def __init__(self) -> None:
        self._groups: list[dict[str, Any]] = []

    def remember(self, optimizer: Any) -> None:
        """Call this before the checkpoint is loaded into `optimizer`."""
        self._groups = [{key: group[key] for key in _SETTINGS if key in group} for group in optimizer.param_groups]

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, lr_scheduler: Any, **_: Any) -> None:
        if not state.global_step:
            return
        state.compute_steps(args, state.max_steps)
        for group, settings in zip(optimizer.param_groups, self._groups, strict=True):
            group.update(settings)
        if not isinstance(lr_scheduler, LambdaLR):
            logger.warning("this scheduler goes on from the checkpoint's rate, whatever training.learning_rate is")
            return
        before = optimizer.param_groups[0]["lr"]
        lr_scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        for group, factor in zip(optimizer.param_groups, lr_scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(lr_scheduler.last_epoch)
        lr_scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]  # what the Trainer logs
        if (now := optimizer.param_groups[0]["lr"]) != before and state.is_world_process_zero:
            logger.warning("the learning rate jumps from %.2e to %.2e at step %d", before, now, state.global_step)
