"""Selects the tasks and rows of a benchmark that one run uses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from clbench import paper
from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes
from clbench.data.filtering import row_filters
from clbench.data.filtering.leaks import LeakDetector
from clbench.data.filtering.row_filters import BadImageFilter, drop_rows, record_dropped_rows
from clbench.data.triplets import SPLITS, Triplet, subsample_deterministically
from clbench.errors import UserError, format_truncated_list, make_unknown_name_error
from clbench.models.backbone import Backbone
from clbench.settings import Settings


@dataclass(frozen=True)
class TaskSplits:
    """A task with all its rows."""

    name: str
    #: The key in `Benchmark.tasks`. It differs from `name` for a class group.
    dataset_name: str
    #: All three splits, some of which may be empty.
    splits: dict[str, list[Any]]
    is_learned: bool
    classes: Classes | None = None


def resolve_task_order(
    available_names: list[str],
    requested_names: Sequence[str] | None,
    orders: Mapping[str, Sequence[str]] = paper.TASK_ORDERS,
) -> list[str]:
    """Resolves the setting `tasks`, which lists tasks or names one of `orders`. Tasks that an order lacks come last."""
    names = list(requested_names or available_names)
    if len(names) == 1 and names[0] in orders and names[0] not in available_names:
        ranking = [*orders[names[0]], *available_names]
        return sorted(available_names, key=ranking.index)
    for name in names:
        if name not in available_names:
            raise make_unknown_name_error("task", name, available_names)
        if names.count(name) > 1:
            raise UserError(f"The setting tasks names '{name}' twice. Name each task once.")
    return names


def load_task(benchmark: Benchmark, name: str, settings: Settings) -> TaskSplits:
    """With `hold_out=false`, a held-out validation split is merged back into the training split."""
    source_splits = benchmark.tasks[name]
    for split in source_splits:
        if split not in SPLITS:
            raise UserError(f"Task '{name}' has a split named '{split}'. Expected train, validation or test.")
    splits = {split: list(source_splits.get(split, [])) for split in SPLITS}
    if benchmark.validation_is_held_out and not settings.hold_out:
        splits["train"] += splits["validation"]
        splits["validation"] = []
    return TaskSplits(name, name, splits, is_learned=bool(splits["train"]) or name in benchmark.hash_split_tasks)


@dataclass(frozen=True)
class Task:
    """The samples of one task that a run trains on and evaluates."""

    name: str
    #: Empty for an evaluation-only task, and with `epochs=0`.
    train: list[Any]
    evaluation: list[Any]
    #: False for an evaluation-only task. Those come after the learned tasks.
    is_learned: bool = True
    classes: Classes | None = None


@dataclass
class Selection:
    """A run's tasks in order, with the counts of dropped rows."""

    tasks: list[Task]
    bad_images: BadImageFilter
    #: The objective's `TaskSelector.build_wild_rows`.
    build_wild_rows: Callable[[list[Any], list[Task]], list[Triplet]]
    #: Row counts by reason, excluding subsampling. `select_wild` adds to them.
    dropped_rows: dict[str, int] = field(default_factory=dict)
    #: Finds copies of the validation and test images. None with `keep_leaked_rows` or `epochs=0`.
    leak_detector: LeakDetector | None = None
    #: The benchmark's rows in all splits. If it loads its tasks lazily, only the run's datasets count.
    sample_count: int = 0
    #: The size of the wild source, if it was subsampled before its images were validated.
    wild_source_row_count: int | None = None


class TaskSelector:
    """Filters and subsamples the splits of a run's tasks. An objective overrides the hooks that follow `select`."""

    #: What error messages call the samples.
    samples_noun: ClassVar[str] = "samples"

    def __init__(self, benchmark: Benchmark, settings: Settings, backbone: Backbone) -> None:
        self.benchmark = benchmark
        self.settings = settings
        self.backbone = backbone
        self._uses_images = backbone.image_size is not None
        bad_images = BadImageFilter(is_enabled=settings.skip_bad_images and self._uses_images)
        self.selection = Selection([], bad_images, self.build_wild_rows)

    def select(self) -> Selection:
        """Returns the run's tasks. Raises UserError for data that would give misleading scores."""
        benchmark, settings, selection = self.benchmark, self.settings, self.selection
        if benchmark.validation_is_held_out and not settings.hold_out and settings.eval_split == "validation":
            raise UserError(
                "With hold_out=false, as under protocol paper, this benchmark's validation images are trained on. "
                "Set hold_out=true to use eval_split=validation."
            )
        tasks = self.load_tasks()
        if not any(task.is_learned for task in tasks):
            if settings.epochs:
                raise UserError(
                    f"No task has training rows: {format_truncated_list(task.name for task in tasks)}. "
                    "Add some, or set epochs=0 for zero-shot evaluation."
                )
            # The metrics cover the learned tasks, so without any they cover all tasks.
            tasks = [replace(task, is_learned=True) for task in tasks]
        tasks = self.prepare_tasks(tasks)

        datasets = benchmark.tasks if isinstance(benchmark.tasks, dict) else {task.dataset_name for task in tasks}
        selection.sample_count = sum(len(rows) for name in datasets for rows in benchmark.tasks[name].values())
        if settings.epochs:
            selection.leak_detector = self._build_leak_detector(tasks, "validation", "test")
        test_detector = self._build_leak_detector(tasks, "test") if settings.eval_split == "validation" else None

        for task in self._filter_evaluable_tasks(tasks):
            evaluation = self._select_evaluation_rows(task, test_detector)
            train = self._select_training_rows(task) if settings.epochs and task.is_learned else []
            selection.tasks.append(Task(task.name, train, evaluation, task.is_learned, task.classes))
        return selection

    def load_tasks(self) -> list[TaskSplits]:
        """Returns the tasks of the setting `tasks`, in order, without loading any other."""
        names = resolve_task_order(list(self.benchmark.tasks), self.settings.tasks, self.benchmark.orders)
        return [load_task(self.benchmark, name, self.settings) for name in names]

    def prepare_tasks(self, tasks: list[TaskSplits]) -> list[TaskSplits]:
        """Validates `tasks` against the backbone, and adapts them to it."""
        return tasks

    def drop_unscorable_rows(self, task: TaskSplits, split: str) -> list[Any]:
        """Returns the rows of the non-empty `split` that the backbone can score."""
        return task.splits[split]

    def sample_training_rows(self, task: TaskSplits, rows: list[Any]) -> list[Any]:
        """Returns a subset of the leak-free training `rows`, to which `max_train` is then applied."""
        return rows

    @staticmethod
    def build_wild_rows(samples: list[Any], tasks: list[Task]) -> list[Triplet]:
        """Returns the rows of `wild.source=current` for one stage. By default, both captions are the first text."""
        return [Triplet(image, text, text) for image, text, *_ in samples]

    def _build_leak_detector(self, tasks: list[TaskSplits], *splits: str) -> LeakDetector | None:
        if self.settings.keep_leaked_rows:
            return None
        names = [row.image for task in tasks for split in splits for row in task.splits[split]]
        return LeakDetector(self.benchmark.images, names, by_pixels=self._uses_images)

    def _filter_evaluable_tasks(self, tasks: list[TaskSplits]) -> list[TaskSplits]:
        """Returns the learned tasks, followed by the evaluation-only tasks.

        One of the latter is dropped if it lacks `eval_split`, so that tuning never reads a test score.
        """
        learned_tasks, evaluation_only_tasks = [], []
        for task in tasks:
            row_count = sum(map(len, task.splits.values()))
            if task.is_learned:
                learned_tasks.append(task)
            elif row_count and not task.splits[self.settings.eval_split]:
                record_dropped_rows(self.selection.dropped_rows, row_filters.MISSING_SPLIT, row_count)
            else:
                evaluation_only_tasks.append(task)
        return learned_tasks + evaluation_only_tasks

    def _select_evaluation_rows(self, task: TaskSplits, test_detector: LeakDetector | None) -> list[Any]:
        split = self.settings.eval_split
        self._validate_not_empty(task, split)
        rows = self.drop_unscorable_rows(task, split)
        rows, leaked_names = self._drop_leaks(rows, test_detector, row_filters.VALIDATION_LEAKED)
        if not rows:
            raise UserError(
                f"Task '{task.name}' has no validation rows left: each of its validation images is also a test image "
                f"({format_truncated_list(leaked_names)}), so settings would be tuned on test data. Replace them with "
                "images from its training split. See 'clbench data check'."
            )
        return self._drop_bad_images(subsample_deterministically(rows, self.settings.max_eval), task, split)

    def _select_training_rows(self, task: TaskSplits) -> list[Any]:
        self._validate_not_empty(task, "train")
        rows = self.drop_unscorable_rows(task, "train")
        rows, leaked_names = self._drop_leaks(rows, self.selection.leak_detector, row_filters.TRAIN_LEAKED)
        if not rows:
            raise UserError(
                f"Task '{task.name}' has no training rows left: each of its training images is also a validation or "
                f"test image ({format_truncated_list(leaked_names)}). Add distinct images. See 'clbench data check'."
            )
        rows = self.sample_training_rows(task, rows)
        return self._drop_bad_images(subsample_deterministically(rows, self.settings.max_train), task, "train")

    def _validate_not_empty(self, task: TaskSplits, split: str) -> None:
        if task.splits[split]:
            return
        reason = ""
        if task.dataset_name in self.benchmark.hash_split_tasks and any(task.splits.values()):
            reason = ", because the split by file name assigned it none"
        if split in self.benchmark.unlabeled_splits:
            reason = " with a label: all their labels are -1 or null"
        hint = "Add some, or exclude the task with the setting tasks."
        if split == "test" and task.splits["validation"]:
            hint = f"Set eval_split=validation to evaluate its validation split. Or {hint.lower()}"
        raise UserError(f"Task '{task.name}' has no {split} {self.samples_noun}{reason}. {hint}")

    def _drop_leaks(self, rows: list[Any], detector: LeakDetector | None, reason: str) -> tuple[list[Any], list[str]]:
        """Returns the remaining rows, and the sorted names of the leaked images."""
        if detector is None:
            return rows, []
        names = detector.find_leaked_names(self.benchmark.images, [row.image for row in rows])
        return drop_rows(rows, lambda row: row.image in names, reason, self.selection.dropped_rows), sorted(names)

    def _drop_bad_images(self, rows: list[Any], task: TaskSplits, split: str) -> list[Any]:
        description = f"The {split} split of task '{task.name}'"
        bad_names = self.selection.bad_images.find_bad_images(rows, self.benchmark.images, description)
        return drop_rows(rows, lambda row: row.image in bad_names, row_filters.BAD_IMAGE, self.selection.dropped_rows)
