"""Builds the tables `runs.csv` and `accuracy.csv`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import pandas as pd

from clbench.results.runs import (
    CELL_COLUMNS,
    RUN_COLUMNS,
    RUN_ID_COLUMNS,
    SETTING_COLUMNS,
    Run,
    get_changed_keys,
    get_measurement_columns,
)
from clbench.utils.grouping import group_by
from clbench.utils.unique_names import make_unique_names


def build_runs_table(runs: Sequence[Run]) -> pd.DataFrame:
    columns = _add_setting_columns([*RUN_COLUMNS, *get_measurement_columns(runs)], runs)
    table = pd.DataFrame([_flatten_run(run) for run in disambiguate_run_names(runs)], columns=columns)
    for column in ("dropped_rows", "numerics"):
        if table[column].isna().any():
            table[column] = table[column].astype("Int64")  # a NaN would convert the column to float
    return table


def build_accuracy_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Returns `accuracy.csv`, with enough columns to distinguish the runs without `runs.csv`."""
    columns = [*RUN_ID_COLUMNS, *CELL_COLUMNS, "label", "protocol", "eval_split", "data_fingerprint"]
    if any(run.has_growing_label_space for run in runs):
        columns.append("final_space_accuracy")
    columns += sorted({name for run in runs for cell in run.cells for name in cell.model_extra or ()})
    if len({run["numerics"] for run in runs} - {None}) > 1:
        columns.append("numerics")
    groups = group_by(runs, lambda run: (run["method"], run["backbone"], run["data_fingerprint"]))
    for column in ("wild_fingerprint", "weights_fingerprint", "method_fingerprint"):
        if any(len({run[column] for run in group}) > 1 for group in groups):
            columns.append(column)
    if any(run.learned_task_count < len(run.task_names) for run in runs):
        columns.append("learned_tasks")  # otherwise a run with held-out tasks would look unfinished
    columns = _add_setting_columns(columns, runs)

    rows = []
    for run in disambiguate_run_names(runs):
        values = _flatten_run(run) | {"learned_tasks": run.learned_task_count}
        run_values = {column: values[column] for column in columns if column in values}
        rows += [run_values | dict(cell) for cell in run.cells]
    return pd.DataFrame(rows, columns=columns)


def disambiguate_run_names(runs: Sequence[Run]) -> list[Run]:
    """Returns `runs` with parent directories prepended to benchmark, backbone and method names that collide."""
    overrides: dict[Run, dict[str, str]] = defaultdict(dict)
    records = {run: run.record for run in runs if run.record}
    for kind, prefix in (("benchmark", "data"), ("backbone", "weights"), ("method", "method")):
        for same_name_runs in group_by(records, itemgetter(kind)):
            paths = {run: getattr(records[run].references, kind) for run in same_name_runs}
            canonical_paths = _map_to_canonical_paths([(paths[run], run[f"{prefix}_fingerprint"]) for run in paths])
            if len(set(canonical_paths.values())) == 1:
                continue
            names = make_unique_names(same_name_runs[0][kind], set(canonical_paths.values()))
            for run in same_name_runs:
                if kind != "method":
                    overrides[run][kind] = names[canonical_paths[paths[run]]]
                elif run["label"] == run["method"]:  # --baseline matches `method`, so only `label` changes
                    overrides[run]["label"] = names[canonical_paths[paths[run]]]
    return [replace(run, fields=run.fields | overrides[run]) if run in overrides else run for run in runs]


def _map_to_canonical_paths(paths_and_fingerprints: list[tuple[str, str]]) -> dict[str, str]:
    """Maps each path to the first path that shares a fingerprint with it, which identifies copied or moved files."""
    fingerprints: dict[str, set[str]] = defaultdict(set)
    for path, fingerprint in sorted(paths_and_fingerprints):
        fingerprints[path].add(fingerprint)
    canonical_paths: dict[str, str] = {}
    for path, path_fingerprints in fingerprints.items():
        matches = (canonical_paths[other] for other in canonical_paths if path_fingerprints & fingerprints[other])
        canonical_paths[path] = next(matches, path)
    return canonical_paths


def _flatten_run(run: Run) -> dict[str, Any]:
    settings = {SETTING_COLUMNS.get(key, key): value for key, value in run.settings.items()}
    return settings | run.fields


def _add_setting_columns(columns: Sequence[str], runs: Sequence[Run]) -> list[str]:
    """Adds a column for each setting that any run changed, and for the source of imported runs."""
    all_columns = list(columns)
    if any(run["source"] for run in runs):
        all_columns.append("source")
    all_columns += [SETTING_COLUMNS.get(key, key) for key in get_changed_keys(runs)]
    return list(dict.fromkeys(all_columns))
