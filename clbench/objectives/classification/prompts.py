"""Adapts the class prompts of a run's tasks to its backbone, and validates them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes
from clbench.data.selection import TaskSplits
from clbench.errors import UserError, format_truncated_list
from clbench.models.backbone import Backbone
from clbench.objectives.classification.canonical_prompts import CanonicalClasses, canonicalize_name
from clbench.settings import Settings
from clbench.utils.label_spaces import assign_class_ids, get_candidate_tasks

_CANONICALIZATION_HINT = (
    "This backbone's prompts are canonicalized as SigLIP's authors do: lower case, a space for '_', and no "
    "punctuation. Spell the symbols out in the class names, as in 'c plus plus', or use a CLIP backbone."
)


def prepare_classes(
    tasks: list[TaskSplits], benchmark: Benchmark, settings: Settings, backbone: Backbone
) -> list[TaskSplits]:
    """Returns `tasks` with prompts adapted to `backbone`. Raises UserError if it cannot distinguish two classes."""
    for dataset_name in dict.fromkeys(task.dataset_name for task in tasks):
        classes = benchmark.classes[dataset_name]
        if backbone.canonicalizes_prompts:
            _validate_canonical_names(dataset_name, classes)
        _validate_prompts(dataset_name, _adapt_classes(classes, backbone), backbone)
    tasks = [replace(task, classes=_adapt_classes(task.classes, backbone)) for task in tasks if task.classes]

    # As in `TaskSelector.select`, learned tasks come first, and any other task needs rows in the evaluated split.
    learned_tasks = [task for task in tasks if task.is_learned]
    held_out_tasks = [task for task in tasks if not task.is_learned and task.splits[settings.eval_split]]
    classes_by_task = {task.name: task.classes for task in learned_tasks + held_out_tasks if task.classes}
    class_ids = get_class_ids(classes_by_task.values(), settings.keep_equal_classes)
    _validate_label_spaces(dict(zip(classes_by_task, class_ids, strict=True)), len(learned_tasks), settings.labels)
    if settings.labels != "task" and not settings.keep_equal_classes:
        _validate_tokens_across_tasks(classes_by_task, class_ids, backbone)
    return tasks


def get_class_ids(task_classes: Iterable[Classes], keep_equal_classes: bool) -> list[list[int]]:
    """Returns the id of each class of each task. See `assign_class_ids`."""
    return assign_class_ids([(classes.names, classes.templates) for classes in task_classes], keep_equal_classes)


def describe_homonyms(task_classes: list[Classes], class_ids: list[list[int]]) -> list[str]:
    """Returns a note if several tasks use one name for different classes, which happens if their templates differ."""
    ids_by_name = defaultdict(set)
    for classes, task_ids in zip(task_classes, class_ids, strict=True):
        for name, class_id in zip(classes.names, task_ids, strict=True):
            ids_by_name[name.casefold()].add(class_id)
    homonyms = [name for name, ids in ids_by_name.items() if len(ids) > 1]
    if not homonyms:
        return []
    return [
        "These names occur in tasks with no prompt in common, so they are different classes: "
        f"{format_truncated_list(homonyms)}. To merge them, give those tasks a common template."
    ]


def _adapt_classes(classes: Classes, backbone: Backbone) -> Classes:
    return CanonicalClasses(classes.names, classes.templates) if backbone.canonicalizes_prompts else classes


def _validate_prompts(task_name: str, classes: Classes, backbone: Backbone) -> None:
    """Raises UserError unless every template gives each class distinct token ids."""
    if not classes.templates:
        raise UserError(f"Task '{task_name}' has no template. Add one, such as 'a photo of a {{}}.'")
    for index, template in enumerate(classes.templates):
        if "{}" not in template:
            raise UserError(f"Task '{task_name}' has the template '{template}', which lacks {{}} for the class name.")
        names_by_tokens: dict[tuple[int, ...], str] = {}
        for name, tokens in zip(classes.names, backbone.tokenizer.encode(classes.get_prompts(index)), strict=True):
            if tokens in names_by_tokens:
                raise UserError(
                    f"In task '{task_name}', the classes '{names_by_tokens[tokens]}' and '{name}' become the same "
                    f"tokens under the template '{template}', so the backbone cannot distinguish them. Use names "
                    "that differ in more than case, or a backbone whose vocabulary has these words."
                )
            names_by_tokens[tokens] = name


def _validate_canonical_names(task_name: str, classes: Classes) -> None:
    """Raises UserError if canonicalization leaves a class name empty, or makes two names equal."""
    original_names: dict[str, str] = {}
    for name in classes.names:
        canonical_name = canonicalize_name(name)
        if not canonical_name:
            raise UserError(f"In task '{task_name}', the class name '{name}' becomes empty. {_CANONICALIZATION_HINT}")
        first_name = original_names.setdefault(canonical_name, name)
        if first_name != name:
            raise UserError(
                f"In task '{task_name}', the class names '{first_name}' and '{name}' both become "
                f"'{canonical_name}'. {_CANONICALIZATION_HINT}"
            )


def _validate_label_spaces(ids_by_task: dict[str, list[int]], learned_count: int, labels: str) -> None:
    """Raises UserError if a task's label space has fewer than two classes even after the last task."""
    class_ids = list(ids_by_task.values())
    for task_index, task_name in enumerate(ids_by_task):
        candidates = get_candidate_tasks(labels, task_index, learned_count, len(class_ids))
        if len(class_ids[task_index]) > 1 or len(set().union(*(class_ids[index] for index in candidates))) > 1:
            continue
        hint = "Add a class, or a task with other classes."
        if labels == "task" and len(class_ids) > 1:
            hint = "Set labels=seen or labels=all, add a class, or exclude the task with the setting tasks."
        raise UserError(
            f"Under labels={labels}, the label space of task '{task_name}' has fewer than two classes, "
            f"so every prediction would be correct. {hint}"
        )


def _validate_tokens_across_tasks(
    classes_by_task: dict[str, Classes], class_ids: list[list[int]], backbone: Backbone
) -> None:
    """Raises UserError if differently named classes have the same prompt tokens, as two unknown words do.

    Merging them would count wrong predictions as correct, and separating them would make them tie.
    """
    first_classes: dict[tuple[int, ...], tuple[int, str, str]] = {}
    for (task_name, classes), task_ids in zip(classes_by_task.items(), class_ids, strict=True):
        for template_index in range(len(classes.templates)):
            token_ids = backbone.tokenizer.encode(classes.get_prompts(template_index))
            for name, class_id, tokens in zip(classes.names, task_ids, token_ids, strict=True):
                first_id, first_task, first_name = first_classes.setdefault(tokens, (class_id, task_name, name))
                if first_id == class_id:
                    continue
                hint = "Otherwise use names or a backbone whose tokens differ."
                if backbone.canonicalizes_prompts and canonicalize_name(first_name) == canonicalize_name(name):
                    hint = _CANONICALIZATION_HINT
                raise UserError(
                    f"The class '{first_name}' of task '{first_task}' and the class '{name}' of task '{task_name}' "
                    "have different names but the same prompt tokens, so the backbone cannot distinguish them. "
                    f"If they are one class, give them one name. {hint}"
                )
