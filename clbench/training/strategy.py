"""The training loop, which is the same for every method and objective."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.models.layers.teacher_casts import cache_weight_casts
from clbench.objectives.objective import Objective
from clbench.training.activation_checkpointing import ActivationMemoryEstimator
from clbench.training.batch_loader import TrainBatchLoader
from clbench.training.lr_schedule import LRSchedule, set_learning_rate
from clbench.training.plugin_validation.compatibility import stores_data
from clbench.training.plugins import Learner, Regulariser, get_plugin_name
from clbench.training.rehearsal import Memory, RecalledBatch, load_exemplar_batches
from clbench.training.sampler import TrainBatchSampler
from clbench.training.trainable_view import TrainableView
from clbench.utils.devices import autocast
from clbench.utils.seeding import reseed


class Strategy(SupervisedTemplate):
    """An Avalanche template that implements `TrainingContext`, where its attributes are documented.

    For every stage, call `start_stage` and then `train` with the stage's experience.
    """

    mbatch: list[Any]
    encoded: Any
    wild: Batch

    def __init__(
        self,
        *,
        backbone: Backbone,
        objective: Objective,
        learner: Learner,
        plugins: Sequence[SupervisedPlugin],
        batch_loader: TrainBatchLoader,
        lr_schedule: LRSchedule,
        device: torch.device,
    ) -> None:
        self.batch_loader = batch_loader
        self.sampler = batch_loader.sampler
        self.settings = self.sampler.settings
        self.seed = self.sampler.seed
        super().__init__(
            model=TrainableView(backbone, device, self.settings.precision),
            optimizer=None,
            criterion=objective.loss,
            train_mb_size=self.settings.batch_size,
            train_epochs=self.settings.epochs,
            device=device,
            plugins=[learner, *plugins],
            evaluator=EvaluationPlugin(loggers=[BaseLogger()]),
        )
        self.backbone = backbone.to(device).requires_grad_(False)
        self.backbone.compile_layers = self.settings.compile
        if self.settings.compile:
            torch.compiler.reset()  # Graphs of earlier runs would count toward the recompile limit.
        learner.backbone = self.backbone
        self.objective = objective
        self.learner = learner
        self.regularizers = [plugin for plugin in plugins if isinstance(plugin, Regulariser)]
        self.lr_schedule = lr_schedule
        self.stage = 0
        self.epoch = 0
        self.step = 0
        self.earlier: list[Backbone] = []
        self.loss_terms: dict[str, Tensor] = {}
        self._memory_estimator = ActivationMemoryEstimator(self.model, batch_loader.collator)
        self._wild_logits: Tensor | None = None
        self._memory_batches: dict[Memory, Iterator[RecalledBatch]] = {}

    # One step

    def training_step(self, **kwargs: Any) -> None:
        """Takes one optimizer step on `mbatch`. The `_before_*` and `_after_*` calls fire the plugins' hooks."""
        self._unpack_minibatch()
        self._update_learning_rate()
        self._before_training_iteration(**kwargs)

        self.optimizer.zero_grad()
        self.loss = self._make_empty_loss()

        self._before_forward(**kwargs)
        self.mb_output = self.forward()
        self._after_forward(**kwargs)

        self.loss += self.criterion()

        self._before_backward(**kwargs)
        self.loss.backward(retain_graph=self.retain_graph)
        self._after_backward(**kwargs)

        self._before_update(**kwargs)
        self.optimizer.step()
        self._after_update(**kwargs)

        self._after_training_iteration(**kwargs)
        self.step += 1

    def _unpack_minibatch(self) -> None:
        """Moves the task batch and the wild batch to the device, and augments them there."""
        # Avalanche always passes non_blocking=True, which reads freed memory on MPS.
        non_blocking = self.device.type == "cuda"
        batch, *labels = (item.to(self.device, non_blocking=non_blocking) for item in self.mbatch)
        self.mbatch = [batch.augment(), *labels]
        self._wild_logits = None
        if self._uses_wild:
            self.wild = next(self._wild_batches).to(self.device).augment()
            self._original_wild = self.wild

    def _update_learning_rate(self) -> None:
        set_learning_rate(self.optimizer, self.lr_schedule.get_learning_rate(self.stage, self.epoch, self.step))

    def forward(self) -> Tensor:
        if not self.model.training:  # Avalanche's RWalkPlugin leaves the model in eval mode.
            self.model.train()
        with autocast(self.device, self.settings.precision):
            self.encoded = self.backbone.encode_batch(self.mb_x)
            return self.backbone.logits(self.encoded, self.mb_x)

    def criterion(self) -> Tensor:
        """Returns the sum of the task loss and the loss terms of the learner and the regularizers."""
        terms = {self.objective.name: self._criterion(self.mb_output, self.mb_y)}
        with autocast(self.device, self.settings.precision):
            for plugin in (self.learner, *self._active_regularizers):
                term = plugin.loss(self)
                if term is not None:
                    terms[get_plugin_name(type(plugin))] = term
        self.loss_terms = {name: term.detach() for name, term in terms.items()}
        return torch.stack(list(terms.values())).sum()

    # One epoch

    def start_epoch(self, epoch: int, **kwargs: Any) -> None:
        self.epoch = epoch
        reseed("epoch", self.seed, self.stage, epoch)
        self._update_learning_rate()
        self.model.train()
        self._wild_batches = self._cycle_wild_batches()
        self._before_training_epoch(**kwargs)
        self._start_memory_loaders()
        if self.batch_loader.data_loader.has_workers:
            self._prefetch_batches()

    def training_epoch(self, **kwargs: Any) -> None:
        for batch in self.dataloader:
            self.mbatch = batch
            if self._stop_training:
                break
            self.training_step(**kwargs)
            if self.step == self.sampler.steps_per_stage:  # A plugin's data loader may yield more batches.
                self.stop_training()

    def _prefetch_batches(self) -> None:
        """Starts loading the first batches of this epoch and the next."""
        for epoch, batch_sizes in enumerate(self.batch_sizes[self.epoch : self.epoch + 2], start=self.epoch):
            if isinstance(self.dataloader, _EpochDataLoader):
                self.batch_loader.prefetch_task_batches(self.adapted_dataset, batch_sizes, self.stage, epoch)
            if self._uses_wild:
                self.batch_loader.prefetch_wild_batches(batch_sizes, self.stage, epoch)

    def _start_memory_loaders(self) -> None:
        """Copies every memory's exemplar list for this epoch, so that the workers can prefetch their batches."""
        memories = [value for plugin in self.plugins for value in vars(plugin).values() if isinstance(value, Memory)]
        step_count = len(self.batch_sizes[self.epoch])
        self._memory_batches = {}
        for index, memory in enumerate(memories):
            if memory.exemplars:
                seed_key = ("memory", self.seed, self.stage, self.epoch, index)
                self._memory_batches[memory] = load_exemplar_batches(
                    list(memory.exemplars), self.batch_loader, step_count, self.device, seed_key
                )

    def _cycle_wild_batches(self) -> Iterator[Batch]:
        """Repeats the epoch's wild batches, because a plugin's data loader may take more steps than planned."""
        while True:
            yield from self.batch_loader.load_wild_batches(self.batch_sizes[self.epoch], self.stage, self.epoch)

    # One stage

    def start_stage(self, stage: int) -> None:
        """Snapshots the previous stage's model if a regularizer needs it, and calls the learner's `build`."""
        self.stage = stage
        self.step = 0
        self._next_epoch = 0
        reseed("build", self.seed, stage)
        requirements = {regularizer.needs_earlier for regularizer in self.regularizers} - {"none"}
        if stage == 0:
            for regularizer in self.regularizers:
                regularizer.prepare(self)
        elif requirements:
            if "all" not in requirements:
                self.earlier = []
            self.earlier.append(self.prepare_teacher(self.learner.snapshot()))
        self.learner.build(stage)
        if not self.objective.uses_head(self.backbone):
            self.backbone.head.requires_grad_(False)
        self.model.register_owned(self.regularizers)
        self.model.to(self.device)
        if self.backbone.image_cache is not None:
            self.backbone.image_cache.start_stage(self.backbone)

    def make_train_dataloader(self, **kwargs: Any) -> None:
        """Plans the stage's epochs and batches. Avalanche calls it before `before_training_exp`."""
        self._active_regularizers = [plugin for plugin in self.regularizers if plugin.acts_on(self.stage)]
        self._uses_wild = any(regularizer.uses_wild for regularizer in self._active_regularizers)
        self.train_mb_size = self.sampler.get_batch_size(self.stage)
        self.batch_sizes: list[list[int]] = []
        if self.learner.takes_steps:
            sample_count = len(self.adapted_dataset)
            self.batch_sizes = compute_batch_sizes(self.sampler, self.regularizers, self.stage, sample_count)
            self.backbone.gradient_checkpointing = self._needs_gradient_checkpointing()
        self.epoch = 0
        self.train_epochs = len(self.batch_sizes)
        self.dataloader: Iterable[Any] = _EpochDataLoader(self)
        reseed("start", self.seed, self.stage)

    def _needs_gradient_checkpointing(self) -> bool:
        if self.settings.recompute is not None:
            return self.settings.recompute
        uses_rehearsal = any(stores_data(type(plugin)) for plugin in self.plugins)
        samples_per_step = (1 + self._uses_wild + uses_rehearsal) * self.train_mb_size
        return self._memory_estimator.needs_gradient_checkpointing(self.adapted_dataset, samples_per_step)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        """Creates the stage's optimizer. Avalanche calls it after `make_train_dataloader`."""
        learning_rate = self.lr_schedule.get_peak_learning_rate(self.stage)
        self.optimizer = self.learner.make_optimizer(self.model.parameters(), self.settings, learning_rate)

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        for epoch in range(self._next_epoch, self.train_epochs):
            if self._stop_training:
                break
            self.start_epoch(epoch, **kwargs)
            if self._stop_training:
                break
            self.training_epoch(**kwargs)
            self._memory_batches = {}
            self._after_training_epoch(**kwargs)
        self.optimizer.zero_grad()
        reseed("end", self.seed, self.stage)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of the loop at the end of an epoch."""
        next_epoch = self.train_epochs if self._stop_training else self.epoch + 1
        return {"next_epoch": next_epoch, "step": self.step, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._next_epoch = state_dict["next_epoch"]
        self.epoch = self._next_epoch - 1
        self.step = state_dict["step"]
        self.optimizer.load_state_dict(state_dict["optimizer"])

    # The methods of TrainingContext

    def wild_logits(self) -> Tensor:
        if self._wild_logits is None:
            self._wild_logits = self.backbone(self.wild)
        return self._wild_logits

    def has_original_wild_tokens(self) -> bool:
        original = self._original_wild
        pairs = [(self.wild.tokens, original.tokens), (self.wild.mask, original.mask)]
        return original.has_original_captions and all(new is old or torch.equal(new, old) for new, old in pairs)

    def recall(self, memory: Memory) -> RecalledBatch | None:
        batches = self._memory_batches.get(memory)
        return None if batches is None else next(batches)

    def prepare_teacher(self, model: Backbone) -> Backbone:
        model.to(self.device).train(self.settings.teacher_dropout)
        # A user's plugin could modify a teacher undetected, e.g. through `.data`, and make cached casts stale.
        packages = {type(plugin).__module__.partition(".")[0] for plugin in self.plugins}
        if self.settings.precision == "bfloat16" and packages <= {"clbench", "clbench_methods", "avalanche"}:
            cache_weight_casts(model, torch.bfloat16)
        return model


def compute_batch_sizes(
    sampler: TrainBatchSampler, regularizers: Iterable[Regulariser], stage: int, sample_count: int
) -> list[list[int]]:
    stop_with_wild = any(regularizer.ends_epoch and regularizer.acts_on(stage) for regularizer in regularizers)
    return sampler.get_batch_sizes(stage, sample_count, stop_with_wild)


@dataclass
class _EpochDataLoader:
    """Yields the batches of the strategy's current epoch, since Avalanche creates one data loader per stage."""

    strategy: Strategy

    def __len__(self) -> int:
        return len(self.strategy.batch_sizes[self.strategy.epoch])

    def __iter__(self) -> Iterator[Any]:
        strategy = self.strategy
        sizes = strategy.batch_sizes[strategy.epoch]
        return strategy.batch_loader.load_task_batches(strategy.adapted_dataset, sizes, strategy.stage, strategy.epoch)
