"""All metrics, in percent. A metric that depends on a missing cell is NaN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

#: The ZAF paper's three metrics.
PRIMARY_METRICS = ("faa", "caa", "ffm")
#: Other standard continual-learning metrics.
SECONDARY_METRICS = ("transfer", "average", "learned", "bwt", "fwt", "held_out_accuracy", "pairwise_accuracy")
#: Class-incremental learning's "Last" and "Avg", which weigh every test image equally.
POOLED_METRICS = ("pooled_last", "pooled_average")
#: The metrics that get confidence intervals and significance tests.
TESTED_METRICS = (*PRIMARY_METRICS, *SECONDARY_METRICS, *POOLED_METRICS)
ZERO_SHOT_METRICS = ("zero_shot_accuracy", "future_accuracy", "zero_shot_drift")
ALL_METRICS = (*PRIMARY_METRICS, *ZERO_SHOT_METRICS, *SECONDARY_METRICS, *POOLED_METRICS)
#: If the label space grows, these are computed from cells that are scored over the final label space.
FINAL_SPACE_METRICS = ("ffm", "transfer", "average", "bwt", "fwt", *ZERO_SHOT_METRICS)


class MetricInfo(NamedTuple):
    """How reports display and interpret a metric."""

    title: str
    #: Completes the sentence "{title} is ...".
    description: str
    higher_is_better: bool = True
    #: Whether the metric is a difference of accuracies.
    is_difference: bool = False


METRIC_INFO = {
    "faa": MetricInfo("FAA", "the mean accuracy on the learned tasks after the last one"),
    "caa": MetricInfo("CAA", "the accuracy on the tasks learned so far, averaged over all training stages"),
    "ffm": MetricInfo(
        "FFM",
        "forgetting: the drop from a task's best accuracy to its last, so lower is better",
        higher_is_better=False,
        is_difference=True,
    ),
    "zero_shot_accuracy": MetricInfo("Zero-shot", "the accuracy before any training"),
    "future_accuracy": MetricInfo("Future", "the accuracy on the tasks that are not yet learned"),
    "zero_shot_drift": MetricInfo(
        "Drift",
        "the change in the accuracy on future tasks from one task to the next",
        higher_is_better=False,
        is_difference=True,
    ),
    "transfer": MetricInfo("Transfer", "the accuracy on a task while the earlier ones are learned"),
    "average": MetricInfo("Average", "the mean accuracy on every learned task after every task"),
    "learned": MetricInfo("Learned", "the accuracy on each task just after learning it"),
    "bwt": MetricInfo(
        "BWT", "the change in a task's accuracy from just after learning it to the end", is_difference=True
    ),
    "fwt": MetricInfo(
        "FWT", "the change in a task's accuracy from before any training to just before learning it", is_difference=True
    ),
    "held_out_accuracy": MetricInfo("Held-out", "the final accuracy on the tasks that are only evaluated"),
    "pairwise_accuracy": MetricInfo("Pairwise", "the final fraction of triplets whose true caption scores higher"),
    "pooled_last": MetricInfo("Pooled last", "the final accuracy over all test images of the learned tasks"),
    "pooled_average": MetricInfo(
        "Pooled average", "the accuracy over all test images of the tasks learned so far, averaged over the tasks"
    ),
}


def compute_all_metrics(
    matrix: np.ndarray,
    pairwise: np.ndarray | None = None,
    *,
    final_space_matrix: np.ndarray | None = None,
    row_counts: np.ndarray | None = None,
) -> dict[str, Any]:
    """Returns all metrics by name, each of shape (...).

    `matrix` is (..., 1 + learned tasks, all tasks). Row 0 is the zero-shot evaluation, and the last columns may
    be held-out tasks. `pairwise` is (..., all tasks): the pairwise accuracies after the last task.
    Where the label space grows, `final_space_matrix` holds the same cells scored over the final label space.
    `row_counts`, (1 + learned tasks, all tasks), is the number of evaluated rows of each cell.
    """
    task_count = matrix.shape[-2] - 1
    square = matrix[..., 1:, :task_count]
    comparable_matrix = matrix if final_space_matrix is None else final_space_matrix
    zero_shot_row = comparable_matrix[..., 0, :task_count]
    comparable_square = comparable_matrix[..., 1:, :task_count]

    metrics = compute_continual_metrics(square)
    metrics["ffm"] = compute_continual_metrics(comparable_square)["ffm"]
    metrics["learned"] = _average([square[..., task, task] for task in range(task_count)])
    metrics |= compute_zero_shot_metrics(zero_shot_row, comparable_square)
    metrics |= compute_transfer_metrics(zero_shot_row, comparable_square)
    if row_counts is None:
        metrics |= dict.fromkeys(POOLED_METRICS, np.nan)
    else:
        metrics |= compute_pooled_metrics(square, row_counts[1:, :task_count])
    metrics["held_out_accuracy"] = _average([matrix[..., -1, task] for task in range(task_count, matrix.shape[-1])])
    metrics["pairwise_accuracy"] = np.nan if pairwise is None else pairwise[..., :task_count].mean(-1)
    return {name: metrics[name] for name in ALL_METRICS}


def compute_continual_metrics(matrix: np.ndarray) -> dict[str, Any]:
    """Returns FAA, CAA and FFM of (..., tasks learned, tasks tested). It reads no cell above the diagonal."""
    task_count = matrix.shape[-1]
    return {
        "faa": matrix[..., -1, :].mean(-1),
        "caa": _average([matrix[..., row, : row + 1].mean(-1) for row in range(task_count)]),
        "ffm": _average([matrix[..., task:, task].max(-1) - matrix[..., -1, task] for task in range(task_count - 1)]),
    }


def compute_transfer_metrics(zero_shot_row: np.ndarray, matrix: np.ndarray) -> dict[str, Any]:
    """Returns the MTIL and GEM metrics. `zero_shot_row` is (..., tasks), and `matrix` (..., tasks, tasks)."""
    task_count = matrix.shape[-1]
    return {
        "transfer": _average([matrix[..., :task, task].mean(-1) for task in range(1, task_count)]),
        "average": matrix.mean((-2, -1)),
        "bwt": _average([matrix[..., -1, task] - matrix[..., task, task] for task in range(task_count - 1)]),
        "fwt": _average([matrix[..., task - 1, task] - zero_shot_row[..., task] for task in range(1, task_count)]),
    }


def compute_zero_shot_metrics(zero_shot_row: np.ndarray, matrix: np.ndarray) -> dict[str, Any]:
    """Returns the metrics of tasks that are not yet learned. The shapes are those of `compute_transfer_metrics`."""
    task_count = matrix.shape[-1]
    future_cells = [(row, task) for row in range(task_count) for task in range(row + 1, task_count)]
    differences = [matrix[..., row, task] - matrix[..., row - 1, task] for row, task in future_cells if row > 0]
    return {
        "zero_shot_accuracy": zero_shot_row.mean(-1),
        "future_accuracy": _average([matrix[..., row, task] for row, task in future_cells]),
        "zero_shot_drift": _average(np.abs(differences)),
    }


def compute_pooled_metrics(matrix: np.ndarray, row_counts: np.ndarray) -> dict[str, Any]:
    """Returns the pooled metrics of (..., tasks learned, tasks tested), given each cell's number of evaluated rows."""
    pooled_accuracies = []
    for row in range(matrix.shape[-1]):
        weights = row_counts[row, : row + 1]
        pooled_accuracies.append((matrix[..., row, : row + 1] * weights).sum(-1) / weights.sum())
    return {"pooled_last": pooled_accuracies[-1], "pooled_average": _average(pooled_accuracies)}


def _average(values: Sequence[Any] | np.ndarray) -> Any:
    return np.mean(values, axis=0) if len(values) else np.nan
