"""A fast checksum that detects in-place changes, including those through `.data`, which bypass `Tensor._version`."""

import torch
from torch import Tensor

_INTEGER_DTYPES_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def compute_tensor_checksum(tensor: Tensor) -> Tensor:
    """Returns the sum of the tensor's bits viewed as integers, as a scalar on the tensor's device."""
    flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
    # torch sums narrower integers by first copying them to int64, which is 15 times slower.
    is_int64_aligned = flat.nbytes % 8 == 0 and flat.storage_offset() == 0
    return flat.view(_INTEGER_DTYPES_BY_SIZE[8 if is_int64_aligned else flat.element_size()]).sum()
