"""Detects rows and columns of means, which must not be read as tasks or runs."""

import re

import numpy as np

_STATISTIC = r"(means?|avg|averages?|median|overall|total|std|stdev|sd|sem)"
_AGGREGATE_PATTERN = re.compile(rf"{_STATISTIC}([\s._(/±].*)?|.*[\s_(]{_STATISTIC}[.)]?|faa|caa|ffm", re.IGNORECASE)
#: The minimum number of tasks for which means are detected.
_MIN_TASK_COUNT = 2


def is_aggregate_label(label: str) -> bool:
    """Returns whether `label` names a statistic, such as "Mean", "avg. acc" or "lora (mean)"."""
    return _AGGREGATE_PATTERN.fullmatch(label) is not None


def find_mean_column(matrix: np.ndarray, tolerance: float) -> int | None:
    """Returns the index of a first or last column that equals each row's mean within `tolerance`, or None."""
    for column in _get_border_indices(matrix):
        other_columns = np.delete(matrix, column, axis=1)
        mask = np.ones_like(other_columns, dtype=bool)
        # The mean may cover only the learned tasks. That triangle is shifted if row 0 is the zero-shot evaluation.
        learned_cells = np.where(np.tril(mask), other_columns, np.nan)
        shifted_learned_cells = np.where(np.tril(mask, -1), other_columns, np.nan)
        for cells in (other_columns, learned_cells, shifted_learned_cells):
            if _matches_row_means(matrix[:, column], cells, tolerance):
                return column
            # The last row may also hold means, with an arbitrary corner cell. Two rows could match by coincidence.
            if len(matrix) > _MIN_TASK_COUNT + 1 and _matches_row_means(matrix[:-1, column], cells[:-1], tolerance):
                return column
    return None


def find_mean_row(matrix: np.ndarray, tolerance: float) -> int | None:
    """Returns the index of a first or last row that equals each column's mean within `tolerance`, or None."""
    for row in _get_border_indices(matrix):
        if _matches_row_means(matrix[row], np.delete(matrix, row, axis=0).T, tolerance):
            return row
    return None


def _get_border_indices(square: np.ndarray) -> tuple[int, ...]:
    """Returns the last and the first index, or () if too few tasks would remain to have a mean."""
    return (len(square) - 1, 0) if len(square) > _MIN_TASK_COUNT else ()


def _matches_row_means(candidates: np.ndarray, rows: np.ndarray, tolerance: float) -> bool:
    matching_rows = []
    for candidate, row in zip(candidates, rows, strict=True):
        values = row[~np.isnan(row)]
        if len(values) == 0:
            continue
        if not abs(candidate - values.mean()) <= tolerance:
            return False
        matching_rows.append(values)
    # Constant rows trivially equal their mean.
    has_variance = any(np.ptp(values) > 4 * tolerance for values in matching_rows)
    return len(matching_rows) >= _MIN_TASK_COUNT and has_variance
