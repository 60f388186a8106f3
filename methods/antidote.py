"""The Zero-shot Antidote: keeps predictions on unlabeled wild data close to a teacher's.

Gao et al. 2024, "Stabilizing Zero-Shot Prediction: A Novel Antidote to Forgetting in Continual Vision-Language Tasks".

    weight * mean(abs(p - p_teacher))

p is the probability that a wild caption matches. For classification, the term is the total-variation distance
between the two models' distributions over the wild batch's captions, which is the same for two classes.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from clbench.settings import NonNegative
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner, Regulariser


@dataclass
class Antidote(Regulariser):
    weight: NonNegative = 1.0
    #: Ends an epoch when the wild set is exhausted, as the authors' code does.
    ends_epoch: bool = False

    uses_wild = True
    needs_earlier = "last"
    rebuilt = ("teacher",)
    protocol_options = {"paper": {"ends_epoch": True}}
    search_space = {"weight": (0.25, 0.5, 1.0, 2.0, 4.0)}

    def needs_boundaries(self, learner: Learner) -> bool:
        return not learner.evaluates_average

    def before_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if self.acts_on(strategy.stage):
            self.teacher = strategy.prepare_teacher(strategy.learner.teacher(strategy.earlier[-1]))

    def loss(self, strategy: TrainingContext) -> Tensor:
        teacher_logits = strategy.objective.teacher_logits(self.teacher, strategy.wild)
        return self.weight * strategy.objective.distance(strategy.wild_logits(), teacher_logits)
