"""An output directory: its run directories, and the result tables that are rebuilt from them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import pandas as pd

from clbench.errors import UserError
from clbench.results import run_state
from clbench.results.run_tables import build_accuracy_table, build_runs_table
from clbench.results.runs import CELL_COLUMNS, RUN_COLUMNS, RUN_ID_COLUMNS, Run, build_run_from_record
from clbench.results.store import RECORD_FILE, is_run_directory, read_record, validate_run_directory
from clbench.utils.grouping import group_by
from clbench.utils.paths import exists, is_file, list_directory
from clbench.utils.spreadsheets import write_csv

#: Lists the files of the last report, so that the next report replaces only those.
REPORT_MANIFEST_FILE = ".report-files"
FAILURES_FILE = "failures.csv"
TUNING_FILE = "tuning.csv"
#: The trials of `tune`, which are evaluated on validation data and are excluded from reports.
TRIALS_DIRECTORY = "trials"
#: The leading columns of each table, which distinguish it from a user's file of the same name.
AUXILIARY_TABLE_COLUMNS = {
    FAILURES_FILE: (*RUN_ID_COLUMNS, "cause"),
    TUNING_FILE: ("method", "trial", "eval_split"),
    "plan.csv": RUN_ID_COLUMNS,
    "speed.csv": ("method", "implementation", "task", "device", "precision"),
    "projection.csv": ("benchmark", "method", "projected_hours"),
}
RESULT_TABLE_COLUMNS = {"runs.csv": RUN_COLUMNS[:8], "accuracy.csv": (*RUN_ID_COLUMNS, *CELL_COLUMNS)}


def read_run(run_directory: Path) -> Run:
    """Reads and validates the run in `run_directory`. Raises CorruptFileError if any of its files is corrupt."""
    record = read_record(run_directory)
    validate_run_directory(run_directory, record)
    return build_run_from_record(record, run_directory)


def list_run_directories(output_directory: Path) -> list[Path]:
    return [run_directory for run_directory in list_directory(output_directory) if is_run_directory(run_directory)]


def read_finished_runs(output_directory: Path) -> list[Run]:
    """Returns one run for each run id in `output_directory`. Only the records are validated."""
    records = {run_directory: read_record(run_directory) for run_directory in list_run_directories(output_directory)}
    runs = []
    for duplicates in group_by(records, lambda run_directory: records[run_directory].run):
        earliest = min(duplicates, key=lambda run_directory: records[run_directory].finished_at or "")
        runs.append(build_run_from_record(records[earliest], earliest))
    return runs


def read_failed_runs(output_directory: Path) -> list[Run]:
    """Returns the failed runs, which have the field `cause` and no metrics. Skips runs with corrupt state files."""
    failures = []
    for state in run_state.list_run_states(output_directory):
        if state.is_pending or state.is_finished or state.find_corrupt_files():
            continue
        run = build_run_from_record(state.read_initial_record())
        failures.append(replace(run, fields=run.fields | {"cause": state.read_json(run_state.FAILURE_FILE)}))
    return failures


def prepare_output_directory(output_directory: Path) -> None:
    """Creates `output_directory`. Raises UserError if it is not writable or a user's table would be overwritten."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=output_directory).close()
    except OSError as error:
        raise UserError(f"Cannot write to {output_directory} ({error.strerror}). Choose another --out.") from None
    if exists(output_directory / RECORD_FILE):
        raise UserError(f"--out {output_directory} is a run directory. Choose another directory.")
    for name, columns in (RESULT_TABLE_COLUMNS | AUXILIARY_TABLE_COLUMNS).items():
        if not exists(output_directory / name) or name in read_report_manifest(output_directory):
            continue
        has_expected_header = (output_directory / name).read_bytes().startswith(",".join(columns).encode())
        has_source_runs = name in AUXILIARY_TABLE_COLUMNS or bool(list_run_directories(output_directory))
        if not (has_expected_header and has_source_runs):
            raise UserError(
                f"{output_directory / name} was not generated from the runs in that directory, and would be "
                "overwritten. Move it, or choose another --out."
            )


def read_report_manifest(output_directory: Path) -> list[str]:
    """Returns the names of the files that the last report wrote to `output_directory`."""
    if not is_file(output_directory / REPORT_MANIFEST_FILE):
        return []
    names = (output_directory / REPORT_MANIFEST_FILE).read_text().split()
    return [name for name in names if re.fullmatch(r"(figures/)?\w[\w+.=-]*", name)]


def refresh_tables(output_directory: Path) -> None:
    """Rebuilds the result tables under a lock, so that a slower process cannot overwrite them with stale ones."""
    with run_state.make_named_lock(output_directory, "tables"):
        write_tables(read_finished_runs(output_directory), output_directory)
        failures = [run.fields for run in read_failed_runs(output_directory)]
        failures_path = output_directory / FAILURES_FILE
        if failures:
            write_csv(pd.DataFrame(failures, columns=AUXILIARY_TABLE_COLUMNS[FAILURES_FILE]), failures_path)
        else:
            failures_path.unlink(missing_ok=True)


def write_tables(runs: Sequence[Run], output_directory: Path) -> None:
    """Writes `runs.csv` and `accuracy.csv`, unless there are no runs."""
    if runs:
        write_csv(build_runs_table(runs), output_directory / "runs.csv")
        write_csv(build_accuracy_table(runs), output_directory / "accuracy.csv")
