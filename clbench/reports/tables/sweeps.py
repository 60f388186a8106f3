"""The results as a function of one swept setting, for `--by`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from clbench.errors import make_unknown_name_error
from clbench.reports.analysis.metric_selection import filter_measured_metrics, get_metric_title
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.tables.cells import build_mean_cell, build_seed_group_notes
from clbench.reports.tables.summaries import SummaryRows, build_estimates_table
from clbench.reports.tables.table import Table
from clbench.results.runs import SETUP_COLUMNS, format_assignments, format_setting_value
from clbench.settings import DATA_SETTINGS
from clbench.utils.grouping import group_by

#: The settings that may change the data or weights fingerprint. Sweeping any other keeps both constant on a curve.
FINGERPRINT_SETTINGS = (*DATA_SETTINGS, "eval_split", "epochs", "image_size")


@dataclass(frozen=True)
class SweepPoint:
    seed_group: SeedGroup
    #: The curve's name. Seed groups on one curve differ only in the swept setting.
    curve: str
    value: Any

    @property
    def labels(self) -> list[str]:
        marks = self.seed_group.title.removeprefix(self.seed_group.name)
        return [self.curve + marks, format_setting_value(self.value)]


def collect_sweep_points(seed_groups: Sequence[SeedGroup], key: str) -> list[SweepPoint]:
    """Returns one point per seed group that has the setting `key`, sorted by curve and value."""
    swept = [seed_group for seed_group in seed_groups if key in seed_group.all_runs[0].settings]
    if not swept:
        available = {name for seed_group in seed_groups for name in seed_group.all_runs[0].settings}
        raise make_unknown_name_error("setting for --by", key, available)
    conditions = {seed_group: _get_curve_conditions(seed_group, key) for seed_group in swept}
    _disambiguate_curves(conditions, key)
    common_conditions = set.intersection(*(set(values) for values in conditions.values()))

    points = []
    for seed_group in swept:
        differing = [condition for condition in conditions[seed_group] if condition not in common_conditions]
        run = seed_group.all_runs[0]
        value = run.settings[key]
        if key == "tasks" and run.cells:
            value = ",".join(run.task_names)
        points.append(SweepPoint(seed_group, ", ".join([seed_group["method"], *differing]), value))
    # Numbers sort before strings such as "none", which they cannot be compared with.
    return sorted(points, key=lambda point: (point.curve, isinstance(point.value, str), point.value))


def build_sweep_dataframe(points: Sequence[SweepPoint], key: str, summary_rows: SummaryRows) -> pd.DataFrame:
    """Returns `by_KEY.csv`: each point's curve and value, and its row of `summary.csv`."""
    rows = [{"curve": point.curve, key: point.value} | summary_rows[point.seed_group] for point in points]
    return pd.DataFrame(rows, dtype=object)


def build_sweep_table(
    points: Sequence[SweepPoint], key: str, summary_rows: SummaryRows, metrics: Sequence[str]
) -> Table:
    """Returns each point's means and intervals, for the HTML page and the terminal."""
    metrics = filter_measured_metrics([point.seed_group for point in points], metrics)
    rows = [(point.labels, point.seed_group) for point in points]
    table = build_estimates_table(f"By {key}", ["method", key], rows, summary_rows, metrics)
    if any(point.seed_group["eval_split"] != "validation" for point in points):
        table.notes.append("To select a value, sweep with eval_split=validation. Selecting on test scores biases them.")
    return table


def build_sweep_means_table(points: Sequence[SweepPoint], key: str, metrics: Sequence[str]) -> Table:
    """Returns each point's means without intervals, for a paper."""
    seed_groups = [point.seed_group for point in points]
    metrics = filter_measured_metrics(seed_groups, metrics)
    columns = [("", get_metric_title(metric)) for metric in metrics]
    table = Table(f"By {key}", ["method", key], columns, has_row_blocks=True)
    previous_curve = None
    for point in points:
        cells = [build_mean_cell(point.seed_group, metric) for metric in metrics]
        table.add_row(point.labels, cells, rule_above=point.curve != previous_curve)
        previous_curve = point.curve
    table.notes = build_seed_group_notes(seed_groups, conditions=[])
    return table


def _get_curve_conditions(seed_group: SeedGroup, key: str) -> list[str]:
    """Returns everything except `key` that can distinguish two curves of the same method."""
    conditions = [seed_group[name] for name in SETUP_COLUMNS if name != key]
    if key not in FINGERPRINT_SETTINGS:
        for kind in ("data", "weights"):
            fingerprint = seed_group[f"{kind}_fingerprint"] or "unknown"
            conditions.append(f"{kind} {fingerprint[:8]}")
    if seed_group["numerics"]:
        conditions.append(f"numerics {format_setting_value(seed_group['numerics'])}")
    changed = seed_group.all_runs[0].changed_settings
    conditions += format_assignments(
        {name: value for name, value in changed.items() if name not in (key, *SETUP_COLUMNS)}
    )
    conditions.append(seed_group["source"])
    return [condition for condition in conditions if condition]


def _disambiguate_curves(conditions: dict[SeedGroup, list[str]], key: str) -> None:
    """Appends the code fingerprint or label to the `conditions` of seed groups that would wrongly share a curve."""
    for same_curve in group_by(conditions, lambda seed_group: (seed_group["method"], *conditions[seed_group])):
        values = [seed_group.all_runs[0].settings[key] for seed_group in same_curve]
        # A plugin option may be a path, and the file's content is part of the method fingerprint.
        may_name_files = "." in key and any(isinstance(value, str) and value != "none" for value in values)
        fingerprints = {seed_group["method_fingerprint"] for seed_group in same_curve}
        has_duplicate_values = len(set(values)) < len(values)
        if len(fingerprints) > 1 and (has_duplicate_values or not may_name_files):
            for seed_group in same_curve:
                conditions[seed_group].append(f"code {seed_group['method_fingerprint']!s:.6}")
        elif has_duplicate_values:
            for seed_group in same_curve:
                conditions[seed_group].append(seed_group["label"])
