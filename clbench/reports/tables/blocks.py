"""Lays out comparison groups with one block of rows per backbone, and the benchmarks side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from clbench import paper
from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups, get_sort_key
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.utils.grouping import group_by

UNNAMED = "unknown"


@dataclass
class Block:
    """Comparison groups with the same backbone and conditions, keyed by their column heading."""

    backbone: str
    conditions: list[str]
    groups: dict[str, ComparisonGroup] = field(default_factory=dict)
    title: str = ""

    @property
    def seed_groups(self) -> list[SeedGroup]:
        return get_seed_groups(self.groups.values())

    def get_rows(self, order: tuple[str, ...] = paper.METHODS) -> dict[str, SeedGroup]:
        """Maps each row name to a representative seed group. The methods in `order` come first."""
        seed_groups = sorted(self.seed_groups, key=lambda seed_group: get_sort_key(seed_group["method"], order))
        rows: dict[str, SeedGroup] = {}
        for seed_group in seed_groups:
            # The longest title has the footnote marks that any of the row's cells needs.
            if seed_group.name not in rows or len(seed_group.title) > len(rows[seed_group.name].title):
                rows[seed_group.name] = seed_group
        return rows

    def get_row_name(self, method: str) -> str:
        """Returns the name of `method`'s row, which may be a label or include settings, or `method` if not unique."""
        names = {
            seed_group.name for seed_group in self.seed_groups if method in (seed_group.name, seed_group["method"])
        }
        return names.pop() if len(names) == 1 else method

    def find_seed_group(self, heading: str, name: str) -> SeedGroup | None:
        """Returns the seed group in row `name` under `heading`, or None if it has no finished run."""
        candidates = self.groups[heading].seed_groups if heading in self.groups else []
        return next((candidate for candidate in candidates if candidate.name == name and candidate.finished_runs), None)


@dataclass
class BlockLayout:
    blocks: list[Block]
    #: The column headings, usually the benchmarks.
    headings: list[str]
    #: The conditions that all blocks share.
    conditions: list[str]


def get_benchmark_name(group: ComparisonGroup) -> str:
    return group["benchmark"] or UNNAMED


def arrange_blocks(
    groups: Sequence[ComparisonGroup],
    get_heading: Callable[[ComparisonGroup], str] = get_benchmark_name,
    get_conditions: Callable[[ComparisonGroup], list[str]] = lambda group: group.conditions,
) -> BlockLayout:
    """Assigns `groups` to blocks. Groups share a block if they differ only in their heading."""
    blocks: list[Block] = []
    for group in groups:
        heading, setup = get_heading(group), (group["backbone"] or UNNAMED, get_conditions(group))
        for block in blocks:
            if (block.backbone, block.conditions) == setup and heading not in block.groups:
                block.groups[heading] = group
                break
        else:
            blocks.append(Block(*setup, groups={heading: group}))

    common_conditions = find_common_conditions([block.conditions for block in blocks])
    _assign_titles(blocks, common_conditions)
    headings = sorted({get_heading(group) for group in groups}, key=lambda name: get_sort_key(name, paper.BENCHMARKS))
    return BlockLayout(blocks, headings, common_conditions)


def find_common_conditions(condition_lists: Sequence[list[str]]) -> list[str]:
    first, *others = condition_lists or [[]]
    return [condition for condition in first if all(condition in conditions for conditions in others)]


def _assign_titles(blocks: list[Block], common_conditions: list[str]) -> None:
    for block in blocks:
        conditions = [condition for condition in block.conditions if condition not in common_conditions]
        block.title = ", ".join([block.backbone, *conditions])
    for duplicates in group_by(blocks, lambda block: block.title):
        if len(duplicates) == 1:
            continue
        for block in duplicates:
            # Only the full group titles are guaranteed to be unique.
            block.title = "; ".join(group.title for group in block.groups.values())
