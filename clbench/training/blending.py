"""A stream without task boundaries, in which consecutive tasks overlap.

It has two stages, a warmup and the remainder, and an "epoch" is a fixed number of steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from clbench.data.benchmark import Sample
from clbench.data.triplets import Triplet
from clbench.errors import UserError
from clbench.settings import Settings
from clbench.training.sampler import TrainBatchSampler, get_chunk_sizes
from clbench.utils.seeding import make_numpy_rng


@dataclass(frozen=True, kw_only=True)
class BlendedBatchSampler(TrainBatchSampler):
    #: For each stage, the task index of every sample.
    task_indices: list[np.ndarray]
    steps_per_epoch: int

    @property
    def _samples_per_epoch(self) -> int:
        return self.steps_per_epoch * self.settings.batch_size

    def get_batch_size(self, stage: int) -> int:
        return self.settings.batch_size

    def get_batch_sizes(self, stage: int, sample_count: int, stop_with_wild: bool) -> list[list[int]]:
        epoch_sizes = get_chunk_sizes(sample_count, self._samples_per_epoch)
        return [get_chunk_sizes(epoch_size, self.settings.batch_size) for epoch_size in epoch_sizes]

    def get_indices(self, sample_count: int, stage: int, epoch: int) -> np.ndarray:
        start = epoch * self._samples_per_epoch
        return np.arange(start, min(sample_count, start + self._samples_per_epoch))

    def get_wild_samples(self, stage: int, epoch: int) -> Sequence[Triplet]:
        """Draws one wild sample for every training sample, from the wild data of that sample's task."""
        assert self.wild is not None
        task_indices = self.task_indices[stage]
        rng = make_numpy_rng("blended wild", self.seed, stage, epoch)
        pools = [self.wild.rows[index] for index in task_indices[self.get_indices(len(task_indices), stage, epoch)]]
        return [pool[rng.integers(len(pool))] for pool in pools]


def blend_tasks(
    tasks: list[list[Sample]], sampler: TrainBatchSampler
) -> tuple[list[list[Sample]], BlendedBatchSampler]:
    """Returns the ordered samples of the two stages, and their sampler. Every sample occurs `epochs` times."""
    settings = sampler.settings
    samples, task_indices = _interleave_tasks(tasks, settings, sampler.seed)

    task_ends = accumulate(settings.epochs * len(task) for task in tasks)
    task_end_steps = [math.ceil(end / settings.batch_size) for end in task_ends]
    if len(set(task_end_steps)) < len(task_end_steps):
        raise UserError(
            f"With blend, every task must end on a different step, but they end on steps {task_end_steps}. "
            "Lower batch_size or raise epochs."
        )
    step_count = task_end_steps[-1]
    warmup_steps = settings.blend_warmup or math.ceil(task_end_steps[0] / 2)
    if warmup_steps >= step_count:
        raise UserError(f"blend_warmup={warmup_steps} must be less than the stream's {step_count} steps. Lower it.")

    warmup_size = warmup_steps * settings.batch_size
    return [samples[:warmup_size], samples[warmup_size:]], BlendedBatchSampler(
        settings,
        sampler.seed,
        sampler.wild,
        task_end_steps=task_end_steps,
        task_indices=np.split(task_indices, [warmup_size]),
        steps_per_epoch=settings.blend_period or math.ceil(step_count / (len(tasks) * settings.epochs)),
    )


def _interleave_tasks(tasks: list[list[Sample]], settings: Settings, seed: int) -> tuple[list[Sample], np.ndarray]:
    """Returns the stream's samples and their task indices. Task t spans the times [t, t + 1), which are jittered."""
    assert settings.blend is not None
    rng = make_numpy_rng("blend", seed)
    samples: list[Sample] = []
    task_times = []
    for task_index, task in enumerate(tasks):
        for _ in range(settings.epochs):
            samples += [task[index] for index in rng.permutation(len(task))]
        sample_count = settings.epochs * len(task)
        task_times.append(task_index + np.arange(sample_count) / sample_count)

    times = np.concatenate(task_times)
    jitter = settings.blend * rng.uniform(-0.5, 0.5, len(times))
    order = np.argsort(times + jitter, kind="stable")
    return [samples[index] for index in order], times.astype(int)[order]
