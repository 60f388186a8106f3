"""Classification: the model scores each image against one prompt per class."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from clbench.data.classes import Classes
from clbench.data.loading.collation import Collator, ImageAndTexts
from clbench.data.loading.data_loader import PooledDataLoader
from clbench.data.selection import Task
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch, Tokenizer, to_device
from clbench.objectives.classification.caption_embeddings import embed_captions_cached
from clbench.objectives.classification.classifier import Classifier, LabelSpace
from clbench.objectives.classification.prompts import describe_homonyms, get_class_ids
from clbench.objectives.classification.selection import ClassificationTaskSelector
from clbench.objectives.classification.validation import ClassificationDataChecker
from clbench.objectives.image_text_predictor import ImageTextPredictor
from clbench.objectives.objective import Evaluation, Objective
from clbench.results.record import TaskRecord
from clbench.utils.label_spaces import get_candidate_tasks


@dataclass(frozen=True, kw_only=True)
class ClassificationCollator(Collator):
    #: For each task, in training order, the training prompt of each class.
    prompts: Mapping[str, Mapping[str, str]]

    def collate_labeled(self, samples: Sequence[ImageAndTexts]) -> list[Any]:
        """The captions are the prompts of the samples' tasks, and the labels, (images,), index them."""
        captions = self._collect_captions({task for _, _, task in samples})
        caption_indices = {caption: index for index, caption in enumerate(captions)}
        labels = [caption_indices[self.prompts[task][label]] for _, label, task in samples]
        return [self.collate_with_shared_captions(samples, captions), torch.tensor(labels)]

    def collate_wild(self, rows: Sequence[ImageAndTexts]) -> Batch:
        """The images are not augmented, and share the first captions of all the rows."""
        captions = dict.fromkeys(row[1] for row in rows)
        return replace(self, augment="none").collate_with_shared_captions(rows, list(captions))

    def get_text_length(self, sample: ImageAndTexts) -> int:
        _, _, task = sample
        if len(self.prompts[task]) == 1:
            return sum(map(len, self._collect_captions({task})))
        return sum(len(prompt) for prompt in self.prompts[task].values())

    def _collect_captions(self, task_names: set[str]) -> list[str]:
        """Returns the tasks' distinct prompts: one prompt cannot be both the target and a negative.

        Cross-entropy over a single class is 0 and has no gradient, so then the earlier tasks supply the negatives.
        """
        tasks = list(self.prompts)
        captions = self._list_prompts([task for task in tasks if task in task_names])
        if len(captions) > 1:
            return captions
        last_index = max(map(tasks.index, task_names))
        return self._list_prompts(tasks[: last_index + 1])

    def _list_prompts(self, task_names: list[str]) -> list[str]:
        return list(dict.fromkeys(prompt for task in task_names for prompt in self.prompts[task].values()))


class Classification(Objective):
    """The logits are (images, captions).

    The scores are (images, 5): the columns that `_score_logits` returns, and whether the prediction over
    the run's final label space is correct.
    """

    name = "classification"
    sample_columns = ("image", "label")
    setting_keys = ("shots", "class_groups", "labels", "wild.captions")

    selector_class = ClassificationTaskSelector
    checker_class = ClassificationDataChecker
    predictor_class = ImageTextPredictor
    hub_tag = "zero-shot-image-classification"
    card_summary = "This model classifies an image against a list of class names."
    card_methods = ("score", "classify")

    @cached_property
    def classes(self) -> list[Classes]:
        return [task.classes for task in self.tasks if task.classes is not None]

    @cached_property
    def class_ids(self) -> list[list[int]]:
        """The id of each class of each task. Equal classes of different tasks have one id."""
        return get_class_ids(self.classes, self.settings.keep_equal_classes)

    @cached_property
    def class_id_by_name(self) -> dict[tuple[str, str], int]:
        """The id of every class, by (task name, class name)."""
        return dict(zip(self._class_indices, chain.from_iterable(self.class_ids), strict=True))

    @cached_property
    def _class_indices(self) -> dict[tuple[str, str], int]:
        """The index of every class among the classes of all tasks, by (task name, class name)."""
        keys = [(task.name, name) for task in self.tasks if task.classes for name in task.classes.names]
        return {key: index for index, key in enumerate(keys)}

    def make_collator(self, **fields: Any) -> Collator:
        return ClassificationCollator(**fields, prompts=self._make_training_prompts(fields["tokenizer"]))

    @staticmethod
    def uses_head(backbone: Backbone) -> bool:
        return not backbone.embeds_separately

    def teacher_logits(self, teacher: Backbone, batch: Batch) -> Tensor:
        if not teacher.embeds_separately or not batch.has_original_captions:
            return teacher(batch)
        images = teacher.image_embeddings(teacher.encode_batch(batch))
        captions = embed_captions_cached(teacher, batch.captions)
        with torch.autocast(images.device.type, enabled=False):
            return teacher.logit_scale * images @ captions.T

    def own_logits(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        """Each tensor is (classes,), for the classes of the sample's task."""
        columns = {prompt: column for column, prompt in enumerate(batch.captions)}
        assert isinstance(self.collator, ClassificationCollator)
        logits_by_task = {}
        for task in {row.task for row in batch.rows}:
            task_columns = torch.tensor([columns[prompt] for prompt in self.collator.prompts[task].values()])
            logits_by_task[task] = logits[:, to_device(task_columns, logits.device)]
        return [logits_by_task[row.task][index] for index, row in enumerate(batch.rows)]

    def distance(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        differences = logits.softmax(-1) - teacher_logits.softmax(-1)
        return differences.abs().sum(-1).mean() / 2

    def has_stage_dependent_scores(self) -> bool:
        return self.settings.labels == "seen"

    def score(self, evaluation: Evaluation) -> list[np.ndarray]:
        classifier = Classifier(evaluation.model, self.classes, self.class_ids)
        return [self._score_task(index, classifier, evaluation) for index in evaluation.task_indices]

    def build_score_table(self, scores: np.ndarray, task: Task) -> pd.DataFrame:
        predicted, is_correct, margin, has_other_class, is_correct_in_final_space = scores.T
        names = np.array(list(self._class_indices), dtype=object)[predicted.astype(int)]
        table = pd.DataFrame({"predicted": names[:, 1], "predicted_task": names[:, 0]})
        table["margin"] = np.where(has_other_class, margin, np.nan)
        if self.has_stage_dependent_scores():
            table["final_space_right"] = is_correct_in_final_space.astype(int)
        table["right"] = is_correct.astype(int)
        return table

    def compute_metrics(self, scores: np.ndarray, task: Task) -> dict[str, float]:
        metrics = super().compute_metrics(scores, task)
        if self.has_stage_dependent_scores():
            correct_count = int(self.build_score_table(scores, task)["final_space_right"].sum())
            metrics["final_space_accuracy"] = 100 * correct_count / len(scores)
        return metrics

    def compute_verification_outputs(self, model: Backbone, batch: Batch) -> list[Tensor]:
        outputs = super().compute_verification_outputs(model, batch)
        if hasattr(model, "rescorer"):
            outputs.append(Classifier(model, self.classes)(batch, [self._final_learned_count - 1]))
        return outputs

    def get_task_metadata(self) -> list[Any]:
        return [vars(classes) for classes in self.classes]

    def describe_tasks(self) -> list[str]:
        if self.settings.labels == "task" or self.settings.keep_equal_classes:
            return []
        return describe_homonyms(self.classes, self.class_ids)

    def build_task_records(self) -> list[TaskRecord]:
        records = []
        for record, classes, class_ids in zip(super().build_task_records(), self.classes, self.class_ids, strict=True):
            fields = {"classes": list(classes.names), "templates": list(classes.templates), "class_ids": class_ids}
            records.append(record.model_copy(update=fields))
        return records

    def load_image_batches(self, samples: Sequence[ImageAndTexts], loader: PooledDataLoader) -> Iterator[Batch]:
        """Yields batches of the samples' images, in order and not augmented. Their one caption is a placeholder."""
        batch_size = 2 * self.settings.batch_size
        batch_rows = [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
        collator = replace(self.collator, augment="none")
        return loader(batch_rows, partial(collator.collate_with_shared_captions, captions=[""]))

    @property
    def _final_learned_count(self) -> int:
        return sum(task.is_learned for task in self.tasks)

    def _make_training_prompts(self, tokenizer: Tokenizer) -> dict[str, dict[str, str]]:
        """Returns the collator's `prompts`. An earlier task's prompt replaces any prompt with the same token ids."""
        earlier_prompts: dict[tuple[int, ...], str] = {}
        prompts_by_task = {}
        for task, classes in zip(self.tasks, self.classes, strict=True):
            prompts = classes.get_prompts()
            if not self.settings.keep_equal_classes:
                token_ids = tokenizer.encode(prompts)
                prompts = [earlier_prompts.get(ids, prompt) for ids, prompt in zip(token_ids, prompts, strict=True)]
                earlier_prompts.update(zip(token_ids, prompts, strict=True))
            prompts_by_task[task.name] = dict(zip(classes.names, prompts, strict=True))
        return prompts_by_task

    def _score_task(self, task_index: int, classifier: Classifier, evaluation: Evaluation) -> np.ndarray:
        labels, task_count = self.settings.labels, len(self.tasks)
        current_tasks = get_candidate_tasks(labels, task_index, evaluation.learned_task_count, task_count)
        final_tasks = get_candidate_tasks(labels, task_index, self._final_learned_count, task_count)
        label_spaces = [classifier.get_label_space(current_tasks)]
        if final_tasks != current_tasks:
            label_spaces.append(classifier.get_label_space(final_tasks))
        current_space, final_space = label_spaces[0], label_spaces[-1]

        batch_scores = []
        for batch in self.load_image_batches(self.tasks[task_index].evaluation, evaluation.loader):
            logits = classifier.compute_logits(batch.to(evaluation.device), label_spaces)
            keys = [(row.task, row.label) for row in batch.rows]
            true_ids = current_space.class_ids.new_tensor([self.class_id_by_name[key] for key in keys])
            true_indices = true_ids.new_tensor([self._class_indices[key] for key in keys])
            columns = _score_logits(logits[0], current_space, true_ids, true_indices)
            columns.append(final_space.class_ids[logits[-1].argmax(-1)] == true_ids)
            batch_scores.append(torch.stack([column.float() for column in columns], dim=-1))
        return torch.cat(batch_scores).cpu().numpy()


def _score_logits(logits: Tensor, label_space: LabelSpace, true_ids: Tensor, true_indices: Tensor) -> list[Tensor]:
    """Returns four tensors of shape (images,).

    They are the index of the predicted class among the classes of all tasks, whether it is correct, the margin of the
    true class's logit over the best other, and whether there is another class, without which the margin is undefined.
    """
    predicted_columns = logits.argmax(-1)
    is_correct = label_space.class_ids[predicted_columns] == true_ids
    predicted_indices = torch.where(is_correct, true_indices, label_space.class_indices[predicted_columns])

    is_true_class = label_space.class_ids == true_ids[:, None]
    has_other_class = ~is_true_class.all(-1)
    true_logit = logits.masked_fill(~is_true_class, 0).sum(-1)
    best_other_logit = logits.masked_fill(is_true_class, torch.finfo(logits.dtype).min).amax(-1)
    # Scores must be finite. Without another class the true logit is stored, which still reveals a diverged model.
    margin = true_logit - best_other_logit.masked_fill(~has_other_class, 0)
    return [predicted_indices, is_correct, margin, has_other_class]
