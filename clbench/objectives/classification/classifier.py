"""Test-time classification with prompt ensembling over all templates of each task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clbench.data.classes import Classes
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.objectives.classification.caption_embeddings import embed_captions, tokenize_captions
from clbench.objectives.classification.prompts import get_class_ids


class Rescorer(nn.Module, ABC):
    """A learner adds one to a dual encoder, as `backbone.rescorer`, to replace the zero-shot logits."""

    @abstractmethod
    def forward(self, embeddings: Tensor, cosines: Tensor, class_ids: Tensor) -> Tensor:
        """Returns (images, classes) scores from the image `embeddings` and their `cosines` with the class embeddings.

        `class_ids` is (classes,), with the ids of `Classification.class_id_by_name`.
        """


@dataclass(frozen=True)
class LabelSpace:
    """The distinct classes of some tasks, in the order of the logits' columns."""

    tasks: tuple[int, ...]
    #: (classes,): each column's class id.
    class_ids: Tensor
    #: (classes,): the index of each column's first class in `tasks`, among the classes of all tasks.
    class_indices: Tensor
    #: The column of each class of each of `tasks`.
    columns: Tensor

    def merge_scores(self, scores_by_task: Mapping[int, Tensor]) -> Tensor:
        """Returns (images, classes) from each task's scores. A class of several tasks gets its maximum score."""
        scores = torch.cat([scores_by_task[task] for task in self.tasks], dim=1)
        if len(self.class_ids) == len(self.columns):
            return scores
        merged = scores.new_zeros(len(scores), len(self.class_ids))
        return merged.scatter_reduce(1, self.columns.expand_as(scores), scores, "amax", include_self=False)


class Classifier:
    """Classifies among each task's `classes`. It caches class embeddings, so `model` must not change while in use.

    `class_ids` holds the id of each class of each task, as `assign_class_ids` returns them. Classes with one id share
    a column of the logits, which is the maximum over their prompt ensembles. By default all classes are distinct.
    """

    def __init__(
        self, model: Backbone, classes: Sequence[Classes], class_ids: Sequence[Sequence[int]] | None = None
    ) -> None:
        self.model = model
        self.classes = classes
        self.class_ids = class_ids or get_class_ids(classes, keep_equal_classes=True)
        self._class_embeddings: dict[int, Tensor] = {}
        self._label_spaces: dict[tuple[int, ...], LabelSpace] = {}

    def __call__(self, batch: Batch, tasks: Sequence[int]) -> Tensor:
        """Returns the logits, (images, classes), of the batch's images for the distinct classes of `tasks`."""
        (logits,) = self.compute_logits(batch, [self.get_label_space(tasks)])
        return logits

    def get_label_space(self, tasks: Sequence[int]) -> LabelSpace:
        key = tuple(tasks)
        if key not in self._label_spaces:
            self._label_spaces[key] = self._build_label_space(key)
        return self._label_spaces[key]

    def compute_logits(self, batch: Batch, label_spaces: Sequence[LabelSpace]) -> list[Tensor]:
        """Returns the logits, (images, classes), for each label space. Each image and prompt is encoded once."""
        tasks = sorted({task for label_space in label_spaces for task in label_space.tasks})
        encoded = self.model.encode_batch(batch)
        if not self.model.embeds_separately:
            log_odds = {task: self._compute_mean_log_odds(encoded, batch, task) for task in tasks}
            return [label_space.merge_scores(log_odds) for label_space in label_spaces]

        images = self.model.image_embeddings(encoded)
        class_embeddings = [self._get_class_embeddings(task) for task in tasks]
        with torch.autocast(images.device.type, enabled=False):
            cosines = images @ torch.cat(class_embeddings).T
            class_counts = [len(embeddings) for embeddings in class_embeddings]
            cosines_by_task = dict(zip(tasks, cosines.split(class_counts, dim=1), strict=True))
            return [self._convert_cosines(images, cosines_by_task, label_space) for label_space in label_spaces]

    def _convert_cosines(self, images: Tensor, cosines_by_task: dict[int, Tensor], label_space: LabelSpace) -> Tensor:
        cosines = label_space.merge_scores(cosines_by_task)
        if hasattr(self.model, "rescorer"):
            return self.model.get_submodule("rescorer")(images, cosines, label_space.class_ids)
        return self.model.logit_scale * cosines

    def _build_label_space(self, tasks: tuple[int, ...]) -> LabelSpace:
        start_indices = [0, *accumulate(len(task_ids) for task_ids in self.class_ids)]
        first_indices: dict[int, int] = {}
        for task in tasks:
            for index, class_id in enumerate(self.class_ids[task], start=start_indices[task]):
                first_indices.setdefault(class_id, index)
        columns_by_id = {class_id: column for column, class_id in enumerate(first_indices)}
        columns = [columns_by_id[class_id] for task in tasks for class_id in self.class_ids[task]]
        device = next(self.model.parameters()).device
        return LabelSpace(
            tasks,
            class_ids=torch.tensor(list(first_indices), device=device),
            class_indices=torch.tensor(list(first_indices.values()), device=device),
            columns=torch.tensor(columns, device=device),
        )

    def _get_class_embeddings(self, task: int) -> Tensor:
        """Returns (classes, embedding_size): the normalized mean over each class's prompts."""
        if task not in self._class_embeddings:
            by_template = [embed_captions(self.model, prompts) for prompts in self._get_prompts_by_template(task)]
            self._class_embeddings[task] = F.normalize(torch.stack(by_template).mean(0), dim=-1)
        return self._class_embeddings[task]

    def _compute_mean_log_odds(self, encoded: Any, batch: Batch, task: int) -> Tensor:
        by_template = []
        for prompts in self._get_prompts_by_template(task):
            tokens, mask = tokenize_captions(self.model, prompts)
            by_template.append(self.model.logits(encoded, replace(batch, tokens=tokens, mask=mask)))
        return torch.stack(by_template).mean(0)

    def _get_prompts_by_template(self, task: int) -> list[list[str]]:
        classes = self.classes[task]
        return [classes.get_prompts(index) for index in range(len(classes.templates))]
