"""Implements `--jobs N`: each of N local processes repeatedly takes the next unlocked run.

It uses submitit instead of a process pool, because one killed process would break a whole pool.
"""

import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import submitit
import torch

from clbench.errors import UserError
from clbench.execution.job import Job
from clbench.execution.validation import ValidatedRun
from clbench.planning.request import Request
from clbench.results import run_state
from clbench.utils.console import stderr_console
from clbench.utils.devices import choose_device
from clbench.utils.paths import exists
from clbench.utils.processes import call_in_child
from clbench.utils.resource_limits import CORES_VARIABLE, get_available_core_count

UNLIMITED_TIMEOUT_MINUTES = 10**7
POLL_INTERVAL_SECONDS = 0.25


def build_job_environments(device_names: list[str | None], job_count: int) -> list[dict[str, str]]:
    """Returns the environment variables of each process, which assign its GPU and its number of cores."""
    devices = call_in_child(lambda: set(map(choose_device, set(device_names)))) - {torch.device("cpu")}
    if not devices:
        # Results depend on the thread count, so each process keeps the default count. Idle threads must not spin.
        return [{"OMP_WAIT_POLICY": "PASSIVE"} for _ in range(job_count)]
    gpu_count = call_in_child(torch.cuda.device_count)
    if job_count > gpu_count or any(device.index is not None for device in devices):
        raise UserError(
            f"--jobs {job_count} needs one GPU per job, and {gpu_count} are visible. Use at most that many jobs, leave "
            "the setting device unset, and select GPUs with CUDA_VISIBLE_DEVICES."
        )
    all_gpus = ",".join(str(index) for index in range(gpu_count))
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
    core_count = max(1, get_available_core_count() // job_count)
    return [{"CUDA_VISIBLE_DEVICES": gpu, CORES_VARIABLE: str(core_count)} for gpu in visible_gpus[:job_count]]


def run_in_parallel(
    runs: list[ValidatedRun], environments: list[dict[str, str]], request: Request, on_poll: Callable[[], None]
) -> None:
    """Executes `runs` in one process per item of `environments`, and calls `on_poll` periodically.

    If a process dies, its current run fails and a new process replaces it.
    """
    pickled_runs = pickle.dumps([(run.run_id, run.run_config) for run in runs])
    all_runs = [run_state.RunState(request.out, run.run_id) for run in runs]
    with TemporaryDirectory(prefix="clbench-jobs-") as log_directory:
        executor = submitit.LocalExecutor(log_directory)
        executor.update_parameters(timeout_min=UNLIMITED_TIMEOUT_MINUTES, stderr_to_stdout=True)
        stop_file = Path(log_directory, "stop")
        active_jobs: dict[Any, Job] = {}
        try:
            for environment in environments[: len(runs)]:
                job = Job(pickled_runs, request.data, request.out, environment, os.getpid(), stop_file)
                active_jobs[_start_job(executor, job)] = job
            while active_jobs:
                time.sleep(POLL_INTERVAL_SECONDS)
                exited = [process for process in active_jobs if process.done()]
                for process in exited:
                    job = active_jobs.pop(process)
                    has_unfinished_run = _handle_job_exit(process, all_runs)
                    # A process that died before its first run is not restarted, to avoid a crash loop.
                    if has_unfinished_run and any(state.is_pending and not state.is_running for state in all_runs):
                        active_jobs[_start_job(executor, job)] = job
                on_poll()
        finally:
            _stop_jobs(list(active_jobs), stop_file)


def _start_job(executor: submitit.LocalExecutor, job: Job) -> Any:
    """Starts `job` with SIGINT blocked. On Ctrl-C, submitit would kill it within a second, in mid-checkpoint."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return executor.submit(job)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _stop_jobs(processes: list[Any], stop_file: Path) -> None:
    """Asks the processes to stop, and waits until they have written their checkpoints. Another Ctrl-C kills them."""
    try:
        stop_file.touch()
        while not all(process.done() for process in processes):
            time.sleep(POLL_INTERVAL_SECONDS)
    except KeyboardInterrupt:
        for process in processes:
            with suppress(psutil.Error):
                for task in psutil.Process(int(process.job_id)).children():
                    task.kill()
        raise


def _handle_job_exit(process: Any, all_runs: list[run_state.RunState]) -> bool:
    """Marks the process's current run as failed, or else prints its output. Returns whether any of its runs failed."""
    job_output = _read_job_output(process)
    progress = {state: state.read_json(run_state.PROGRESS_FILE) or {} for state in all_runs}
    job_runs = [state for state in all_runs if progress[state].get("job") == process.job_id]
    pending_runs = [state for state in job_runs if state.is_pending]
    if pending_runs:
        error_message = f"The process died, possibly out of memory.\n{job_output}".strip()
        pending_runs[0].write_json(run_state.FAILURE_FILE, error_message)
    elif job_output:
        stderr_console.print(job_output, soft_wrap=True)
    return bool(job_runs)


def _read_job_output(process: Any) -> str:
    if not exists(process.paths.stdout):
        return ""
    lines = process.paths.stdout.read_text(errors="replace").splitlines()
    return "\n".join(line for line in lines if not line.startswith("submitit "))
