"""O-LoRA: a new LoRA for each task, whose A is regularized to be orthogonal to the earlier ones.

Wang et al. 2023, "Orthogonal Subspace Learning for Language Model Continual Learning". On task t it adds

    weight * sum over layers and tasks k < t of sum(abs(A_k A_t^T)) / 32

The authors' layer adds `32 B A / rank`, and ours `B A / rank`. So each of our factors is sqrt(32) times theirs, and
the division gives the overlap of their A, for which they chose the weight.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from clbench.models.adapters.lora import get_lora_factors, get_lora_layers
from clbench.settings import NonNegative
from clbench.training.context import TrainingContext

from .layered_lora import LayeredLora

AUTHORS_ALPHA = 32


@dataclass
class OLora(LayeredLora):
    weight: NonNegative = 0.5
    #: With "suite", the factors are initialized as in `lora`, and the term is not divided by AUTHORS_ALPHA.
    scale: Literal["authors", "suite"] = "authors"

    rebuilt = (*LayeredLora.rebuilt, "a_pairs")
    search_space = {"weight": (0.005, 0.05, 0.5, 5.0)}

    def build(self, stage: int) -> None:
        if stage == 0:
            super().build(stage)
            a_factors = [get_lora_factors(layer)[0] for layer in get_lora_layers(self.backbone).values()]
            #: For each layer: the trainable A, and the concatenated A of all earlier tasks.
            self.a_pairs = [(a, a.detach()[:0]) for a in a_factors]
        else:
            self.a_pairs = [(a, torch.cat([earlier, a.detach()])) for a, earlier in self.a_pairs]
            super().build(stage)

    @torch.no_grad()
    def reset_lora_parameters(self) -> None:
        if self.scale == "suite":
            super().reset_lora_parameters()
            return
        for layer in get_lora_layers(self.backbone).values():
            a, b = get_lora_factors(layer)
            # The authors initialize their A uniformly within 1 / sqrt(in_features) of zero.
            bound = (AUTHORS_ALPHA / a.shape[1]) ** 0.5
            a.copy_(torch.empty(a.shape).uniform_(-bound, bound))
            b.zero_()

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        if strategy.stage == 0:
            return None
        # These products are near zero, where bfloat16 would get their signs wrong.
        with torch.autocast(strategy.device.type, enabled=False):
            overlaps = [(earlier @ a.T).abs().sum() for a, earlier in self.a_pairs]
        term = self.weight * torch.stack(overlaps).sum()
        return term / AUTHORS_ALPHA if self.scale == "authors" else term
