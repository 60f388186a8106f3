"""`Objective`, the interface between a task type, such as classification, and the rest of clbench."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from clbench.data.images import ImageStore
from clbench.data.loading.collation import Collator
from clbench.data.loading.data_loader import PooledDataLoader
from clbench.data.selection import Task, TaskSelector
from clbench.data.validation import DataChecker
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.objectives.predictor import Predictor
from clbench.results.record import TaskRecord
from clbench.settings import Settings


@dataclass(frozen=True)
class Evaluation:
    """The inputs of `Objective.score`. `model` is on `device`, in eval mode, and gradients are disabled."""

    model: Backbone
    task_indices: Sequence[int]
    learned_task_count: int
    loader: PooledDataLoader
    device: torch.device


class Objective(ABC):
    """Defines a kind of task: sample selection and validation, collation, the loss, the metrics and the predictor."""

    #: The value of `Benchmark.objective`, and the name of the task loss in `losses.csv`.
    name: ClassVar[str]
    #: The file of a run directory that lists the evaluated samples, its index column, and the sample fields in it.
    samples_file: ClassVar[str] = "samples.csv"
    index_column: ClassVar[str] = "sample"
    sample_columns: ClassVar[tuple[str, ...]]
    #: The settings that are specific to this objective. Setting one for another objective raises UserError.
    setting_keys: ClassVar[tuple[str, ...]] = ()

    selector_class: ClassVar[type[TaskSelector]] = TaskSelector
    checker_class: ClassVar[type[DataChecker]]
    predictor_class: ClassVar[type[Predictor]] = Predictor
    #: For an exported model's card: its Hugging Face tag, its first sentence, and the predictor methods that it shows.
    hub_tag: ClassVar[str]
    card_summary: ClassVar[str]
    card_methods: ClassVar[tuple[str, ...]] = ()

    def __init__(self, tasks: Sequence[Task], images: ImageStore, backbone: Backbone, settings: Settings) -> None:
        self.tasks = tasks
        self.settings = settings
        self.collator = self.make_collator(
            images=images,
            tokenizer=backbone.tokenizer,
            image_size=backbone.image_size,
            augment=settings.augment,
            flip_any_image=settings.flip_any_image,
            resize_fn=backbone.fit_image,
            computes_image_keys=backbone.embeds_separately,
        )

    @abstractmethod
    def make_collator(self, **fields: Any) -> Collator:
        """Returns the objective's `Collator` subclass, given the `fields` of the base class."""

    @staticmethod
    def uses_head(backbone: Backbone) -> bool:
        """Returns whether the logits pass through the backbone's head. An unused head is never trained."""
        return True

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the mean loss of a batch. By default, `logits` is (predictions, classes), `labels` (predictions,)."""
        return F.cross_entropy(logits, labels, label_smoothing=self.settings.label_smoothing)

    def teacher_logits(self, teacher: Backbone, batch: Batch) -> Tensor:
        """Returns the logits of a frozen model. A subclass may cache intermediate results."""
        return teacher(batch)

    @abstractmethod
    def own_logits(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        """Splits a labeled batch's `logits` into one tensor per sample, whose shape is independent of the batch."""

    @abstractmethod
    def distance(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Returns the mean total-variation distance between two models' predictions on one batch."""

    @abstractmethod
    def score(self, evaluation: Evaluation) -> list[np.ndarray]:
        """Returns an array of finite numbers or of strings for each task, with a row for each evaluated sample."""

    def has_stage_dependent_scores(self) -> bool:
        """Returns whether a fixed model's scores depend on the number of learned tasks, as with `labels=seen`."""
        return False

    @abstractmethod
    def build_score_table(self, scores: np.ndarray, task: Task) -> pd.DataFrame:
        """Returns the columns of `scores.csv`. The last is `right`, each sample's correctness from 0 to 1."""

    def compute_metrics(self, scores: np.ndarray, task: Task) -> dict[str, float]:
        """Aggregates the `scores` of `task` into `accuracy`, in percent. A subclass may add metrics of any name."""
        correctness = self.build_score_table(scores, task)["right"]
        return {"accuracy": 100 * float(correctness.sum()) / len(correctness)}

    def compute_verification_outputs(self, model: Backbone, batch: Batch) -> list[Tensor]:
        """Returns the outputs on `batch` that a restored copy of `model` has to reproduce."""
        return [model(batch)]

    def get_task_metadata(self) -> list[Any]:
        """Returns the tasks' metadata, such as class names, for the data fingerprint."""
        return []

    def describe_tasks(self) -> list[str]:
        """Returns notes on the tasks, which are printed before training."""
        return []

    def build_task_records(self) -> list[TaskRecord]:
        return [
            TaskRecord(
                name=task.name, train=len(task.train), evaluation=len(task.evaluation), is_learned=task.is_learned
            )
            for task in self.tasks
        ]
