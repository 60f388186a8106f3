"""The tables for the user's paper: the means of all methods, and their differences from a baseline."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from clbench.reports.analysis.comparison import OVER_SEEDS
from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups
from clbench.reports.analysis.metric_selection import filter_measured_metrics, get_metric_title
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.analysis.statistics import CONFIDENCE
from clbench.reports.tables.blocks import Block, BlockLayout, arrange_blocks, get_benchmark_name
from clbench.reports.tables.cells import (
    build_footnotes,
    build_mean_cell,
    build_seed_group_notes,
    is_upper_bound,
    mark_best,
)
from clbench.reports.tables.summaries import build_unpaired_seed_notes, format_interval, index_significance_tests
from clbench.reports.tables.table import SIGNIFICANT_MARK, Cell, NumberCell, Table
from clbench.results.metrics import TESTED_METRICS
from clbench.utils.grouping import group_by

SIGNIFICANCE_LEVEL = 1 - CONFIDENCE
SIGNIFICANT_NOTE = (
    f"{SIGNIFICANT_MARK} differs from the baseline with p < {SIGNIFICANCE_LEVEL:.2f} after Holm's correction, "
    "over seeds and, if the run directories are available, also over test images."
)
#: The rows of `comparisons.csv` for one seed group and metric, keyed by their `covers` value.
SignificanceTests = dict[str, dict[str, Any]]


def build_means_table(
    groups: Sequence[ComparisonGroup], metrics: Sequence[str], comparisons: pd.DataFrame | None
) -> Table:
    """Returns one row per method, with the benchmarks side by side and one block per backbone."""
    layout = arrange_blocks(groups)
    tests: dict[tuple[SeedGroup | None, str], SignificanceTests] = {}
    if comparisons is not None:
        for group in groups:
            tests.update(index_significance_tests(group, comparisons).items())
    columns = []
    for heading in layout.headings:
        candidates = get_seed_groups(group for group in groups if get_benchmark_name(group) == heading)
        columns += [(heading, metric) for metric in filter_measured_metrics(candidates, metrics)]
    table = _create_means_table(layout, columns)

    for block in layout.blocks:
        rows = block.get_rows()
        cells: dict[str, list[NumberCell]] = {name: [] for name in rows}
        for heading, metric in columns:
            competitors = []
            for name, row in rows.items():
                seed_group = block.find_seed_group(heading, name)
                cell = _build_block_cell(block, heading, name, metric)
                cell.is_significant = _is_significant(tests.get((seed_group, metric), {}))
                cells[name].append(cell)
                if not is_upper_bound(row):
                    competitors.append((seed_group, cell))
            mark_best(table, competitors, metric)
        for index, (name, seed_group) in enumerate(rows.items()):
            labels = [block.title, seed_group.title] if table.has_row_blocks else [seed_group.title]
            table.add_row(labels, cells[name], rule_above=index == 0)

    seed_groups = get_seed_groups(groups)
    upper_bounds = dict.fromkeys(seed_group.name for seed_group in seed_groups if is_upper_bound(seed_group))
    suffix = f", excluding the upper bounds ({', '.join(upper_bounds)})" if upper_bounds else ""
    table.notes.insert(0, f"All values are in percent. The best value per column is bold{suffix}.")
    if comparisons is not None:
        table.notes.append(f"{SIGNIFICANT_NOTE} The baseline is {', '.join(comparisons.baseline.unique())}.")
    table.notes += build_seed_group_notes(seed_groups, layout.conditions)
    return table


def build_differences_table(
    groups: Sequence[ComparisonGroup], metrics: Sequence[str], comparisons: pd.DataFrame
) -> Table:
    """Returns each method's differences from its baseline, with one block per group and baseline."""
    metrics = [metric for metric in metrics if metric in TESTED_METRICS] or ["faa"]
    columns = [(get_metric_title(metric), title) for metric in metrics for title in ("difference", "95% interval")]
    table = Table("Differences from the baseline", ["baseline", "method"], columns, has_row_blocks=True)
    compared = []
    unpaired_notes = []
    for group in groups:
        tests = index_significance_tests(group, comparisons)
        baselines = {seed_group: by_kind[OVER_SEEDS]["baseline"] for (seed_group, _), by_kind in tests.items()}
        for seed_groups in group_by(baselines, baselines.__getitem__):
            block = f"against {baselines[seed_groups[0]]}"
            if len(groups) > 1:
                block += f" ({group.title})"
            for index, seed_group in enumerate(seed_groups):
                cells = [
                    cell for metric in metrics for cell in _build_difference_cells(tests.get((seed_group, metric)))
                ]
                table.add_row([block, seed_group.title], cells, rule_above=index == 0)
        compared += list(baselines)
        unpaired_notes += build_unpaired_seed_notes(group, comparisons)
    if len(groups) == 1:
        table.title += f": {groups[0].title}"
    table.notes = [
        "Differences are in percentage points. Intervals are over seeds, and not corrected for multiple comparisons.",
        SIGNIFICANT_NOTE,
        *unpaired_notes,
        *build_footnotes(compared),
    ]
    return table


def _create_means_table(layout: BlockLayout, metric_columns: Sequence[tuple[str, str]]) -> Table:
    """Returns an empty table. A single benchmark or backbone goes in the title instead of a heading or block."""
    headings, blocks = layout.headings, layout.blocks
    title = "Results"
    columns = [(heading, get_metric_title(metric)) for heading, metric in metric_columns]
    if len(headings) == 1:
        title += f" on {headings[0]}"
        columns = [("", column) for _, column in columns]
    if len(blocks) == 1:
        return Table(f"{title} with {blocks[0].title}", ["method"], columns)
    return Table(title, ["backbone", "method"], columns, has_row_blocks=True)


def _build_block_cell(block: Block, heading: str, name: str, metric: str) -> NumberCell:
    """Only a planned run can be missing. A combination that was never planned is not applicable."""
    group = block.groups.get(heading)
    if group is None or all(seed_group.name != name for seed_group in group.seed_groups):
        return NumberCell(None)
    return build_mean_cell(block.find_seed_group(heading, name), metric)


def _build_difference_cells(tests: SignificanceTests | None) -> list[Cell]:
    if tests is None:
        return [NumberCell(None), NumberCell(None)]
    over_seeds = tests[OVER_SEEDS]
    difference = NumberCell(over_seeds["difference"], is_signed=True, is_significant=_is_significant(tests))
    if math.isnan(over_seeds["low"]):
        return [difference, NumberCell(None)]
    return [difference, format_interval(over_seeds).replace("-", "\N{MINUS SIGN}")]


def _is_significant(tests: SignificanceTests) -> bool:
    """Requires every test that was run, over seeds and over images, to pass. A single seed never does."""
    return OVER_SEEDS in tests and all(test["p_corrected"] < SIGNIFICANCE_LEVEL for test in tests.values())
