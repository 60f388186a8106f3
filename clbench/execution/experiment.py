"""Executes one prepared run: a zero-shot evaluation, then training and evaluation for every stage."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from clbench.execution.evaluator import Evaluator
from clbench.execution.loggers import open_logger
from clbench.execution.run_result import RunResult
from clbench.models.backbone import Backbone
from clbench.models.copying import copy_model
from clbench.models.image_cache import ImageCache
from clbench.planning.preparation import PreparedRun
from clbench.training.batch_loader import TrainBatchLoader
from clbench.training.checkpointing.checkpointer import Checkpointer
from clbench.training.checkpointing.files import CannotResumeError
from clbench.training.monitor import LossMonitor, ProgressCallback
from clbench.training.numerics import NUMERICS
from clbench.training.plugin_validation.snapshot_guard import SnapshotGuard
from clbench.training.strategy import Strategy
from clbench.training.streams import make_train_stream
from clbench.training.weights.collector import WeightCollector
from clbench.utils import devices
from clbench.utils.console import stderr_console
from clbench.utils.paths import is_file
from clbench.utils.seeding import fork_seeded_torch_rng, reseed
from clbench.utils.signals import call_on_termination


def run_experiment(
    run: PreparedRun,
    checkpoint_directory: Path,
    log_directory: Path,
    callback: ProgressCallback,
    zero_shot_cache_directory: Path | None = None,
) -> RunResult:
    """Resumes `run` from `checkpoint_directory`, or restarts it if its checkpoints cannot be loaded."""
    settings = run.sampler.settings
    with devices.use_thread_count(settings.threads), ExitStack() as stack:
        loggers = [stack.enter_context(open_logger(name, run, log_directory)) for name in settings.loggers]
        try:
            return Experiment(run, checkpoint_directory, callback, loggers).execute(zero_shot_cache_directory)
        except CannotResumeError as error:
            stderr_console.print(f"{run.run_id} restarts: {error}", soft_wrap=True)
        shutil.rmtree(checkpoint_directory)
        return Experiment(run, checkpoint_directory, callback, loggers).execute(zero_shot_cache_directory)


class Experiment:
    """Builds the strategy and its plugins for `run`. `observers` are extra plugins that checkpoints omit."""

    def __init__(
        self,
        run: PreparedRun,
        checkpoint_directory: Path,
        callback: ProgressCallback,
        loggers: Sequence[Any] = (),
        observers: Sequence[SupervisedPlugin] = (),
    ) -> None:
        settings = run.sampler.settings
        device = devices.choose_device(settings.device)
        num_workers = devices.get_default_worker_count(device) if settings.workers is None else settings.workers
        backbone = _make_initial_model(run, device)
        reseed("plugins", run.sampler.seed)
        learner, plugins = run.build_plugins()
        environment = {"device": device.type, "hardware": devices.describe_hardware(device)}

        self.run = run
        self.result = RunResult()
        self.timer = devices.Timer(device)
        self.monitor = LossMonitor(callback, loggers, len(run.stages), run.step_count)
        self.evaluator = Evaluator(
            run=run,
            result=self.result,
            environment=environment | devices.get_library_versions(),
            timer=self.timer,
            monitor=self.monitor,
            snapshot_guard=SnapshotGuard(),
            weight_collector=WeightCollector(learner, backbone, run.pretrained),
            # The checkpoint directory itself is deleted if a plugin's state cannot be serialized.
            weights_directory=checkpoint_directory.parent,
        )
        self.strategy = Strategy(
            backbone=backbone,
            objective=run.objective,
            learner=learner,
            plugins=[self.evaluator, *plugins, *observers, self.evaluator.snapshot_guard, self.monitor],
            batch_loader=TrainBatchLoader(run.sampler, run.objective.collator, num_workers, device.type == "cuda"),
            lr_schedule=run.lr_schedule,
            device=device,
        )
        stateful_objects = [learner, *plugins, self.strategy.clock, self.monitor, self.timer, self.result]
        self.checkpointer = Checkpointer(checkpoint_directory, self.strategy, stateful_objects, self.timer)
        self.strategy.plugins.append(self.checkpointer)

    def execute(self, zero_shot_cache_directory: Path | None = None) -> RunResult:
        """Runs the remaining stages. If it is interrupted, it first writes the latest checkpoint."""
        strategy = self.strategy
        final_flush = call_on_termination(self.checkpointer.writer.try_flush)
        with devices.use_reproducible_kernels(strategy.device), closing(strategy.batch_loader.data_loader), final_flush:
            if self.checkpointer.has_checkpoint:
                stderr_console.print(f"{self.run.run_id} resumes from its last checkpoint.", soft_wrap=True)
            else:
                self.evaluator.evaluate_pretrained(strategy, zero_shot_cache_directory)
            for stage, experience in enumerate(make_train_stream(self.run.stages, self.run.objective.collator)):
                self._run_stage(stage, experience)

        weight_paths = [path for path in map(self.evaluator.get_intermediate_weights_path, self.result.scores) if path]
        for path in weight_paths:
            if not is_file(path) or path.stat().st_size == 0:
                raise CannotResumeError(f"{path} is missing or empty.")
        return replace(
            self.result,
            losses=self.monitor.losses,
            train_seconds=self.timer.laps,
            weights=self.evaluator.get_weights(strategy),
            intermediate_weight_files=weight_paths,
            trainable_parameter_count=sum(parameter.numel() for parameter in strategy.model.parameters()),
        )

    def _run_stage(self, stage: int, experience: Any) -> None:
        self.timer.start_lap()
        self.strategy.start_stage(stage)
        if self.checkpointer.load_stage_checkpoint():
            return
        self.strategy.train(experience)
        with self.timer.pause():
            if stage == len(self.run.stages) - 1:
                self.evaluator.evaluate_learner(self.strategy, self.run.learned_task_count)
            elif self.strategy.learner.is_sequential and not self.run.sampler.task_end_steps:
                self.evaluator.evaluate_learner(self.strategy, stage + 1)
            self.checkpointer.save_stage_checkpoint()


def _make_initial_model(run: PreparedRun, device: torch.device) -> Backbone:
    """Returns a copy of the pre-trained model. A new head is initialized from the run's seed."""
    backbone = copy_model(run.pretrained)
    with fork_seeded_torch_rng("head", run.sampler.seed):
        backbone.reset_head()
    backbone.to(device).requires_grad_(False).eval()
    settings = run.sampler.settings
    if backbone.embeds_separately and not settings.compile:
        with devices.autocast(device, settings.precision):
            backbone.image_cache = ImageCache(backbone, [run.fingerprints["weights"], settings.precision, NUMERICS])
    return backbone
