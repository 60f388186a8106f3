"""Executes one run in a child process, under the run's lock: prepare, train, save, verify, publish."""

import math
import os
import shutil
import time
import traceback
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout
from safetensors import SafetensorError

from clbench.errors import RunError, UserError
from clbench.execution.experiment import run_experiment
from clbench.execution.run_result import SampleOutputs
from clbench.execution.saving import save_run
from clbench.execution.validation import describe_memory_shortage
from clbench.execution.verification import verify_saved_run
from clbench.planning.plan import RunConfig
from clbench.planning.preparation import PreparedRun, RunPreparer
from clbench.results import run_state
from clbench.results.run_state import RunState
from clbench.training.monitor import ProgressCallback
from clbench.user_code.importer import SourceImporter
from clbench.user_code.module_state import ModuleState
from clbench.user_code.references import install_code
from clbench.utils.console import make_progress_bar, stderr_console
from clbench.utils.files import write_atomically
from clbench.utils.paths import exists
from clbench.utils.processes import call_in_child
from clbench.utils.resource_limits import get_available_host_memory

PROGRESS_INTERVAL_SECONDS = 1.0
#: A marker file in an unfinished run's directory. It names a modified global, which checkpoints do not save.
NOT_RESUMABLE_FILE = "not-resumable.txt"


def execute_run(state: RunState, run_config: RunConfig, preparer: RunPreparer, wait: bool = False) -> str | None:
    """Trains and saves the run, unless it has ended or is locked. Returns the error message if it fails.

    The current process runs no user code and never initializes CUDA, so runs are isolated from each other.
    """
    try:
        lock = state.make_run_lock().acquire(blocking=wait)
    except Timeout:
        return None
    with lock:
        if not state.is_pending:
            return None
        try:
            step_count = state.read_initial_record().planned_steps
            _write_progress(state, activity="loading", completed=0, total=step_count, detail="")
            preparer.preload(run_config)
            _execute_in_children(state, run_config, preparer)
        except Exception as error:
            stderr_console.show_cursor(True)  # A killed child leaves the cursor hidden.
            error_message = _describe_error(error)
            with suppress(OSError):  # The disk may be full.
                state.write_json(run_state.FAILURE_FILE, error_message)
            return error_message
        state.remove()
    return None


def _execute_in_children(state: RunState, run_config: RunConfig, preparer: RunPreparer) -> None:
    """Trains, saves and verifies the run, and publishes its directory with a rename."""
    staging_directory = state.directory / run_state.STAGING_DIRECTORY

    def train() -> SampleOutputs:
        with _convert_errors(), _show_progress(run_config.label) as callback:
            importer = install_code(run_config.get_code_by_reference().values())
            return _train_and_save(state, preparer(run_config), importer, _wrap_with_progress_file(state, callback))

    def verify(sample_outputs: SampleOutputs) -> None:
        with _convert_errors():
            install_code(run_config.get_code_by_reference().values())
            verify_saved_run(preparer.load_inputs(run_config), sample_outputs, staging_directory)

    if run_config.has_user_code:
        # As in `load_run`, the restored model must work without the globals and hooks that training left behind.
        call_in_child(partial(verify, call_in_child(train)))
    else:
        call_in_child(lambda: verify(train()))
    staging_directory.rename(state.output_directory / state.run_id)


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Converts any error to a RunError in the child, where its type and traceback are still available."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise RunError(_describe_error(error)) from None


@contextmanager
def _show_progress(label: str) -> Iterator[ProgressCallback]:
    with make_progress_bar() as progress:
        bar = progress.add_task(f"{label} loading", detail="")
        yield lambda activity, **fields: progress.update(bar, description=f"{label} {activity}", **fields)


def _train_and_save(
    state: RunState, run: PreparedRun, importer: SourceImporter, callback: ProgressCallback
) -> SampleOutputs:
    if run.run_id != state.run_id:
        raise RunError(
            f"Run id mismatch: expected {state.run_id}, got {run.run_id}. The data or the code changed after "
            "planning. Rerun the command."
        )
    if shortage := describe_memory_shortage(run, get_available_host_memory()):
        raise RunError(shortage)
    checkpoint_directory = state.directory / "checkpoints"
    _validate_path_options(run, checkpoint_directory)
    _delete_non_resumable_checkpoints(state, checkpoint_directory)
    if importer.files:
        callback = _wrap_with_globals_check(importer, state.directory / NOT_RESUMABLE_FILE, callback)
    log_directory = state.output_directory / "logs" / state.run_id
    cache_directory = state.directory.with_name(run_state.ZERO_SHOT_CACHE_DIRECTORY)
    result = run_experiment(run, checkpoint_directory, log_directory, callback, cache_directory)
    _validate_path_options(run, checkpoint_directory)
    save_run(run, result, state.directory / run_state.STAGING_DIRECTORY)
    return result.sample_outputs


def _write_progress(state: RunState, **progress: Any) -> None:
    state.write_json(run_state.PROGRESS_FILE, progress | {"job": os.environ.get("SUBMITIT_LOCAL_JOB_ID")})


def _wrap_with_progress_file(state: RunState, callback: ProgressCallback) -> ProgressCallback:
    """Extends `callback` to periodically write the progress to a file, for other processes."""
    last_write_time = -math.inf

    def write_progress(**progress: Any) -> None:
        nonlocal last_write_time
        callback(**progress)
        if time.monotonic() - last_write_time > PROGRESS_INTERVAL_SECONDS:
            _write_progress(state, **progress)
            last_write_time = time.monotonic()

    return write_progress


def _wrap_with_globals_check(
    importer: SourceImporter, marker_path: Path, callback: ProgressCallback
) -> ProgressCallback:
    """Extends `callback` to create `marker_path` once user code has modified a global."""
    module_state = ModuleState(importer)

    def check_globals(**progress: Any) -> None:
        if not exists(marker_path) and (global_name := module_state.find_changed_global()) is not None:
            write_atomically(marker_path, global_name.encode())
        callback(**progress)

    return check_globals


def _delete_non_resumable_checkpoints(state: RunState, checkpoint_directory: Path) -> None:
    marker_path = state.directory / NOT_RESUMABLE_FILE
    if exists(marker_path):
        stderr_console.print(
            f"{state.run_id} restarts: its code keeps state in {marker_path.read_text('utf-8')}, which "
            "checkpoints do not save. Store it in an attribute of the plugin.",
            soft_wrap=True,
        )
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
        marker_path.unlink()


def _validate_path_options(run: PreparedRun, checkpoint_directory: Path) -> None:
    """Deletes the checkpoints and raises RunError if a path option's content no longer matches the run id."""
    changed_paths = run.run_config.find_changed_paths()
    if changed_paths:
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
        raise RunError(
            f"{changed_paths[0]}, the value of an option, changed after planning. Rerun the command. If the "
            "plugin writes it, list the option in the plugin's `outputs`."
        )


def _describe_error(error: BaseException) -> str:
    """Returns the user-facing message for `error`, which must be the exception being handled."""
    if isinstance(error, RunError | UserError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "The device ran out of memory. Try recompute=true, precision=bfloat16 or a smaller batch_size."
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Try recompute=true, fewer workers or a smaller batch_size."
    if isinstance(error, BrokenProcessPool):
        return f"A data loader worker died, possibly out of memory. Try fewer workers.{error.__cause__ or ''}"
    if isinstance(error, OSError | SafetensorError) and ("No space" in str(error) or "quota" in str(error)):
        return "The disk is full. Free some space and rerun the command."
    return traceback.format_exc()
