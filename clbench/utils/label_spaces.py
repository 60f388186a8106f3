"""Merges equal classes of different tasks, and selects the tasks that make up a label space.

This module needs no tokenizer, so that stored runs are read with the same rules that score new runs.
"""

from collections.abc import Iterable, Sequence

#: A task's class names and its templates.
NamesAndTemplates = tuple[Sequence[str], Sequence[str]]


def assign_class_ids(tasks: Iterable[NamesAndTemplates], keep_equal_classes: bool) -> list[list[int]]:
    """Returns the id of each class of each task: its index among the classes of all tasks.

    Unless `keep_equal_classes` is true, a class that has a prompt in common with a class of an earlier task takes
    that class's id. Two classes of one task never have the same id.
    """
    earlier_ids: dict[str, int] = {}
    class_ids = []
    start_index = 0
    for names, templates in tasks:
        keys_by_class = [[_normalize_text(template.replace("{}", name)) for template in templates] for name in names]
        keys_by_id: dict[int, list[str]] = {}
        for index, keys in enumerate(keys_by_class, start=start_index):
            matches = (earlier_ids[key] for key in keys if key in earlier_ids)
            class_id = next((match for match in matches if match not in keys_by_id), index)
            keys_by_id[class_id] = keys
        if not keep_equal_classes:
            for class_id, keys in keys_by_id.items():
                for key in keys:
                    earlier_ids.setdefault(key, class_id)
        class_ids.append(list(keys_by_id))
        start_index += len(names)
    return class_ids


def get_candidate_tasks(labels: str, task_index: int, learned_count: int, task_count: int) -> list[int]:
    """Returns the indices of the tasks whose classes are candidates for an image of `task_index`.

    `labels` is the setting of that name. The first `learned_count` of the run's `task_count` tasks are learned.
    """
    if labels == "all":
        return list(range(task_count))
    if labels == "seen":
        return sorted({*range(learned_count), task_index})
    return [task_index]


def _normalize_text(text: str) -> str:
    """Removes differences in case, in spacing, and between `_` and a space."""
    return " ".join(text.replace("_", " ").casefold().split())
