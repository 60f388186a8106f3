"""Builds a seed group's cells, marks the best cell of a column, and builds the table notes."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from clbench.reports.analysis.metric_selection import FORGETTING_METRICS, get_metric_sign, get_metric_title
from clbench.reports.analysis.seed_groups import STORES_DATA_NOTE, UNKNOWN_PROVENANCE_NOTE, SeedGroup
from clbench.reports.tables.table import NumberCell, Table

#: Values that differ by less than this are tied.
TIE_TOLERANCE = 1e-9


def build_mean_cell(seed_group: SeedGroup | None, column: str, published: float = math.nan) -> NumberCell:
    """Returns the mean over seeds of a `column` of `runs.csv`, or a missing cell if no run finished."""
    if seed_group is None or not seed_group.finished_runs:
        return NumberCell(math.nan, published=published)
    return build_cell_from_values(seed_group.get_values(column).tolist(), published)


def build_cell_from_values(values: Sequence[float], published: float = math.nan) -> NumberCell:
    """Returns the mean and standard deviation of the per-seed `values`."""
    if any(map(math.isnan, values)):
        return NumberCell(None, published=published)
    std = stdev(values) if len(values) > 1 else math.nan
    return NumberCell(fmean(values), std, published)


def is_upper_bound(seed_group: SeedGroup) -> bool:
    """Returns whether the method is not sequential, like `joint`, and so is excluded from the ranking."""
    return seed_group["sequential"] is False


def mark_best(table: Table, column: Sequence[tuple[SeedGroup | None, NumberCell]], metric: str) -> None:
    """Marks the best cells of `column`, unless a cell is missing or all are tied."""
    sign = get_metric_sign(metric)
    competitors = [(seed_group, cell) for seed_group, cell in column if cell.value is not None]
    if len(competitors) < 2 or any(math.isnan(cell.value_or_nan) for _, cell in competitors):
        return
    seed_groups = [seed_group for seed_group, _ in competitors if seed_group]
    scores = [sign * cell.value_or_nan for _, cell in competitors]
    best = max(scores)
    if best - min(scores) < TIE_TOLERANCE:
        return
    for seed_group, cell in competitors:
        if seed_group is None or sign * cell.value_or_nan < best - TIE_TOLERANCE:
            continue
        if metric in FORGETTING_METRICS and _is_underfit(seed_group, seed_groups):
            title = get_metric_title(metric)
            table.add_note(f"The best {title} is not bold if its method's Learned is below another method's FAA.")
        else:
            cell.is_best = True


def build_seed_group_notes(seed_groups: Sequence[SeedGroup], conditions: Sequence[str]) -> list[str]:
    """Returns the notes of a table of means: the conditions, the seed counts and the footnote marks."""
    notes = []
    if conditions:
        notes.append(f"Conditions: {', '.join(conditions)}.")
    seed_counts = sorted({len(seed_group.finished_runs) for seed_group in seed_groups if seed_group.finished_runs})
    if seed_counts:
        suffix = "; ± is the standard deviation" if max(seed_counts) > 1 else ""
        notes.append(f"Seeds per cell: {' or '.join(map(str, seed_counts))}{suffix}.")
    for seed_group in seed_groups:
        if 0 < len(seed_group.finished_runs) < len(seed_group.all_runs):
            setup = f"{seed_group.name} on {seed_group['benchmark']} with {seed_group['backbone']}"
            notes.append(f"{setup} has {len(seed_group.finished_runs)} of {len(seed_group.all_runs)} seeds.")
    return notes + build_footnotes(seed_groups)


def build_footnotes(seed_groups: Sequence[SeedGroup]) -> list[str]:
    notes = []
    if any(seed_group["stores_data"] for seed_group in seed_groups):
        notes.append(STORES_DATA_NOTE)
    if not all(seed_group.has_provenance for seed_group in seed_groups):
        notes.append(UNKNOWN_PROVENANCE_NOTE)
    return notes


def _is_underfit(seed_group: SeedGroup, competitors: Sequence[SeedGroup]) -> bool:
    """Returns whether the method would have a lower FAA than a competitor even without any forgetting."""
    learned = seed_group.compute_mean("learned")
    if math.isnan(learned):
        return False
    peak_accuracy = max(learned, seed_group.compute_mean("faa"))
    return any(peak_accuracy < competitor.compute_mean("faa") - TIE_TOLERANCE for competitor in competitors)
