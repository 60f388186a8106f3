"""SD-LoRA: a new LoRA for each task; the earlier ones keep their directions and learn new magnitudes.

Wu et al. 2025, "SD-LoRA: Scalable Decoupled Low-Rank Adaptation for Class Incremental Learning". Each layer applies

    W + m_t B_t A_t / rank + sum over k < t of m_k B_k A_k / (norm(B_k) norm(A_k))
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clbench.models.adapters.lora import ADAPTER_NAME, get_lora_factor_names, get_lora_factors, get_lora_layers
from clbench.models.backbone import Backbone
from clbench.settings import Positive
from clbench.training.plugins import by_task, frozen_copy

from .lora import Lora


@dataclass
class SdLora(Lora):
    magnitude: Positive = 0.8

    restarts_parameters = True
    rebuilt = (*Lora.rebuilt, "magnitudes")

    @torch.no_grad()
    def build(self, stage: int) -> None:
        super().build(stage)
        layers = list(get_lora_layers(self.backbone).values())
        if stage == 0:
            # Registered inside a LoRA layer, so that merging and unloading the layers also removes it.
            self.magnitudes = Magnitudes()
            layers[0].magnitudes = self.magnitudes
            for layer in layers:
                for name, factor in zip(("earlier_a", "earlier_b"), get_lora_factors(layer), strict=True):
                    layer.register_buffer(name, factor.new_empty(0, *factor.shape), persistent=False)
                layer.lora_A[ADAPTER_NAME].register_forward_hook(self.magnitudes.scale_current_lora)
                layer.register_forward_hook(self.magnitudes.add_earlier_loras)
        else:
            for layer in layers:
                for name, factor in zip(("earlier_a", "earlier_b"), get_lora_factors(layer), strict=True):
                    direction = F.normalize(factor.view(1, -1)).view(1, *factor.shape)
                    setattr(layer, name, torch.cat([layer.get_buffer(name), direction]))
            self.reset_lora_parameters()
        self.magnitudes.values = nn.Parameter(torch.full((stage + 1,), self.magnitude))

    def snapshot(self) -> Backbone:
        factors = self._stack_scaled_factors()
        deltas = {name: torch.einsum("tri,tor->oi", a, b) / self.rank for name, (a, b) in factors.items()}
        return frozen_copy(self.backbone, differences=deltas)

    def final_weights(self) -> dict[str, Tensor]:
        stacks: dict[str, Tensor] = {}
        for name, pair in self._stack_scaled_factors().items():
            stacks.update(zip(get_lora_factor_names(name), pair, strict=True))
        tasks = range(len(self.magnitudes.values))
        return by_task([{name: stack[task].clone() for name, stack in stacks.items()} for task in tasks])

    @torch.no_grad()
    def _stack_scaled_factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each layer's A and B, stacked by task, and scaled so that it adds the sum of B A / rank."""
        stacks = {}
        magnitudes = self.magnitudes.values[:, None, None]
        for name, layer in get_lora_layers(self.backbone).items():
            a, b = get_lora_factors(layer)
            scaled_b = magnitudes * torch.cat([self.rank * layer.earlier_b, b[None]])
            stacks[name] = torch.cat([layer.earlier_a, a[None]]), scaled_b
        return stacks


class Magnitudes(nn.Module):
    """One scalar per task, shared by all layers."""

    values: nn.Parameter

    def scale_current_lora(self, lora_a: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output * self.values[-1]

    def add_earlier_loras(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        scaled_a = (self.values[:-1, None, None] * layer.earlier_a).flatten(0, 1)
        return output + F.linear(inputs[0], scaled_a) @ layer.earlier_b.mT.flatten(0, 1)
