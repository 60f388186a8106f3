"""Records the loss terms of every step, and passes them to the progress display and the loggers."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from clbench.errors import RunError
from clbench.training.context import TrainingContext

#: `Tensor.item` synchronizes with the device, so the losses are read at most this often.
SYNC_INTERVAL_SECONDS = 1.0

#: Takes the keywords `activity`, `completed`, `total` (both in steps) and `detail`.
ProgressCallback = Callable[..., None]


class LossMonitor(SupervisedPlugin):
    rebuilt = ("progress_callback", "loggers", "_last_sync_time")

    def __init__(self, callback: ProgressCallback, loggers: Sequence[Any], stage_count: int, step_count: int) -> None:
        super().__init__()
        self.progress_callback = callback
        self.loggers = loggers
        self.stage_count = stage_count
        self.step_count = step_count
        #: The rows of `losses` as JSON strings, which a checkpoint serializes much faster than dicts.
        self._rows: list[str] = []
        self._pending_terms: list[dict[str, torch.Tensor]] = []
        self._last_sync_time = -math.inf

    @property
    def losses(self) -> list[dict[str, float]]:
        """The rows of `losses.csv`."""
        return [json.loads(row) for row in self._rows]

    def report_progress(self, activity: str, detail: str = "") -> None:
        self.progress_callback(activity=activity, completed=len(self._rows), total=self.step_count, detail=detail)

    def log_metrics(self, values: Mapping[str, float]) -> None:
        for logger in self.loggers:
            for name, value in values.items():
                logger.log_single_metric(name, float(value), len(self._rows))

    def after_training_iteration(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self._pending_terms.append(strategy.loss_terms | {"loss": strategy.loss.detach()})
        if time.monotonic() - self._last_sync_time > SYNC_INTERVAL_SECONDS:
            self._flush(strategy)

    def after_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if self._pending_terms:
            self._flush(strategy)

    def _flush(self, strategy: TrainingContext) -> None:
        stage = strategy.stage + 1
        epoch = strategy.epoch + 1
        for tensors in self._pending_terms:
            terms = {name: value.item() for name, value in tensors.items()}
            self._rows.append(json.dumps({"stage": stage, "epoch": epoch, "step": len(self._rows) + 1, **terms}))
            if not math.isfinite(terms["loss"]):
                raise RunError(f"The loss is not finite: {self._rows[-1]}. Lower lr.")
            self.log_metrics({f"loss/{name}": value for name, value in terms.items()})
        self._pending_terms.clear()
        self._last_sync_time = time.monotonic()

        unit = "stage" if strategy.batch_loader.sampler.task_end_steps else "task"
        detail = " ".join(f"{name} {terms[name]:.3f}" for name in strategy.loss_terms)
        self.report_progress(f"{unit} {stage}/{self.stage_count} epoch {epoch}/{strategy.train_epochs}", detail)
