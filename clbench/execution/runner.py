"""Schedules the runs of a plan: sequentially, in parallel local jobs, or on Slurm."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import Progress, TaskID

from clbench.errors import RunError, UserError
from clbench.execution import local, slurm
from clbench.execution.run_process import execute_run
from clbench.execution.validation import ValidatedRun, describe_memory_shortage, print_devices, validate_plan
from clbench.planning.plan import RunConfig
from clbench.planning.preparation import RunPreparer, print_notes
from clbench.planning.request import Request
from clbench.reports.tables.run_results import format_result_line
from clbench.results import run_state
from clbench.results.output_directory import prepare_output_directory, read_run, refresh_tables
from clbench.results.runs import Run, build_run_from_record
from clbench.results.store import write_record
from clbench.utils.console import make_progress_bar, stderr_console, stdout_console
from clbench.utils.resource_limits import get_available_host_memory

#: Limits the time spent on rebuilding the tables, which in a large output directory could exceed the training time.
TABLE_REFRESH_TIME_FRACTION = 0.05


class Sweep:
    """The runs of one command. The constructor loads and validates their inputs, and `execute` trains them."""

    def __init__(self, plan: list[RunConfig], request: Request) -> None:
        remote_precision = None
        if request.slurm is not None:
            remote_precision = "bfloat16" if slurm.is_gpu_requested(request.slurm) else "float32"
        self.request = request
        self.output_directory = request.out
        self._preparer = RunPreparer(request.data)
        self.runs = validate_plan(plan, self._preparer, remote_precision)
        self._check_host_memory()
        #: The error message of each failed run, by run id.
        self.failures: dict[str, str] = {}
        self._results: dict[str, Run] = {}
        self._progress_tasks: dict[str, TaskID] = {}
        self._next_refresh_time = 0.0

    def execute(self) -> list[Run]:
        """Returns a result for each run. Failed, incompatible and queued runs are returned unfinished."""
        request = self.request
        devices = [run.run_config.settings.device for run in self.runs]
        environments = local.build_job_environments(devices, request.jobs) if request.jobs > 1 else []
        executor = None if request.slurm is None else slurm.make_executor(request.slurm, self.output_directory)
        prepare_output_directory(self.output_directory)
        refresh_tables(self.output_directory)
        self._skip_finished_and_incompatible_runs()
        longest_first = sorted(self._get_pending_runs(), key=lambda run: -run.estimated_cost)
        self._print_devices()
        run_state.register_runs(self.output_directory, (run.record for run in longest_first))
        try:
            if longest_first and executor is not None:
                slurm.submit_runs(executor, longest_first, request)
            elif longest_first:
                if environments:
                    with make_progress_bar() as progress:
                        local.run_in_parallel(longest_first, environments, request, partial(self._poll_jobs, progress))
                self._run_sequentially()
        finally:
            refresh_tables(self.output_directory)
        return [self._results.get(run.run_id) or build_run_from_record(run.record) for run in self.runs]

    def raise_if_incompatible(self) -> None:
        for run in self.runs:
            if run.compatibility_error:
                raise UserError(f"{run.compatibility_error} Remove that method to run the others.")

    def raise_if_failed(self) -> None:
        if self.failures:
            raise RunError(f"{len(self.failures)} of {len(self.runs)} runs failed: {', '.join(self.failures)}")

    def _check_host_memory(self) -> None:
        """Marks the runs that need too much memory as incompatible. A Slurm job without `mem` checks at its start."""
        options = self.request.slurm
        available_bytes = get_available_host_memory() if options is None else slurm.get_requested_memory(options)
        for index, run in enumerate(self.runs):
            if available_bytes and not run.compatibility_error and not self._get_run_state(run).is_finished:
                self.runs[index] = replace(run, compatibility_error=describe_memory_shortage(run, available_bytes))

    def _skip_finished_and_incompatible_runs(self) -> None:
        for run in self.runs:
            state = self._get_run_state(run)
            if run.compatibility_error:
                self._record_result(run, run.compatibility_error)
            elif state.is_finished:
                self._record_result(run, suffix=" (already finished)")
            elif self.request.slurm is not None and not state.is_pending:
                error_message = self.failures[run.run_id] = state.read_json(run_state.FAILURE_FILE)
                stderr_console.print(f"Resubmitting the failed run {run.run_id}: {error_message}", soft_wrap=True)

    def _print_devices(self) -> None:
        all_settings = [run.run_config.settings for run in self._get_pending_runs()]
        if self.request.slurm is None:
            print_devices(all_settings)
            return
        default = "the job's GPU" if slurm.is_gpu_requested(self.request.slurm) else "the job's node"
        print_notes(f"Device: {item.device or default}. Precision: {item.precision}." for item in all_settings)

    def _run_sequentially(self) -> None:
        """Executes the unlocked runs, and then waits for each locked one, whose process may leave it unfinished."""
        for wait in (False, True):
            for run in self._get_pending_runs():
                if wait and self._get_run_state(run).is_running:
                    stderr_console.print(f"Waiting for another process, which is running {run.run_id}.", soft_wrap=True)
                error_message = execute_run(self._get_run_state(run), run.run_config, self._preparer, wait)
                if error_message or not self._get_run_state(run).is_pending:
                    self._collect_result(run, error_message)

    def _poll_jobs(self, progress: Progress) -> None:
        """Updates the progress bars, and collects the runs that the jobs have ended since the last call."""
        for run in self._get_pending_runs():
            if not self._get_run_state(run).is_pending:
                if run.run_id in self._progress_tasks:
                    progress.remove_task(self._progress_tasks.pop(run.run_id))
                progress.stop()  # the bars on stderr would overwrite the result line
                self._collect_result(run)
                progress.start()
            elif run_progress := self._get_run_state(run).read_json(run_state.PROGRESS_FILE):
                self._show_progress(progress, run, **run_progress)

    def _show_progress(self, progress: Progress, run: ValidatedRun, activity: str, **fields: Any) -> None:
        if run.run_id not in self._progress_tasks:
            self._progress_tasks[run.run_id] = progress.add_task("", detail="")
        progress.update(self._progress_tasks[run.run_id], description=f"{run.run_config.label} {activity}", **fields)

    def _collect_result(self, run: ValidatedRun, error_message: str | None = None) -> None:
        """Records and prints the result of a run that has finished or failed."""
        error_message = error_message or self._get_run_state(run).read_json(run_state.FAILURE_FILE)
        if error_message:
            self.failures[run.run_id] = error_message
        elif not self._get_run_state(run).is_finished:  # another command has just registered it again
            return
        self._record_result(run, error_message)
        self._refresh_tables_if_due()

    def _refresh_tables_if_due(self) -> None:
        start = time.monotonic()
        if start > self._next_refresh_time:
            refresh_tables(self.output_directory)
            self._next_refresh_time = start + (time.monotonic() - start) / TABLE_REFRESH_TIME_FRACTION

    def _record_result(self, run: ValidatedRun, error_message: str | None = None, suffix: str = "") -> None:
        position = f"{len(self._results) + 1}/{len(self.runs)}"
        if error_message:
            self._results[run.run_id] = build_run_from_record(run.record)
            stderr_console.print(f"{position:>7}  {run.run_id} did not finish: {error_message}", soft_wrap=True)
        else:
            result = self._results[run.run_id] = _load_with_label(
                self.output_directory / run.run_id, run.run_config.label
            )
            stdout_console.print(f"{position:>7}  {format_result_line(result)}{suffix}", soft_wrap=True)

    def _get_pending_runs(self) -> list[ValidatedRun]:
        return [run for run in self.runs if run.run_id not in self._results]

    def _get_run_state(self, run: ValidatedRun) -> run_state.RunState:
        return run_state.RunState(self.output_directory, run.run_id)


def _load_with_label(run_directory: Path, label: str) -> Run:
    """Reads a finished run, and rewrites its record if `label` differs from the stored label."""
    run = read_run(run_directory)
    if run.record is None or run["label"] == label:
        return run
    write_record(run.record.model_copy(update={"label": label}), run_directory)
    return read_run(run_directory)
