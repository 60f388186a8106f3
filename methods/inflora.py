"""InfLoRA: a new LoRA for each task, whose frozen A is orthogonal to the earlier tasks' input subspace.

Liang and Li 2024, "InfLoRA: Interference-Free Low-Rank Adaptation for Continual Learning". A task adds

    B U / sqrt(3)

to a layer, and trains only B. The rows of U are the top left singular vectors of (I - M^T M) C, where C is the
sum of x x^T over the task's inputs, and the rows of M span the earlier tasks' principal inputs.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clbench.models.adapters.lora import get_lora_factor_names, get_lora_factors, get_lora_layers
from clbench.models.hooks import with_shortcuts
from clbench.models.inputs import Batch
from clbench.settings import Fraction
from clbench.training.context import TrainingContext
from clbench.training.plugins import by_task
from clbench.utils.console import stderr_console

from .layered_lora import LayeredLora

#: Singular values below this, relative to the norm of C, are float32 rounding noise.
SINGULAR_VALUE_TOLERANCE = 1e-6


@dataclass
class InfLora(LayeredLora):
    threshold: Fraction = 0.95

    search_space = {"threshold": (0.8, 0.9, 0.95, 0.99)}

    def build(self, stage: int) -> None:
        super().build(stage)
        if stage == 0:
            #: For each layer, orthonormal rows that span the earlier tasks' principal inputs.
            self.memory: dict[str, Tensor] = {}
            self.a_factors_by_task: list[dict[str, Tensor]] = []
        for layer in get_lora_layers(self.backbone).values():
            a, b = get_lora_factors(layer)
            a.requires_grad_(False)
            nn.init.zeros_(b)

    def before_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        layers = get_lora_layers(self.backbone)
        a_factors = {}
        low_rank_count = 0
        for name, directions, _ in self._compute_residual_directions(strategy):
            a, _ = get_lora_factors(layers[name])
            # The authors' update is B U / sqrt(3), and the layer divides by the rank.
            a.zero_()
            a[: len(directions)] = directions[: self.rank] * self.rank / 3**0.5
            a_factors[get_lora_factor_names(name)[0]] = a.clone()
            if len(directions) < self.rank:
                low_rank_count += 1
        self.a_factors_by_task.append(a_factors)
        if low_rank_count:
            stderr_console.print(
                f"inflora: on task {strategy.stage + 1}, {low_rank_count} of {len(layers)} layers have fewer than "
                f"{self.rank} unused input directions, and train only those."
            )

    def after_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        threshold = self.threshold + (1 - self.threshold) * strategy.stage / len(strategy.experience.origin_stream)
        for name, directions, energies in self._compute_residual_directions(strategy):
            preceding_energy = 1 - energies.flip(0).cumsum(0).flip(0)
            count = int((preceding_energy < threshold).sum())
            if strategy.stage == 0:  # On the first task, the authors' code keeps one direction fewer.
                self.memory[name] = directions[: max(count - 1, 1)].clone()
            else:
                self.memory[name] = torch.cat([self.memory[name].to(directions), directions[:count]])

    def final_weights(self) -> dict[str, Tensor]:
        return super().final_weights() | by_task(self.a_factors_by_task)

    def _compute_residual_directions(self, strategy: TrainingContext) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yields each layer's name, singular vectors outside `memory` (rows, descending) and their energy fractions."""
        for name, moment in self._compute_input_moments(strategy).items():
            if moment.is_mps:  # MPS has no float64.
                moment = moment.cpu()
            moment = moment.double()
            memory = self.memory.get(name, moment[:0]).to(moment)
            residual = (moment - memory.T @ (memory @ moment)) / moment.norm()
            # Gives the left singular vectors and squared singular values, several times faster than an SVD.
            energies, vectors = torch.linalg.eigh(residual @ residual.T)
            is_significant = energies > SINGULAR_VALUE_TOLERANCE**2
            yield name, vectors.T[is_significant].flip(0), energies[is_significant].flip(0)

    @torch.no_grad()
    def _compute_input_moments(self, strategy: TrainingContext) -> dict[str, Tensor]:
        """Returns, for each layer, the sum of x x^T over an epoch's inputs."""
        moments: dict[str, Tensor] = {}

        def accumulate_moment(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            hidden_states = inputs[0]
            is_caption = hidden_states.shape[:-1] == mask.shape
            if is_caption:
                hidden_states = hidden_states * mask[..., None]
            rows = hidden_states.flatten(0, -2)
            moments[name] = moments.get(name, 0) + rows.T @ rows

        # Compiled code may ignore a newly registered hook.
        with torch.compiler.set_stance("force_eager"), ExitStack() as hooks:
            for name, layer in get_lora_layers(self.backbone.eval()).items():
                hooks.enter_context(layer.register_forward_pre_hook(with_shortcuts(partial(accumulate_moment, name))))
            # Not `strategy.dataloader`, into which a plugin may mix earlier tasks.
            for batch, _ in strategy.batch_loader.load_task_batches(
                strategy.adapted_dataset, strategy.batch_sizes[0], strategy.stage, 0
            ):
                for part in self._split_batch(batch.to(strategy.device).augment()):
                    mask = part.mask.flatten(0, 1)
                    self.backbone(part)
        self.backbone.train()
        return moments

    def _split_batch(self, batch: Batch) -> Iterator[Batch]:
        """Splits `batch` so that each part's mask has one row per sequence in the text encoder."""
        if self.backbone.embeds_separately or not batch.shares_captions:
            yield batch
            return
        for index in range(len(batch)):
            images = None if batch.images is None else batch.images[index : index + 1]
            yield Batch(images, batch.tokens, batch.mask)
