"""Corrects format-2 classification runs at read time, without modifying their files.

Format 2 treated equal classes of different tasks as distinct under every protocol, so an image of the later task could
not be classified correctly. Under `labels=seen` it scored each cell only over the classes learned so far.
"""

import numpy as np
import pandas as pd

from clbench.results.record import RunRecord
from clbench.utils.label_spaces import assign_class_ids, get_candidate_tasks

#: A cell's `after_task` and `task`.
CellKey = tuple[int, int]


def has_unmerged_classes(record: RunRecord) -> bool:
    """Returns whether the run's label space has distinct classes that its protocol now merges."""
    if record.format_version != 2 or record.settings.get("labels", "task") == "task":
        return False
    class_ids = _get_class_ids(record)
    return len(set(class_ids.values())) < len(class_ids)


def lacks_final_space_scores(record: RunRecord) -> bool:
    """Returns whether the run's label space grows, and it was not also scored over the final one."""
    return record.format_version == 2 and record.settings.get("labels") == "seen"


def merge_equal_classes(record: RunRecord, scores: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """Returns `scores` with every prediction of a class equal to the true one counted as correct.

    The margin becomes NaN where the true class is shared, because it may have been measured against that class itself.
    """
    class_ids = pd.Series(_get_class_ids(record))
    labels = scores[["task", "sample"]].merge(samples, on=["task", "sample"], how="left")["label"]
    task_names = scores["task"].map({number: task.name for number, task in enumerate(record.tasks, start=1)})
    true_ids = class_ids.reindex(pd.MultiIndex.from_arrays([task_names, labels])).to_numpy()
    predicted_ids = class_ids.reindex(pd.MultiIndex.from_frame(scores[["predicted_task", "predicted"]])).to_numpy()
    is_correct = predicted_ids == true_ids
    return scores.assign(
        predicted=scores["predicted"].mask(is_correct, labels),
        predicted_task=scores["predicted_task"].mask(is_correct, task_names),
        margin=scores["margin"].mask(np.isin(true_ids, class_ids[class_ids.duplicated()])),
        right=is_correct.astype(int),
    )


def recompute_accuracies(record: RunRecord, scores: pd.DataFrame) -> RunRecord:
    correct_counts = scores.groupby(["after_task", "task"])["right"].sum()
    cells = []
    for cell in record.accuracy:
        accuracy = 100 * float(correct_counts[cell.after_task, cell.task]) / record.tasks[cell.task - 1].evaluation
        cells.append(cell.model_copy(update={"accuracy": accuracy}))
    return record.model_copy(update={"accuracy": cells})


def add_final_space_accuracies(record: RunRecord) -> RunRecord:
    """Returns `record` with `final_space_accuracy` in each cell for which it is known."""
    accuracies = {(cell.after_task, cell.task): cell.accuracy for cell in record.accuracy}
    known_accuracies = {key: accuracies[source] for key, source in _find_final_space_cells(record).items()}
    cells = [
        cell.model_copy(update={"final_space_accuracy": known_accuracies.get((cell.after_task, cell.task))})
        for cell in record.accuracy
    ]
    return record.model_copy(update={"accuracy": cells})


def add_final_space_scores(record: RunRecord, scores: pd.DataFrame) -> pd.DataFrame:
    """Returns `scores` with the column `final_space_right`, which is NaN where it is unknown."""
    row_indices = scores.groupby(["after_task", "task"]).indices
    correct = scores["right"].to_numpy()
    final_space_correct = np.full(len(scores), np.nan)
    for key, source in _find_final_space_cells(record).items():
        final_space_correct[row_indices[key]] = correct[row_indices[source]]
    return scores.assign(final_space_right=final_space_correct)


def _get_class_ids(record: RunRecord) -> dict[tuple[str, str], int]:
    """Returns the id that each class would get in a new run, keyed by (task name, class name)."""
    tasks = [(task.classes or [], task.templates or []) for task in record.tasks]
    class_ids = assign_class_ids(tasks, keep_equal_classes=record.protocol == "paper")
    ids_by_name = {}
    for task, task_ids in zip(record.tasks, class_ids, strict=True):
        for name, class_id in zip(task.classes or [], task_ids, strict=True):
            ids_by_name[task.name, name] = class_id
    return ids_by_name


def _find_final_space_cells(record: RunRecord) -> dict[CellKey, CellKey]:
    """Maps a cell to a stored cell in which the same model was scored over the final label space, if there is one."""
    class_ids = _get_class_ids(record)
    label_spaces = [
        {(class_ids[task.name, name], tuple(task.templates or [])) for name in task.classes or []}
        for task in record.tasks
    ]

    def get_label_space(after_task: int, task: int) -> set[tuple[int, tuple[str, ...]]]:
        candidates = get_candidate_tasks("seen", task - 1, after_task, len(record.tasks))
        return set().union(*(label_spaces[index] for index in candidates))

    sources = {}
    for cell in record.accuracy:
        key, last_key = (cell.after_task, cell.task), (record.learned_task_count, cell.task)
        if record.settings["epochs"] == 0:
            sources[key] = last_key
        elif get_label_space(*key) == get_label_space(*last_key):
            sources[key] = key
    return sources
