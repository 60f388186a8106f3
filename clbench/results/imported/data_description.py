"""Describes the data, tasks and model of a run, so that reports can decide which runs are comparable."""

import re
from collections.abc import Collection

from clbench.results.runs import SETUP_COLUMNS, Run, format_setting_value
from clbench.settings import DATA_SETTINGS, Settings, flatten

DATA_FIELDS = (*SETUP_COLUMNS, "objective", "split", "data_fingerprint", "weights_fingerprint")
#: These may also reflect the data. They are ignored for a table row that has a data fingerprint.
_AMBIGUOUS_FIELDS = ("version", "skipped_images", "dropped_rows")
#: The keys of a description that are derived from the accuracy matrix.
TASK_COUNT = "task count"
TASK_NAMES = "tasks"
TASK_SIZES = "evaluated rows"
_TRAINING_SETTINGS = frozenset(flatten(Settings())) - set(DATA_SETTINGS)


def describe_run_data(run: Run, methods: Collection[str]) -> dict[str, str]:
    """Returns the fields and settings that describe the data of `run`. `methods` are the installed method names.

    Every column is assumed to describe the data, unless it is a known training setting or plugin option.
    """
    option_prefixes = {*methods, *run["method"].lower().split("+"), "task_lr"}
    description = {name: format_setting_value(run[name]) for name in DATA_FIELDS if run[name]}
    if run.record or not run["data_fingerprint"]:
        description |= {name: format_setting_value(run[name]) for name in _AMBIGUOUS_FIELDS if run[name]}
    for key, value in run.settings.items():
        prefix, dot, _ = key.lower().partition(".")
        is_option = bool(dot) and prefix in option_prefixes
        if key not in _TRAINING_SETTINGS and not is_option:
            description[key] = format_setting_value(value).casefold()

    tasks_setting = description.pop("tasks", "none")
    if tasks_setting.isdigit():
        description[TASK_COUNT] = tasks_setting
    elif tasks_setting != "none":
        description[TASK_NAMES] = _normalize_name_list(tasks_setting)
    if run.cells:
        description |= _describe_matrix(run)
    return description


def _describe_matrix(run: Run) -> dict[str, str]:
    description = {TASK_COUNT: str(run.learned_task_count)}
    if any(cell.task_name for cell in run.cells):
        description[TASK_NAMES] = _normalize_name_list(",".join(run.task_names).casefold())
    sizes = {cell.task: cell.n for cell in run.cells if cell.n is not None}
    if sizes:
        description[TASK_SIZES] = ",".join(str(sizes[task]) for task in sorted(sizes))
    return description


def _normalize_name_list(names: str) -> str:
    return ",".join(re.split(r"[\s,;|]+", names.strip()))
