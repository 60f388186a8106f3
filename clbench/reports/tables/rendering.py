"""Renders a table for the terminal, and as CSV, Markdown and LaTeX. Special characters are escaped in each."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import rich.box
import rich.table
from rich.measure import Measurement
from rich.text import Text

from clbench.reports.tables.latex import to_latex
from clbench.reports.tables.table import Cell, NumberCell, Table, is_best
from clbench.utils.console import stdout_console
from clbench.utils.files import write_atomically
from clbench.utils.spreadsheets import write_csv

UNLIMITED_LINE_LENGTH = 10_000
BLOCK_TITLE_LINE_LENGTH = 30


def print_table(table: Table) -> None:
    """Prints `table`, split by columns if it is too wide, since wrapping would break up its numbers."""
    stdout_console.print(f"\n{table.title}", style="bold")
    for columns in _split_for_terminal(table):
        stdout_console.print(_build_rich_table(table, columns), crop=False)
    for note in table.notes:
        stdout_console.print(note, style="dim")


def save_table(table: Table, path: Path) -> None:
    """Writes `table` in the format given by the suffix of `path`: `.csv`, or a key of TEXT_FORMATS."""
    if path.suffix == ".csv":
        write_csv(to_dataframe(table), path)
        return
    write_atomically(path, TEXT_FORMATS[path.suffix](table).encode())


def to_dataframe(table: Table) -> pd.DataFrame:
    """Returns the unrounded values, with extra columns for any standard deviations and published values."""
    parts = [pd.DataFrame([row.labels for row in table.rows], columns=table.labels)]
    for index, (heading, title) in enumerate(table.columns):
        name = _format_column_name(heading, table.csv_titles.get(title, title))
        cells = [row.cells[index] for row in table.rows]
        values = [cell.value_or_nan if isinstance(cell, NumberCell) else cell for cell in cells]
        parts.append(pd.DataFrame({name: values}))

        numbers = [cell if isinstance(cell, NumberCell) else NumberCell(None) for cell in cells]
        extras = {
            f"{name} sd": [cell.sd for cell in numbers],
            f"{name} published": [cell.published for cell in numbers],
            f"{name} difference": [cell.value_or_nan - cell.published for cell in numbers],
        }
        parts.append(pd.DataFrame(extras).dropna(axis=1, how="all"))
    return pd.concat(parts, axis=1)


def to_markdown(table: Table) -> str:
    titles = [_format_column_name(heading, title) for heading, title in table.columns]
    alignments = ["---" for _ in table.labels] + ["---:" for _ in table.columns]
    lines = [
        f"# {_escape_markdown(table.title)}",
        "",
        _format_markdown_row([*table.labels, *titles]),
        _format_markdown_row(alignments),
    ]
    lines += [_format_markdown_row([*row.labels, *row.cells]) for row in table.rows]
    if table.notes:
        lines.append("")
        lines += [f"- {_escape_markdown(note)}" for note in table.notes]
    return "\n".join(lines) + "\n"


#: The formatters by file suffix. A report writes each table in all of these formats and as CSV.
TEXT_FORMATS = {".md": to_markdown, ".tex": to_latex}


def _split_for_terminal(table: Table) -> list[list[int]]:
    """Returns the column indices of each part. A table without headings or blocks is never split."""
    if not (table.has_headings or table.has_row_blocks):
        return [list(range(len(table.columns)))]
    parts: list[list[int]] = [[]]
    for columns in table.get_column_groups():
        line_length = _build_rich_table(table, parts[-1] + columns).width or 0
        # A single leading column, such as the seed count, never forms a part by itself.
        can_split = len(parts[-1]) > 1
        if can_split and line_length > stdout_console.width:
            parts.append([])
        parts[-1] += columns
    return parts


def _build_rich_table(table: Table, columns: list[int]) -> rich.table.Table:
    """Block titles get a line above their rows instead of a column, which leaves more space for the numbers."""
    first_label = table.block_label_count
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for label in table.labels[first_label:]:
        rich_table.add_column(Text(label), no_wrap=True)
    for index in columns:
        heading, title = table.columns[index]
        rich_table.add_column(Text(f"{heading}\n{title}".strip()), justify="right", no_wrap=True)

    previous_title = ""
    for row in table.rows:
        if row.rule_above:
            rich_table.add_section()
        block_title = ", ".join(row.labels[:first_label])
        if block_title != previous_title:
            previous_title = block_title
            rich_table.add_row(Text(textwrap.fill(previous_title, BLOCK_TITLE_LINE_LENGTH), "italic"))
        cells = [*row.labels[first_label:], *(row.cells[index] for index in columns)]
        rich_table.add_row(*(Text(str(cell), "bold" if is_best(cell) else "") for cell in cells))
    options = stdout_console.options.update_width(UNLIMITED_LINE_LENGTH)
    rich_table.width = Measurement.get(stdout_console, options, rich_table).maximum
    return rich_table


def _format_column_name(heading: str, title: str) -> str:
    return f"{heading} {title}".strip()


def _format_markdown_row(cells: Sequence[Cell]) -> str:
    texts = []
    for cell in cells:
        text = _escape_markdown(str(cell))
        texts.append(f"**{text}**" if is_best(cell) else text)
    return "| " + " | ".join(texts) + " |"


def _escape_markdown(text: str) -> str:
    """Returns `text` on one line, with Markdown's special characters escaped."""
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", one_line)
