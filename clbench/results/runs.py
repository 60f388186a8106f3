"""`Run`, the common representation of a run that is read from a run directory or from a result table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from clbench.results.metrics import ALL_METRICS, compute_all_metrics
from clbench.results.record import AccuracyCell, RunRecord
from clbench.settings import LOCAL_SETTINGS
from clbench.utils.digests import compute_json_digest

SETUP_COLUMNS = ("benchmark", "backbone", "protocol", "eval_split")
FINGERPRINT_COLUMNS = tuple(f"{kind}_fingerprint" for kind in ("data", "wild", "weights", "method", "settings"))
#: The columns of `runs.csv`. Any further column is a setting.
RUN_COLUMNS = (
    *("run", "benchmark", "backbone", "method", "label", "protocol", "seed", "eval_split"),
    *ALL_METRICS,
    *("steps", "train_seconds", "device", "hardware", "precision", "trainable_parameters", "head", "split"),
    *("stores_data", "sequential", "skipped_images", "dropped_rows", "objective", "numerics"),
    *FINGERPRINT_COLUMNS,
    *("version", "changed"),
)
#: The keys of `Run.fields`. `source` is the file that a run without provenance was imported from.
RUN_FIELDS = (*RUN_COLUMNS, "source", "learned_tasks")
#: Prefix of the fields that hold the last value of a plugin's measurement.
MEASUREMENT_PREFIX = "measured."
RUN_ID_COLUMNS = ("run", "benchmark", "backbone", "method", "seed")
CELL_COLUMNS = ("after_task", "task", "task_name", "accuracy", "pairwise_accuracy", "n")
#: `accuracy.csv` has `final_space_accuracy` only if the label space of some run grows.
ALL_CELL_COLUMNS = (*CELL_COLUMNS, "final_space_accuracy")
#: Column names of the settings whose keys collide with `RUN_FIELDS`.
SETTING_COLUMNS = {"steps": "steps_per_task"}


@dataclass(frozen=True, eq=False)
class Run:
    """One run's fields, settings and accuracies. `run["faa"]` returns a field, or None if it is unknown."""

    #: Keyed by `RUN_FIELDS` and by names that start with `MEASUREMENT_PREFIX`. Unknown fields are absent.
    fields: dict[str, Any]
    #: The settings that the run is known to use, in the format of `--set`.
    settings: dict[str, Any]
    #: The run's rows of `accuracy.csv`.
    cells: list[AccuracyCell] = field(default_factory=list)
    directory: Path | None = None
    record: RunRecord | None = None
    #: The result table that the run was read from, if `directory` is None.
    file: Path | None = None

    def __getitem__(self, name: str) -> Any:
        return self.fields.get(name)

    def get_number(self, name: str) -> float:
        """Returns the numeric field `name`, or NaN if it is unknown."""
        value = self.fields.get(name)
        return math.nan if value is None else value

    @cached_property
    def has_provenance(self) -> bool:
        """Whether the run records its data, protocol, evaluation split and clbench version."""
        return all(self[name] for name in ("data_fingerprint", "protocol", "eval_split", "version"))

    @property
    def is_finished(self) -> bool:
        return not math.isnan(self.get_number("faa"))

    @cached_property
    def changed_settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        keys = (self["changed"] or "").split("|")
        return {key: self.settings[key] for key in keys if key in self.settings}

    @property
    def setup_key(self) -> tuple[Any, ...]:
        return *(self[column] for column in SETUP_COLUMNS), *format_assignments(self.changed_settings)

    @cached_property
    def task_names(self) -> list[str]:
        """The column names of `matrix`. The name of an unnamed task is its number."""
        names = {cell.task: cell.task_name for cell in self.cells}
        return [names.get(task) or str(task) for task in range(1, max(names, default=0) + 1)]

    @cached_property
    def learned_task_count(self) -> int:
        """The number of learned tasks. Any later columns of `matrix` are held-out tasks."""
        return max((cell.after_task for cell in self.cells), default=0)

    @cached_property
    def matrix(self) -> np.ndarray:
        """The accuracies as (1 + learned tasks, all tasks), with NaN where none was measured."""
        return build_matrix(self.cells)

    @cached_property
    def has_growing_label_space(self) -> bool:
        return _has_final_space_accuracies(self.cells)

    @cached_property
    def final_space_matrix(self) -> np.ndarray:
        """`matrix` with every cell scored over the final label space, so that the cells of a column are comparable."""
        return build_matrix(self.cells, "final_space_accuracy") if self.has_growing_label_space else self.matrix


def build_matrix(cells: Sequence[AccuracyCell], field_name: str = "accuracy") -> np.ndarray:
    """Returns `field_name` of `cells` as a (1 + learned tasks, all tasks) matrix. Row 0 is the zero-shot evaluation."""
    learned_task_count = max((cell.after_task for cell in cells), default=0)
    task_count = max((cell.task for cell in cells), default=0)
    matrix = np.full((1 + learned_task_count, task_count), np.nan)
    for cell in cells:
        value = getattr(cell, field_name)
        if value is not None:
            matrix[cell.after_task, cell.task - 1] = value
    return matrix


def compute_run_metrics(cells: Sequence[AccuracyCell]) -> dict[str, float]:
    """Returns all metrics by name. They are NaN if `cells` is empty."""
    if not cells:
        return dict.fromkeys(ALL_METRICS, math.nan)
    row_counts = build_matrix(cells, "n")
    row_counts[row_counts == 0] = np.nan  # Another tool's placeholder for an unknown count.
    metrics = compute_all_metrics(
        build_matrix(cells),
        build_matrix(cells, "pairwise_accuracy")[-1],
        final_space_matrix=build_matrix(cells, "final_space_accuracy") if _has_final_space_accuracies(cells) else None,
        row_counts=row_counts,
    )
    return {name: float(value) for name, value in metrics.items()}


def _has_final_space_accuracies(cells: Sequence[AccuracyCell]) -> bool:
    """Under `labels=seen`, at least the cells of the last row have a `final_space_accuracy`."""
    return any(cell.final_space_accuracy is not None for cell in cells)


def build_run_from_record(record: RunRecord, run_directory: Path | None = None) -> Run:
    """Converts `record` to a `Run`, and recomputes the metrics from its accuracy matrix."""
    metrics = compute_run_metrics(record.accuracy)
    if not record.sequential:
        metrics["caa"] = metrics["pooled_average"] = math.nan  # a single-task matrix would not make them NaN
    # Before a record is stored, its settings hold tuples and paths instead of lists and strings.
    settings = record.model_dump(mode="json", include={"settings"})["settings"]
    portable_settings = {key: value for key, value in settings.items() if key not in LOCAL_SETTINGS}
    fields = {
        # The record has most columns under the same name. Its `dropped_rows` are by reason, and may be unknown.
        **record.model_dump(include=set(RUN_COLUMNS) - {"dropped_rows"}),
        **{f"{kind}_fingerprint": digest for kind, digest in record.fingerprints},
        **metrics,
        "eval_split": settings.get("eval_split"),
        "train_seconds": sum(record.train_seconds),
        "precision": settings.get("precision"),
        "skipped_images": len(record.skipped_names),
        "settings_fingerprint": compute_json_digest(portable_settings),
        "version": record.versions.get("clbench"),
        "changed": "|".join(record.changed),
    }
    if record.dropped_rows is not None:
        fields["dropped_rows"] = sum(record.dropped_rows.values())
    for name, values in record.measurements.items():
        if values and values[-1] is not None:
            fields[MEASUREMENT_PREFIX + name] = values[-1]
    command_line_settings = {key: _to_command_line_value(value) for key, value in settings.items()}
    return Run(fields, command_line_settings, record.accuracy, run_directory, record)


def get_measurement_columns(runs: Sequence[Run]) -> list[str]:
    return sorted({name for run in runs for name in run.fields if name.startswith(MEASUREMENT_PREFIX)})


def get_changed_keys(runs: Sequence[Run]) -> list[str]:
    return sorted({key for run in runs for key in run.changed_settings})


def format_setting_value(value: Any) -> str:
    """Formats `value` identically whether it was parsed from JSON or from a CSV file."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:.10g}"
    return str(value)


def format_assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={format_setting_value(value)}" for key, value in sorted(settings.items())]


def _to_command_line_value(value: Any) -> Any:
    if value is None:
        return "none"
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value
