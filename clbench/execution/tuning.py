"""Runs the trials of `clbench tune` on validation data, and selects each method's hyperparameters."""

import json
import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pandas as pd
import tomlkit

from clbench.errors import RunError, UserError, make_unknown_name_error
from clbench.execution.runner import Sweep
from clbench.planning.hyperparameter_search import HyperparameterSearch, plan_searches
from clbench.planning.plan import make_plan
from clbench.planning.plan_table import format_cell
from clbench.planning.request import Request
from clbench.results.metrics import METRIC_INFO
from clbench.results.output_directory import (
    AUXILIARY_TABLE_COLUMNS,
    TRIALS_DIRECTORY,
    TUNING_FILE,
    list_run_directories,
    prepare_output_directory,
)
from clbench.results.runs import Run
from clbench.utils.console import stderr_console, stdout_console
from clbench.utils.files import write_atomically
from clbench.utils.paths import exists
from clbench.utils.spreadsheets import read_raw_rows, write_csv

BEST_CONFIG_HEADER = "# clbench tune chose these settings on validation data. `clbench run --config` takes this file.\n"


@dataclass(frozen=True)
class TuningResult:
    #: The request that runs each method's best trial on the test split.
    best_request: Request
    #: Sentences for the report, which state the trial budget and each best trial.
    summary_notes: list[str]


def tune_hyperparameters(request: Request, trial_count: int, metric: str) -> TuningResult | None:
    """Runs the trials, and writes `tuning.csv` and `best.toml`. Returns None while trials are queued on Slurm."""
    if metric not in METRIC_INFO:
        raise make_unknown_name_error("metric", metric, METRIC_INFO)
    if trial_count < 1:
        raise UserError(f"--trials must be at least 1, got {trial_count}.")
    searches = plan_searches(request, trial_count)
    budget = max(len(search.points) for search in searches)
    if budget < trial_count:
        stderr_console.print(f"Using {budget} trials per method, the size of the smallest space.", soft_wrap=True)
    _validate_best_config(request)

    results = _run_trials(request, searches, metric)
    if results is None:
        return None
    rows = []
    best_variants = []
    summary_notes = [_describe_budget(searches, budget, request.seeds[0])]
    for search, runs in zip(searches, results, strict=True):
        best_index = _find_best_trial(search, runs, metric)
        for index, run in enumerate(runs):
            rows.append(_build_trial_row(search, index, run, metric, is_chosen=index == best_index))
        best_variants.append(search.make_variant(search.points[best_index]))
        summary_notes.append(_describe_best_trial(search, best_index, runs[best_index], metric))
    stdout_console.print("\n".join(summary_notes), soft_wrap=True)

    table = pd.DataFrame(rows)
    last_columns = ["chosen", "at_edge", "run"]
    write_csv(table[[*table.columns.drop(last_columns), *last_columns]], request.out / TUNING_FILE)
    best_request = replace(request, method=best_variants, grid={})
    write_atomically(request.out / "best.toml", _format_config(best_request).encode())
    return TuningResult(best_request, summary_notes)


def _describe_budget(searches: list[HyperparameterSearch], budget: int, seed: int) -> str:
    description = f"Each method had {budget} trials on validation data, with seed {seed}"
    exceptions = [f"{search.label} ({len(search.points)})" for search in searches if len(search.points) < budget]
    if exceptions:
        description += f", except those with fewer combinations of settings: {', '.join(exceptions)}"
    return f"{description}."


def _validate_best_config(request: Request) -> None:
    path = request.out / "best.toml"
    if exists(path) and not path.read_bytes().startswith(BEST_CONFIG_HEADER.encode()):
        raise UserError(f"{path} was not written by tune, and would be overwritten. Move it, or choose another --out.")


def _run_trials(request: Request, searches: list[HyperparameterSearch], metric: str) -> list[list[Run]] | None:
    """Returns each search's runs in the order of its points, or None if some are still queued on Slurm."""
    trial_request = replace(
        request,
        method=[search.make_variant(point) for search in searches for point in search.points],
        seeds=request.seeds[:1],
        set=request.set | {"eval_split": "validation"},
        grid={},
        out=request.out / TRIALS_DIRECTORY,
    )
    sweep = Sweep(make_plan(trial_request), trial_request)
    sweep.raise_if_incompatible()
    if len(sweep.runs) < len(trial_request.method):
        raise UserError("Two trials are identical: their values are paths to files of equal content. Remove one value.")
    prepare_output_directory(request.out)
    offsets = accumulate((len(search.points) for search in searches), initial=0)
    slices = [slice(start, stop) for start, stop in pairwise(offsets)]
    trial_ids = [[run.run_id for run in sweep.runs[method_slice]] for method_slice in slices]
    previously_failed_ids = _read_failed_trials(request.out, trial_ids, metric)

    runs = sweep.execute()
    if any(not run.is_finished and run["run"] not in sweep.failures for run in runs):
        return None
    # A trial that failed before the first selection cannot be selected later, as the test scores may have been seen.
    runs = [_drop_scores(run) if run["run"] in previously_failed_ids else run for run in runs]
    return [runs[method_slice] for method_slice in slices]


def _read_failed_trials(output_directory: Path, trial_ids: list[list[str]], metric: str) -> set[str]:
    """Returns the ids of the trials that had failed when an earlier search in `output_directory` chose its best ones.

    `trial_ids` has one list per method. Raises UserError unless it repeats that search or only adds methods to it:
    with two searches in one directory, their best trials could be compared on test scores.
    """
    hint = f"Choose another --out. To reuse the finished trials, copy {output_directory / TRIALS_DIRECTORY} into it."
    if not exists(output_directory / TUNING_FILE):
        if list_run_directories(output_directory):
            raise UserError(f"{output_directory} contains untuned runs, which the report would include. {hint}")
        return set()

    rows = list(read_raw_rows(output_directory / TUNING_FILE, [AUXILIARY_TABLE_COLUMNS[TUNING_FILE]]).values())
    if any(metric not in row for row in rows):
        raise UserError(f"The search in {output_directory} used a different metric, not {metric}. {hint}")
    previous_ids_by_method: dict[str, list[str]] = {}
    for row in rows:
        previous_ids_by_method.setdefault(row["method"], []).append(row["run"])
    for method, previous_ids in previous_ids_by_method.items():
        if previous_ids not in trial_ids:
            raise UserError(
                f"{output_directory} holds a search of {method} with {len(previous_ids)} trials, but this command "
                f"differs in its methods, trials, settings, code or first seed. {hint}"
            )
    return {row["run"] for row in rows if not row[metric]}


def _drop_scores(run: Run) -> Run:
    return Run({key: run[key] for key in ("run", "eval_split")}, run.settings)


def _find_best_trial(search: HyperparameterSearch, runs: list[Run], metric: str) -> int:
    """Returns the index of the best trial. The earliest trial, and thus the defaults, wins a tie."""
    if not any(run.is_finished for run in runs):
        raise RunError(f"Every trial of {search.label} failed. See {TRIALS_DIRECTORY}/failures.csv in --out.")
    scored_indices = [index for index, run in enumerate(runs) if not math.isnan(run.get_number(metric))]
    if not scored_indices:
        raise UserError(f"The runs of {search.label} have no {metric}. Choose another --metric; the trials are kept.")
    sign = 1 if METRIC_INFO[metric].higher_is_better else -1
    return max(scored_indices, key=lambda index: sign * runs[index].get_number(metric))


def _build_trial_row(
    search: HyperparameterSearch, index: int, run: Run, metric: str, is_chosen: bool
) -> dict[str, Any]:
    point = search.points[index]
    return {
        "method": search.label,
        "trial": index + 1,
        "eval_split": run["eval_split"],
        metric: run.get_number(metric),
        **{key: format_cell(value) for key, value in point.items()},
        "chosen": "true" if is_chosen else "false",
        "at_edge": "|".join(search.find_boundary_keys(point)) if is_chosen else "",
        "run": run["run"],
    }


def _describe_best_trial(search: HyperparameterSearch, best_index: int, run: Run, metric: str) -> str:
    point = search.points[best_index]
    settings = " ".join(f"{key}={format_cell(value)}" for key, value in point.items()) or "its fixed settings"
    line = f"The best trial of {search.label} has {settings}"
    line += f", and a validation {METRIC_INFO[metric].title} of {run.get_number(metric):.2f}."
    boundary_keys = search.find_boundary_keys(point)
    if boundary_keys:
        line += f" That is at the boundary of the search range of {' and '.join(boundary_keys)}; consider widening it."
    return line


def _format_config(request: Request) -> str:
    """Returns the TOML config file that is equivalent to `request`."""
    config: dict[str, Any] = {name: getattr(request, name) for name in ("benchmark", "backbone", "protocol", "seeds")}
    if request.data is not None:
        config["data"] = request.data
    config["set"] = request.set
    config["method"] = []
    for variant in request.method:
        label = {"label": variant.label} if variant.label else {}
        config["method"].append({"name": variant.name, **label, "set": variant.set})
    return BEST_CONFIG_HEADER + tomlkit.dumps(_replace_nulls(json.loads(json.dumps(config, default=str))))


def _replace_nulls(value: Any) -> Any:
    """Recursively replaces None, which TOML cannot represent, with "none"."""
    if isinstance(value, dict):
        return {key: _replace_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_nulls(item) for item in value]
    return "none" if value is None else value
