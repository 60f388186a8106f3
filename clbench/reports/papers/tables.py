"""Selects the published tables that apply to a report's runs, and builds the ZAF paper's accuracy tables."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clbench import paper
from clbench.reports.analysis.comparison_groups import ComparisonGroup
from clbench.reports.papers.cost_table import build_cost_table
from clbench.reports.papers.mtil_table import MTIL, build_mtil_table
from clbench.reports.papers.order_tables import (
    build_table5,
    build_table6,
)
from clbench.reports.papers.published_values import get_published_value
from clbench.reports.papers.table_builder import (
    PaperTableBuilder,
    add_provenance_mark,
    select_main_blocks,
)
from clbench.reports.tables.blocks import BlockLayout, arrange_blocks
from clbench.reports.tables.table import Table

PAPER_METHOD = "zaf"
#: ZAF without the antidote.
PAPER_LEARNER = "ema-lora"


def build_paper_tables(
    groups: Sequence[ComparisonGroup], ours: str | None = None, reproduced_tables: Sequence[str] | None = None
) -> dict[str, Table]:
    """Returns the non-empty paper tables that apply to `groups`, keyed by file stem.

    A paper's tables apply to runs on its benchmarks. They apply to all runs if `ours` names a method, or if the
    command is a reproduction, which passes its table names as `reproduced_tables`.
    """
    requested = reproduced_tables or ()
    is_reproducing_zaf = reproduced_tables is not None and MTIL not in requested
    zaf_groups, mtil_groups = [], []
    for group in groups:
        is_mtil_benchmark = group["benchmark"] == MTIL
        is_zaf_benchmark = group["benchmark"] in paper.BENCHMARKS
        if is_zaf_benchmark or ours or (is_reproducing_zaf and not is_mtil_benchmark):
            zaf_groups.append(group)
        if is_mtil_benchmark or (MTIL in requested and not is_zaf_benchmark):
            mtil_groups.append(group)

    ours = ours or PAPER_METHOD
    layout = arrange_blocks(zaf_groups)
    tables = {
        "table1": _build_table1(layout, ours),
        "table2": build_cost_table(layout, ours),
        "table3": _build_table3(layout, ours),
        "table4": _build_table4(layout, ours, is_requested="table4" in requested),
        "table5": build_table5(zaf_groups, ours, is_requested="table5" in requested),
        "table6": build_table6(zaf_groups, ours, is_requested="table6" in requested),
        "zero_shot": _build_zero_shot_table(layout, ours),
        MTIL: build_mtil_table(mtil_groups),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _build_table1(layout: BlockLayout, ours: str) -> Table:
    builder = PaperTableBuilder("table1", "Table 1: accuracy and forgetting", layout, paper.TABLE1, ours)
    for block in layout.blocks:
        rows, cells = builder.get_rows(block), builder.add_block(block)
        builder.mark_best(block, cells, builder.get_competing_rows(block))

        our_row = block.get_row_name(ours)
        if our_row not in rows:
            continue
        our_method = rows[our_row]["method"]
        competitors = [name for name in builder.get_competing_rows(block) if rows[name]["method"] != our_method]
        if not competitors:
            continue
        gains = builder.compute_gains([(cells[our_row], cells[name]) for name in competitors], np.min)
        # The published improvement is comparable only if the set of competitors is the paper's.
        methods = {"joint", our_method, *(rows[name]["method"] for name in competitors)}
        if our_method != PAPER_METHOD or methods != set(paper.TABLE1):
            gains = [replace(gain, published=math.nan) for gain in gains]
        label = add_provenance_mark("Improvement", [rows[name] for name in (our_row, *competitors)])
        builder.table.add_row([block.title, label], gains)
        builder.table.add_note(
            f"Improvement compares {our_row} with the best per column among: {', '.join(competitors)}."
        )
    return builder.finalize_table()


def _build_table3(layout: BlockLayout, ours: str) -> Table:
    title = "Table 3: each method without and with the antidote"
    builder = PaperTableBuilder("table3", title, layout, paper.TABLE3, ours)
    for block in select_main_blocks(layout):
        rows = builder.get_rows(block)
        pairs = [
            (block.get_row_name(regularized), block.get_row_name(plain))
            for plain, regularized in paper.ANTIDOTE_PAIRS.items()
        ]
        pairs = [(regularized, plain) for regularized, plain in pairs if regularized in rows and plain in rows]
        if not pairs:
            continue
        cells = builder.add_block(block)
        for pair in pairs:
            builder.mark_best(block, cells, pair)
        gains = builder.compute_gains([(cells[regularized], cells[plain]) for regularized, plain in pairs], np.mean)
        label = add_provenance_mark("Average Improvement", [rows[name] for pair in pairs for name in pair])
        builder.table.add_row([block.title, label], gains)
        builder.table.add_note(
            f"Average Improvement is the antidote's mean gain for: {', '.join(plain for _, plain in pairs)}. "
            "The better of each pair is bold."
        )
    return builder.finalize_table()


def _build_table4(layout: BlockLayout, ours: str, is_requested: bool) -> Table:
    """Empty with a single backbone, where it would repeat Table 3, unless `is_requested`."""
    title = f"Table 4: {PAPER_LEARNER} without and with the antidote, on each backbone"
    builder = PaperTableBuilder("table4", title, layout, ("joint", PAPER_LEARNER, PAPER_METHOD), ours)
    blocks = [block for block in layout.blocks if block.get_row_name(PAPER_LEARNER) in builder.get_rows(block)]
    if is_requested or len({block.backbone for block in blocks}) > 1:
        for block in blocks:
            builder.mark_best(block, builder.add_block(block), builder.get_competing_rows(block))
    return builder.finalize_table()


def _build_zero_shot_table(layout: BlockLayout, ours: str) -> Table:
    builder = PaperTableBuilder("zero_shot", "Zero-shot accuracy and forgetting", layout, paper.ZERO_SHOT, ours)
    blocks = [block for block in layout.blocks if block.get_row_name(ours) in block.get_rows()]
    # Maps each column title to its method, its metric and its column in `published/zero_shot.csv`.
    column_specs = {"zero-shot accuracy": (ours, "zero_shot_accuracy", "zero_shot_accuracy")}
    if any(block.get_row_name(PAPER_LEARNER) in block.get_rows() for block in blocks):
        column_specs[f"FFM {PAPER_LEARNER}"] = (PAPER_LEARNER, "ffm", "ffm_ema_lora")
    column_specs.setdefault(f"FFM {ours}", (ours, "ffm", f"ffm_{ours}"))

    columns = [(benchmark, title) for benchmark in layout.headings for title in column_specs]
    builder.table = Table(builder.table.title, ["backbone"], columns)
    for block in blocks:
        cells = []
        for benchmark, title in columns:
            method, metric, published_column = column_specs[title]
            published = get_published_value("zero_shot", block.backbone, benchmark, "", published_column)
            seed_group = block.find_seed_group(benchmark, block.get_row_name(method))
            cells.append(builder.build_cell(seed_group, metric, published))
        if any(cell.value is not None for cell in cells):
            seed_groups = [seed_group for seed_group in block.seed_groups if seed_group in builder.seed_groups]
            builder.table.add_row([add_provenance_mark(block.title, seed_groups)], cells)
    return builder.finalize_table()
