"""An upper bound that is given the task id: a separate LoRA for each task.

It is the upper bound in the released code of Gao et al. 2024, "Stabilizing Zero-Shot Prediction".
Task t is evaluated with

    W + B_t A_t / rank
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.training.plugins import by_task, frozen_copy, trainable_weights

from .lora import Lora


@dataclass
class Independent(Lora):
    is_sequential = False
    restarts_parameters = True

    def build(self, stage: int) -> None:
        if stage == 0:
            super().build(stage)
            self.finished: list[dict[str, Tensor]] = []
        else:
            self.finished = self._get_task_weights()
            self.reset_lora_parameters()
            self.backbone.reset_head()

    def evaluated(self, tasks: int) -> Iterator[tuple[Backbone, list[int]]]:
        task_weights = self._get_task_weights()
        for task, weights in enumerate(task_weights):
            yield frozen_copy(self.backbone, weights), [task]
        eval_only_tasks = list(range(len(task_weights), tasks))
        if eval_only_tasks:  # These tasks have no LoRA.
            zeros = {name: torch.zeros_like(value) for name, value in task_weights[-1].items() if ".lora_" in name}
            yield frozen_copy(self.backbone, zeros), eval_only_tasks

    def final_weights(self) -> dict[str, Tensor]:
        return by_task(self._get_task_weights())

    def _get_task_weights(self) -> list[dict[str, Tensor]]:
        return [*self.finished, trainable_weights(self.backbone)]
