"""Projects the duration of the ZAF paper's runs from the step times measured on this device."""

import math
from collections.abc import Mapping

import pandas as pd

from clbench import paper
from clbench.planning.method import Method, parse_method
from clbench.reports.papers.published_values import RELEASED_WILD_ROW_COUNT, get_published_value
from clbench.settings import Settings
from clbench.tools.speed.options import EVAL_METHOD
from clbench.training.plugins import get_plugin_name

#: The triplet count of each task over all splits, in training order.
_VG_COUNTS = {
    "state": 941,
    "action": 1892,
    "size": 2695,
    "spatial": 30650,
    "material": 2470,
    "relation-action": 12733,
    "color": 11569,
}
#: The count of "color" is an estimate: 10 times the number of its rows in the released wild set.
_VAW_COUNTS = {"state": 4939, "action": 3039, "size": 15321, "material": 11835, "color": 63540}
TRIPLET_COUNTS = {
    "vg-vaw-7": [triplet_count + _VAW_COUNTS.get(task, 0) for task, triplet_count in _VG_COUNTS.items()],
    "vg-7": list(_VG_COUNTS.values()),
    "vaw-5": list(_VAW_COUNTS.values()),
}
TRAIN_FRACTION = 0.8
TEST_FRACTION = 0.1
SECONDS_PER_HOUR = 3600
PROJECTION_COLUMNS = ("benchmark", "method", "projected_hours", "projected_eval_hours", "published_hours")


def project_hours(speeds: pd.DataFrame) -> pd.DataFrame:
    """Converts `speed.csv` to `projection.csv`: the hours per benchmark and method under protocol `paper`."""
    timings = speeds[speeds.implementation == "clbench"]
    seconds = dict(zip(timings.method, timings.seconds_per_triplet, strict=True))
    methods = [parse_method(name) for name in paper.METHODS if name in seconds]
    rows = []
    for method in methods:
        for benchmark, task_sizes in TRIPLET_COUNTS.items():
            train_seconds = 0.0
            for task, triplet_count in enumerate(task_sizes, start=1):
                seconds_per_triplet = _estimate_seconds_per_triplet(method, task, seconds, timings.task.max())
                train_count = _count_triplets_per_epoch(method, task, triplet_count)
                train_seconds += Settings.epochs * train_count * seconds_per_triplet
            eval_count = len(task_sizes) + 1 if method.learner_class.is_sequential else 2
            eval_seconds = eval_count * TEST_FRACTION * sum(task_sizes) * seconds.get(EVAL_METHOD, math.nan)
            published_hours = get_published_value("table2", paper.MAIN_BACKBONE, benchmark, method.name, "hours")
            train_hours, eval_hours = train_seconds / SECONDS_PER_HOUR, eval_seconds / SECONDS_PER_HOUR
            rows.append((benchmark, method.name, train_hours, eval_hours, published_hours))
    return pd.DataFrame(rows, columns=PROJECTION_COLUMNS)


def compute_total_hours(projection: pd.DataFrame) -> float | None:
    """Returns the hours of all 102 runs with their evaluation, or None unless every method was measured."""
    has_every_method = set(paper.METHODS).issubset(projection.method)
    if not has_every_method or projection.projected_eval_hours.isna().any():
        return None
    total = 0.0
    for row in projection.itertuples():
        runs_on_every_backbone = row.method in (*paper.TABLE1, *paper.ZERO_SHOT)
        run_count = len(paper.BACKBONES) if runs_on_every_backbone else 1
        total += run_count * (row.projected_hours + row.projected_eval_hours)
    return total


def _estimate_seconds_per_triplet(method: Method, task: int, seconds: Mapping[str, float], measured_task: int) -> float:
    """Extrapolates from `measured_task` to `task`. Task 1 has no teacher, and pseudo-replay adds one per task."""
    teacher_kinds = {info.needs_earlier for info in method.infos} - {"none"}
    measured_seconds = seconds[method.name]
    # Fall back to the time of `lora` if the learner was not measured on its own.
    base_seconds = seconds.get(get_plugin_name(method.learner_class), seconds.get("lora", math.nan))
    if "all" in teacher_kinds:
        seconds_per_teacher = (measured_seconds - base_seconds) / (measured_task - 1)
        return base_seconds + (task - 1) * seconds_per_teacher
    if teacher_kinds and task == 1:
        return base_seconds
    return measured_seconds


def _count_triplets_per_epoch(method: Method, task: int, triplet_count: int) -> float:
    train_count = TRAIN_FRACTION * triplet_count
    _, plugins = method.build_plugins(method.get_protocol_options("paper"))
    if task > 1 and any(getattr(plugin, "ends_epoch", False) for plugin in plugins):
        return min(train_count, RELEASED_WILD_ROW_COUNT)
    return train_count
