"""The tables for the HTML page and the terminal: means with confidence intervals, and baseline comparisons."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from clbench.reports.analysis.comparison import OVER_IMAGES, OVER_SEEDS
from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups
from clbench.reports.analysis.metric_selection import filter_measured_metrics, get_metric_title
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.tables.cells import build_footnotes, build_mean_cell
from clbench.reports.tables.table import NOT_APPLICABLE, Cell, NumberCell, Table
from clbench.results.metrics import ALL_METRICS, TESTED_METRICS
from clbench.results.runs import MEASUREMENT_PREFIX, get_measurement_columns

TEXT_ONLY_BACKBONE = "captions"
#: The note for each kind of interval, keyed by its name in the columns of `summary.csv`.
INTERVAL_NOTES = {
    "seeds": "± is the standard deviation over seeds. The 95% interval over seeds covers the variance between "
    "training runs, with the test images fixed.",
    "images": "The 95% interval over images covers the sampling of test images, with the trained models fixed.",
}
#: Each seed group's row of `summary.csv`.
SummaryRows = Mapping[SeedGroup, dict[str, Any]]


def build_summary_table(
    group: ComparisonGroup, groups: Sequence[ComparisonGroup], summary_rows: SummaryRows, metrics: Sequence[str]
) -> Table:
    """Returns the means and intervals of `group`, followed by any text-only baselines in `groups`."""
    text_only_groups = [other for other in groups if _is_text_only_counterpart(other, group)]
    text_only = get_seed_groups(text_only_groups)
    rows = [([seed_group.title], seed_group) for seed_group in group.seed_groups]
    rows += [([f"text-only: {seed_group.title}"], seed_group) for seed_group in text_only]
    metrics = filter_measured_metrics(group.seed_groups, metrics)
    table = build_estimates_table(group.title, ["method"], rows, summary_rows, metrics)
    if text_only:
        table.rows[len(group.seed_groups)].rule_above = True

    unpooled_imports = [
        seed_group.all_runs[0]
        for seed_group in group.seed_groups
        if seed_group["source"] and len(seed_group.all_runs) == 1
    ]
    columns = sorted({key for run in unpooled_imports for key in run.changed_settings})
    if columns:
        table.notes.append(
            f"These imported columns prevent runs from being pooled: {', '.join(columns)}. Any that is not a training "
            "setting also puts its runs in a separate table. Remove the columns that should do neither."
        )
    table.notes += [f"'text-only' never sees the image ({other.title})." for other in text_only_groups]
    return table


def build_estimates_table(
    title: str,
    labels: list[str],
    rows: Sequence[tuple[list[str], SeedGroup]],
    summary_rows: SummaryRows,
    metrics: Sequence[str],
) -> Table:
    """Returns each metric's mean and available intervals. Each of `rows` is a pair of labels and a seed group."""
    seed_groups = [seed_group for _, seed_group in rows]
    kinds = []
    for kind in INTERVAL_NOTES:
        bounds = [summary_rows[seed_group][f"{metric}_{kind}_low"] for seed_group in seed_groups for metric in metrics]
        if not all(map(math.isnan, bounds)):
            kinds.append(kind)
    titles = ["mean", *(f"over {kind}" for kind in kinds)]
    table = Table(title, labels, [("", "seeds")])
    table.columns += [(get_metric_title(metric), column_title) for metric in metrics for column_title in titles]
    for row_labels, seed_group in rows:
        cells: list[Cell] = [str(len(seed_group.finished_runs))]
        for metric in metrics:
            cells.append(build_mean_cell(seed_group, metric))
            cells += [format_interval(summary_rows[seed_group], f"{metric}_{kind}_") for kind in kinds]
        table.add_row(row_labels, cells)
    table.notes = [INTERVAL_NOTES[kind] for kind in kinds] + build_footnotes(seed_groups)
    return table


def build_all_metrics_table(group: ComparisonGroup) -> Table:
    metrics = filter_measured_metrics(group.seed_groups, ALL_METRICS)
    table = Table("All metrics", ["method"], [("", get_metric_title(metric)) for metric in metrics])
    for seed_group in group.seed_groups:
        table.add_row([seed_group.title], [build_mean_cell(seed_group, metric) for metric in metrics])
    return table


def build_measurements_table(group: ComparisonGroup) -> Table:
    """Returns the mean final value of each plugin measurement, for the seed groups that have any."""
    columns = get_measurement_columns([run for seed_group in group.seed_groups for run in seed_group.finished_runs])
    titles = [("", column.removeprefix(MEASUREMENT_PREFIX)) for column in columns]
    table = Table("Measured by plugins after the last task", ["method"], titles)
    for seed_group in group.seed_groups:
        if get_measurement_columns(seed_group.finished_runs):
            # Four significant digits, since the scale is unknown.
            cells = [replace(build_mean_cell(seed_group, column), format_spec=".4g") for column in columns]
            table.add_row([seed_group.title], cells)
    return table


def build_comparison_table(group: ComparisonGroup, comparisons: pd.DataFrame, metrics: Sequence[str]) -> Table:
    """Returns the differences from the baseline and their tests for `group`. `comparisons` is `comparisons.csv`."""
    group_rows = comparisons[(comparisons.group == group.title) & comparisons.metric.isin(metrics)]
    kinds = [kind for kind in (OVER_SEEDS, OVER_IMAGES) if group_rows[group_rows.covers == kind].low.notna().any()]
    columns = [("", "difference"), ("", "seeds")]
    columns += [(f"over {kind}", title) for kind in kinds for title in ("95% interval", "p")]
    table = Table(f"Differences from the baseline: {group.title}", ["method", "minus", "in"], columns)

    tests = index_significance_tests(group, group_rows)
    for metric in metrics:
        compared = [seed_group for seed_group in group.seed_groups if (seed_group, metric) in tests]
        for index, seed_group in enumerate(compared):
            by_kind = tests[seed_group, metric]
            over_seeds = by_kind[OVER_SEEDS]
            cells: list[Cell] = [NumberCell(over_seeds["difference"], is_signed=True), str(over_seeds["seeds"])]
            for kind in kinds:
                test = by_kind.get(kind, {})
                cells += [format_interval(test), format_p_value(test.get("p_corrected", math.nan))]
            labels = [seed_group.title, over_seeds["baseline"], get_metric_title(metric)]
            table.add_row(labels, cells, rule_above=index == 0)

    if kinds:
        table.notes.append(
            f"Tests: {', '.join(group_rows[group_rows.covers.isin(kinds)].test.unique())}. p is Holm-corrected "
            "over the report's tests of the same kind, in three families: FAA, CAA and FFM; the pooled metrics; and "
            "the rest. The intervals are not corrected. A test over seeds holds the test images fixed, and one over "
            "test images holds the trained models fixed."
        )
    table.notes += build_unpaired_seed_notes(group, comparisons)
    names = {*group_rows.name, *group_rows.baseline}
    table.notes += build_footnotes([seed_group for seed_group in group.seed_groups if seed_group.name in names])
    uncompared = [seed_group.name for seed_group in group.seed_groups if seed_group.name not in names]
    if uncompared:
        table.notes.append(f"Not compared (no unique baseline with the same settings): {', '.join(uncompared)}.")
    untested = [get_metric_title(metric) for metric in metrics if metric not in TESTED_METRICS]
    if untested:
        table.notes.append(f"These metrics are not tested: {', '.join(untested)}.")
    return table


def index_significance_tests(
    group: ComparisonGroup, comparisons: pd.DataFrame
) -> dict[tuple[SeedGroup, str], dict[str, dict[str, Any]]]:
    """Returns the rows of `comparisons.csv` for `group`, keyed by (seed group, metric) and then by `covers`."""
    seed_groups = {seed_group.name: seed_group for seed_group in group.seed_groups}
    tests: dict[tuple[SeedGroup, str], dict[str, dict[str, Any]]] = {}
    for row in comparisons[comparisons.group == group.title].to_dict("records"):
        by_kind = tests.setdefault((seed_groups[row["name"]], row["metric"]), {})
        by_kind[row["covers"]] = row
    return tests


def build_unpaired_seed_notes(group: ComparisonGroup, comparisons: pd.DataFrame) -> list[str]:
    """Returns a note for each paired test that omits seeds, whose result is thus not the difference of the means."""
    run_counts = {seed_group.name: len(seed_group.finished_runs) for seed_group in group.seed_groups}
    paired = comparisons[(comparisons.group == group.title) & (comparisons.test == "paired t")]
    notes = []
    for name, baseline, seed_count in paired[["name", "baseline", "seeds"]].drop_duplicates().itertuples(index=False):
        if seed_count < max(run_counts[name], run_counts[baseline]):
            notes.append(f"{name} is compared with {baseline} on only the {seed_count} seeds that both have.")
    return notes


def format_interval(row: Mapping[str, Any], prefix: str = "") -> str:
    """Formats the interval in the columns `{prefix}low` and `{prefix}high` of `row`."""
    low, high = row.get(f"{prefix}low", math.nan), row.get(f"{prefix}high", math.nan)
    if math.isnan(low):
        return NOT_APPLICABLE
    return f"{low:z.1f} to {high:z.1f}"


def format_p_value(p: float) -> str:
    if math.isnan(p):
        return NOT_APPLICABLE
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _is_text_only_counterpart(other: ComparisonGroup, group: ComparisonGroup) -> bool:
    """Returns whether `other` evaluates the text-only backbone on the same test set as `group`."""
    has_same_test_set = other["benchmark"] == group["benchmark"] and other["eval_split"] == group["eval_split"]
    return has_same_test_set and other["backbone"] == TEXT_ONLY_BACKBONE and group["backbone"] != TEXT_ONLY_BACKBONE
