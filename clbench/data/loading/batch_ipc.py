"""Transfers a batch from a data loader worker to the training process through an anonymous file.

On Linux this is a memfd. torch's DataLoader uses /dev/shm instead, which a container may limit to 64 MB.
Only the file descriptor is sent over the pipe, in one atomic write, so a killed worker leaves no partial message.
"""

import os
import pickle
from functools import partial
from multiprocessing.reduction import DupFd
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import torch
from torch import Tensor


class SerializedBatch:
    """Serializes `value`, which may contain tensors. Unpickling this object returns `value`, and works only once."""

    def __init__(self, value: Any, pin_memory: bool) -> None:
        with _open_anonymous_file() as file:
            pickler = _TensorPickler(file, pin_memory)
            pickler.dump(value)
            # The pickle memo makes this list refer to the same tensor objects as `value` after unpickling.
            pickler.dump(pickler.tensors)
            for dense_tensor in pickler.dense_copies:
                file.write(_get_buffer(dense_tensor))
            file.seek(0)
            self._handle = DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _deserialize_batch, (self._handle,)


class _TensorPickler(pickle.Pickler):
    """Pickles each tensor without its data, which it collects. Strides are preserved, as they affect rounding."""

    def __init__(self, file: BinaryIO, pin_memory: bool) -> None:
        super().__init__(file)
        self.pin_memory = pin_memory
        self.tensors: list[Tensor] = []
        self.dense_copies: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        dense_tensor = value.clone()
        self.tensors.append(value)
        self.dense_copies.append(dense_tensor)
        allocate = partial(torch.empty_strided, dtype=dense_tensor.dtype, pin_memory=self.pin_memory)
        return allocate, (dense_tensor.shape, dense_tensor.stride())


def _deserialize_batch(handle: Any) -> Any:
    with os.fdopen(handle.detach(), "rb") as file:
        unpickler = pickle.Unpickler(file)
        value = unpickler.load()
        for tensor in unpickler.load():
            file.readinto(_get_buffer(tensor))
    return value


def _get_buffer(dense_tensor: Tensor) -> memoryview:
    """Returns a writable byte view of the tensor's storage."""
    return dense_tensor.as_strided([dense_tensor.numel()], [1]).view(torch.uint8).numpy().data


def _open_anonymous_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("batch"), "w+b")
    return TemporaryFile()
