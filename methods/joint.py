"""The upper bound: one LoRA, trained once on all tasks pooled.

It is "Joint Learning" in Gao et al. 2024, "Stabilizing Zero-Shot Prediction".
It minimizes the mean loss over the training samples of all tasks.
"""

from dataclasses import dataclass

from clbench.data.benchmark import Sample

from .lora import Lora


@dataclass
class Joint(Lora):
    is_sequential = False

    def stages(self, tasks: list[list[Sample]]) -> list[list[Sample]]:
        return [[sample for task in tasks for sample in task]]
