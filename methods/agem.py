"""Avalanche's A-GEM: removes the part of a gradient that raises the loss on stored samples.

Chaudhry, Ranzato, Rohrbach and Elhoseiny, "Efficient Lifelong Learning with A-GEM", ICLR 2019.

    g <- g - (g . r) / (r . r) * r    where g . r < 0

g is the step's gradient, and r is the reference gradient on a batch of exemplars.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from avalanche.benchmarks.utils.data_loader import GroupBalancedInfiniteDataLoader
from avalanche.training.plugins import AGEMPlugin
from pydantic import PositiveInt

from clbench.models.inputs import to_device
from clbench.training.context import TrainingContext


@dataclass
class Agem(AGEMPlugin):
    #: The number of exemplars per task.
    memory: PositiveInt = 40

    rebuilt = ("buffer_dataloader", "buffer_dliter", "reference_gradients")

    def __post_init__(self) -> None:
        super().__init__(self.memory, sample_size=0)

    def before_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        # Avalanche divides this among the tasks, the current one included, and each needs at least one sample.
        self.sample_size = max(strategy.settings.batch_size, len(self.buffers) + 1)
        if self.buffers:
            # Avalanche keeps one iterator, which can't be checkpointed and never shuffles. This one is per epoch.
            self.buffer_dliter = self._iterate_exemplar_batches(strategy)

    def _iterate_exemplar_batches(self, strategy: TrainingContext) -> Iterator[list[Any]]:
        """Yields batches indefinitely. Avalanche selects the exemplars, and the run's workers load their images."""
        per_task = self.sample_size // len(self.buffers)
        sample_batches = iter(GroupBalancedInfiniteDataLoader(self.buffers, per_task, shuffle=True, collate_fn=list))
        step_count = len(strategy.batch_sizes[strategy.epoch])
        for chunk in count():
            seed_key = ("agem", strategy.seed, strategy.stage, strategy.epoch, chunk)
            for batch, labels in strategy.batch_loader.load_batches(islice(sample_batches, step_count), *seed_key):
                yield [batch.to(strategy.device).augment(), to_device(labels, strategy.device)]

    @torch.no_grad()
    def after_backward(self, strategy: TrainingContext, **kwargs: Any) -> None:
        """Projects as Avalanche does, but without an `if` on the dot product, which would force a device sync."""
        if not self.buffers:
            return
        parameters = list(strategy.model.parameters())
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in parameters]
        gradient = torch.cat([grad.flatten() for grad in grads])
        reference = self.reference_gradients
        dot_product = torch.dot(gradient, reference)
        projected = gradient - reference * (dot_product / torch.dot(reference, reference))
        gradient = torch.where(dot_product < 0, projected, gradient)
        for grad, values in zip(grads, gradient.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(values.view_as(grad))
