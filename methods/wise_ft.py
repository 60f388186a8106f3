"""WiSE-FT: fine-tunes every weight, and ends each task by interpolating with its initial weights.

Wortsman et al. 2022, "Robust Fine-Tuning of Zero-Shot Models", applied to each task as in ZSCL's code.

    w = trained_share * w_trained + (1 - trained_share) * w_start
"""

from dataclasses import dataclass
from typing import Any

from clbench.settings import Fraction
from clbench.training.context import TrainingContext
from clbench.training.plugins import load_weights, trainable_weights

from .continual_ft import ContinualFineTuning


@dataclass
class WiseFineTuning(ContinualFineTuning):
    trained_share: Fraction = 0.8

    evaluates_average = True
    rebuilt = (*ContinualFineTuning.rebuilt, "initial_weights")
    search_space = {"trained_share": (0.3, 0.5, 0.8, 0.9)}

    def build(self, stage: int) -> None:
        super().build(stage)
        self.initial_weights = trainable_weights(self.backbone)

    def after_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        trained = trainable_weights(self.backbone)
        interpolated = {name: self.initial_weights[name].lerp(trained[name], self.trained_share) for name in trained}
        load_weights(self.backbone, interpolated)
