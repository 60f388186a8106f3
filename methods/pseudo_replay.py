"""Keeps the response to adversarial captions close to that of each earlier task's model.

Smith et al. 2023, "ConStruct-VL: Data-Free Continual Structured VL Concepts Learning".
Each earlier model perturbs the true captions' embeddings by signed gradient descent on its match probability p:

    weight * sum over earlier models of mean(abs(drop_earlier - drop_current)),  where drop = p(true) - p(perturbed)
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from clbench.models.backbone import Backbone, compute_match_probability
from clbench.models.inputs import Batch, to_device
from clbench.settings import NonNegative, Positive
from clbench.training.context import TrainingContext
from clbench.training.plugins import Regulariser
from clbench.training.sampler import get_chunk_sizes
from clbench.utils.devices import autocast

#: The size limit of a task's AttackCache.
MAX_CACHE_BYTES = 2**30


class Attacks(NamedTuple):
    #: Each earlier model's perturbation of each true caption, (images, models, length, hidden_size).
    embedded: Tensor
    #: The drop in each model's own p, (images, models).
    drops: Tensor


@dataclass
class PseudoReplay(Regulariser):
    weight: NonNegative = 0.2
    #: The number of attack steps, each of size `step`. The default corresponds to the authors' ten iterations.
    moves: PositiveInt = 9
    step: Positive = 0.01

    needs_earlier = "all"
    objectives = ("matching",)
    objectives_reason = "its attack perturbs each image's true caption, but in classification all images share captions"
    rebuilt = ("attack_cache",)
    search_space = {"weight": (0.05, 0.2, 0.5, 2.0)}

    def before_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self.attack_cache: AttackCache | None = None
        if self.acts_on(strategy.stage) and _are_attacks_cacheable(strategy):
            self.attack_cache = self._build_attack_cache(strategy)

    def loss(self, strategy: TrainingContext) -> Tensor:
        batch: Batch = strategy.mb_x
        cached_attacks = self.attack_cache.lookup(batch) if self.attack_cache else None
        attacks = cached_attacks or self.compute_attacks(strategy.earlier, batch)

        # The current model scores all earlier models' attacks in one pass, as captions of the same image.
        mask = batch.mask[:, :1].expand(-1, len(strategy.earlier), -1)
        attacked_p = compute_match_probability(strategy.backbone.score(strategy.encoded, attacks.embedded, mask))
        clean_p = compute_match_probability(strategy.mb_output).view(len(batch), -1)[:, :1]
        drops = clean_p - attacked_p.view(len(batch), -1)
        return self.weight * (attacks.drops - drops).abs().mean(0).sum()

    def compute_attacks(self, models: list[Backbone], batch: Batch) -> Attacks:
        """Returns each model's attack on the batch's true captions."""
        positive_batch = Batch(batch.images, batch.tokens[:, :1], batch.mask[:, :1])
        embedded, drops = zip(*(self.attack(model, positive_batch) for model in models), strict=True)
        return Attacks(torch.cat(embedded, dim=1), torch.stack(drops, dim=1))

    def attack(self, model: Backbone, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the attacked embeddings (images, 1, length, hidden_size), and the drop in the model's p (images,)."""
        encoded = model.encode(batch.images, reused=True)
        embedded = model.embed(batch.tokens)
        probabilities = []
        for _ in range(self.moves):
            probabilities.append(compute_match_probability(model.score(encoded, embedded.requires_grad_(), batch.mask)))
            (gradient,) = torch.autograd.grad(probabilities[-1].sum(), embedded)
            embedded = embedded.detach() - self.step * gradient.sign()
        attacked_p = compute_match_probability(model.score(encoded, embedded, batch.mask))
        return embedded, probabilities[0].detach() - attacked_p

    def _build_attack_cache(self, strategy: TrainingContext) -> "AttackCache | None":
        """Precomputes the attacks on all samples of the task. Returns None if they exceed MAX_CACHE_BYTES."""
        rows = strategy.adapted_dataset
        sizes = get_chunk_sizes(len(rows), strategy.train_mb_size)
        row_indices: dict[Any, int] = {}
        parts: list[Attacks] = []
        batches = strategy.batch_loader.load_task_batches(rows, sizes, strategy.stage, 0)
        for batch_index, (batch, _) in enumerate(batches):
            with autocast(strategy.device, strategy.settings.precision):
                parts.append(self.compute_attacks(strategy.earlier, batch.to(strategy.device).augment()))
            if parts[-1].embedded[0].nbytes * len(rows) > MAX_CACHE_BYTES:
                return None
            row_indices.update({row: index for index, row in enumerate(batch.rows, start=batch_index * sizes[0])})
        return AttackCache(parts, row_indices)


class AttackCache:
    """The attacks of several batches, concatenated. `row_indices` maps each sample to its index."""

    def __init__(self, parts: list[Attacks], row_indices: dict[Any, int]) -> None:
        max_length = max(part.embedded.shape[2] for part in parts)
        self.embedded = torch.cat([_pad_or_truncate(part.embedded, max_length) for part in parts])
        self.drops = torch.cat([part.drops for part in parts])
        self.row_indices = row_indices

    def lookup(self, batch: Batch) -> Attacks | None:
        """Returns the attacks on `batch`, or None if another plugin has modified it or added samples."""
        is_unmodified = batch.has_original_captions and (batch.images is None or batch.has_original_images)
        if not is_unmodified or any(row not in self.row_indices for row in batch.rows):
            return None
        indices = to_device(torch.tensor([self.row_indices[row] for row in batch.rows]), self.drops.device)
        return Attacks(_pad_or_truncate(self.embedded[indices], batch.mask.shape[-1]), self.drops[indices])


def _are_attacks_cacheable(strategy: TrainingContext) -> bool:
    """Returns whether there are several epochs, with deterministic images and teachers."""
    is_augmented = strategy.backbone.image_size is not None and strategy.settings.augment != "none"
    return len(strategy.batch_sizes) > 1 and not is_augmented and not strategy.settings.teacher_dropout


def _pad_or_truncate(embedded: Tensor, length: int) -> Tensor:
    """Adds or removes padding positions, which the attention mask hides in either case."""
    return F.pad(embedded, (0, 0, 0, length - embedded.shape[2]))
