"""Validates the files of a format-1 run directory against its record, because that format stores no digests.

Each checker returns an error message or None. It raises ValueError or KeyError if it cannot parse the file.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from safetensors import SafetensorError, safe_open

from clbench.results.record import AccuracyCell, RunRecord

FileChecker = Callable[[Path, RunRecord], str | None]
_ROW_ORDER_ERROR = "has missing or reordered rows"
_ACCURACY_MISMATCH_ERROR = "does not match the accuracies in run.json, so it was modified or reordered"


def compute_correct_fraction(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Returns 0, 0.5 or 1 for each triplet, from the log-odds of a match for its true and its false caption."""
    return ((positive > 0).astype(float) + (negative <= 0)) / 2


def find_accuracy_error(path: Path, record: RunRecord) -> str | None:
    """Checks that `accuracy.csv` repeats the record's cells in order."""
    cells = _sort_cells(record)
    expected = [(cell.after_task, cell.task, cell.accuracy) for cell in cells]
    actual = _read_numeric_columns(path, ["after_task", "task", "accuracy"])
    if len(actual) != len(expected) or not np.allclose(actual, expected):
        return _ACCURACY_MISMATCH_ERROR
    return None


def find_triplets_error(path: Path, record: RunRecord) -> str | None:
    """Checks that `triplets.csv` numbers each task's triplets in order."""
    sizes = [task.evaluation for task in record.tasks]
    expected = _build_index_rows([(task,) for task in range(1, len(sizes) + 1)], sizes)
    actual = _read_numeric_columns(path, ["task", "triplet"], required_text_columns=("image",))
    return None if np.array_equal(actual, expected) else _ROW_ORDER_ERROR


def find_scores_error(path: Path, record: RunRecord) -> str | None:
    """Checks that `scores.csv` has every triplet of every cell in order, and reproduces the record's accuracies."""
    cells = _sort_cells(record)
    sizes = [record.tasks[cell.task - 1].evaluation for cell in cells]
    actual = _read_numeric_columns(path, ["after_task", "task", "triplet", "positive_score", "negative_score"])
    if not np.array_equal(actual[:, :3], _build_index_rows([(cell.after_task, cell.task) for cell in cells], sizes)):
        return _ROW_ORDER_ERROR

    start_indices = np.cumsum([0, *sizes[:-1]])
    correct_counts = np.add.reduceat(compute_correct_fraction(actual[:, 3], actual[:, 4]), start_indices)
    expected = [cell.accuracy for cell in cells]
    return None if np.allclose(100 * correct_counts / sizes, expected) else _ACCURACY_MISMATCH_ERROR


def find_losses_error(path: Path, record: RunRecord) -> str | None:
    """Checks that `losses.csv` has a row for each step, in order."""
    step_numbers = _read_numeric_columns(path, ["step"])[:, 0]
    return None if np.array_equal(step_numbers, np.arange(1, record.steps + 1)) else _ROW_ORDER_ERROR


def find_weights_error(path: Path, record: RunRecord) -> str | None:
    """Checks that the size of `adapters.safetensors` matches its header."""
    try:
        with safe_open(path, framework="numpy"):
            return None
    except SafetensorError:
        return "is truncated or corrupt"


def _sort_cells(record: RunRecord) -> list[AccuracyCell]:
    return sorted(record.accuracy, key=lambda cell: (cell.after_task, cell.task))


def _build_index_rows(keys: list[tuple[int, ...]], sizes: list[int]) -> np.ndarray:
    """Returns the rows `(*key, index)` for each key and each index in `range(size)`."""
    sample_indices = np.concatenate([np.arange(size) for size in sizes])
    return np.column_stack([np.repeat(keys, sizes, axis=0), sample_indices])


def _read_numeric_columns(path: Path, columns: list[str], required_text_columns: tuple[str, ...] = ()) -> np.ndarray:
    """Returns a (rows, columns) array. Uses Arrow, which is several times faster than pandas on small files."""
    content = path.read_bytes()
    if not content.endswith(b"\n"):
        raise ValueError("the last line is truncated")
    column_types = dict.fromkeys(columns, pa.float64()) | dict.fromkeys(required_text_columns, pa.string())
    table = csv.read_csv(
        pa.BufferReader(content),
        read_options=csv.ReadOptions(use_threads=False),
        parse_options=csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(column_types=column_types, include_columns=list(column_types)),
    )
    return np.column_stack([table[column].to_numpy() for column in columns])
