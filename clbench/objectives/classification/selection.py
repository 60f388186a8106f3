"""Task selection for classification: class groups, few-shot sampling and wild rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clbench.data.benchmark import Benchmark
from clbench.data.classes import LabelledImage
from clbench.data.selection import Task, TaskSelector, TaskSplits, load_task, resolve_task_order
from clbench.data.triplets import Triplet, subsample_deterministically
from clbench.errors import UserError, format_truncated_list
from clbench.objectives.classification.prompts import prepare_classes
from clbench.settings import Settings
from clbench.utils.seeding import make_numpy_rng


class ClassificationTaskSelector(TaskSelector):
    samples_noun = "images"

    def load_tasks(self) -> list[TaskSplits]:
        return load_task_splits(self.benchmark, self.settings)

    def prepare_tasks(self, tasks: list[TaskSplits]) -> list[TaskSplits]:
        return prepare_classes(tasks, self.benchmark, self.settings, self.backbone)

    def sample_training_rows(self, task: TaskSplits, rows: list[LabelledImage]) -> list[LabelledImage]:
        """Returns up to `shots` rows of each class, in their original order."""
        indices_by_label = defaultdict(list)
        for index, row in enumerate(rows):
            indices_by_label[row.label].append(index)
        # Training would only ever use such a class as a negative.
        if untrained_labels := {row.label for row in task.splits[self.settings.eval_split]} - set(indices_by_label):
            raise UserError(
                f"Task '{task.name}' has {self.settings.eval_split} images of classes that have no training image, or "
                f"only copies of validation or test images: {format_truncated_list(sorted(untrained_labels))}. "
                "Add training images, or move those classes to an evaluation-only task."
            )
        if self.settings.shots is None:
            return rows
        sampled_indices = []
        for indices in indices_by_label.values():
            sampled_indices += subsample_deterministically(indices, self.settings.shots)
        return [rows[index] for index in sorted(sampled_indices)]

    @staticmethod
    def build_wild_rows(samples: list[LabelledImage], tasks: list[Task]) -> list[Triplet]:
        """Pairs each image with two distinct prompts of its task, sampled regardless of its label."""
        prompts_by_task = {task.name: task.classes.get_prompts() for task in tasks if task.classes}
        rng = make_numpy_rng("current")
        rows = []
        for sample in samples:
            prompts = prompts_by_task[sample.task]
            first, second = rng.choice(len(prompts), 2, replace=len(prompts) == 1)
            rows.append(Triplet(sample.image, prompts[first], prompts[second]))
        return rows


def load_task_splits(benchmark: Benchmark, settings: Settings) -> list[TaskSplits]:
    """Returns the requested tasks in order. With `class_groups`, `tasks` may name groups, datasets or an order."""
    group_names = {name: [name] for name in benchmark.tasks}
    if settings.class_groups is not None:
        group_names = {name: [f"{name}-{index + 1}" for index in range(settings.class_groups)] for name in group_names}
    dataset_by_group = {group: name for name, groups in group_names.items() for group in groups}

    def expand_datasets(names: Sequence[str]) -> list[str]:
        return [group for name in names for group in group_names.get(name, [name])]

    orders = {order: expand_datasets(names) for order, names in benchmark.orders.items()}
    requested_names = resolve_task_order(list(dataset_by_group), expand_datasets(settings.tasks or ()), orders)

    tasks: dict[str, TaskSplits] = {}
    for name in dict.fromkeys(dataset_by_group[group] for group in requested_names):
        dataset = _load_dataset(benchmark, name, settings)
        tasks |= {task.name: task for task in _split_by_class(dataset, group_names[name], settings)}
    return [tasks[name] for name in requested_names]


def _load_dataset(benchmark: Benchmark, name: str, settings: Settings) -> TaskSplits:
    dataset = load_task(benchmark, name, settings)
    if name not in benchmark.classes:
        raise UserError(f"Task '{name}' has no classes. Add them to the benchmark's `classes`.")
    classes = benchmark.classes[name]
    if unknown_labels := {row.label for rows in dataset.splits.values() for row in rows}.difference(classes.names):
        labels_text = format_truncated_list(sorted(unknown_labels))
        raise UserError(f"Task '{name}' has labels that are not among its classes: {labels_text}. Add them.")
    return replace(dataset, classes=classes)


def _split_by_class(dataset: TaskSplits, names: list[str], settings: Settings) -> list[TaskSplits]:
    """Returns a task of consecutive classes for each of `names`, and sets `task` in each row."""
    assert dataset.classes is not None
    class_count = len(dataset.classes.names)
    if settings.class_groups is not None and len(names) > class_count:
        raise UserError(
            f"class_groups={len(names)} exceeds the {class_count} classes of '{dataset.name}'. Use fewer groups."
        )
    if settings.class_groups is not None and settings.labels == "task" and 2 * len(names) > class_count:
        raise UserError(
            f"class_groups={len(names)} leaves a group of '{dataset.name}' with fewer than two of its {class_count} "
            "classes, so under labels=task every prediction would be correct. Use fewer groups, or set labels=seen."
        )
    tasks = []
    groups = np.array_split(np.array(dataset.classes.names, dtype=object), len(names))
    for name, group in zip(names, groups, strict=True):
        labels = set(group)
        splits = {}
        for split, rows in dataset.splits.items():
            splits[split] = [row._replace(task=name) for row in rows if row.label in labels]
        tasks.append(replace(dataset, name=name, splits=splits, classes=replace(dataset.classes, names=tuple(group))))
    return tasks
