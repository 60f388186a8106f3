"""The structure shared by the ZAF paper's tables: blocks of methods, with cells compared to published values."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from clbench import paper
from clbench.reports.analysis.metric_selection import get_metric_sign, get_metric_title
from clbench.reports.analysis.seed_groups import UNKNOWN_PROVENANCE_MARK, SeedGroup
from clbench.reports.papers.protocol_deviations import build_deviation_notes, find_zaf_deviations
from clbench.reports.papers.published_values import get_published_value
from clbench.reports.tables.blocks import Block, BlockLayout
from clbench.reports.tables.cells import build_mean_cell, build_seed_group_notes, is_upper_bound, mark_best
from clbench.reports.tables.table import NumberCell, Table
from clbench.results.metrics import PRIMARY_METRICS

#: Table 6's names for the regularizers. The paper does not specify which weights they train.
PUBLISHED_NAMES = {"lora+l2": "l2", "continual-ft+l2": "l2", "lora+ewc": "ewc", "continual-ft+ewc": "ewc"}
#: A row's cells, one per heading and metric.
Cells = list[NumberCell]


class PaperTableBuilder:
    """Builds one table. `name` is the stem of its CSV file in `published/`, and `methods` are the paper's rows."""

    def __init__(
        self,
        name: str,
        title: str,
        layout: BlockLayout,
        methods: tuple[str, ...],
        ours: str,
        metrics: Sequence[str] = PRIMARY_METRICS,
    ) -> None:
        self.name = name
        self.layout = layout
        self.methods = methods
        self.ours = ours
        self.columns = [(heading, metric) for heading in layout.headings for metric in metrics]
        titles = [(heading, get_metric_title(metric)) for heading, metric in self.columns]
        self.table = Table(title, ["backbone", "method"], titles, has_row_blocks=True)
        #: The seed groups that have a cell in the table.
        self.seed_groups: list[SeedGroup] = []

    def get_rows(self, block: Block) -> dict[str, SeedGroup]:
        """Returns the rows of `block` that belong in this table: `methods`, then the user's methods, then `ours`."""
        ours = block.get_row_name(self.ours)
        excluded_methods = set(paper.METHODS) - set(self.methods)
        all_rows = block.get_rows(self.methods)
        rows = {
            name: seed_group
            for name, seed_group in all_rows.items()
            if name != ours and seed_group["method"] not in excluded_methods
        }
        if ours in all_rows:
            rows[ours] = all_rows[ours]
        return rows

    def add_block(self, block: Block) -> dict[str, Cells]:
        """Adds the rows of `block` to the table, and returns their cells by row name."""
        cells = {}
        for index, (name, seed_group) in enumerate(self.get_rows(block).items()):
            cells[name] = [
                self._build_metric_cell(block, heading, seed_group, metric) for heading, metric in self.columns
            ]
            self.table.add_row([block.title, seed_group.title], cells[name], rule_above=index == 0)
        return cells

    def build_cell(self, seed_group: SeedGroup | None, column: str, published: float = math.nan) -> NumberCell:
        """Returns the mean of a `column` of `runs.csv`, and records `seed_group` for the notes."""
        if seed_group is not None and seed_group not in self.seed_groups:
            self.seed_groups.append(seed_group)
        return build_mean_cell(seed_group, column, published)

    def get_competing_rows(self, block: Block) -> list[str]:
        """Returns the names of the block's rows that are not upper bounds."""
        return [name for name, seed_group in self.get_rows(block).items() if not is_upper_bound(seed_group)]

    def mark_best(self, block: Block, cells: dict[str, Cells], names: Sequence[str]) -> None:
        """Marks the best cell of each column among the rows in `names`."""
        for index, (heading, metric) in enumerate(self.columns):
            column = [(block.find_seed_group(heading, name), cells[name][index]) for name in names]
            mark_best(self.table, column, metric)

    def compute_gains(self, pairs: Sequence[tuple[Cells, Cells]], combine: Callable[[list[float]], float]) -> Cells:
        """Returns each pair's gain of the first row over the second, reduced with `combine`. NaN propagates."""
        gains = []
        for index, (_, metric) in enumerate(self.columns):
            sign = get_metric_sign(metric)
            measured, published = [], []
            for first_row, second_row in pairs:
                first, second = first_row[index], second_row[index]
                if first.value is not None and second.value is not None:
                    measured.append(sign * (first.value - second.value))
                    published.append(sign * (first.published - second.published))
            if measured:
                gains.append(NumberCell(combine(measured), published=combine(published)))
            else:
                gains.append(NumberCell(None))
        return gains

    def finalize_table(self, ignore_task_order: bool = False) -> Table:
        """Adds the notes and returns the table. With `ignore_task_order`, the task order is not a deviation."""
        notes = self.table.notes
        notes += build_seed_group_notes(self.seed_groups, self.layout.conditions)
        comparable = [seed_group for seed_group in self.seed_groups if _has_published_setup(seed_group)]
        if comparable:
            notes.append("In parentheses: the measured minus the published value.")
            find_deviations = partial(find_zaf_deviations, ignore_task_order=ignore_task_order)
            notes += build_deviation_notes(comparable, find_deviations)
        if len(comparable) < len(self.seed_groups):
            notes.append("The paper has no values for other backbones or benchmarks.")
        return self.table

    def _build_metric_cell(self, block: Block, heading: str, row: SeedGroup, metric: str) -> NumberCell:
        method = PUBLISHED_NAMES.get(row["method"], row["method"])
        benchmark, order = (row["benchmark"], heading) if self.name == "table5" else (heading, "")
        published = get_published_value(self.name, block.backbone, benchmark, method, metric, order)
        return self.build_cell(block.find_seed_group(heading, row.name), metric, published)


def add_provenance_mark(label: str, seed_groups: Sequence[SeedGroup]) -> str:
    """Appends the unknown-provenance mark to the `label` of a derived row if any of `seed_groups` has it."""
    if all(seed_group.has_provenance for seed_group in seed_groups):
        return label
    return label + UNKNOWN_PROVENANCE_MARK


def select_main_blocks(layout: BlockLayout) -> list[Block]:
    """Returns the blocks of Tables 2 and 3. See `paper.select_main_backbones`."""
    backbones = paper.select_main_backbones([block.backbone for block in layout.blocks])
    return [block for block in layout.blocks if block.backbone in backbones]


def _has_published_setup(seed_group: SeedGroup) -> bool:
    return seed_group["backbone"] in paper.BACKBONES and seed_group["benchmark"] in paper.BENCHMARKS
