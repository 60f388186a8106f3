"""Evaluates a run's models. `after_task` is the number of tasks learned, and so the row of the accuracy matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from clbench.errors import RunError
from clbench.execution.run_result import RunResult
from clbench.execution.verification import compute_sample_outputs
from clbench.execution.zero_shot_cache import ZeroShotCache
from clbench.models.backbone import Backbone
from clbench.objectives.objective import Evaluation
from clbench.planning.preparation import PreparedRun
from clbench.training.context import TrainingContext
from clbench.training.monitor import LossMonitor
from clbench.training.plugin_validation.snapshot_guard import SnapshotGuard
from clbench.training.plugins import Plugin
from clbench.training.weights.collector import WeightCollector
from clbench.training.weights.saved_weights import SavedWeights, get_weights_file_name, serialize_weights
from clbench.utils.devices import Timer, autocast, get_synchronized_time
from clbench.utils.files import write_atomically
from clbench.utils.seeding import fork_seeded_rngs, reseed

#: Models, each with the indices of the tasks on which it is evaluated.
EvaluatedModels = Iterable[tuple[Backbone, list[int]]]


@dataclass(eq=False)
class Evaluator(SupervisedPlugin):
    """Records scores, measurements and weights in `result`. As a plugin, it also evaluates in a blended stream."""

    run: PreparedRun
    result: RunResult
    #: The device and the library versions of this process.
    environment: dict[str, str]
    timer: Timer
    monitor: LossMonitor
    snapshot_guard: SnapshotGuard
    weight_collector: WeightCollector
    weights_directory: Path

    def before_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self._record_environment()

    def before_training_iteration(self, strategy: TrainingContext, **kwargs: Any) -> None:
        for after_task, end_step in enumerate(self.run.sampler.task_end_steps[:-1], start=1):
            if end_step == strategy.clock.train_iterations:
                with self.timer.pause():
                    self.evaluate_learner(strategy, after_task)

    def evaluate_pretrained(self, strategy: TrainingContext, cache_directory: Path | None) -> None:
        """Fills the zero-shot row, and the other rows too if the run trains nothing."""
        models = [(strategy.backbone, list(range(len(self.run.tasks))))]
        cache = ZeroShotCache(cache_directory, self.run, self.environment) if cache_directory else None
        if cache and (cached_scores := cache.read()) is not None:
            self._record_scores(0, cached_scores, seconds=0.0)
        else:
            reseed("pretrained")  # Otherwise a stochastic backbone's scores would depend on the run's seed.
            self._evaluate(strategy, models, 0)
            if cache:
                cache.write(self.result.scores[0])
        if self.run.stages:
            return
        last_task = self.run.learned_task_count
        for after_task in range(1, last_task + 1):
            if not strategy.learner.is_sequential and after_task < last_task:
                continue
            if self.run.objective.has_stage_dependent_scores():
                self._evaluate(strategy, models, after_task)
            else:
                self.result.scores[after_task] = self.result.scores[0]

    def evaluate_learner(self, strategy: TrainingContext, after_task: int) -> None:
        models = strategy.learner.evaluated(len(self.run.tasks))
        weights_path = self.get_intermediate_weights_path(after_task)
        if weights_path or after_task == self.run.learned_task_count:
            models = self._capture_models(strategy, models, after_task)
        self._evaluate(strategy, models, after_task)
        self._record_measurements(strategy, after_task)
        if weights_path:
            write_atomically(weights_path, serialize_weights(self.get_weights(strategy)))
            self.result.undeclared_state = {}

    def get_weights(self, strategy: TrainingContext) -> dict[str, Tensor]:
        """Returns the head, and the weights of the evaluated model that training has changed."""
        if not self.run.stages:
            return strategy.backbone.head.state_dict(prefix="head.")
        return self.weight_collector.get_declared_weights() | self.result.undeclared_state

    def get_intermediate_weights_path(self, after_task: int) -> Path | None:
        """Returns the file that `keep_weights=all` adds for `after_task`, or None."""
        last_task = self.run.learned_task_count
        if self.run.sampler.settings.keep_weights != "all" or after_task in (0, last_task) or not self.run.stages:
            return None
        return self.weights_directory / get_weights_file_name(after_task, last_task)

    def _capture_models(
        self, strategy: TrainingContext, models: EvaluatedModels, after_task: int
    ) -> Iterator[tuple[Backbone, list[int]]]:
        """Yields `models`, and records a model's undeclared state before it is scored and its outputs afterwards."""
        for model, task_indices in models:
            task_numbers: list[int | None] = [None]
            with fork_seeded_rngs("undeclared state"):
                if not strategy.learner.is_sequential and self._has_model_per_task(task_indices):
                    task_numbers = [index + 1 for index in task_indices if index < after_task]
                for task_number in task_numbers:
                    self.result.undeclared_state |= self.weight_collector.find_undeclared_state(model, task_number)
            yield model, task_indices
            outputs = compute_sample_outputs(self.run, model, strategy.device)
            for task_number in task_numbers:
                # If several models share a key, one restored model has to match them all.
                self.result.sample_outputs.setdefault((after_task, task_number), []).append(outputs)

    def _has_model_per_task(self, task_indices: list[int]) -> bool:
        """Returns whether `load_run` needs the argument `task`, if one evaluated model covers `task_indices`."""
        if len(task_indices) < len(self.run.tasks):
            return True
        return bool(SavedWeights.from_tensors(self.weight_collector.get_declared_weights()).by_task)

    def _evaluate(self, strategy: TrainingContext, models: EvaluatedModels, after_task: int) -> None:
        self.monitor.report_progress("evaluating")
        start = get_synchronized_time(strategy.device)
        scores: dict[int, np.ndarray] = {}
        for model, task_indices in models:
            scores.update(zip(task_indices, self._score(strategy, model, task_indices, after_task), strict=True))
        row = [scores[index] for index in range(len(self.run.tasks))]
        self._record_scores(after_task, row, seconds=get_synchronized_time(strategy.device) - start)

    @torch.no_grad()
    def _score(self, strategy: TrainingContext, model: Backbone, task_indices: list[int], after_task: int) -> list[Any]:
        model.to(strategy.device).eval()
        self.snapshot_guard.validate(model, strategy)
        evaluation = Evaluation(model, task_indices, after_task, strategy.batch_loader.data_loader, strategy.device)
        with autocast(strategy.device, strategy.settings.precision):
            scores = self.run.objective.score(evaluation)
        if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in scores):
            raise RunError(f"The model's scores after task {after_task} are not finite. Lower lr.")
        return scores

    def _record_scores(self, after_task: int, scores: list[np.ndarray], seconds: float) -> None:
        self._record_environment()
        self.result.scores[after_task] = scores
        self.result.eval_seconds.append(seconds)
        for task, task_scores in zip(self.run.tasks, scores, strict=True):
            metrics = self.run.objective.compute_metrics(task_scores, task)
            self.monitor.log_metrics({f"{name}/{task.name}": value for name, value in metrics.items()})

    @torch.no_grad()
    def _record_measurements(self, strategy: TrainingContext, after_task: int) -> None:
        measurements: dict[str, float] = {}
        for plugin in strategy.plugins:
            if not isinstance(plugin, Plugin):
                continue
            for name, value in plugin.measure(strategy).items():
                if name in measurements:
                    raise RunError(f"Two plugins of the method measure '{name}'. Rename it in one of them.")
                measurements[name] = float(value)
        for name, value in measurements.items():
            self.result.measurements.setdefault(name, {})[after_task] = value
        self.monitor.log_metrics({f"measured/{name}": value for name, value in measurements.items()})

    def _record_environment(self) -> None:
        if self.environment not in self.result.environments:
            self.result.environments.append(self.environment)
