"""Adds, reads and merges peft's LoRA layers."""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from clbench.models.adapters.merging_lora import MergingLoraLinear
from clbench.models.hooks import has_any_hook

ADAPTER_NAME = "default"


def add_lora(model: nn.Module, target_modules: list[str], rank: int) -> None:
    """Makes each of `target_modules` compute with `W + B A / rank`, and freezes all other parameters."""
    config = LoraConfig(r=rank, lora_alpha=1, target_modules=target_modules)
    if getattr(model, "merge_lora_on_forward", False):
        config._register_custom_module({nn.Linear: MergingLoraLinear})
    inject_adapter_in_model(config, model, ADAPTER_NAME)


def get_lora_layers(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLinear)}


def get_lora_factors(layer: LoraLinear) -> tuple[Tensor, Tensor]:
    """Returns the parameters A, (rank, in_features), and B, (out_features, rank)."""
    return layer.lora_A[ADAPTER_NAME].weight, layer.lora_B[ADAPTER_NAME].weight


def get_lora_factor_names(layer_name: str) -> tuple[str, str]:
    return f"{layer_name}.lora_A.{ADAPTER_NAME}.weight", f"{layer_name}.lora_B.{ADAPTER_NAME}.weight"


def compute_delta_weight(layer: LoraLinear) -> Tensor:
    """Returns `B A / rank`, (out_features, in_features)."""
    return layer.get_delta_weight(ADAPTER_NAME)


def compute_effective_weight(layer: Any) -> Tensor | None:
    """Returns the weight that `layer` applies, or None if a hook or an unknown class may change its output."""
    if has_any_hook(layer):
        return None
    if type(layer) is nn.Linear:
        return layer.weight
    if type(layer) not in (LoraLinear, MergingLoraLinear):
        return None
    if layer.active_adapters != [ADAPTER_NAME] or layer.merged or layer.disable_adapters:
        return None
    return layer.base_layer.weight + compute_delta_weight(layer)


@torch.no_grad()
def merge_and_unload(model: nn.Module, delta_weights: dict[str, Tensor] | None = None) -> None:
    """Replaces each LoRA layer with its base layer, after adding `delta_weights[name]` or else its delta weight."""
    for name, layer in get_lora_layers(model).items():
        layer.base_layer.weight += compute_delta_weight(layer) if delta_weights is None else delta_weights[name]
        model.set_submodule(name, layer.base_layer)
