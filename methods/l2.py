"""Penalizes the distance of the trainable weights from their values at the start of the task.

It is the L2 baseline of Kirkpatrick et al. 2017, "Overcoming Catastrophic Forgetting in Neural Networks". From the
second task it adds

    weight * sum((w - w_start)^2)
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.settings import NonNegative
from clbench.training.context import TrainingContext
from clbench.training.plugin_validation.compatibility import find_weight_penalty_error
from clbench.training.plugins import Learner, Regulariser, squared_distance, trainable_weights


@dataclass
class L2(Regulariser):
    weight: NonNegative = 0.001

    rebuilt = ("initial_weights",)
    search_space = {"weight": (0.0001, 0.001, 0.01, 0.1, 1.0)}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        return find_weight_penalty_error(learner)

    def acts_on(self, stage: int) -> bool:
        return stage > 0

    def before_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self.initial_weights = trainable_weights(strategy.backbone)

    def loss(self, strategy: TrainingContext) -> Tensor:
        return self.weight * squared_distance(strategy.backbone, self.initial_weights)
