"""A table of numbers, independent of its output format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

MISSING = "missing"
NOT_APPLICABLE = "-"
SIGNIFICANT_MARK = "*"


@dataclass
class NumberCell:
    """A table cell with a measured value and its display options."""

    #: None if not applicable, and NaN if a run is missing.
    value: float | None
    #: The standard deviation over seeds.
    sd: float = math.nan
    published: float = math.nan
    is_best: bool = False
    #: Whether the difference from the baseline is significant.
    is_significant: bool = False
    format_spec: str = ".2f"
    is_signed: bool = False
    #: A multiplier for display only, such as 3600 to show hours as seconds. CSV files get the unscaled value.
    display_scale: float = 1

    @classmethod
    def from_value(cls, value: float, format_spec: str = ".2f") -> "NumberCell":
        """Returns the cell for a finished run, where NaN means "not applicable" instead of "missing"."""
        return cls(None if math.isnan(value) else value, format_spec=format_spec)

    @property
    def value_or_nan(self) -> float:
        return math.nan if self.value is None else self.value

    def format_parts(self) -> tuple[str, str, str]:
        """Formats the value, standard deviation and difference from `published`. The last two may be empty."""
        if self.value is None:
            return NOT_APPLICABLE, "", ""
        if math.isnan(self.value):
            return MISSING, "", ""
        sign = "+" if self.is_signed else ""
        value = f"{self.display_scale * self.value:{sign}z{self.format_spec}}"
        std = difference = ""
        if not math.isnan(self.sd):
            std = f"{self.display_scale * self.sd:{self.format_spec}}"
        if not math.isnan(self.published):
            difference = f"{self.display_scale * (self.value - self.published):+z{self.format_spec}}"
        return value, std, difference

    def __str__(self) -> str:
        text, std, difference = self.format_parts()
        if std:
            text += f" ± {std}"
        if self.is_significant:
            text += SIGNIFICANT_MARK
        if difference:
            text += f" ({difference})"
        return text


Cell = NumberCell | str


@dataclass
class TableRow:
    labels: list[str]
    cells: list[Cell]
    rule_above: bool
    #: Whether the row has only published values.
    is_published: bool = False


@dataclass
class Table:
    """Rows of cells with a title and notes. See `rendering.py` for the output formats."""

    title: str
    #: The titles of the leading columns, which identify a row.
    labels: list[str]
    #: The data columns as (heading, title). Adjacent columns share their heading, which may be empty.
    columns: list[tuple[str, str]]
    rows: list[TableRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: If set, the last label names a row, and the preceding labels name its block of rows.
    has_row_blocks: bool = False
    #: Maps displayed column titles to CSV column titles, for columns with a `display_scale`.
    csv_titles: dict[str, str] = field(default_factory=dict)

    def add_row(self, labels: Sequence[str], cells: Sequence[Cell], rule_above: bool = False) -> None:
        """Appends a row. The first row never has a rule above it."""
        self.rows.append(TableRow(list(labels), list(cells), rule_above and bool(self.rows)))

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def get_column_spans(self, columns: Sequence[int] | None = None) -> list[tuple[str, list[int]]]:
        """Returns each heading with the indices of its columns, among `columns` (default: all)."""
        if columns is None:
            columns = range(len(self.columns))
        by_heading = groupby(columns, key=lambda index: self.columns[index][0])
        return [(heading, list(indices)) for heading, indices in by_heading]

    def get_column_groups(self) -> list[list[int]]:
        """Returns the groups of column indices that stay together when the table is split."""
        groups = []
        for heading, indices in self.get_column_spans():
            if heading:
                groups.append(indices)
            else:
                groups += [[index] for index in indices]
        return groups

    @property
    def block_label_count(self) -> int:
        """The number of leading labels that form a block's title."""
        return len(self.labels) - 1 if self.has_row_blocks else 0

    @property
    def has_headings(self) -> bool:
        return any(heading for heading, _ in self.columns)


def is_best(cell: Cell) -> bool:
    return isinstance(cell, NumberCell) and cell.is_best
