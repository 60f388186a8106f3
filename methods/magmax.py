"""MagMax: fine-tunes in sequence, and evaluates each weight's largest change from the pre-trained model.

Marczak et al. 2024, "MagMax: Leveraging Model Merging for Seamless Continual Learning". It evaluates

    w_0 + scale * (w_k - w_0), for the task k so far with the largest abs(w_k - w_0)
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.settings import Positive
from clbench.training.plugins import Learner, frozen_copy, trainable_weights


@dataclass
class MagMax(Learner):
    scale: Positive = 0.5

    trains_everything = True
    evaluates_average = True
    search_space = {"scale": (0.3, 0.5, 0.8, 1.0)}
    rebuilt = (*Learner.rebuilt, "pretrained", "largest_deltas")

    def build(self, stage: int) -> None:
        if stage == 0:
            # The head is excluded from the merge, because a new head has no pre-trained weights.
            self.backbone.requires_grad_(True)
            self.backbone.head.requires_grad_(False)
            self.pretrained = trainable_weights(self.backbone)
            self.largest_deltas: dict[str, Tensor] = {}
        else:
            self.largest_deltas = {name: self._compute_largest_delta(name) for name in self.pretrained}
        self.train_new_head(stage == 0)

    def snapshot(self) -> Backbone:
        return frozen_copy(self.backbone, self.final_weights())

    def final_weights(self) -> dict[str, Tensor]:
        return {name: base + self.scale * self._compute_largest_delta(name) for name, base in self.pretrained.items()}

    def _compute_largest_delta(self, name: str) -> Tensor:
        """Returns the element-wise largest-magnitude delta of parameter `name`, over all tasks so far."""
        delta = self.backbone.get_parameter(name).detach() - self.pretrained[name]
        earlier = self.largest_deltas.get(name, delta)
        return torch.where(delta.abs() >= earlier.abs(), delta, earlier)
