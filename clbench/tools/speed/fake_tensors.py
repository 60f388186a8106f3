"""Propagates shapes without computing values, so that a step of any size takes seconds and almost no memory.

Autocast ignores tensors on the `meta` device, so these are CPU tensors whose pages are allocated but never written.
"""

from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class TensorLayout(NamedTuple):
    """The metadata of a tensor, without its device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def allocate(self, device: torch.device | str) -> Tensor:
        """Returns an uninitialized tensor. Indices and scalars are zeroed, since Python code reads them."""
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        if tensor.is_cpu and (tensor.numel() == 1 or not self.dtype.is_floating_point):
            tensor.zero_()
        return tensor


class FakeCpuTensorMode(TorchDispatchMode):
    """Skips operations on floating-point tensors, and returns uninitialized outputs with the correct layout."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_arithmetic = any(tensor.is_floating_point() for tensor in collect_tensors(args))
        if is_view(func) or not (is_arithmetic or kwargs.get("dtype") in (torch.float32, torch.bfloat16)):
            return func(*args, **kwargs)
        if is_data_dependent(func, args) or kwargs.get("device") == torch.device("meta") or "out" in kwargs:
            return func(*args, **kwargs)
        return make_fake_outputs(func, args, kwargs, "cpu")


#: Most meta kernels are written in Python, and are far slower than a cache lookup.
_layout_cache: dict[Hashable, Any] = {}


def make_fake_outputs(func: Any, args: Any, kwargs: Any, device: torch.device | str) -> Any:
    """Returns uninitialized outputs on `device` for `func(*args, **kwargs)`, which must not be a view."""
    if get_mutated_arguments(func, args):
        return args[0] if func._schema.returns else None
    key = (func, _make_cache_key(args), _make_cache_key(tuple(kwargs.items())))
    if key not in _layout_cache:
        inputs = (args, kwargs | {"device": "meta"} if "device" in kwargs else kwargs)
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: _get_layout(tensor).allocate("meta"), inputs)
        _layout_cache[key] = tree_map_only(Tensor, _get_layout, func(*meta_args, **meta_kwargs))
    return _allocate_tensors(_layout_cache[key], device)


@cache
def is_view(func: Any) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default


def is_data_dependent(func: Any, args: Any) -> bool:
    """Returns whether `func` needs real values to give a Python scalar or a shape, as `item` and `nonzero` do."""
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in collect_tensors(args[1]))
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def get_mutated_arguments(func: Any, args: Any) -> list[Tensor]:
    """Returns the tensors in `args` that `func` modifies in place."""
    if not func._schema.is_mutable:
        return []
    pairs = zip(func._schema.arguments, args, strict=False)
    return collect_tensors([value for argument, value in pairs if argument.alias_info and argument.alias_info.is_write])


def collect_tensors(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors in `values`, including those in nested lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += collect_tensors(value)
    return tensors


def _make_cache_key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _get_layout(value)
    if isinstance(value, list | tuple):
        return tuple(_make_cache_key(item) for item in value)
    return type(value), value  # 1 and 1.0 are equal, but promote to different dtypes


def _get_layout(tensor: Tensor) -> TensorLayout:
    return TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _allocate_tensors(layouts: Any, device: torch.device | str) -> Any:
    if isinstance(layouts, TensorLayout):
        return layouts.allocate(device)
    if isinstance(layouts, list | tuple):
        return tuple(_allocate_tensors(item, device) for item in layouts)
    return layouts
