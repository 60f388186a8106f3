"""Finds the runs in the directories and files that are passed to a report."""

from collections.abc import Iterable
from pathlib import Path

from clbench.errors import UserError
from clbench.results import run_state
from clbench.results.deduplication import deduplicate_runs, join_rows_and_matrices
from clbench.results.imported import avalanche
from clbench.results.imported.result_files import read_result_file
from clbench.results.output_directory import (
    REPORT_MANIFEST_FILE,
    RESULT_TABLE_COLUMNS,
    TRIALS_DIRECTORY,
    TUNING_FILE,
    read_failed_runs,
)
from clbench.results.runs import Run, build_run_from_record
from clbench.results.store import is_run_directory, read_record, validate_run_directory
from clbench.utils.paths import is_dir, walk

#: Subdirectories of an output directory that contain entries named after runs, but no results.
_WORKING_DIRECTORIES = (run_state.UNFINISHED_DIRECTORY, "logs")


def collect_runs(paths: Iterable[Path]) -> list[Run]:
    """Returns the deduplicated finished runs, followed by the failed ones. Raises UserError if a file is corrupt."""
    runs: list[Run] = []
    files: dict[Path, Path] = {}
    for path in paths:
        stored_runs, tables = _search_directory(path) if is_dir(path) else ([], [path])
        runs += stored_runs
        for table in tables:
            files.setdefault(table.resolve(), table)
    runs += join_rows_and_matrices([run for file in files.values() for run in read_result_file(file)])

    finished_runs = deduplicate_runs([run for run in runs if run.is_finished])
    for run in finished_runs:
        if run.directory and run.record:
            validate_run_directory(run.directory, run.record)
    finished_ids = {run["run"] for run in finished_runs}
    failed_runs = {run["run"]: run for run in runs if run["run"] not in finished_ids}
    return finished_runs + list(failed_runs.values())


def _search_directory(root: Path) -> tuple[list[Run], list[Path]]:
    """Returns the finished and failed runs under `root`, and the result tables that were not generated from them."""
    if is_run_directory(root):
        return [build_run_from_record(read_record(root), root)], []
    runs: list[Run] = []
    tables: list[Path] = []
    for parent, directory_names, file_names in walk(root):
        directory = Path(parent)
        run_directories = [directory / name for name in sorted(directory_names) if is_run_directory(directory / name)]
        runs += [build_run_from_record(read_record(run_directory), run_directory) for run_directory in run_directories]
        for state in run_state.list_run_states(directory):
            if errors := state.find_corrupt_files():  # a corrupt state file might hide a failure
                raise errors[0]
        runs += read_failed_runs(directory)

        is_output_directory = bool(run_directories) or run_state.UNFINISHED_DIRECTORY in directory_names
        is_earlier_report = directory != root and REPORT_MANIFEST_FILE in file_names
        if not (is_output_directory or is_earlier_report):
            tables += [directory / name for name in RESULT_TABLE_COLUMNS if name in file_names]
        if avalanche.FILE_NAME in file_names:
            tables.append(directory / avalanche.FILE_NAME)

        skipped_names = {run_directory.name for run_directory in run_directories}
        if is_output_directory:
            skipped_names.update(_WORKING_DIRECTORIES)
        if TUNING_FILE in file_names:
            skipped_names.add(TRIALS_DIRECTORY)
        directory_names[:] = sorted(set(directory_names) - skipped_names)
    if not (tables or any(run.is_finished for run in runs)):
        raise UserError(f"{root} contains no run directory, runs.csv or accuracy.csv. Check the path.")
    return runs, tables
