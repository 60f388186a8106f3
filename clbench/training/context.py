"""The view of the strategy that a plugin may read. Every hook receives it as `strategy`."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.objectives.objective import Objective
from clbench.settings import Settings
from clbench.training.batch_loader import TrainBatchLoader
from clbench.training.rehearsal import Memory, RecalledBatch


class TrainingContext(Protocol):
    """The state of training. A stage is one task, unless the learner pools the tasks or `blend` mixes them."""

    #: The run's settings.
    settings: Settings
    #: The run's seed.
    seed: int
    #: The device of the model and of this step's batches.
    device: torch.device
    #: The benchmark's objective, which defines the task loss and the distance between two models.
    objective: Objective
    #: The run's `Learner`.
    learner: Any
    #: All plugins in the order in which their hooks fire, starting with the learner.
    plugins: list[Any]
    #: The model in training.
    backbone: Backbone
    #: `backbone` and the regularizers' `owned` modules. Its `parameters()` are only the trainable ones.
    model: nn.Module
    #: The frozen models from the ends of earlier tasks, oldest first, as requested by `needs_earlier`.
    earlier: list[Backbone]
    #: This stage's optimizer.
    optimizer: torch.optim.Optimizer
    #: Loads batches in the run's workers. Its `sampler` selects their samples.
    batch_loader: TrainBatchLoader
    #: Avalanche's `Clock`, whose `train_iterations` counts the steps of the whole run.
    clock: Any

    #: The index of the current stage, from 0.
    stage: int
    #: The index of the current epoch within the stage, from 0.
    epoch: int
    #: The number of optimizer steps taken in this stage.
    step: int
    #: This stage's Avalanche experience.
    experience: Any
    #: This stage's training samples.
    adapted_dataset: Any
    #: Yields `[batch, labels]`, and is iterated once per epoch. A plugin may replace it in `before_training_exp`.
    dataloader: Iterable[Any]
    #: This stage's number of epochs.
    train_epochs: int
    #: This stage's batch size.
    train_mb_size: int
    #: The size of every batch of this stage, indexed by epoch and then by step.
    batch_sizes: list[list[int]]

    #: `[mb_x, mb_y]`. A plugin may replace either item.
    mbatch: list[Any]
    #: This step's batch, augmented and on `device`.
    mb_x: Batch
    #: The labels of `mb_x`.
    mb_y: Tensor
    #: The encoding of the images of `mb_x` from the forward pass.
    encoded: Any
    #: The logits of `backbone` on `mb_x`.
    mb_output: Tensor
    #: This step's batch of wild data, if a regularizer sets `uses_wild`.
    wild: Batch
    #: This step's total loss. A plugin may add to it in `before_backward`.
    loss: Tensor
    #: The detached task loss and the terms that the plugins' `loss` methods returned, by name.
    loss_terms: dict[str, Tensor]

    def wild_logits(self) -> Tensor:
        """Returns the logits of `backbone` on `wild`, which are computed once per step."""

    def has_original_wild_tokens(self) -> bool:
        """Returns whether `wild` still has the tokens and the mask that were loaded for this step."""

    def recall(self, memory: Memory) -> RecalledBatch | None:
        """Returns a random batch of the exemplars that `memory` held at the start of the epoch, or None if empty."""

    def prepare_teacher(self, model: Backbone) -> Backbone:
        """Moves the frozen `model` to `device`, applies the setting `teacher_dropout`, and returns it."""
