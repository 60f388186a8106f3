"""The commands as Python functions. Heavy libraries are imported lazily, so that the other commands start quickly."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clbench import paper
from clbench.execution.client import run_in_server
from clbench.utils import registry
from clbench.utils.console import stderr_console

if TYPE_CHECKING:
    from pandas import DataFrame

    from clbench.planning.plan import RunConfig
    from clbench.planning.request import Request
    from clbench.reports.report import Report
    from clbench.results.runs import Run

DEMO_OUTPUT_DIRECTORY = "runs/demo"
MAX_DEMO_JOBS = 4
DEFAULT_TRIALS = 9
PathOrPaths = str | Path | Iterable[str | Path]

# Avalanche imports a QP solver that only its GEM plugin uses.
warnings.filterwarnings("ignore", "no QP solver found")


@run_in_server
def run(
    *,
    benchmark: PathOrPaths | None = None,
    backbone: PathOrPaths | None = None,
    method: str | Iterable[str | Mapping[str, Any]] | None = None,
    out: str | Path | None = None,
    seeds: int | Iterable[int] | None = None,
    protocol: str | None = None,
    data: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    config: str | Path | None = None,
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> "DataFrame":
    """Runs every combination of benchmark, backbone, method, seed and grid point that `out` lacks.

    Returns their rows of `runs.csv`. Raises UserError before training if an argument is invalid, and RunError after
    the last run if any failed. With `dry_run`, it loads no data, and only writes and returns `plan.csv`.
    """
    arguments = dict(locals())
    del arguments["dry_run"]
    from clbench.planning.plan import make_plan
    from clbench.planning.plan_table import deduplicate_runs
    from clbench.planning.request import make_request

    request = make_request(arguments)
    if dry_run:
        return _write_plan([(config.id_prefix, config) for config in deduplicate_runs(make_plan(request))], request.out)
    return _execute_request(request)


@run_in_server
def tune(*, trials: int = DEFAULT_TRIALS, metric: str = "faa", **arguments: Any) -> "DataFrame":
    """Runs `trials` trials per method on validation data, runs the best by `metric` on test data, and reports.

    The other arguments are those of `run`; `grid` overrides the search ranges. Returns the test runs' rows of
    `runs.csv`, which are empty while trials are queued on Slurm.
    """
    from clbench.execution.tuning import tune_hyperparameters
    from clbench.planning.request import make_request
    from clbench.results.run_tables import build_runs_table

    tuning_result = tune_hyperparameters(make_request(arguments), trials, metric)
    if tuning_result is None:
        return build_runs_table([])
    return _execute_request(tuning_result.best_request, report_options={"summary_notes": tuning_result.summary_notes})


@run_in_server
def demo(out: str | Path = DEMO_OUTPUT_DIRECTORY) -> "DataFrame":
    """Runs the paper's 14 methods on synthetic scenes, with no download, and writes a report. Returns `runs.csv`."""
    from clbench.planning.request import make_request
    from clbench.utils.devices import choose_device
    from clbench.utils.processes import call_in_child
    from clbench.utils.resource_limits import get_available_core_count

    jobs = 1
    if call_in_child(lambda: choose_device(None)).type == "cpu":
        jobs = min(MAX_DEMO_JOBS, get_available_core_count())
    arguments = {"benchmark": "scenes", "backbone": "tiny", "method": paper.METHODS, "out": out, "jobs": jobs}
    return _execute_request(make_request(arguments), report_options={"reproduced_tables": ("table1",)})


@run_in_server
def reproduce(target: str, *, dry_run: bool = False, **arguments: Any) -> "DataFrame":
    """Plans, runs and reports a published table or ablation. The other arguments are those of `run`.

    Returns the planned runs' rows of `runs.csv`, or from a dry run those of `plan.csv`.
    """
    from clbench.execution.runner import Sweep
    from clbench.planning.reproduction import TARGETS, plan_reproduction
    from clbench.reports.tables.rendering import print_table
    from clbench.results.run_tables import build_runs_table

    request, plan = plan_reproduction(target, arguments)
    if dry_run:
        return _write_plan([(config.id_prefix, config) for config in plan], request.out)
    sweep = Sweep(plan, request)
    _write_plan([(run.run_id, run.run_config) for run in sweep.runs], request.out)
    results = sweep.execute()

    spec = TARGETS[target]
    report = _write_directory_report(
        request.out, results, by=[spec.sweep_key] if spec.sweep_key else [], reproduced_tables=spec.tables
    )
    published_tables = [report.paper_tables[name] for name in spec.tables if name in report.paper_tables]
    for table in [*published_tables, *report.sweep_tables]:
        print_table(table)
    sweep.raise_if_failed()
    return build_runs_table(results)


def report(
    inputs: PathOrPaths,
    *,
    out: str | Path,
    baseline: str | None = None,
    ours: str | None = None,
    by: str | Iterable[str] | None = None,
    metrics: str | Iterable[str] | None = None,
) -> "DataFrame":
    """Compares the runs in directories and CSV files, and writes tables, figures and `report.html`.

    Returns `summary.csv`: each method's means and intervals.
    """
    from clbench.planning.request import to_list
    from clbench.reports.report import write_report
    from clbench.reports.tables.rendering import print_table
    from clbench.results import run_state
    from clbench.results.deduplication import deduplicate_runs
    from clbench.results.discovery import collect_runs
    from clbench.results.output_directory import prepare_output_directory, read_finished_runs, write_tables

    runs = collect_runs(map(Path, to_list(inputs)))
    output_directory = Path(out)
    prepare_output_directory(output_directory)
    with run_state.make_named_lock(output_directory, "report"):
        written_report = write_report(runs, output_directory, baseline, ours, to_list(by or []), to_list(metrics or []))
        with run_state.make_named_lock(output_directory, "tables"):
            finished_runs = [run for run in runs if run.is_finished]
            write_tables(deduplicate_runs(finished_runs + read_finished_runs(output_directory)), output_directory)

    tables = list(written_report.group_tables)
    if ours:
        tables.append(written_report.paper_tables["table1"])
    for table in [*tables, *written_report.sweep_tables]:
        print_table(table)
    return written_report.summary


def inspect(
    run_directory: str | Path, *, out: str | Path, data: str | Path | None = None, trust_code: bool = False
) -> "DataFrame":
    """Writes the examples that a run forgot, as `forgotten.csv` and `inspect.html`. Returns the CSV file's rows."""
    from clbench.tools.inspection import inspect_run

    return inspect_run(Path(run_directory), Path(out), _to_optional_path(data), trust_code)


def speed(*, out: str | Path, **options: Any) -> "DataFrame":
    """Measures training steps on synthetic batches. The options are the command's. Returns `speed.csv`."""
    from clbench.planning.request import validate_arguments
    from clbench.tools.speed.options import SpeedOptions
    from clbench.tools.speed.output import run_speed_command

    return run_speed_command(validate_arguments(SpeedOptions, options, "speed"), Path(out))


def doctor(device: str | None = None) -> dict[str, Any]:
    """Checks this machine with a few steps of every method. Returns what `clbench doctor --json` prints."""
    from clbench.tools.doctor import diagnose

    return diagnose(device)


def streams(benchmark: str | Path, backbone: str | Path, **arguments: Any) -> tuple[Any, Any]:
    """Returns an Avalanche benchmark with a train and a test stream, and the model that takes its batches.

    The other arguments are `run`'s `data`, `protocol` and `set`.
    """
    from clbench.planning.plan import make_plan
    from clbench.planning.preparation import prepare_runs
    from clbench.planning.request import make_request
    from clbench.training.streams import make_scenario

    request = make_request(arguments | {"benchmark": benchmark, "backbone": backbone, "method": "lora", "out": ""})
    (run,) = prepare_runs(make_plan(request), request.data)
    return make_scenario(run.tasks, run.objective.collator), run.pretrained


def status(output_directory: str | Path) -> "DataFrame":
    """Returns a row for each run in an output directory, with its `state`, such as done, running or failed."""
    from clbench.reports.tables.status import get_status

    return get_status(Path(output_directory))


def export(
    run_directory: str | Path,
    *,
    out: str | Path,
    task: str | None = None,
    trust_code: bool = False,
    after_task: int | None = None,
) -> Path:
    """Writes a run's final model in the formats of transformers and peft, and returns the directory `out`.

    `task` selects the model if the run has one per task. `trust_code` allows executing the user code that the run
    references or stores. `after_task` selects the model after that many tasks, and requires `keep_weights=all`.
    """
    from clbench.tools.export.export import export

    return export(Path(run_directory), Path(out), task, trust_code=trust_code, after_task=after_task)


def load_run(
    run_directory: str | Path, task: str | None = None, *, trust_code: bool = False, after_task: int | None = None
) -> Any:
    """Returns a run's final model, whose `score(image, captions)` gives a DataFrame. See `export` for the options."""
    from clbench.tools.export.restoring import restore_run

    return restore_run(Path(run_directory), task, trust_code, after_task).build_predictor()


def fetch_data(
    data: str | Path,
    benchmark: PathOrPaths | None = None,
    backbone: PathOrPaths | None = None,
    visual_genome: PathOrPaths | None = None,
    mirror: str | None = None,
) -> "DataFrame":
    """Downloads the missing files of benchmarks and backbones, by default the paper's. Returns a row per item."""
    from clbench.tools.fetch import fetch

    local_paths = [Path(text) for text in _to_string_list(visual_genome)]
    return fetch(Path(data), _to_string_list(benchmark), _to_string_list(backbone), local_paths, mirror)


def check_data(
    data: str | Path | None = None,
    benchmark: PathOrPaths | None = None,
    backbone: PathOrPaths | None = None,
    wild: str | Path | None = None,
) -> dict[str, Any]:
    """Audits benchmarks, or else every task file in `data`, and tries to load any backbones.

    `wild` is the user's wild table or image directory. Returns what `data check --json` prints.
    """
    from clbench.tools.audit import audit_data, find_backbone_errors

    audit = audit_data(_to_optional_path(data), _to_string_list(benchmark), _to_optional_path(wild))
    return audit | {"backbones": find_backbone_errors(_to_string_list(backbone))}


def metrics(matrix_file: str | Path, all: bool = False, rows: str | None = None) -> "DataFrame":
    """Returns FAA, CAA and FFM of an accuracy matrix, or with `all` every metric that the matrix gives.

    `rows` is "after-task" if each row holds the accuracies after learning one task, or "task" if each row holds the
    accuracies on one task. It is required unless the labels state it or the matrix is lower-triangular.
    """
    from clbench.results.imported.matrices import compute_file_metrics

    return compute_file_metrics(Path(matrix_file), include_all_metrics=all, rows=rows)


def list_plugins() -> "DataFrame":
    """Returns a row for each installed method, backbone and benchmark."""
    import pandas as pd

    rows = []
    for kind in registry.PLUGIN_KINDS:
        for name, plugin in registry.find_installed_plugins(kind).items():
            combines = "+".join(plugin.combined_methods)
            rows.append({"kind": kind, "name": name, "combines": combines, "description": plugin.description})
    return pd.DataFrame(rows)


def _to_string_list(value: PathOrPaths | None) -> list[str]:
    from clbench.planning.request import to_list

    return [str(item) for item in to_list(value or [])]


def _to_optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _write_plan(plan: list[tuple[str, "RunConfig"]], output_directory: Path) -> "DataFrame":
    """Writes and returns `plan.csv`. `plan` holds (run id, run config) pairs."""
    from clbench.planning.plan_table import build_plan_table
    from clbench.results.output_directory import prepare_output_directory
    from clbench.utils.spreadsheets import write_csv

    table = build_plan_table(plan)
    prepare_output_directory(output_directory)
    write_csv(table, output_directory / "plan.csv")
    stderr_console.print(f"The plan has {len(table)} runs: {output_directory / 'plan.csv'}", soft_wrap=True)
    return table


def _execute_request(request: "Request", report_options: Mapping[str, Any] | None = None) -> "DataFrame":
    """Executes the request's runs, and then writes a report unless `report_options` is None."""
    from clbench.execution.runner import Sweep
    from clbench.planning.plan import make_plan
    from clbench.reports.tables.rendering import print_table
    from clbench.reports.tables.run_results import build_results_table
    from clbench.results.run_tables import build_runs_table

    sweep = Sweep(make_plan(request), request)
    sweep.raise_if_incompatible()
    results = sweep.execute()
    if any(result.is_finished for result in results):
        print_table(build_results_table(results))
        stderr_console.print(f"Results: {request.out / 'runs.csv'}", soft_wrap=True)
    if report_options is not None:
        _write_directory_report(request.out, results, **report_options)
    sweep.raise_if_failed()
    return build_runs_table(results)


def _write_directory_report(output_directory: Path, results: list["Run"], **options: Any) -> "Report":
    """Writes a report on all runs in `output_directory`, in which the unfinished `results` appear as missing."""
    from clbench.reports.report import write_report
    from clbench.results import run_state
    from clbench.results.output_directory import read_finished_runs

    unfinished_runs = [result for result in results if not result.is_finished]
    with run_state.make_named_lock(output_directory, "report"):  # concurrent commands may finish simultaneously
        return write_report(read_finished_runs(output_directory) + unfinished_runs, output_directory, **options)
