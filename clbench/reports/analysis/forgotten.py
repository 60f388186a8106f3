"""Finds the examples that a run predicted correctly just after their task, and incorrectly at the end."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from clbench.errors import UserError
from clbench.reports.tables.table import Cell, NumberCell, Table
from clbench.results.record import RunRecord
from clbench.results.store import read_samples, read_scores

#: Apart from these and the sample keys, the columns of `scores.csv` are the objective's predictions.
NON_PREDICTION_COLUMNS = ("after_task", "right", "pair_right", "final_space_right")


@dataclass(frozen=True)
class ForgottenExamples:
    record: RunRecord
    #: The rows of `forgotten.csv`.
    examples: pd.DataFrame
    #: The columns that describe an example, such as its captions or its class.
    sample_columns: list[str]
    #: The columns with the final model's prediction.
    prediction_columns: list[str]
    #: By task name, the number of examples that were correct just after the task was learned.
    initial_correct_counts: dict[str, int]
    #: Earlier evaluations used fewer classes than the last one, as in format 2 with `labels=seen`.
    has_varying_label_space: bool


def find_forgotten_examples(run_directory: Path, record: RunRecord) -> ForgottenExamples:
    """Returns the examples that a run forgot. Partial credit, such as one of two captions, counts as incorrect.

    `broken_by` is the task after which an example was never correct again.
    """
    if not record.sequential:
        raise UserError(
            f"Cannot inspect a run of {record.method}: the method does not learn tasks sequentially, so it has no "
            "forgetting. Inspect a run of another method."
        )
    samples, scores = read_samples(run_directory, record), read_scores(run_directory, record)
    keys = list(samples.columns[:2])
    task_names = {number: task.name for number, task in enumerate(record.tasks, start=1)}
    last_row = record.learned_task_count

    correctness_column = _get_correctness_column(scores)
    # (examples, 1 + learned tasks). A matrix row that was not evaluated counts as incorrect.
    correct = scores.pivot(index=keys, columns="after_task", values=correctness_column)
    is_correct = (
        correct.reindex(index=pd.MultiIndex.from_frame(samples[keys]), columns=range(last_row + 1)).to_numpy() == 1
    )
    sample_tasks = samples["task"].to_numpy()
    is_learned = sample_tasks <= last_row
    was_correct = is_learned & is_correct[np.arange(len(samples)), sample_tasks.clip(max=last_row)]
    is_forgotten = was_correct & ~is_correct[:, last_row]
    last_correct_row = last_row - is_correct[is_forgotten, ::-1].argmax(axis=1)

    examples = samples[is_forgotten].copy()
    examples.insert(1, "task_name", [task_names[task] for task in examples["task"]])
    examples["broken_by_task"] = last_correct_row + 1
    examples["broken_by"] = [task_names[task] for task in examples["broken_by_task"]]
    prediction_columns = [column for column in scores if column not in (*keys, *NON_PREDICTION_COLUMNS)]
    predictions = scores.loc[scores["after_task"] == last_row, keys + prediction_columns]
    examples = examples.merge(predictions, on=keys, how="left")

    sample_columns = [column for column in samples if column not in (*keys, "image")]
    correct_counts = {task_names[task]: int(was_correct[sample_tasks == task].sum()) for task in range(1, last_row + 1)}
    has_varying_label_space = "final_space_right" in scores and correctness_column == "right"
    return ForgottenExamples(
        record, examples, sample_columns, prediction_columns, correct_counts, has_varying_label_space
    )


def _get_correctness_column(scores: pd.DataFrame) -> str:
    """Returns the column that scores every row over the final label space, unless format 2 did not store it."""
    has_final_space = "final_space_right" in scores and not scores["final_space_right"].isna().any()
    return "final_space_right" if has_final_space else "right"


def build_forgotten_table(forgotten: ForgottenExamples) -> Table:
    """Returns the number of forgotten examples per task, broken down by the later task that caused it."""
    tasks = list(forgotten.initial_correct_counts)
    columns = [("", "initially correct"), ("", "forgotten"), ("", "%")]
    columns += [("broken by", task) for task in tasks[1:]]
    table = Table(f"{len(forgotten.examples):,} examples were forgotten", ["task"], columns)
    counts = forgotten.examples.groupby(["task_name", "broken_by"]).size().to_dict()
    for index, task in enumerate(tasks[:-1]):
        correct_count = forgotten.initial_correct_counts[task]
        forgotten_count = sum(counts.get((task, later_task), 0) for later_task in tasks)
        cells: list[Cell] = [f"{correct_count:,}", f"{forgotten_count:,}"]
        cells.append(NumberCell(100 * forgotten_count / correct_count if correct_count else None, format_spec=".1f"))
        for later_index, later_task in enumerate(tasks[1:], start=1):
            cells.append(f"{counts.get((task, later_task), 0):,}" if later_index > index else "")
        table.add_row([task], cells)
    table.notes.append(
        "An example is forgotten if it was correct just after its task and is incorrect at the end. "
        "It was broken by the task after which it was never correct again."
    )
    if forgotten.has_varying_label_space:
        table.notes.append(
            "This run stored its earlier predictions only over the classes learned so far, so the counts include "
            "examples that were misclassified as a class that was added later."
        )
    return table
