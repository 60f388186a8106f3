"""Counts ATen operations, their FLOPs and memory traffic, and the peak size of live tensors."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from clbench.tools.speed.fake_tensors import collect_tensors, get_mutated_arguments, is_view

_ATEN = torch.ops.aten
#: torch has no FLOP formula for fused attention on the CPU, and would count it as zero.
_FLOP_FORMULAS = flop_registry | {
    _ATEN._scaled_dot_product_flash_attention_for_cpu: flop_registry[_ATEN._scaled_dot_product_flash_attention],
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _ATEN._scaled_dot_product_flash_attention_backward
    ],
}
#: These allocate memory, but launch no kernel.
_ALLOCATION_OPS = {_ATEN.empty, _ATEN.empty_like, _ATEN.empty_strided, _ATEN.new_empty, _ATEN.new_empty_strided}
#: These read none of their first argument, or (`_GATHER_OPS`) only as many elements as they return.
_OPS_NOT_READING_INPUT = {_ATEN.copy_, _ATEN.fill_, _ATEN.zero_, _ATEN.zeros_like, _ATEN.ones_like, _ATEN.new_zeros}
_GATHER_OPS = {_ATEN.embedding, _ATEN.gather, _ATEN.index, _ATEN.index_select}


class OperationCounter(TorchDispatchMode):
    """A context manager that counts operations. torch's FlopCounterMode fails on `autograd.grad` of a leaf."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        #: The total size of the tensors on `device` that were allocated in this context and are not yet freed.
        self.live_bytes = 0
        self._live_storages: set[int] = set()
        self.reset()

    def reset(self) -> None:
        """Resets the counters. Live tensors still count towards `peak_bytes`."""
        #: The floating-point operations of matrix products, convolutions and attention.
        self.flops = 0
        #: The number of operations, excluding views and allocations, and the bytes that they read and write.
        self.operation_count = 0
        self.moved_bytes = 0
        self.peak_bytes = self.live_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if is_view(func):
            return result

        inputs = collect_tensors([*args, *kwargs.values()])
        outputs = get_mutated_arguments(func, args)
        if not outputs:
            outputs = collect_tensors([result])
            for tensor in outputs:
                self._track_storage(tensor)
        if func.overloadpacket in _ALLOCATION_OPS or not (inputs or outputs):
            return result

        self.operation_count += 1
        self.moved_bytes += _count_moved_bytes(func, inputs, outputs)
        if func.overloadpacket in _FLOP_FORMULAS:
            self.flops += _FLOP_FORMULAS[func.overloadpacket](*args, **kwargs, out_val=result)
        return result

    def _track_storage(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if tensor.device.type != self.device.type or id(storage) in self._live_storages:
            return
        self._live_storages.add(id(storage))
        self.live_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(storage, self._untrack_storage, id(storage), storage.nbytes())

    def _untrack_storage(self, key: int, size: int) -> None:
        self._live_storages.discard(key)
        self.live_bytes -= size


def _count_moved_bytes(func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    read_tensors = inputs
    if func.overloadpacket in _OPS_NOT_READING_INPUT:
        read_tensors = inputs[1:]
    elif func.overloadpacket in _GATHER_OPS:
        read_tensors = inputs[1:] + outputs
    return sum(_count_distinct_bytes(tensor) for tensor in read_tensors + outputs)


def _count_distinct_bytes(tensor: Tensor) -> int:
    """Returns the size of `tensor` in bytes, ignoring broadcast dimensions (stride 0)."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor.nbytes
    sizes = [size for size, stride in zip(tensor.shape, strides, strict=True) if stride != 0]
    return math.prod(sizes) * tensor.element_size()
