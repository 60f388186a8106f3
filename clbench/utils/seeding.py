"""Random generators seeded by a key, so that each random stream is independent of all others."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from clbench.utils.digests import compute_json_digest


def make_numpy_rng(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(_derive_seed(key))


def reseed(*key: int | str) -> None:
    """Seeds the global generators of Python, NumPy and torch from `key`."""
    seed = _derive_seed(key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:  # torch.manual_seed would queue a lazy call for each absent backend, and format a stack trace for each.
        torch.default_generator.manual_seed(seed)


@contextmanager
def fork_seeded_torch_rng(*key: int | str) -> Iterator[None]:
    """Seeds torch's CPU generator from `key` within the block, and restores its state afterward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_derive_seed(key))
        yield


@contextmanager
def fork_seeded_rngs(*key: int | str) -> Iterator[None]:
    """Seeds all global generators from `key` within the block, and restores their states afterward."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpu_indices):
            reseed(*key)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def fork_device_rng(device: torch.device) -> AbstractContextManager[None]:
    """Returns a context that restores the state of torch's generators on the CPU and on `device` when it exits."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _derive_seed(key: tuple[int | str, ...]) -> int:
    return int(compute_json_digest(key)[:15], 16)
