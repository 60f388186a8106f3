"""Reads tables as spreadsheet programs save them, and writes CSV files with formulas escaped."""

import math
import re
from collections import Counter
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from clbench.errors import UserError
from clbench.utils.files import write_atomically
from clbench.utils.table_formats import (
    Layouts,
    MissingColumnsError,
    NumberedCells,
    describe_layouts,
    normalize_column_name,
    read_table_file,
    strip_trailing_blanks,
)

#: Maps a row number to the row's unparsed cells, keyed by normalized column name.
TextRows = dict[int, dict[str, str]]
#: The lowercase spellings of a missing value.
MISSING_VALUES = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "nan", "na", "n/a", "#n/a", "none", "null"}
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?\s*%?", re.IGNORECASE)
_FORMULA_START = r"[=+\-@\t\r]"
_FORMULA_ESCAPE_PATTERN = re.compile(f"^'(?={_FORMULA_START})")
#: An unnamed column is this prefix plus its position. It cannot collide, since normalized names have no spaces.
_UNNAMED_PREFIX = "number "


def read_cells(path: Path, layouts: Layouts = ()) -> NumberedCells:
    """Returns the table's stripped cells by row number, without blank rows."""
    rows = {}
    for row_number, cells in read_table_file(path, layouts).items():
        stripped_cells = [cell.strip() for cell in cells]
        if any(stripped_cells):
            rows[row_number] = stripped_cells
    return rows


def read_raw_rows(path: Path, layouts: Layouts) -> TextRows:
    """Returns the rows below the first header that matches one of `layouts`."""
    header, body = _split_header_and_body(path, layouts)
    names = [normalize_column_name(label) or f"{_UNNAMED_PREFIX}{number}" for number, label in enumerate(header, 1)]
    duplicate_names = [name for name, count in Counter(names).items() if count > 1]
    if duplicate_names:
        raise UserError(f"{path} has the column {duplicate_names[0]} twice. Remove one.")
    named_column_count = len(strip_trailing_blanks(header))
    # An extra delimiter shifts a row's cells, even if the last cell is empty.
    min_row_length = min(map(len, body.values()), default=0)
    column_count = max(len(header), min_row_length)
    rows = {}
    for row_number, cells in body.items():
        if any(cells[named_column_count:]) or len(cells) > column_count:
            raise UserError(
                f"{path}, row {row_number}: more cells than the header has names. Quote text that contains the "
                "delimiter, and name every column."
            )
        rows[row_number] = dict(zip_longest(names[:named_column_count], cells[:named_column_count], fillvalue=""))
    return rows


def read_optional_rows(path: Path, layouts: Layouts) -> TextRows:
    """Like `read_raw_rows`, but returns {} if the file is not a table with the columns of one of `layouts`."""
    try:
        return read_raw_rows(path, layouts)
    except MissingColumnsError:
        return {}


def read_rows(path: Path, layouts: Layouts) -> TextRows:
    """Like `read_raw_rows`, but drops unnamed columns and removes the formula escapes of `write_csv`."""
    return {
        row_number: {name: unescape_formula(cell) for name, cell in row.items() if not name.startswith(_UNNAMED_PREFIX)}
        for row_number, row in read_raw_rows(path, layouts).items()
    }


def unescape_formula(cell: str) -> str:
    """Removes the apostrophe with which `write_csv` escapes a formula."""
    return _FORMULA_ESCAPE_PATTERN.sub("", cell)


def parse_number(cell: str) -> float:
    """Parses a number with a decimal point or comma and an optional percent sign. Returns NaN if it is invalid."""
    if not _NUMBER_PATTERN.fullmatch(cell):
        return math.nan
    return float(cell.rstrip("%").replace(",", "."))


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Writes `table` atomically. Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    formula_pattern = re.compile(f"^({_FORMULA_START})")
    escaped_table = table.replace(formula_pattern.pattern, r"'\1", regex=True)
    escaped_table = escaped_table.rename(columns=lambda label: formula_pattern.sub(r"'\1", label))
    write_atomically(path, escaped_table.to_csv(index=False).encode())


def _split_header_and_body(path: Path, layouts: Layouts) -> tuple[list[str], NumberedCells]:
    rows = read_cells(path, layouts)
    for header_number, header in rows.items():
        names = set(map(normalize_column_name, header))
        if any(names.issuperset(layout) for layout in layouts):
            # Concatenated files repeat the header.
            body = {number: cells for number, cells in rows.items() if number > header_number and cells != header}
            return header, body
    first_row = ",".join(next(iter(rows.values()), []))[:120]
    hint = f"Add one, or rename the columns if its first row ({first_row}) is the header." if rows else "It is empty."
    raise MissingColumnsError(f"{path} has no header row with the columns {describe_layouts(layouts)}. {hint}")
