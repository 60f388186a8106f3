"""The batch sampler, which selects the samples of each training step. Stages and epochs count from 0."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from clbench.data.triplets import Triplet
from clbench.data.wild.selection import WildData, shuffle_captions
from clbench.settings import Settings
from clbench.utils.seeding import make_numpy_rng


@dataclass(frozen=True)
class TrainBatchSampler:
    settings: Settings
    seed: int
    wild: WildData | None = None
    #: A stage that pools several tasks takes `steps` steps for every one of them.
    tasks_per_stage: int = 1
    #: The global step at which each task ends. It is set only for a blended stream.
    task_end_steps: Sequence[int] = ()
    _wild_captions: dict[int, tuple[str, ...]] = field(default_factory=dict, repr=False)

    @property
    def steps_per_stage(self) -> int | None:
        """The number of optimizer steps, if the setting `steps` fixes it."""
        if self.settings.steps is None:
            return None
        return self.settings.steps * self.tasks_per_stage + int(self.settings.closing_step)

    def get_batch_size(self, stage: int) -> int:
        factor = self.settings.first_batch_factor if stage == 0 else 1
        return factor * self.settings.batch_size

    def get_batch_sizes(self, stage: int, sample_count: int, stop_with_wild: bool) -> list[list[int]]:
        """Returns each epoch's batch sizes. With `stop_with_wild`, an epoch is no longer than the wild set."""
        batch_size = self.get_batch_size(stage)
        if stop_with_wild and self.wild is not None:
            sample_count = min(sample_count, len(self.wild.rows[stage]))
        if self.settings.drop_last:
            sample_count -= sample_count % batch_size
        full_epoch = get_chunk_sizes(sample_count, batch_size)
        if self.steps_per_stage is None or not full_epoch:
            return [full_epoch] * self.settings.epochs
        return [full_epoch[:step_count] for step_count in get_chunk_sizes(self.steps_per_stage, len(full_epoch))]

    def get_indices(self, sample_count: int, stage: int, epoch: int) -> np.ndarray:
        """Returns the epoch's shuffled sample indices."""
        return make_numpy_rng("task", self.seed, stage, epoch).permutation(sample_count)

    def sample_task_batches(self, samples: Any, batch_sizes: list[int], stage: int, epoch: int) -> Iterator[list[Any]]:
        """Yields a list of the stage's `samples` for each of the epoch's `batch_sizes`."""
        return _split_into_batches(samples, self.get_indices(len(samples), stage, epoch), batch_sizes)

    def get_wild_samples(self, stage: int, epoch: int) -> Sequence[Triplet]:
        assert self.wild is not None
        return self.wild.rows[stage]

    def get_wild_captions(self, stage: int) -> tuple[str, ...]:
        assert self.wild is not None
        if stage not in self._wild_captions:
            paired = [caption for row in self.wild.rows[stage] for caption in (row.positive, row.negative)]
            self._wild_captions[stage] = self.wild.captions or self.wild.source_captions or tuple(dict.fromkeys(paired))
        return self._wild_captions[stage]

    def sample_wild_batches(self, batch_sizes: list[int], stage: int, epoch: int) -> Iterator[list[Triplet]]:
        """Yields a list of wild samples for each of the epoch's `batch_sizes`, cycling through a small wild set."""
        samples = self.get_wild_samples(stage, epoch)
        rng = make_numpy_rng("wild", self.seed, stage, epoch)
        permutations = []
        for _ in range(math.ceil(sum(batch_sizes) / len(samples))):
            shuffle_rng = rng if self.settings.wild.reshuffle else make_numpy_rng("wild order")
            permutations.append(shuffle_rng.permutation(len(samples)))
        batches = _split_into_batches(samples, np.concatenate(permutations), batch_sizes)
        return (self._assign_wild_captions(batch, rng) for batch in batches)

    def _assign_wild_captions(self, samples: list[Triplet], rng: np.random.Generator) -> list[Triplet]:
        """Pairs every image with two random captions, which need not describe it."""
        assert self.wild is not None
        captions = self.wild.captions
        if not captions:
            return shuffle_captions(samples, self.settings.wild.shuffle_group, rng)
        pairs = rng.integers(len(captions), size=(len(samples), 2))
        return [Triplet(sample.image, captions[i], captions[j]) for sample, (i, j) in zip(samples, pairs, strict=True)]


def get_chunk_sizes(total: int, chunk_size: int) -> list[int]:
    """Splits `total` into chunks of `chunk_size`, the last of which may be smaller."""
    return [min(chunk_size, total - start) for start in range(0, total, chunk_size)]


def _split_into_batches(samples: Sequence[Any], indices: np.ndarray, batch_sizes: list[int]) -> Iterator[list[Any]]:
    """Indexes `samples` lazily, because the data loader prefetches only a few batches."""
    for start, end in pairwise([0, *accumulate(batch_sizes)]):
        yield [samples[index] for index in indices[start:end]]
