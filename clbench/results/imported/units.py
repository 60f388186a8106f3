"""Applies the unit that a result file states: a percent sign in a cell or a header, or the column `unit`."""

import re

from clbench.errors import UserError
from clbench.results.metrics import METRIC_INFO
from clbench.utils.spreadsheets import parse_number

PERCENT_COLUMNS = ("accuracy", "final_space_accuracy", *METRIC_INFO)
#: The endings of a header such as "FFM (%)", as `normalize_column_name` normalizes them.
PERCENT_SUFFIXES = ("_(%)", "(%)", "_[%]", "[%]", "_%", "%")
_TYPOGRAPHIC_MINUS = re.compile("^[\N{MINUS SIGN}\N{EN DASH}](?=[\\d.,])")


def is_possible_fraction(cell: str) -> bool:
    """Returns whether `cell` is valid in both units: nonzero, within [-1, 1], and without a percent sign."""
    return not cell.endswith("%") and 0 < abs(parse_number(cell)) <= 1


def is_percentage(cell: str) -> bool:
    """Returns whether `cell` can only be a percentage. Zero is the same in both units."""
    value = parse_number(cell)
    return value > 1 or (value > 0 and cell.endswith("%"))


def strip_percent_suffix(column: str) -> str:
    """Returns `ffm` for `ffm_(%)`. A column that is not a metric is returned unchanged."""
    names = (column.removesuffix(suffix) for suffix in PERCENT_SUFFIXES)
    return next((name for name in names if name in PERCENT_COLUMNS), column)


def convert_to_percent(cells: dict[str, str], location: str, default_unit: str = "") -> dict[str, str]:
    """Returns a row with its metrics in percent, and without the column `unit` or the suffixes of its columns.

    Raises UserError for a value that may be a fraction and has no unit. `location` names the row in messages.
    """
    row_unit = cells.get("unit", "").lower() or default_unit
    if row_unit not in ("percent", "%", "fraction", ""):
        raise UserError(f"{location}: unit is {cells['unit']!r}. Use 'percent' or 'fraction'.")

    converted_cells = {}
    for header, cell in cells.items():
        column = strip_percent_suffix(header)
        if column in converted_cells:
            raise UserError(f"{location}: the column {column} occurs twice. Remove one.")
        if column in PERCENT_COLUMNS:
            unit = row_unit if column == header else "percent"
            converted_cells[column] = _convert_cell(_TYPOGRAPHIC_MINUS.sub("-", cell), unit, f"{location}: {column}")
        elif column != "unit":
            converted_cells[column] = cell
    return converted_cells


def _convert_cell(cell: str, unit: str, location: str) -> str:
    value = parse_number(cell)
    if unit == "fraction" and abs(value) > 1 and not cell.endswith("%"):
        raise UserError(f"{location} is {cell}, but unit is 'fraction'. Correct it, or write {cell}% for a percentage.")
    if not is_possible_fraction(cell):
        return cell
    if not unit:
        raise UserError(
            f"{location} is {cell}, which may be a fraction ({100 * value:.6g}%) or a percentage ({value:.6g}%). "
            "State the unit: add a column unit with the value percent or fraction, or write the percent sign."
        )
    return f"{100 * value:.12g}" if unit == "fraction" else cell
