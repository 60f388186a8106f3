"""Ends each task on the mean of its initial weights and periodic snapshots.

Zheng et al. 2023, "Preventing Zero-Shot Transfer Degradation in Continual Learning of Vision-Language Models" (ZSCL).

    w = mean(w_start, snapshots),  with the term  pull * sum((w - w_start)^2)
"""

from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.settings import NonNegative
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner, Regulariser, load_weights, squared_distance, trainable_weights
from clbench.utils.console import stderr_console


@dataclass
class WeightEnsemble(Regulariser):
    every: PositiveInt = 5
    #: The coefficient of ZSCL's L2 penalty on the distance from the task's initial weights.
    pull: NonNegative = 0.0
    #: Takes the snapshots after updates 1, 1 + every and so on, as ZSCL's code does.
    counts_from_zero: bool = False

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        if learner.evaluates_average:
            return "this learner evaluates its own weight average, which would replace the ensemble"
        return None

    def before_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self.mean = trainable_weights(strategy.model)
        self.initial_weights = trainable_weights(strategy.model) if self.pull else {}
        self.member_count = 1

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        if not self.pull:
            return None
        return self.pull * squared_distance(strategy.model, self.initial_weights)

    def after_update(self, strategy: TrainingContext, **kwargs: Any) -> None:
        update = strategy.step if self.counts_from_zero else strategy.step + 1
        if update % self.every == 0:
            self.member_count += 1
            for name, value in strategy.model.named_parameters():
                self.mean[name].lerp_(value.detach(), 1 / self.member_count)

    def after_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if strategy.step > 0 and self.member_count == 1:
            stderr_console.print(
                f"weight-ensemble: task {strategy.stage + 1} ended after {strategy.step} steps, before its first "
                f"snapshot, so it keeps its initial weights. Lower weight-ensemble.every={self.every} or train longer."
            )
        load_weights(strategy.model, self.mean)
