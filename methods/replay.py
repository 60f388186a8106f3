"""Avalanche's experience replay: adds a batch of stored samples to every step.

Chaudhry et al., "On Tiny Episodic Memories in Continual Learning", 2019.

    loss = mean cross-entropy over the task's batch and a batch of the same size from the memory
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from avalanche.benchmarks.utils.data_loader import ReplayDataLoader
from avalanche.training.plugins import ReplayPlugin
from pydantic import PositiveInt

from clbench.training.context import TrainingContext


@dataclass
class Replay(ReplayPlugin):
    #: The total number of exemplars, divided equally among the earlier tasks.
    memory: PositiveInt = 200

    def __post_init__(self) -> None:
        super().__init__(self.memory)

    def before_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        if isinstance(strategy.dataloader, ReplayDataLoader):
            strategy.dataloader.loader_kwargs["collate_fn"] = list
            strategy.dataloader = _ReplayBatchLoader(strategy.dataloader, strategy)

    def after_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        # Avalanche's own hook calls this through a deprecated alias, which warns.
        self.storage_policy.post_adapt(strategy, strategy.experience)


@dataclass
class _ReplayBatchLoader:
    """Avalanche selects each epoch's samples, and the run's workers load their images."""

    sample_batches: ReplayDataLoader
    strategy: TrainingContext

    def __len__(self) -> int:
        return len(self.sample_batches)

    def __iter__(self) -> Iterator[Any]:
        strategy = self.strategy
        seed_key = ("replay", strategy.seed, strategy.stage, strategy.epoch)
        return strategy.batch_loader.load_batches(self.sample_batches, *seed_key)
