"""Pre-casts a teacher's weights to the autocast dtype."""

import torch
from torch import nn

from clbench.models.hooks import get_hooks
from clbench.models.layers.attention import CrossAttention
from clbench.models.layers.autocast import WeightCastCache
from clbench.models.layers.base import EncoderLayer, ModuleWrapper


def cache_weight_casts(teacher: nn.Module, dtype: torch.dtype) -> None:
    """Casts the encoders' linear layers in the frozen `teacher` once, instead of on every forward pass."""
    for layer in teacher.modules():
        # A captured CUDA graph may read the existing casts, so they are replaced only if they are stale.
        if isinstance(layer, EncoderLayer) and not layer.weight_cast_cache.is_current():
            layer.weight_cast_cache = WeightCastCache(_find_castable_parameters(layer), dtype)


def _find_castable_parameters(layer: EncoderLayer) -> list[tuple[nn.Module, str]]:
    """Returns (linear layer, parameter name) for each parameter that is read only in the autocast dtype."""
    # `CrossAttention._attend_unprojected` reads this bias in float32.
    excluded = [(module.value, "bias") for module in layer.modules() if isinstance(module, CrossAttention)]
    targets = [(linear, name) for linear in _find_plain_linear_layers(layer) for name, _ in linear.named_parameters()]
    return [target for target in targets if target not in excluded]


def _find_plain_linear_layers(module: nn.Module) -> list[nn.Module]:
    """Returns the linear layers without a hook or an adapter, either of which may need the float32 weights."""
    is_container = isinstance(module, ModuleWrapper) or type(module).__module__.startswith("transformers.")
    if not is_container:
        return [module] if type(module) is nn.Linear and not get_hooks(module) else []
    return [layer for child in module.children() for layer in _find_plain_linear_layers(child)]
