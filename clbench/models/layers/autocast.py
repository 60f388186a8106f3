"""Avoids repeated casts under autocast, which itself caches only the casts of trainable weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


def get_matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype in which a matmul of `tensor` runs under the current autocast state."""
    # The meta device has no autocast. Calling `is_autocast_available` would cause a graph break on torch 2.11.
    if tensor.dtype == torch.float32 and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def cast_for_matmul(hidden_states: Tensor) -> Tensor:
    """Casts `hidden_states` as autocast would, so that several linear layers share one cast."""
    return hidden_states.to(get_matmul_dtype(hidden_states))


class _CachedCast(NamedTuple):
    #: The `_parameters` of a linear layer, in which `name` is a key.
    parameters: dict[str, Any]
    name: str
    master_weight: Tensor
    #: `master_weight._version` at the time of the cast. In-place operations increment it.
    version: int
    cast_weight: Tensor

    def is_current(self) -> bool:
        is_unchanged = self.parameters[self.name] is self.master_weight and self.master_weight._version == self.version
        return is_unchanged and not self.master_weight.requires_grad


class WeightCastCache:
    """Holds `dtype` copies of linear layers' weights. Outside `swap_in`, the layers keep their float32 weights."""

    def __init__(self, targets: Iterable[tuple[nn.Module, str]] = (), dtype: torch.dtype = torch.float32) -> None:
        """`targets` holds pairs of a layer and the name of one of its parameters."""
        self._dtype = dtype
        self._casts = []
        for layer, name in targets:
            master_weight = layer.get_parameter(name)
            cast_weight = nn.Parameter(master_weight.detach().to(dtype), requires_grad=False)
            self._casts.append(_CachedCast(layer._parameters, name, master_weight, master_weight._version, cast_weight))

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeightCastCache":
        """Returns an empty cache, because a teacher may be copied in order to modify its weights."""
        return WeightCastCache()

    def is_current(self) -> bool:
        """Returns whether the cache is non-empty and no master weight has changed since it was cast."""
        return bool(self._casts) and all(cast.is_current() for cast in self._casts)

    @contextmanager
    def swap_in(self, hidden_states: Tensor) -> Iterator[None]:
        """Temporarily replaces the weights with their casts, if autocast would use that dtype for `hidden_states`."""
        usable_casts = []
        if self._casts and get_matmul_dtype(hidden_states) == self._dtype:
            device = hidden_states.device
            usable_casts = [cast for cast in self._casts if cast.is_current() and cast.cast_weight.device == device]
        try:
            for cast in usable_casts:
                cast.parameters[cast.name] = cast.cast_weight
            yield
        finally:
            for cast in usable_casts:
                cast.parameters[cast.name] = cast.master_weight
