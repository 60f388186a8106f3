"""A new LoRA for each task, on top of the frozen earlier ones.

Smith et al. 2023, "ConStruct-VL: Data-Free Continual Structured VL Concepts Learning".
After t tasks, each target module applies

    W + sum over k <= t of B_k A_k / rank
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clbench.models.adapters.lora import compute_delta_weight, get_lora_layers
from clbench.training.plugins import by_task, trainable_weights

from .lora import Lora


@dataclass
class LayeredLora(Lora):
    restarts_parameters = True

    def build(self, stage: int) -> None:
        super().build(stage)
        if stage == 0:
            self.finished: list[dict[str, Tensor]] = []
            return
        self.finished.append(trainable_weights(self.backbone))
        # Merging the finished LoRAs into the base weights keeps the cost of a step constant.
        with torch.no_grad():
            for layer in get_lora_layers(self.backbone).values():
                layer.base_layer.weight += compute_delta_weight(layer)
        self.reset_lora_parameters()

    def final_weights(self) -> dict[str, Tensor]:
        return by_task([*self.finished, trainable_weights(self.backbone)])
