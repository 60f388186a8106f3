"""DER++: rehearses stored samples, against both their labels and the logits that they had when they were stored.

Buzzega et al. 2020, "Dark Experience for General Continual Learning: a Strong, Simple Baseline".

    alpha * mean((logits - stored logits)^2) on one batch from memory + beta * the task's loss on another
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.settings import NonNegative
from clbench.training.context import TrainingContext
from clbench.training.plugin_validation.compatibility import find_rehearsal_error
from clbench.training.plugins import Learner, Regulariser
from clbench.training.rehearsal import Memory


@dataclass
class DerPlusPlus(Regulariser):
    alpha: NonNegative = 0.1
    beta: NonNegative = 0.5
    #: The number of exemplars.
    memory: PositiveInt = 200

    stores_data = True
    search_space = {"alpha": (0.03, 0.1, 0.3), "beta": (0.25, 0.5, 1.0)}

    def __post_init__(self) -> None:
        self.exemplars = Memory(self.memory)

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        return find_rehearsal_error(learner)

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        objective = strategy.objective
        self.exemplars.add(strategy.mb_x.rows, logits=objective.own_logits(strategy.mb_output, strategy.mb_x))
        logit_batch = strategy.recall(self.exemplars)
        label_batch = strategy.recall(self.exemplars)
        if logit_batch is None or label_batch is None:
            return None
        logits = objective.own_logits(strategy.backbone(logit_batch.batch), logit_batch.batch)
        logit_loss = F.mse_loss(torch.cat(logits), torch.cat(logit_batch.tensors["logits"]))
        label_loss = objective.loss(strategy.backbone(label_batch.batch), label_batch.labels)
        return self.alpha * logit_loss + self.beta * label_loss
