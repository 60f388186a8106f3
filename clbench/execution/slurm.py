"""Implements `--slurm KEY=VALUE`: submits a job array with one run per job."""

import math
import pickle
import re
from collections.abc import Mapping
from datetime import timedelta
from itertools import batched
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from clbench.errors import UserError
from clbench.execution.job import Job
from clbench.execution.validation import ValidatedRun
from clbench.planning.request import Request
from clbench.results import run_state
from clbench.settings import validate_option
from clbench.utils.console import stderr_console
from clbench.utils.devices import NEEDS_GPU_VARIABLE

DEFAULT_TIMEOUT_MINUTES = 240
DEFAULT_ARRAY_PARALLELISM = 256
#: The default `cpus_per_task` of a GPU job, for its DataLoader workers.
CPUS_PER_GPU_JOB = 8
#: A job that reaches its time limit is requeued and resumed at most this many times.
MAX_TIMEOUTS = 50
#: Slurm's default MaxArraySize minus one.
MAX_ARRAY_SIZE = 1000
#: Models are downloaded before submission, and compute nodes may have no network.
OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1"}


def is_gpu_requested(options: Mapping[str, Any]) -> bool:
    requests = []
    for key, value in _normalize_keys(options).items():
        if key in ("gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task"):
            requests.append(str(value))
        elif key in ("gres", "tres_per_task"):
            requests += [resource for resource in str(value).split(",") if "gpu" in resource]
    counts = [re.split("[:=]", request)[-1] for request in requests]
    return any(count != "0" for count in counts)


def get_requested_memory(options: Mapping[str, Any]) -> int | None:
    """Returns the bytes that the option `mem` or `mem_gb` requests, or None if neither sets an amount."""
    flags = _normalize_keys(options)
    amount = f"{flags['mem_gb']}G" if "mem_gb" in flags else str(flags.get("mem", ""))
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", amount.upper())
    if match is None or int(match[1]) == 0:  # sbatch reads 0 as all of the node's memory
        return None
    return int(match[1]) * 1024 ** (1 + "KMGT".index(match[2] or "M"))


def make_executor(options: Mapping[str, Any], output_directory: Path) -> submitit.SlurmExecutor:
    """`options` holds sbatch's options, and submitit's `setup`, `array_parallelism`, `timeout_min` and `mem_gb`."""
    if submitit.SlurmExecutor.affinity() < 0:
        raise UserError("--slurm needs Slurm's sbatch and srun, which are not installed. Use --jobs N instead.")
    executor = submitit.SlurmExecutor(output_directory / "slurm-logs", max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(**_build_parameters(options))
    return executor


def submit_runs(executor: submitit.SlurmExecutor, runs: list[ValidatedRun], request: Request) -> None:
    """Submits the runs that are not yet queued."""
    environment = dict(OFFLINE_ENVIRONMENT)
    if is_gpu_requested(request.slurm or {}):
        environment[NEEDS_GPU_VARIABLE] = "1"
    state_by_id = {run.run_id: run_state.RunState(request.out, run.run_id) for run in runs}
    with run_state.make_named_lock(request.out, "slurm"):
        queued_job_ids = run_state.list_slurm_jobs()
        new_runs = [run for run in runs if state_by_id[run.run_id].read_json(run_state.JOB_FILE) not in queued_job_ids]
        for array in batched(new_runs, MAX_ARRAY_SIZE, strict=False):
            pickled_runs = [pickle.dumps([(run.run_id, run.run_config)]) for run in array]
            jobs = [Job(pickled_run, request.data, request.out, environment) for pickled_run in pickled_runs]
            try:
                submitted_jobs = executor.submit_array(jobs)
            except FailedJobError as error:
                raise UserError(f"Slurm rejected the jobs: {str(error).strip()} Check the --slurm options.") from None
            for run, job in zip(array, submitted_jobs, strict=True):
                state_by_id[run.run_id].write_json(run_state.JOB_FILE, job.job_id)
    stderr_console.print(
        f"Submitted {len(new_runs)} runs to Slurm; {len(runs) - len(new_runs)} were already queued. Monitor them with "
        f"'clbench status {request.out}', and repeat this command to collect the tables.",
        soft_wrap=True,
    )


def _build_parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `options` with the defaults, and converts them to the parameters of submitit's executor."""
    flags = {"job_name": "clbench", **_normalize_keys(options)}
    if flags.keys() & {"nodes", "ntasks", "ntasks_per_node", "array"}:
        raise UserError("--slurm: a run is one process, so nodes, ntasks, ntasks_per_node and array are not allowed.")
    if "cpus_per_gpu" in flags and "cpus_per_task" in flags:
        raise UserError("--slurm: Slurm takes cpus_per_gpu or cpus_per_task, not both. Remove one.")
    if "mem_gb" in flags:
        flags["mem"] = f"{flags.pop('mem_gb')}G"

    # By default, srun may start one task per core. It inherits cpus_per_gpu, but since 22.05 not cpus_per_task.
    srun_args = ["--ntasks=1"]
    if "cpus_per_gpu" not in flags:
        flags.setdefault("cpus_per_task", CPUS_PER_GPU_JOB if is_gpu_requested(options) else 1)
        srun_args.append(f"--cpus-per-task={flags['cpus_per_task']}")

    time = flags.pop("time", DEFAULT_TIMEOUT_MINUTES)
    time = flags.pop("timeout_min", time)
    array_parallelism = flags.pop("array_parallelism", DEFAULT_ARRAY_PARALLELISM)
    setup = flags.pop("setup", "")
    for key, value in flags.items():
        if str(value).lower() == "true":  # submitit then writes the option without a value
            flags[key] = True
    return {
        "time": _parse_minutes(str(time)),
        "array_parallelism": validate_option("array_parallelism", array_parallelism, int),
        "setup": [setup],
        "srun_args": srun_args,
        "stderr_to_stdout": True,
        "wckey": None,  # submitit's default, "submitit", is rejected by clusters that enforce their own keys
        "additional_parameters": flags | {"ntasks": 1, "requeue": True},
    }


def _normalize_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in options.items()}


def _parse_minutes(time: str) -> int:
    """Converts a time limit in any of sbatch's formats to minutes, rounded up."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise UserError(f"--slurm time={time}: expected minutes, HH:MM:SS or D-HH:MM.")
    days, _, clock = time.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    starts_with_hours = bool(days) or len(numbers) == 3
    units = ("hours", "minutes", "seconds") if starts_with_hours else ("minutes", "seconds")
    duration = timedelta(days=int(days or 0), **dict(zip(units, numbers, strict=False)))
    return math.ceil(duration.total_seconds() / 60)
