"""Separates the values of a saved matrix from its titles, header and labels."""

import math
from dataclasses import dataclass
from pathlib import Path

from clbench.utils.spreadsheets import MISSING_VALUES, parse_number, read_cells
from clbench.utils.table_formats import strip_trailing_blanks

#: The cells of each line, keyed by line number.
Lines = dict[int, list[str]]


@dataclass(frozen=True)
class Grid:
    """A matrix's cells as strings, with its labels. A missing label is an empty string."""

    rows: Lines
    row_labels: list[str]
    #: There may be more column labels than columns with values.
    column_labels: list[str]
    #: The header cell above the row labels.
    corner_label: str


def read_grid(path: Path) -> Grid:
    """Returns the grid of a CSV, TSV or .xlsx file, or of a text file whose numbers are separated by spaces."""
    lines = _read_lines(path)
    headers = []
    for line_number, cells in list(lines.items()):
        if _has_accuracies(cells):
            break
        headers.append(lines.pop(line_number))
    label_column_count = _count_label_columns(lines)
    rows = {line_number: cells[label_column_count:] for line_number, cells in lines.items()}
    row_labels = [" ".join(filter(None, cells[:label_column_count])) for cells in lines.values()]

    # A line with too few cells to label the columns is the table's title.
    column_count = max(map(len, rows.values()), default=0)
    headers = [cells for cells in headers if sum(map(bool, cells)) >= max(column_count, 2)]
    if not headers:
        return Grid(rows, row_labels, column_labels=[], corner_label="")
    header = headers[-1]
    corner_cell_count = min(label_column_count, max(len(header) - column_count, 0))  # R omits the corner cell
    return Grid(rows, row_labels, header[corner_cell_count:], " ".join(filter(None, header[:corner_cell_count])))


def _read_lines(path: Path) -> Lines:
    """Returns the file's lines without the comments and brackets that NumPy writes."""
    lines = {}
    for line_number, cells in read_cells(path).items():
        if not cells[0].startswith("# "):
            lines[line_number] = strip_trailing_blanks([cell.strip("[] ") for cell in cells])
    lines = {line_number: cells for line_number, cells in lines.items() if cells}
    if any(len(cells) > 1 for cells in lines.values()):
        return lines

    # No line has a delimiter, so split on whitespace. A textual title or header remains one cell.
    for line_number, cells in lines.items():
        tokens = cells[0].split()
        is_row = _has_accuracies(tokens) and (_is_number(tokens[-1]) or tokens[-1].lower() in MISSING_VALUES)
        if is_row or all(map(_is_number, tokens)):
            lines[line_number] = tokens
    return lines


def _count_label_columns(lines: Lines) -> int:
    """Counts the leading columns that are empty, or contain task names or task numbers."""
    count = 0
    while any(len(cells) > count for cells in lines.values()):
        column = [cells[count] if len(cells) > count else "" for cells in lines.values()]
        if any(map(_is_number, column)) and not _is_task_numbering(column):
            break
        count += 1
    return count


def _has_accuracies(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if _is_number(cell)]
    return bool(numbers) and not _is_task_numbering(numbers)


def _is_task_numbering(cells: list[str]) -> bool:
    """Returns whether `cells` are consecutive integers that start at 0 or 1."""
    values = [parse_number(cell) for cell in cells]
    return len(cells) > 1 and any(values == list(range(start, start + len(cells))) for start in (0, 1))


def _is_number(cell: str) -> bool:
    return not math.isnan(parse_number(cell))
