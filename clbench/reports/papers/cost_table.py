"""The ZAF paper's Table 2: the training time, steps and trainable parameters of each method."""

import math

from clbench import paper
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.papers.published_values import get_published_value
from clbench.reports.papers.table_builder import PaperTableBuilder, add_provenance_mark, select_main_blocks
from clbench.reports.tables.blocks import Block, BlockLayout
from clbench.reports.tables.table import NumberCell, Table

SECONDS_PER_HOUR = 3600
#: Times are shown in the first unit in which the longest time is at least 3.
UNITS_PER_HOUR = {"hours": 1, "minutes": 60, "seconds": SECONDS_PER_HOUR}
#: The method that the paper's speed-up is measured against.
SPEEDUP_BASELINE = "construct-vl"


def build_cost_table(layout: BlockLayout, ours: str) -> Table:
    """Returns Table 2. The CSV file is always in hours, regardless of the displayed unit."""
    builder = PaperTableBuilder("table2", "Table 2: training cost", layout, paper.TABLE2, ours)
    blocks = [block for block in select_main_blocks(layout) if _get_max_hours(builder, block) > 0]
    unit = _select_time_unit(builder, blocks)
    table = builder.table
    table.columns = [(benchmark, title) for benchmark in layout.headings for title in (unit, "steps")]
    table.columns.append(("", "trainable (M)"))
    table.csv_titles = {unit: "hours"}

    for block in blocks:
        rows = builder.get_rows(block)
        for index, seed_group in enumerate(rows.values()):
            cells = []
            for benchmark in layout.headings:
                hours = _build_hours_cell(builder, block, benchmark, seed_group)
                hours.display_scale = UNITS_PER_HOUR[unit]
                steps = builder.build_cell(block.find_seed_group(benchmark, seed_group.name), "steps")
                cells += [hours, NumberCell(steps.value, format_spec=".0f")]
            millions = (seed_group["trainable_parameters"] or math.nan) / 1e6
            cells.append(NumberCell.from_value(millions, format_spec=".2f" if millions >= 1 else ".2g"))
            table.add_row([block.title, seed_group.title], cells, rule_above=index == 0)

        slow, fast = rows.get(block.get_row_name(SPEEDUP_BASELINE)), rows.get(block.get_row_name(ours))
        if slow and fast and slow is not fast:
            cells = []
            for benchmark in layout.headings:
                cells += [_build_speedup_cell(builder, block, benchmark, slow, fast), NumberCell(None)]
            table.add_row([block.title, add_provenance_mark("Speed-up", [slow, fast])], [*cells, NumberCell(None)])
            table.add_note(
                f"Speed-up is {SPEEDUP_BASELINE}'s time divided by {ours}'s, if both ran on the same hardware."
            )

    hardware = dict.fromkeys(
        run["hardware"] or "unknown" for seed_group in builder.seed_groups for run in seed_group.finished_runs
    )
    table.add_note(f"Timed on: {'; '.join(hardware)}.")
    if any(map(_has_published_hours, blocks)):
        table.add_note("The published hours were measured on seven RTX 3090 GPUs.")
    return builder.finalize_table()


def _build_hours_cell(builder: PaperTableBuilder, block: Block, benchmark: str, row: SeedGroup) -> NumberCell:
    seed_group = block.find_seed_group(benchmark, row.name)
    seconds = builder.build_cell(seed_group, "train_seconds")
    if seconds.value is None or (seed_group and not seed_group.hardware):
        return NumberCell(None)
    published = get_published_value("table2", block.backbone, benchmark, row["method"], "hours")
    return NumberCell(seconds.value / SECONDS_PER_HOUR, seconds.sd / SECONDS_PER_HOUR, published)


def _build_speedup_cell(
    builder: PaperTableBuilder, block: Block, benchmark: str, slow_row: SeedGroup, fast_row: SeedGroup
) -> NumberCell:
    seed_groups = [block.find_seed_group(benchmark, row.name) for row in (slow_row, fast_row)]
    devices = {seed_group.hardware for seed_group in seed_groups if seed_group}
    slow = _build_hours_cell(builder, block, benchmark, slow_row)
    fast = _build_hours_cell(builder, block, benchmark, fast_row)
    if len(devices) > 1 or slow.value is None or not fast.value:
        return NumberCell(None)
    return NumberCell(slow.value / fast.value, published=slow.published / fast.published)


def _select_time_unit(builder: PaperTableBuilder, blocks: list[Block]) -> str:
    """Times that are compared with published values are always in hours, as in the paper."""
    if any(map(_has_published_hours, blocks)):
        return "hours"
    max_hours = max((_get_max_hours(builder, block) for block in blocks), default=0)
    return next((unit for unit, per_hour in UNITS_PER_HOUR.items() if max_hours * per_hour >= 3), "seconds")


def _get_max_hours(builder: PaperTableBuilder, block: Block) -> float:
    rows = builder.get_rows(block)
    seconds = [seed_group.compute_mean("train_seconds") for seed_group in block.seed_groups if seed_group.name in rows]
    return max((value for value in seconds if not math.isnan(value)), default=0) / SECONDS_PER_HOUR


def _has_published_hours(block: Block) -> bool:
    return block.backbone == paper.MAIN_BACKBONE and any(benchmark in paper.BENCHMARKS for benchmark in block.groups)
