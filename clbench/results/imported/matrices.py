"""Reads one accuracy matrix that another tool or a spreadsheet saved, for `clbench metrics`."""

import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from clbench.errors import UserError, make_unknown_name_error
from clbench.results.imported import avalanche
from clbench.results.imported.aggregates import find_mean_column, find_mean_row, is_aggregate_label
from clbench.results.imported.grids import Grid, read_grid
from clbench.results.imported.orientation import (
    AFTER_TASK,
    ORIENTATIONS,
    TASK,
    find_stated_orientations,
    is_zero_shot_label,
)
from clbench.results.imported.result_files import CELL_LAYOUT, read_result_file
from clbench.results.imported.units import is_percentage, is_possible_fraction, strip_percent_suffix
from clbench.results.metrics import ALL_METRICS, PRIMARY_METRICS, compute_all_metrics
from clbench.utils.spreadsheets import MISSING_VALUES, parse_number, read_cells
from clbench.utils.table_formats import normalize_column_name

_SUMMARY_LABEL_PATTERN = re.compile(r"acc\.?|accuracy|score|all|last", re.IGNORECASE)
_AFTER_PREFIX_PATTERN = re.compile(r"^after\W*")


def compute_file_metrics(path: Path, include_all_metrics: bool = False, rows: str | None = None) -> pd.DataFrame:
    """Returns one row with FAA, CAA and FFM, or with every metric. `rows` is one of `ORIENTATIONS`."""
    if rows is not None and rows not in ORIENTATIONS:
        raise make_unknown_name_error("value of rows", rows, ORIENTATIONS)
    lines = [set(map(strip_percent_suffix, map(normalize_column_name, cells))) for cells in read_cells(path).values()]
    if any(set(avalanche.LAYOUT) <= line for line in lines):
        metrics = {name: value / 100 for name, value in _read_single_run_metrics(path, rows).items()}
    elif any(set(CELL_LAYOUT) <= line for line in lines):
        metrics = _read_single_run_metrics(path, rows)
    elif any(set(avalanche.TRAINING_LAYOUT) <= line for line in lines):
        raise UserError(f"{path} is the training log of Avalanche's CSVLogger. Pass {avalanche.FILE_NAME} instead.")
    else:
        metrics = compute_all_metrics(read_matrix(path, rows))
    return pd.DataFrame([metrics], columns=ALL_METRICS if include_all_metrics else PRIMARY_METRICS)


def read_matrix(path: Path, rows: str | None = None) -> np.ndarray:
    """Returns a (1 + tasks, tasks) accuracy matrix. Cells that the file lacks, including row 0, are NaN."""
    grid = read_grid(path)
    if not grid.rows:
        raise UserError(f"{path} contains no numbers. Expected an accuracy matrix with one row and column per task.")
    _validate_labels(path, grid)
    values = _parse_values(path, grid)
    _validate_single_unit(path, grid)

    orientation = _get_stated_orientation(path, grid, rows)
    trained_labels, tested_labels = grid.row_labels, grid.column_labels or [""] * values.shape[1]
    if orientation == TASK:
        values, trained_labels, tested_labels = values.T, tested_labels, trained_labels
    has_zero_shot_row = is_zero_shot_label(trained_labels[0])
    start_row = 1 if has_zero_shot_row else 0
    square = values[start_row:]
    _validate_shape(path, grid, square.shape, (len(trained_labels) - start_row, len(tested_labels)))
    _validate_task_order(path, trained_labels[start_row:], tested_labels)
    if not (all(trained_labels) and all(tested_labels)):
        _validate_no_unlabeled_means(path, square.T if orientation == TASK else square, _get_rounding_tolerance(grid))

    # A lower-triangular matrix needs no label: transposed, it would hold no accuracy on an earlier task.
    future_indices = np.triu_indices(len(square), 1)
    is_lower_triangular = not np.nan_to_num(square[future_indices]).any()
    if orientation is None and not is_lower_triangular:
        raise UserError(
            f"{path} does not state its orientation, so it may be transposed. Pass --rows {AFTER_TASK} if each row "
            f"holds the accuracies after learning one task, or --rows {TASK} if each row holds the accuracies on one "
            "task. Labels state it too: 'after 1', 'after 2' and so on."
        )
    _validate_finished(path, square)

    matrix = values if has_zero_shot_row else np.vstack([np.full(len(square), np.nan), square])
    if is_lower_triangular:
        matrix[1:][future_indices] = np.nan  # these zeros are placeholders for unevaluated cells
    return matrix


def _get_stated_orientation(path: Path, grid: Grid, rows: str | None) -> str | None:
    """Returns the orientation that `rows` or the labels state, or None. Raises UserError if they disagree."""
    orientations = find_stated_orientations(grid)
    if rows is not None:
        orientations.setdefault(rows, f"--rows {rows}")
    if len(orientations) > 1:
        raise UserError(
            f"{path} has conflicting orientations: {orientations[AFTER_TASK]} states that each row is after a task, "
            f"but {orientations[TASK]} states that each row is a tested task. Correct one of them."
        )
    return next(iter(orientations), None)


def _read_single_run_metrics(path: Path, rows: str | None) -> dict[str, float]:
    if rows == TASK:
        raise UserError(f"{path} has a row for each cell, so its header states the orientation. Omit --rows {TASK}.")
    runs = read_result_file(path, needs_method=False)
    if len(runs) > 1:
        raise UserError(f"{path} contains {len(runs)} runs, expected one. Use `clbench report` for several runs.")
    return {name: runs[0].get_number(name) for name in ALL_METRICS}


def _parse_values(path: Path, grid: Grid) -> np.ndarray:
    values = np.full((len(grid.rows), max(map(len, grid.rows.values()))), np.nan)
    for row, (line_number, cells) in enumerate(grid.rows.items()):
        for column, cell in enumerate(cells):
            if cell.lower() in MISSING_VALUES:
                continue
            value = parse_number(cell)
            if not 0 <= value <= 100:
                raise UserError(
                    f"{path}, row {line_number}: accuracy {column + 1} is {cell!r}, expected a number from 0 to 100. "
                    "Correct it, or leave it empty if it was not measured."
                )
            values[row, column] = value
    return values


def _get_rounding_tolerance(grid: Grid) -> float:
    """Returns one unit of the file's last decimal digit, which bounds the error of a rounded mean."""
    numbers = [parse_number(cell) for cells in grid.rows.values() for cell in cells]
    exponents = [Decimal(f"{number:.6g}").as_tuple().exponent for number in numbers if not np.isnan(number)]
    return 10.0 ** min(0, *map(int, exponents)) if exponents else 0.0


def _validate_no_unlabeled_means(path: Path, square: np.ndarray, tolerance: float) -> None:
    for axis, other_axis, find_mean in (("column", "row", find_mean_column), ("row", "column", find_mean_row)):
        index = find_mean(square, tolerance)
        if index is not None:
            raise UserError(
                f"{path}: {axis} {index + 1} of the accuracies is the mean of each {other_axis}, so it is not a task. "
                "Remove it, and any other row or column that is not a task. If this is a coincidence, label every row "
                "and column with its task."
            )


def _validate_labels(path: Path, grid: Grid) -> None:
    for label in [*grid.column_labels, *grid.row_labels]:
        if is_aggregate_label(label) or _SUMMARY_LABEL_PATTERN.fullmatch(label):
            raise UserError(f"{path}: {label!r} is not a task. Remove that row or column.")
    has_task_labels = any(label and not is_zero_shot_label(label) for label in grid.row_labels)
    if has_task_labels and "" in grid.row_labels:
        line_number = list(grid.rows)[grid.row_labels.index("")]
        raise UserError(
            f"{path}, row {line_number} has no label, unlike other rows. Label it, or remove it if it is not a task."
        )


def _validate_shape(path: Path, grid: Grid, *shapes: tuple[int, ...]) -> None:
    """Requires that the `shapes` of the values and of the labels, without row 0, are equal and square."""
    sizes = {size for shape in shapes for size in shape}
    if len(sizes) > 1:
        column_count = max(len(grid.column_labels), *map(len, grid.rows.values()))
        raise UserError(
            f"{path} has {len(grid.rows)} rows of accuracies and {column_count} columns, but needs one filled row and "
            "column for every task. The run may be unfinished. Otherwise remove any row or column of means, and label "
            "the evaluation before training 'zero-shot'. If that is a column, pass --rows task."
        )


def _validate_task_order(path: Path, row_labels: list[str], column_labels: list[str]) -> None:
    """Raises UserError if rows and columns list the tasks in different orders, as a sorted pivot table does."""
    rows = [_AFTER_PREFIX_PATTERN.sub("", label.lower()) for label in row_labels]
    columns = [label.lower() for label in column_labels]
    zero_based = [str(number) for number in range(len(rows))]
    one_based = [str(number + 1) for number in range(len(rows))]
    if rows in (zero_based, one_based) and columns in (zero_based, one_based):
        return
    for index, name in enumerate(rows):
        if name and name in columns and columns[index] != name:
            raise UserError(
                f"{path}: rows and columns have different task orders: {name!r} is learned as task {index + 1} but "
                f"evaluated as task {columns.index(name) + 1}. Put both in training order, and remove any row or "
                "column that is not a task."
            )


def _validate_single_unit(path: Path, grid: Grid) -> None:
    cells = [(line_number, cell) for line_number, row in grid.rows.items() for cell in row]
    fractions = [(line_number, cell) for line_number, cell in cells if is_possible_fraction(cell)]
    percentages = [cell for _, cell in cells if is_percentage(cell)]
    if fractions and percentages:
        line_number, cell = fractions[0]
        raise UserError(
            f"{path}, row {line_number}: {cell} may be a fraction, while {percentages[0]} is a percentage. "
            f"Use one unit, and write {cell}% if it is a percentage."
        )


def _validate_finished(path: Path, square: np.ndarray) -> None:
    for row in range(len(square)):
        for task in range(row + 1):
            if np.isnan(square[row, task]):
                raise UserError(
                    f"{path}: the accuracy on task {task + 1} after task {row + 1} is empty, so the run is "
                    "unfinished, or the matrix may be transposed. Only the accuracy on a future task may be empty."
                )
        if square[row, row] == 0:
            raise UserError(
                f"{path}: task {row + 1} scores 0 just after it was learned, so the run may be unfinished. "
                "Pass the matrix of a finished run."
            )
