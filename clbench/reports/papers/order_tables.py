"""The ZAF paper's Tables 5 and 6, which use non-default task orders."""

from collections.abc import Sequence

from clbench import paper
from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups
from clbench.reports.papers.published_values import get_table6_tasks
from clbench.reports.papers.table_builder import (
    PUBLISHED_NAMES,
    PaperTableBuilder,
)
from clbench.reports.tables.blocks import arrange_blocks, get_benchmark_name
from clbench.reports.tables.table import Table
from clbench.utils.grouping import group_by

#: The methods that only Table 6 has.
ADDITIONAL_BASELINES = (*PUBLISHED_NAMES, "l2p", "dualprompt")
TABLE6 = ("joint", *ADDITIONAL_BASELINES, "construct-vl", "zaf")
TABLE5_MISPRINTS = (
    "Two published values are likely misprints: zscl's order2 repeats its order1, "
    "and layered-lora's order3 implies a best accuracy above joint's."
)
TABLE6_CAVEATS = (
    "The published baselines come from ConStruct-VL's paper. The settings of l2, ewc, l2p and dualprompt are "
    "unknown, so clbench's may differ. The first two published values of joint repeat Table 1's for blip-nlvr."
)


def build_table5(groups: Sequence[ComparisonGroup], ours: str, is_requested: bool) -> Table:
    """Returns Table 1's methods by task order. Empty unless `is_requested` or two of the paper's orders were run."""
    selected = []
    for same_setup in group_by(groups, lambda group: (group["backbone"], group["benchmark"])):
        in_paper_order = [group for group in same_setup if get_task_order(group) in paper.TASK_ORDERS]
        if is_requested:
            selected += same_setup
        elif len({get_task_order(group) for group in in_paper_order}) > 1:
            selected += in_paper_order

    layout = arrange_blocks(
        selected, get_task_order, lambda group: [get_benchmark_name(group), *_get_conditions_without_order(group)]
    )
    builder = PaperTableBuilder("table5", "Table 5: each order of the tasks", layout, paper.TABLE1, ours)
    for block in layout.blocks:
        builder.mark_best(block, builder.add_block(block), builder.get_competing_rows(block))
    if any((group["backbone"], group["benchmark"]) == (paper.MAIN_BACKBONE, "vg-vaw-7") for group in selected):
        builder.table.add_note(TABLE5_MISPRINTS)
    return builder.finalize_table(ignore_task_order=True)


def build_table6(groups: Sequence[ComparisonGroup], ours: str, is_requested: bool) -> Table:
    """Returns the additional baselines in ConStruct-VL's task orders. Empty unless `is_requested` or one was run."""
    selected = [group for group in groups if _has_table6_order(group)]
    has_additional_baseline = any(
        seed_group["method"] in ADDITIONAL_BASELINES for seed_group in get_seed_groups(selected)
    )
    if is_requested:
        # A substitute benchmark has no prescribed task order.
        selected += [group for group in groups if group["benchmark"] not in paper.BENCHMARKS]
    elif not has_additional_baseline:
        selected = []

    layout = arrange_blocks(selected, get_conditions=_get_table6_conditions)
    builder = PaperTableBuilder("table6", "Table 6: further baselines", layout, TABLE6, ours, metrics=("faa", "caa"))
    for block in layout.blocks:
        builder.mark_best(block, builder.add_block(block), builder.get_competing_rows(block))
    for group in selected:
        if _has_table6_order(group):
            builder.table.add_note(f"The tasks of {group['benchmark']} are {get_task_order(group)}.")
    if any(map(_has_table6_order, selected)):
        builder.table.add_note(TABLE6_CAVEATS)
    return builder.finalize_table(ignore_task_order=True)


def get_task_order(group: ComparisonGroup) -> str:
    """Returns the paper's name for the group's task order, or else the space-separated `tasks` setting."""
    setting = group.seed_groups[0].all_runs[0].settings.get("tasks", "none")
    if setting == "none":
        return "order1"
    tasks = tuple(str(setting).replace(",", " ").split())
    names: dict[tuple[str, ...], str] = {order: name for name, order in paper.TASK_ORDERS.items()}
    return names.get(tasks, " ".join(tasks))


def _has_table6_order(group: ComparisonGroup) -> bool:
    return get_task_order(group) == get_table6_tasks(group["benchmark"])


def _get_table6_conditions(group: ComparisonGroup) -> list[str]:
    return _get_conditions_without_order(group) if _has_table6_order(group) else group.conditions


def _get_conditions_without_order(group: ComparisonGroup) -> list[str]:
    return [condition for condition in group.conditions if not condition.startswith("tasks=")]
