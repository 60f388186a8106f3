"""Validates every run of a plan before training. User code and CUDA queries run only in child processes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from clbench.errors import UserError
from clbench.execution.run_result import RunResult
from clbench.execution.saving import make_record
from clbench.planning.plan import RunConfig
from clbench.planning.preparation import PreparedRun, RunPreparer, print_notes
from clbench.results.record import RunRecord
from clbench.settings import Settings
from clbench.user_code.references import Code, install_code
from clbench.utils.devices import choose_device, format_device_message, get_default_precision
from clbench.utils.processes import call_in_child


@dataclass(frozen=True)
class ValidatedRun:
    """The picklable summary of a `PreparedRun` that the parent process keeps."""

    run_config: RunConfig
    run_id: str
    #: Its `run.json`, without results.
    record: RunRecord
    compatibility_error: str | None
    required_memory_bytes: int
    estimated_cost: float
    notes: list[str]


def validate_plan(
    plan: list[RunConfig], preparer: RunPreparer, remote_precision: str | None = None
) -> list[ValidatedRun]:
    """Returns the plan's distinct runs, and prints the notes on their data splits and dropped rows.

    `remote_precision` is the default precision on the Slurm nodes that will execute them.
    """
    plan = _apply_default_precision(plan, remote_precision)
    indices_by_code: dict[tuple[Code, ...], list[int]] = defaultdict(list)
    for index, run_config in enumerate(plan):
        preparer.preload(run_config)
        indices_by_code[tuple(code for code in run_config.get_code_by_reference().values() if code.files)].append(index)

    summaries: dict[int, dict[str, Any]] = {}
    for codes, indices in indices_by_code.items():
        summarize = partial(_summarize_runs, [plan[index] for index in indices], preparer)
        summaries.update(zip(indices, call_in_child(summarize) if codes else summarize(), strict=True))

    runs_by_id: dict[str, ValidatedRun] = {}
    for index, run_config in enumerate(plan):
        run = ValidatedRun(run_config, **summaries[index])
        first_config = runs_by_id.setdefault(run.run_id, run).run_config
        if first_config.label != run_config.label:
            raise UserError(
                f"'{first_config.label}' and '{run_config.label}' have the same settings and run id. Remove one."
            )
    print_notes(note for run in runs_by_id.values() for note in run.notes)
    return list(runs_by_id.values())


def describe_memory_shortage(run: ValidatedRun | PreparedRun, available_bytes: int) -> str | None:
    """Returns an error message if the run's plugins need more than `available_bytes` of host memory."""
    if run.required_memory_bytes <= available_bytes:
        return None
    run_config = run.run_config
    return (
        f"Method '{run_config.method.name}' needs {run.required_memory_bytes / 1e9:.1f} GB of memory for the training "
        f"images of {run_config.benchmark.name}, but {available_bytes / 1e9:.1f} GB are available. Train on fewer "
        "images, for example with shots=16, or use more memory."
    )


def print_devices(all_settings: Iterable[Settings]) -> None:
    """Prints each distinct device and precision among `all_settings`."""
    choices = dict.fromkeys((settings.device, settings.precision, settings.threads) for settings in all_settings)
    print_notes(
        _query_device(device_name, partial(format_device_message, precision=precision, thread_count=threads))
        for device_name, precision, threads in choices
    )


def _apply_default_precision(plan: list[RunConfig], remote_precision: str | None) -> list[RunConfig]:
    device_names = {run_config.settings.device for run_config in plan}
    precisions = {name: remote_precision or _query_device(name, get_default_precision) for name in device_names}
    return [run_config.apply_default("precision", precisions[run_config.settings.device]) for run_config in plan]


def _query_device(device_name: str | None, query: Callable[[torch.device], str]) -> str:
    """Returns `query(device)`. It runs in a child process unless `device_name` is "cpu"."""
    if device_name == "cpu":
        return query(torch.device("cpu"))
    return call_in_child(lambda: query(choose_device(device_name)))


def _summarize_runs(plan: list[RunConfig], preparer: RunPreparer) -> list[dict[str, Any]]:
    """Returns the fields of each run's ValidatedRun. All runs in `plan` must have the same user code, if any."""
    install_code(plan[0].get_code_by_reference().values())
    return [_summarize_run(preparer(run_config)) for run_config in plan]


def _summarize_run(run: PreparedRun) -> dict[str, Any]:
    return {
        "run_id": run.run_id,
        "record": make_record(run, RunResult()),
        "compatibility_error": run.compatibility_error,
        "required_memory_bytes": run.required_memory_bytes,
        "estimated_cost": run.estimated_cost,
        "notes": run.notes,
    }
