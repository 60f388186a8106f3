"""Loads the training batches that the sampler selects, through the run's data loader."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from clbench.data.loading.collation import Collator
from clbench.data.loading.data_loader import PooledDataLoader
from clbench.models.inputs import Batch
from clbench.training.sampler import TrainBatchSampler


class TrainBatchLoader:
    """Its batches are on the CPU. Call `batch.to(device).augment()` on them."""

    def __init__(
        self, sampler: TrainBatchSampler, collator: Collator, num_workers: int = 0, pin_memory: bool = False
    ) -> None:
        self.sampler = sampler
        self.collator = collator
        persistent_objects = [collator.images, collator.tokenizer, collator.resize_fn]
        if sampler.wild is not None:
            persistent_objects.append(sampler.wild.images)
        self.data_loader = PooledDataLoader(num_workers, pin_memory, persistent_objects)

    def load_batches(self, sample_batches: Iterable[Sequence[Any]], *seed_key: int | str) -> Iterator[Any]:
        """Yields `[batch, labels]` for each list of samples. `seed_key` seeds the augmentation."""
        return self.data_loader(list(sample_batches), self.collator.collate_labeled, *seed_key)

    def load_task_batches(self, samples: Any, batch_sizes: list[int], stage: int, epoch: int) -> Iterator[Any]:
        """Yields `[batch, labels]` for each of the epoch's `batch_sizes`."""
        return self.data_loader(*self._get_task_arguments(samples, batch_sizes, stage, epoch))

    def load_wild_batches(self, batch_sizes: list[int], stage: int, epoch: int) -> Iterator[Batch]:
        return self.data_loader(*self._get_wild_arguments(batch_sizes, stage, epoch))

    def prefetch_task_batches(self, samples: Any, batch_sizes: list[int], stage: int, epoch: int) -> None:
        self.data_loader.prefetch(*self._get_task_arguments(samples, batch_sizes, stage, epoch))

    def prefetch_wild_batches(self, batch_sizes: list[int], stage: int, epoch: int) -> None:
        self.data_loader.prefetch(*self._get_wild_arguments(batch_sizes, stage, epoch))

    def _get_task_arguments(self, samples: Any, batch_sizes: list[int], stage: int, epoch: int) -> tuple[Any, ...]:
        sample_batches = self.sampler.sample_task_batches(samples, batch_sizes, stage, epoch)
        return sample_batches, self.collator.collate_labeled, "task", self.sampler.seed, stage, epoch

    def _get_wild_arguments(self, batch_sizes: list[int], stage: int, epoch: int) -> tuple[Any, ...]:
        assert self.sampler.wild is not None
        sample_batches = self.sampler.sample_wild_batches(batch_sizes, stage, epoch)
        collator = replace(self.collator, images=self.sampler.wild.images)
        return sample_batches, collator.collate_wild, "wild", self.sampler.seed, stage, epoch
