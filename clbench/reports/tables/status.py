"""The state of every run in an output directory."""

from pathlib import Path
from typing import Any

import pandas as pd

from clbench.errors import UserError
from clbench.reports.tables.table import Table
from clbench.results import run_state
from clbench.results.output_directory import list_run_directories
from clbench.results.runs import compute_run_metrics
from clbench.results.store import CorruptFileError, read_record, validate_run_directory
from clbench.utils.paths import exists

STATE_ORDER = ("done", "running", "queued", "waiting", "stopped", "failed", "damaged")
COLUMNS = ["run", "benchmark", "backbone", "method", "label", "seed"]


def get_status(output_directory: Path) -> pd.DataFrame:
    """Returns one row per run, with its `state` and a `detail`. For a damaged run, `detail` names the file."""
    rows = [_build_finished_row(run_directory) for run_directory in list_run_directories(output_directory)]
    # A copied run directory counts once.
    rows = list({(row["run"], row["state"]): row for row in rows}.values())
    unfinished = [run for run in run_state.list_run_states(output_directory) if not run.is_finished]
    if not (rows or unfinished):
        raise UserError(f"No runs found in {output_directory}. Expected the directory that was passed as --out.")

    has_jobs = any(exists(run.directory / run_state.JOB_FILE) and not run.find_corrupt_files() for run in unfinished)
    active_jobs = run_state.list_slurm_jobs() if has_jobs else set()
    rows += [_build_unfinished_row(run, active_jobs) for run in unfinished]
    return pd.DataFrame(rows, columns=[*COLUMNS, "state", "detail"])


def build_status_table(status: pd.DataFrame) -> Table:
    """Formats the result of `get_status` for the terminal, with each error message as a note."""
    counts = status.state.value_counts()
    title = ", ".join(f"{counts[state]} {state}" for state in STATE_ORDER if state in counts)
    table = Table(title, ["run", "state", ""], [])
    for row in status.itertuples():
        if row.state in ("failed", "damaged"):
            table.add_row([row.run, row.state, ""], [])
            table.notes.append(f"{row.run}: {row.detail}")
        else:
            table.add_row([row.run, row.state, row.detail], [])
    return table


def _build_finished_row(run_directory: Path) -> dict[str, Any]:
    columns: dict[str, Any] = {"run": run_directory.name}
    try:
        record = read_record(run_directory)
        columns = record.model_dump(include=set(COLUMNS))
        validate_run_directory(run_directory, record)
    except CorruptFileError as error:
        return columns | {"state": "damaged", "detail": str(error)}
    return columns | {"state": "done", "detail": f"FAA {compute_run_metrics(record.accuracy)['faa']:.2f}"}


def _build_unfinished_row(run: run_state.RunState, active_jobs: set[str]) -> dict[str, Any]:
    columns: dict[str, Any] = {"run": run.run_id}
    try:
        columns = run.read_initial_record().model_dump(include=set(COLUMNS))
        state, detail = _get_state(run, active_jobs)
    except CorruptFileError as error:
        if run.is_finished:  # The run finished concurrently and deleted its state files.
            return _build_finished_row(run.output_directory / run.run_id)
        state, detail = "damaged", f"{error.path} {error.reason}. Rerun the command to recreate it."
    return columns | {"state": state, "detail": detail}


def _get_state(run: run_state.RunState, active_jobs: set[str]) -> tuple[str, str]:
    """Returns the state of an unfinished run, and its detail."""
    progress = run.read_progress()
    job = run.read_json(run_state.JOB_FILE)
    error_message = run.read_json(run_state.FAILURE_FILE)
    progress_text = f"{progress.activity}, step {progress.completed} of {progress.total}" if progress else ""
    if progress and run.is_running:
        return "running", progress_text
    if job in active_jobs:
        return "queued", f"Slurm job {job}"
    if error_message is not None:
        return "failed", error_message
    if progress:
        return "stopped", progress_text
    if job:
        return "stopped", f"Slurm job {job} ended before the run started"
    return "waiting", ""
