"""Runs training steps with the real strategy and plugins, on synthetic batches that are already on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import torch

from clbench.data.wild.selection import WildData
from clbench.errors import UserError
from clbench.models.backbone import Backbone
from clbench.models.copying import copy_model
from clbench.models.inputs import Batch
from clbench.objectives.registry import OBJECTIVES
from clbench.planning.method import Method
from clbench.settings import make_settings
from clbench.tools.speed.synthetic_data import (
    SyntheticBenchmark,
    SyntheticTriplets,
    make_noise_images,
)
from clbench.training.batch_loader import TrainBatchLoader
from clbench.training.lr_schedule import LRSchedule
from clbench.training.plugins import frozen_copy
from clbench.training.sampler import TrainBatchSampler
from clbench.training.strategy import Strategy
from clbench.training.streams import make_train_stream
from clbench.utils.devices import autocast, get_synchronized_time

#: A round is one epoch of full batches, regardless of the benchmark's schedule.
ROUND_SETTINGS = {"epochs": 1, "steps": None, "closing_step": False, "warmup_steps": 0, "first_batch_factor": 1}


@dataclass(frozen=True)
class StepConfig:
    """Describes the step to measure. `values` maps dotted keys to settings and plugin options."""

    pretrained: Backbone
    #: With None, the model is only evaluated.
    method: Method | None
    values: Mapping[str, Any]
    device: torch.device
    benchmark: SyntheticBenchmark = field(default_factory=SyntheticTriplets)
    #: The 1-based number of the task in training.
    task: int = 1
    steps_per_round: int = 1


class _ConstantBatchLoader(TrainBatchLoader):
    """Yields the same batches at every step."""

    labeled_batch: list[Any]
    wild_batch: Batch

    def load_task_batches(self, samples: Any, batch_sizes: list[int], stage: int, epoch: int) -> Iterator[Any]:
        return (list(self.labeled_batch) for _ in batch_sizes)

    def load_wild_batches(self, batch_sizes: list[int], stage: int, epoch: int) -> Iterator[Batch]:
        return repeat(self.wild_batch)


class Workload:
    """A copy of the model in its state at the start of `config.task`, on which rounds of steps are run."""

    def __init__(self, config: StepConfig) -> None:
        self.config = config
        self.settings = make_settings({**config.values, **ROUND_SETTINGS, "augment": "none"})
        self.samples_per_round = config.steps_per_round * self.settings.batch_size
        names = [f"task{number}" for number in range(1, config.task + 1)]
        self.tasks = [config.benchmark.make_task(name, self.samples_per_round) for name in names]
        self.images = make_noise_images(config.pretrained.image_size)
        objective_class = OBJECTIVES[config.benchmark.objective]
        self.objective = objective_class(self.tasks, self.images, config.pretrained, self.settings)
        batch, labels = self.objective.collator.collate_labeled(self.tasks[-1].train[: self.settings.batch_size])
        self.batch: Batch = batch.to(config.device)
        self.labels = labels.to(config.device)

        self.strategy: Strategy | None = None
        #: Lower than `config.task` for a learner that pools all tasks.
        self.measured_task = config.task
        if config.method is None:
            self._prepare_evaluation()
        else:
            self.model = copy_model(config.pretrained)
            self.strategy = self._make_strategy(config.method)
            self._skip_earlier_tasks(self.strategy)

    def run_round(self) -> None:
        """Runs `config.steps_per_round` training or evaluation steps."""
        if self.strategy is not None:
            self.strategy.training_epoch()
            return
        with torch.no_grad(), autocast(self.config.device, self.settings.precision):
            for _ in range(self.config.steps_per_round):
                self._eval_step(self.batch)

    def measure_seconds_per_sample(self) -> float:
        """Runs one round, and returns its wall-clock time per sample."""
        start = get_synchronized_time(self.config.device)
        self.run_round()
        return (get_synchronized_time(self.config.device) - start) / self.samples_per_round

    def _prepare_evaluation(self) -> None:
        self.model = frozen_copy(self.config.pretrained).to(self.config.device)
        self.model.compile_layers = self.settings.compile
        self._eval_step = self.config.benchmark.make_eval_step(self.model, self.objective)

    def _make_strategy(self, method: Method) -> Strategy:
        config = self.config
        error_message = method.find_compatibility_error(config.values, config.pretrained, objective=self.objective.name)
        if error_message:
            raise UserError(f"{error_message} Remove it from --method.")
        if not method.learner_class.takes_steps:
            raise UserError(f"Method '{method.name}' takes no training steps to measure. Remove it from --method.")
        learner, plugins = method.build_plugins(config.values)
        return Strategy(
            backbone=self.model,
            objective=self.objective,
            learner=learner,
            plugins=plugins,
            batch_loader=self._make_batch_loader(),
            lr_schedule=LRSchedule(self.settings),
            device=config.device,
        )

    def _make_batch_loader(self) -> TrainBatchLoader:
        benchmark = self.config.benchmark
        wild_rows = benchmark.make_triplets(self.samples_per_round)
        captions = benchmark.make_captions(benchmark.reference_caption_count)
        wild = WildData([wild_rows] * self.config.task, self.images, captions)
        collator = self.objective.collator
        loader = _ConstantBatchLoader(TrainBatchSampler(self.settings, seed=0, wild=wild), collator)
        loader.labeled_batch = [self.batch, self.labels]
        loader.wild_batch = collator.collate_wild(wild_rows[: self.settings.batch_size]).to(self.config.device)
        return loader

    def _skip_earlier_tasks(self, strategy: Strategy) -> None:
        """Runs the start and end hooks of each earlier task without training, then starts the last task's epoch."""
        stages = strategy.learner.stages([task.train for task in self.tasks])
        stages = [rows[-self.samples_per_round :] for rows in stages]
        for stage, experience in enumerate(make_train_stream(stages, self.objective.collator)):
            if stage > 0:
                strategy._after_training_exp()
            strategy.start_stage(stage)
            strategy.experience = experience
            strategy._before_training_exp()
        self.measured_task = len(stages)
        strategy.start_epoch(0)
