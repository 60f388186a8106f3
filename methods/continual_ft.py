"""Fine-tunes every weight, including the head.

This is the simplest baseline of Gao et al. 2024, "Stabilizing Zero-Shot Prediction".
It minimizes the current task's loss and nothing else.
"""

from dataclasses import dataclass

from clbench.training.plugins import Learner


@dataclass
class ContinualFineTuning(Learner):
    trains_everything = True
    is_boundary_free = True

    def build(self, stage: int) -> None:
        self.backbone.requires_grad_(True)
