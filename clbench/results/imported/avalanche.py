"""Reads the `eval_results.csv` of Avalanche's CSVLogger.

That file has a row for each evaluated experience. Experiences are 0-based, accuracies are fractions, and
`training_exp` is "None" for an evaluation before any training.
"""

from collections import defaultdict
from pathlib import Path

from clbench.errors import UserError
from clbench.utils.spreadsheets import MISSING_VALUES, TextRows, parse_number

FILE_NAME = "eval_results.csv"
LAYOUT = ("eval_exp", "training_exp", "eval_accuracy")
TRAINING_LAYOUT = ("training_exp", "epoch", "training_accuracy")
_LOGGER_COLUMNS = (*LAYOUT, "eval_loss", "forgetting")


def convert_to_accuracy_rows(rows: TextRows, path: Path) -> TextRows:
    """Converts `rows`, keyed by row number, to the layout of `accuracy.csv`. Extra columns are preserved."""
    if all(parse_number(row["eval_accuracy"]) == 0 for row in rows.values()):
        raise UserError(
            f"{path}: every eval_accuracy is 0, which Avalanche's CSVLogger writes when it gets no accuracy. "
            "Log again with accuracy_metrics(experience=True)."
        )
    converted_rows = {}
    after_tasks_by_run: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for row_number, row in rows.items():
        location = f"{path}, row {row_number}"
        extra_columns = {column: cell for column, cell in row.items() if column not in _LOGGER_COLUMNS}
        is_untrained = row["training_exp"].lower() in MISSING_VALUES
        after_task = 0 if is_untrained else _parse_experience_index(row, "training_exp", location) + 1
        task = _parse_experience_index(row, "eval_exp", location) + 1
        cell = {"after_task": str(after_task), "task": str(task), "accuracy": _convert_to_percent(row, location)}
        converted_rows[row_number] = extra_columns | cell

        seen_after_tasks = after_tasks_by_run[tuple(extra_columns.values())]
        if after_task not in seen_after_tasks and after_task < max(seen_after_tasks, default=0):
            raise UserError(
                f"{location}: training_exp decreases to {row['training_exp']}, so the experiences were not learned in "
                "the order of their numbers. Number them in training order, and keep the rows in that order."
            )
        if after_task not in seen_after_tasks:
            seen_after_tasks.append(after_task)
    return converted_rows


def _parse_experience_index(row: dict[str, str], column: str, location: str) -> int:
    value = parse_number(row[column])
    if not (value >= 0 and value.is_integer()):
        raise UserError(f"{location}: {column} is {row[column]!r}, expected an experience index. Remove the row.")
    return int(value)


def _convert_to_percent(row: dict[str, str], location: str) -> str:
    cell = row["eval_accuracy"]
    if cell.endswith("%"):
        return cell
    if not 0 <= parse_number(cell) <= 1:
        raise UserError(f"{location}: eval_accuracy is {cell!r}, expected a fraction from 0 to 1.")
    return f"{100 * parse_number(cell):.12g}%"
