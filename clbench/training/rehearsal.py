"""An exemplar memory (replay buffer) for rehearsal methods."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clbench.data.benchmark import Sample
from clbench.models.inputs import Batch, to_device
from clbench.training.batch_loader import TrainBatchLoader
from clbench.utils.seeding import make_numpy_rng


class Exemplar(NamedTuple):
    sample: Sample
    tensors: dict[str, Tensor]


class RecalledBatch(NamedTuple):
    """A batch of exemplars on the run's device. Its images are loaded and augmented anew."""

    batch: Batch
    labels: Tensor
    #: For every keyword that was passed to `Memory.add`, one tensor per sample.
    tensors: dict[str, list[Tensor]]


class Memory:
    """Stores at most `size` exemplars by reservoir sampling.

    Assign it to an attribute of a plugin. Checkpoints then save it, and `strategy.recall(memory)` samples from it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.exemplars: list[Exemplar] = []
        self.seen_count = 0

    def __len__(self) -> int:
        return len(self.exemplars)

    def add(self, samples: Sequence[Sample], **tensors: Tensor | Sequence[Tensor]) -> None:
        """Adds `samples`, such as `strategy.mb_x.rows`. Every keyword holds one tensor, or one row, per sample."""
        for name, values in tensors.items():
            if len(values) != len(samples):
                raise ValueError(
                    f"Memory.add expected {len(samples)} rows of {name}, one per sample, got {len(values)}. "
                    "For logits, pass strategy.objective.own_logits(logits, batch)."
                )
        for index, sample in enumerate(samples):
            self.seen_count += 1
            slot = len(self.exemplars) if len(self.exemplars) < self.size else random.randrange(self.seen_count)
            if slot < self.size:
                copies = {name: values[index].detach().clone() for name, values in tensors.items()}
                self.exemplars[slot : slot + 1] = [Exemplar(sample, copies)]


def load_exemplar_batches(
    exemplars: list[Exemplar],
    loader: TrainBatchLoader,
    step_count: int,
    device: torch.device,
    seed_key: tuple[Any, ...],
) -> Iterator[RecalledBatch]:
    """Yields random batches indefinitely, and submits `step_count` of them to the data loader at a time."""
    batch_size = min(loader.sampler.settings.batch_size, len(exemplars))
    rng = make_numpy_rng(*seed_key)
    while True:
        index_batches = [rng.choice(len(exemplars), batch_size, replace=False).tolist() for _ in range(step_count)]
        groups = [[exemplars[index] for index in indices] for indices in index_batches]
        sample_batches = [[exemplar.sample for exemplar in group] for group in groups]
        batches = loader.load_batches(sample_batches, *seed_key, int(rng.integers(2**31)))
        for (batch, labels), group in zip(batches, groups, strict=True):
            tensors = {key: [exemplar.tensors[key] for exemplar in group] for key in group[0].tensors}
            yield RecalledBatch(batch.to(device).augment(), to_device(labels, device), tensors)
