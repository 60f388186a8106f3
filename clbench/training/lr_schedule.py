"""The learning rate schedule, instead of a torch `LRScheduler`: linear warmup and cosine decay in every stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch.optim import Optimizer

from clbench.settings import Settings

#: A parameter group that follows the schedule stores its last scheduled learning rate under this key.
SCHEDULED_LR_KEY = "scheduled_lr"


@dataclass(frozen=True)
class LRSchedule:
    """Decays per epoch, or per step if the setting `steps` is set. It is constant on a blended stream."""

    settings: Settings
    #: Each stage's peak learning rate, if the setting `task_lr` overrides `lr`.
    stage_learning_rates: Sequence[float] = ()
    tasks_per_stage: int = 1

    def get_peak_learning_rate(self, stage: int) -> float:
        return self.stage_learning_rates[stage] if self.stage_learning_rates else self.settings.lr

    def get_learning_rate(self, stage: int, epoch: int, step: int) -> float:
        """`epoch` and `step` count from 0 within the stage."""
        settings = self.settings
        peak = self.get_peak_learning_rate(stage)
        if settings.blend is not None:
            return peak
        if step < settings.warmup_steps:
            return peak * (step + 1) / settings.warmup_steps
        if settings.steps is None:
            return peak * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        decay_steps = settings.steps * self.tasks_per_stage - settings.warmup_steps
        return peak * (1 + math.cos(math.pi * (step - settings.warmup_steps) / decay_steps)) / 2


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    """Sets `lr`, except in parameter groups that a plugin created, changed the `lr` of, or gave an `lr_scheduler`."""
    for group in optimizer.param_groups:
        has_scheduler = "initial_lr" in group
        if has_scheduler or group["lr"] != group.get(SCHEDULED_LR_KEY):
            group.pop(SCHEDULED_LR_KEY, None)
        else:
            group["lr"] = learning_rate
            group[SCHEDULED_LR_KEY] = learning_rate
