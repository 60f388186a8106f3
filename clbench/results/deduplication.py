"""Joins the sightings of one run, such as a copied folder, a folder and its row, or a row and its matrix.

Sightings are joined by what names the run, and never because their results coincide.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

from clbench.errors import UserError
from clbench.results.metrics import ALL_METRICS
from clbench.results.runs import SETUP_COLUMNS, Run, format_assignments, format_setting_value
from clbench.utils.console import stderr_console
from clbench.utils.digests import compute_json_digest
from clbench.utils.grouping import group_by

#: How far FAA and CAA may differ, in points: between a row and its own matrix, through rounding;
ROW_TOLERANCE = 0.1
#: between a run and a copy of its row, likewise;
COPY_TOLERANCE = 0.0051
#: and between two trainings of one run, whose last bits differ on a GPU or on another processor.
RERUN_TOLERANCE = 2.0
#: The start of the id that an imported run gets where its file gives it none.
GENERATED_ID_PREFIX = "imported-"


def join_rows_and_matrices(runs: list[Run]) -> list[Run]:
    """Gives each row of a `runs.csv` its matrix from the `accuracy.csv` beside it, and each run without one an id."""
    joined = []
    for namesakes in group_by(runs, _get_join_key):
        rows = [run for run in namesakes if not run.cells]
        for matrix in (run for run in namesakes if run.cells):
            fitting = [row for row in rows if _can_join(row, matrix)]
            if len(fitting) > 1:
                raise UserError(
                    f"A matrix of {matrix['method']} in {matrix.file} fits {len(fitting)} rows of {fitting[0].file}. "
                    "Name each run in a column run of both files."
                )
            if fitting:
                _validate_metrics_close(fitting[0], matrix, ROW_TOLERANCE)
                rows.remove(fitting[0])
                joined.append(_attach_matrix(fitting[0], matrix))
            else:
                joined.append(matrix)
        joined += rows
    return [_ensure_run_id(run) for run in joined]


def deduplicate_runs(runs: list[Run]) -> list[Run]:
    """Returns each of these finished runs once, as its fullest sighting."""
    fingerprints = {run["run"]: run["data_fingerprint"] for run in runs if run["data_fingerprint"]}

    def identity(run: Run) -> Hashable:
        named = (run["run"], run["method"].lower(), run["seed"])
        # An id that comes with a fingerprint is one of ours. Any other holds only within its own file.
        if run["run"] in fingerprints:
            return *named, run["data_fingerprint"] or fingerprints[run["run"]]
        return (
            *named,
            run["source"],
            run["label"],
            *(run[key] for key in SETUP_COLUMNS),
            *format_assignments(run.changed_settings),
        )

    kept = []
    for sightings in group_by(sorted(runs, key=_get_priority_key), identity):
        run = sightings[0]
        for other in sightings[1:]:
            _validate_duplicate(run, other)
            if other.cells and not run.cells:
                run = _attach_matrix(run, other)
        kept.append(run)
    return kept


def _get_priority_key(run: Run) -> tuple[bool, bool, str]:
    """Sorts folders before rows, and of two trainings the earlier first, whatever their results."""
    finished_at = run.record.finished_at if run.record else None
    return run.directory is None, not run.has_provenance, finished_at or ""


def _get_join_key(run: Run) -> Hashable:
    """Returns a key that a row and a matrix can share only if their files are a `runs.csv` and its `accuracy.csv`."""
    if run.file is None or run.file.name not in ("runs.csv", "accuracy.csv"):
        return id(run)
    return run.file.resolve().parent, run["method"], run["seed"]


def _can_join(row: Run, matrix: Run) -> bool:
    """Tells whether they come from the two files, and agree in all that both state."""
    if row.file == matrix.file:
        return False
    if row["run"] and matrix["run"] and row["run"] != matrix["run"]:
        return False
    if row["data_fingerprint"] and row["run"] and matrix["run"]:
        return True
    for fact in (*SETUP_COLUMNS, "data_fingerprint"):
        if row[fact] and matrix[fact] and row[fact] != matrix[fact]:
            return False
    own_labels = {run["label"].lower() for run in (row, matrix)} - {row["method"].lower()}
    common = row.settings.keys() & matrix.settings.keys()
    return len(own_labels) < 2 and all(
        format_setting_value(row.settings[key]) == format_setting_value(matrix.settings[key]) for key in common
    )


def _attach_matrix(row: Run, matrix: Run) -> Run:
    """Takes the metrics from the matrix, since other tools define FFM otherwise."""
    recomputed = {name: matrix[name] for name in ALL_METRICS if not math.isnan(matrix.get_number(name))}
    if row.has_provenance:
        return replace(row, fields=row.fields | recomputed, cells=matrix.cells)
    changed = "|".join(matrix.changed_settings | row.changed_settings)
    facts = matrix.fields | row.fields | recomputed | {"changed": changed}
    return replace(row, fields=facts, settings=matrix.settings | row.settings, cells=matrix.cells)


def _ensure_run_id(run: Run) -> Run:
    if run["run"]:
        return run
    digest = compute_json_digest([run.fields, run.settings, run.task_names])
    return replace(run, fields=run.fields | {"run": GENERATED_ID_PREFIX + digest[:10]})


def _validate_duplicate(kept: Run, other: Run) -> None:
    may_be_rerun = bool(kept["data_fingerprint"] and other["data_fingerprint"])
    _validate_metrics_close(kept, other, RERUN_TOLERANCE if may_be_rerun else ROW_TOLERANCE)
    if may_be_rerun and _compute_metric_difference(kept, other) > COPY_TOLERANCE:
        stderr_console.print(
            f"The run {kept['run']} was made twice, with the FAA {kept['faa']:.2f} and {other['faa']:.2f}. "
            f"It counts once, as in {kept.directory or kept.file}.",
            soft_wrap=True,
        )


def _validate_metrics_close(first: Run, second: Run, points: float) -> None:
    if _compute_metric_difference(first, second) > points:
        raise UserError(
            f"The run {first['run'] or first['method']} has the FAA {first['faa']:.2f} in {first.directory or first.file} "
            f"and {second['faa']:.2f} in {second.directory or second.file}, or differs in CAA. Give only one of them."
        )


def _compute_metric_difference(first: Run, second: Run) -> float:
    gaps = [abs(first.get_number(name) - second.get_number(name)) for name in ("faa", "caa")]
    return max(gap for gap in gaps if not math.isnan(gap))
