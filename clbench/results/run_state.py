"""The on-disk state of an output directory's unfinished runs, and the locks on them."""

import json
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock
from pydantic import BaseModel, TypeAdapter

from clbench.errors import UserError
from clbench.results.record import RunRecord
from clbench.results.store import CorruptFileError
from clbench.utils.console import stderr_console
from clbench.utils.files import write_atomically
from clbench.utils.locks import is_locked, make_lock
from clbench.utils.paths import exists, is_dir, list_directory

UNFINISHED_DIRECTORY = "unfinished"
#: The subdirectory of `RunState.directory` to which a run is saved, before it is renamed to its run directory.
STAGING_DIRECTORY = "saving"
#: The subdirectory of `unfinished/` in which runs share their zero-shot evaluations.
ZERO_SHOT_CACHE_DIRECTORY = ".first-rows"
LOCKS_DIRECTORY = ".locks"
#: The state files of a run: its record without results, its error message, its progress and its Slurm job id.
INITIAL_RECORD_FILE = "planned.json"
FAILURE_FILE = "failure.json"
PROGRESS_FILE = "progress.json"
JOB_FILE = "job.json"


class RunProgress(BaseModel):
    """The progress of a run. The file may have additional keys for the process that monitors it."""

    activity: str
    completed: int
    total: int


_STATE_FILE_TYPES: dict[str, TypeAdapter[Any]] = {
    INITIAL_RECORD_FILE: TypeAdapter(RunRecord),
    FAILURE_FILE: TypeAdapter(str),
    PROGRESS_FILE: TypeAdapter(RunProgress),
    JOB_FILE: TypeAdapter(str),
}


def make_named_lock(output_directory: Path, name: str) -> BaseFileLock:
    return make_lock(output_directory / LOCKS_DIRECTORY / name)


@dataclass(frozen=True)
class RunState:
    """The state files of the run `name`, in `output_directory/unfinished/name`."""

    output_directory: Path
    run_id: str

    @property
    def directory(self) -> Path:
        return self.output_directory / UNFINISHED_DIRECTORY / self.run_id

    @property
    def is_finished(self) -> bool:
        """Whether the run directory exists. `read_run` validates its contents."""
        return exists(self.output_directory / self.run_id)

    @property
    def is_pending(self) -> bool:
        """Whether the run has neither finished nor failed."""
        return not self.is_finished and not exists(self.directory / FAILURE_FILE)

    @property
    def is_running(self) -> bool:
        return is_locked(self.output_directory / LOCKS_DIRECTORY / self.run_id)

    def make_run_lock(self) -> BaseFileLock:
        """Returns the lock of the process that executes this run. That process exits if it loses the lock."""
        return make_lock(self.output_directory / LOCKS_DIRECTORY / self.run_id, exit_if_lost=True)

    def read_initial_record(self) -> RunRecord:
        """Returns the record that was written at registration, which has no results."""
        data = self.read_json(INITIAL_RECORD_FILE)
        if data is None:
            raise CorruptFileError(self.directory / INITIAL_RECORD_FILE, "is missing")
        return RunRecord.model_validate(data)

    def read_progress(self) -> RunProgress | None:
        """Returns None if the run has not started."""
        data = self.read_json(PROGRESS_FILE)
        return None if data is None else RunProgress.model_validate(data)

    def read_json(self, file_name: str) -> Any:
        """Returns the parsed state file, or None if it does not exist. Raises CorruptFileError if it is invalid."""
        path = self.directory / file_name
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        if not content:
            raise CorruptFileError(path, "is empty")
        try:
            data = json.loads(content)
            _STATE_FILE_TYPES[file_name].validate_python(data)
        except ValueError:
            raise CorruptFileError(path, "is truncated or corrupt") from None
        return data

    def write_json(self, file_name: str, value: Any) -> None:
        write_atomically(self.directory / file_name, json.dumps(value, default=str).encode())

    def find_corrupt_files(self) -> list[CorruptFileError]:
        """Returns an error for each corrupt state file, and for a missing initial record."""
        errors = []
        for file_name in _STATE_FILE_TYPES:
            try:
                if self.read_json(file_name) is None and file_name == INITIAL_RECORD_FILE:
                    errors.append(CorruptFileError(self.directory / file_name, "is missing"))
            except CorruptFileError as error:
                errors.append(error)
        return [] if self.is_finished else errors  # a run that just finished deletes these files

    def remove(self) -> None:
        """Deletes the state files and checkpoints, and `unfinished/` itself if no other run remains."""
        shutil.rmtree(self.directory, ignore_errors=True)
        with make_named_lock(self.output_directory, UNFINISHED_DIRECTORY), suppress(OSError):
            if not any(self.directory.parent.glob("[!.]*")):
                shutil.rmtree(self.directory.with_name(ZERO_SHOT_CACHE_DIRECTORY), ignore_errors=True)
                self.directory.parent.rmdir()


def list_run_states(output_directory: Path) -> list[RunState]:
    """Returns the state of every run in `unfinished/`, including those with corrupt files."""
    paths = list_directory(output_directory / UNFINISHED_DIRECTORY)
    return [RunState(output_directory, path.name) for path in paths if not path.name.startswith(".") and is_dir(path)]


def register_runs(output_directory: Path, records: Iterable[RunRecord]) -> None:
    """Marks the runs of `records` as pending, and prints a warning for any corrupt state file."""
    records_by_name = {record.run: record for record in records}
    identities = {_get_identity_without_code(record) for record in records_by_name.values()}
    with make_named_lock(output_directory, UNFINISHED_DIRECTORY):  # another command may be registering runs
        errors_by_state = {state: state.find_corrupt_files() for state in list_run_states(output_directory)}
    for state, errors in errors_by_state.items():
        if state.is_finished:
            state.remove()
        elif state.run_id in records_by_name:
            _delete_corrupt_files(errors)
        elif errors:
            stderr_console.print(str(errors[0]), soft_wrap=True)
        elif not state.is_pending and _get_identity_without_code(state.read_initial_record()) in identities:
            _clear_failure(state)

    with make_named_lock(output_directory, UNFINISHED_DIRECTORY):
        for name, record in records_by_name.items():
            state = RunState(output_directory, name)
            if not state.is_finished:
                _write_initial_record(state, record)


def list_slurm_jobs() -> set[str]:
    """Returns the ids of the user's pending and running Slurm jobs."""
    try:
        result = subprocess.run(["squeue", "--me", "--noheader", "--array", "--format=%i"], capture_output=True)
    except FileNotFoundError:
        return set()
    if result.returncode:
        raise UserError(f"squeue failed: {result.stderr.decode().strip()} Retry when Slurm responds.")
    return set(result.stdout.decode().split())


def _write_initial_record(state: RunState, record: RunRecord) -> None:
    """A new state directory is created by an atomic rename, so that no reader sees it without its record."""
    content = record.model_dump_json().encode()
    if exists(state.directory):
        write_atomically(state.directory / INITIAL_RECORD_FILE, content)
        (state.directory / FAILURE_FILE).unlink(missing_ok=True)
    else:
        temporary_directory = state.directory.with_name(".new")
        temporary_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(temporary_directory / INITIAL_RECORD_FILE, content)
        temporary_directory.rename(state.directory)


def _delete_corrupt_files(errors: list[CorruptFileError]) -> None:
    """Deletes the corrupt state files of a run that is registered again. They do not affect its results."""
    for error in errors:
        stderr_console.print(f"{error.path} {error.reason}, and will be recreated.", soft_wrap=True)
        error.path.unlink(missing_ok=True)


def _clear_failure(state: RunState) -> None:
    """Clears the failure of a run whose code has since changed, so that reports omit it. Checkpoints are preserved."""
    (state.directory / FAILURE_FILE).unlink(missing_ok=True)
    if not any(state.directory.glob("*/*")):
        state.remove()


def _get_identity_without_code(record: RunRecord) -> tuple[str | None, ...]:
    """Returns the components of the run id other than the method's fingerprint."""
    settings_id = record.run.rpartition("-")[0]
    return settings_id, record.fingerprints.data, record.fingerprints.wild, record.fingerprints.weights
