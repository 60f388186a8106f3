"""The MTIL table: each task's Transfer, Average and Last, next to the values that ZSCL's authors released."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups, get_sort_key
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.papers.protocol_deviations import (
    build_deviation_notes,
    find_mtil_deviations,
    get_learned_task_names,
)
from clbench.reports.papers.published_values import get_mtil_tasks, load_mtil_matrix
from clbench.reports.tables.blocks import find_common_conditions
from clbench.reports.tables.cells import build_cell_from_values, build_seed_group_notes, is_upper_bound, mark_best
from clbench.reports.tables.table import NumberCell, Table

MTIL = "mtil"
#: Maps clbench methods to the released matrices. clbench's `lwf` trains adapters, so it is not MTIL's LwF.
RELEASED_NAMES = {"continual-ft": "continual-ft", "continual-ft+distill": "lwf", "wise-ft": "wise-ft", "zscl": "zscl"}
#: Maps each MTIL measure to the column of `runs.csv` that has its mean over tasks.
MEASURES = {"Transfer": "transfer", "Average": "average", "Last": "faa"}
ZERO_SHOT = "Zero-shot"


def build_mtil_table(groups: Sequence[ComparisonGroup]) -> Table:
    """Returns one block per group and measure, with one column per task and one for the mean."""
    tasks = get_mtil_tasks(1) if any(group["benchmark"] == MTIL for group in groups) else []
    for group in groups:
        tasks += [task for task in _get_group_tasks(group) if task not in tasks]
    columns = [("", title) for title in [*tasks, "mean"]]
    table = Table("MTIL: Transfer, Average and Last", ["results", "measure", "method"], columns, has_row_blocks=True)
    for title, group in sorted(_index_by_title(groups).items()):
        _add_group(table, title, group, tasks)
        if _get_group_tasks(group) and _get_group_tasks(group) != tasks:
            table.add_note(f"In {title}, the tasks were learned in the order: {', '.join(_get_group_tasks(group))}.")

    seed_groups = get_seed_groups(groups)
    table.notes.append(
        "Transfer is a task's mean accuracy while the earlier tasks are learned, Average its mean accuracy after "
        "every task, and Last its accuracy at the end."
    )
    table.notes += build_seed_group_notes(seed_groups, find_common_conditions(list(map(_get_conditions, groups))))
    on_mtil = [seed_group for seed_group in seed_groups if seed_group["benchmark"] == MTIL]
    if on_mtil:
        table.notes.append(
            "The published rows are computed from the matrices that ZSCL's authors released for all eleven tasks. "
            "In parentheses: the measured minus the published mean, if the tasks and their order are the same."
        )
        table.notes += build_deviation_notes(on_mtil, find_mtil_deviations)
    if len(on_mtil) < len(seed_groups):
        table.notes.append("There are no published values for a benchmark other than mtil.")
    return table


def compute_per_task_measure(matrix: np.ndarray, tasks: Sequence[str], measure: str) -> dict[str, float]:
    """Returns `measure` per task from `matrix` of shape (1 + tasks, >= tasks). The first task has no Transfer."""
    values = {}
    for index, task in enumerate(tasks):
        zero_shot, accuracies = matrix[0, index], matrix[1:, index]
        if measure == ZERO_SHOT:
            values[task] = zero_shot
        elif measure == "Last":
            values[task] = accuracies[-1]
        elif measure == "Average":
            values[task] = accuracies.mean()
        elif index > 0:
            values[task] = accuracies[:index].mean()
    return values


def _add_group(table: Table, title: str, group: ComparisonGroup, columns: list[str]) -> None:
    tasks, order = _get_group_tasks(group), _match_published_order(group)
    seed_groups = sorted(
        group.seed_groups, key=lambda seed_group: get_sort_key(seed_group["method"], tuple(RELEASED_NAMES))
    )

    def add_rows(
        measure: str, seed_group: SeedGroup, label: str, released_name: str | None, starts_block: bool
    ) -> list[NumberCell]:
        """Adds the seed group's row and the published row below it. Returns the seed group's cells."""
        cells = _build_measured_cells(seed_group, tasks, measure, columns)
        table.add_row([title, measure, label], cells, rule_above=starts_block)
        if order and released_name:
            published = compute_per_task_measure(load_mtil_matrix(order, released_name), get_mtil_tasks(order), measure)
            # The published mean covers all eleven tasks, so it is not comparable with a mean over fewer.
            mean = fmean(published.values()) if tasks == get_mtil_tasks(order) else None
            published_cells = [NumberCell(published.get(task)) for task in columns]
            table.add_row([title, measure, f"{released_name}, published"], [*published_cells, NumberCell(mean)])
            table.rows[-1].is_published = True
            if mean is not None:
                cells[-1].published = mean
        return cells

    with_matrices = [
        seed_group
        for seed_group in seed_groups
        if seed_group.finished_runs and all(run.cells for run in seed_group.finished_runs)
    ]
    if with_matrices:
        add_rows(ZERO_SHOT, with_matrices[0], "before training", "zero-shot", starts_block=True)
    for measure, metric in MEASURES.items():
        ranked_cells = {}
        for index, seed_group in enumerate(seed_groups):
            cells = add_rows(
                measure, seed_group, seed_group.title, RELEASED_NAMES.get(seed_group["method"]), starts_block=index == 0
            )
            if not is_upper_bound(seed_group):
                ranked_cells[seed_group] = cells
        for index in range(len(table.columns)):
            mark_best(table, [(seed_group, cells[index]) for seed_group, cells in ranked_cells.items()], metric)


def _build_measured_cells(
    seed_group: SeedGroup, tasks: list[str], measure: str, columns: list[str]
) -> list[NumberCell]:
    """Returns one cell per task in `columns`, and one for the mean."""
    if not seed_group.finished_runs:
        return [NumberCell(math.nan if task in tasks else None) for task in columns] + [NumberCell(math.nan)]
    if not all(run.cells for run in seed_group.finished_runs):
        # A row of runs.csv without its accuracy matrix has only the mean.
        mean_cell = build_cell_from_values(seed_group.get_values(MEASURES[measure]).tolist())
        return [NumberCell(None) for _ in columns] + [mean_cell]

    per_seed = [
        compute_per_task_measure(run.final_space_matrix, get_learned_task_names(run), measure)
        for run in seed_group.finished_runs
    ]
    cells = [build_cell_from_values([values.get(task, math.nan) for values in per_seed]) for task in columns]
    for cell in cells:
        cell.sd = math.nan  # Twelve columns with standard deviations would not fit on a page.
    means = [fmean(values.values()) if values else math.nan for values in per_seed]
    return [*cells, build_cell_from_values(means)]


def _get_group_tasks(group: ComparisonGroup) -> list[str]:
    return max((get_learned_task_names(seed_group.all_runs[0]) for seed_group in group.seed_groups), key=len)


def _match_published_order(group: ComparisonGroup) -> int | None:
    """Returns the published order (1 or 2) of which the group's tasks are a subsequence, if any."""
    if group["benchmark"] != MTIL:
        return None
    tasks = _get_group_tasks(group)
    for order in (1, 2):
        if tasks and tasks == [task for task in get_mtil_tasks(order) if task in tasks]:
            return order
    return None


def _index_by_title(groups: Sequence[ComparisonGroup]) -> dict[str, ComparisonGroup]:
    """Keys each group by a title made of its task order and the conditions that distinguish it."""
    common_conditions = find_common_conditions(list(map(_get_conditions, groups)))
    by_title: dict[str, ComparisonGroup] = {}
    for group in groups:
        order = _match_published_order(group)
        parts = [f"order {order}"] if order else []
        parts += [condition for condition in _get_conditions(group) if condition not in common_conditions]
        title = ", ".join(parts) or group["benchmark"] or group.title
        by_title[group.title if title in by_title else title] = group
    return by_title


def _get_conditions(group: ComparisonGroup) -> list[str]:
    conditions = filter(None, [group["benchmark"], group["backbone"], *group.conditions])
    is_full_order = _get_group_tasks(group) in (get_mtil_tasks(1), get_mtil_tasks(2))
    return [condition for condition in conditions if not (is_full_order and condition.startswith("tasks="))]
