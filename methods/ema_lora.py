"""A LoRA whose exponential moving average is evaluated, and is the antidote's teacher.

Gao et al. 2024, "Stabilizing Zero-Shot Prediction". On the first task the average is a copy. Later, after each epoch,

    average = alpha * average + (1 - alpha) * trained
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from clbench.models.adapters.lora import compute_delta_weight, get_lora_layers
from clbench.models.backbone import Backbone
from clbench.settings import Fraction
from clbench.training.context import TrainingContext
from clbench.training.plugins import frozen_copy, load_weights, trainable_weights

from .lora import Lora


@dataclass
class EmaLora(Lora):
    alpha: Fraction = 0.85
    #: The authors' code averages A and B separately. The paper's equation averages the product B A.
    form: Literal["factors", "product"] = "factors"

    evaluates_average = True
    is_boundary_free = True
    search_space = {"alpha": (0.65, 0.75, 0.85, 0.95)}

    def build(self, stage: int) -> None:
        super().build(stage)
        if stage == 0:
            self.average = self._get_current_weights()
        elif self.form == "factors":
            load_weights(self.backbone, self.average)

    def after_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        current_weights = self._get_current_weights()
        if strategy.stage == 0:
            self.average = current_weights
        else:
            for name, average in self.average.items():
                average.lerp_(current_weights[name], 1 - self.alpha)

    def snapshot(self) -> Backbone:
        if self.form == "factors":
            return frozen_copy(self.backbone, weights=self.average)
        return frozen_copy(self.backbone, differences=self.average)

    def teacher(self, previous: Backbone) -> Backbone:
        return self.snapshot()

    def final_weights(self) -> dict[str, Tensor]:
        return self.average

    @torch.no_grad()
    def _get_current_weights(self) -> dict[str, Tensor]:
        if self.form == "factors":
            return {name: value for name, value in trainable_weights(self.backbone).items() if ".lora_" in name}
        return {name: compute_delta_weight(layer) for name, layer in get_lora_layers(self.backbone).items()}
