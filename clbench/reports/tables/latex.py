"""Formats a table as a LaTeX `tabular` for a two-column article. Requires booktabs, and graphicx for scaling."""

import math
import textwrap
from dataclasses import replace

from pylatexenc.latexencode import unicode_to_latex

from clbench.reports.tables.table import Cell, NumberCell, Table, TableRow

#: The line lengths, in characters, that fit a column and a page when `\small` is scaled to about 7 points.
MAX_COLUMN_LENGTH, MAX_PAGE_LENGTH = 66, 134
#: Longer row labels are wrapped.
MAX_LABEL_LENGTH = 28
#: The lines per page, with space for a caption.
MAX_LINES = 52
#: `\providecommand` lets a document without graphicx compile, with unscaled tables.
_GROUP_START = r"\begingroup\small\setlength{\tabcolsep}{3pt}\providecommand{\resizebox}[3]{#3}%"
#: Equivalent to adjustbox's `max width=\linewidth`.
_RESIZE = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


def to_latex(table: Table) -> str:
    """Returns a file for `\\input`. Leading comments give the title, the notes and the float environment to use."""
    if _count_lines(table) > MAX_LINES:
        table = _drop_published_values(table)

    comments = [table.title, *table.notes]
    if _estimate_line_length(table, list(range(len(table.columns)))) <= MAX_COLUMN_LENGTH:
        comments.append("Fits one column of a two-column article: use a table environment.")
    else:
        comments.append("Needs the full page width: use a table* environment.")
    comments.append("Requires the packages booktabs and graphicx.")
    if _count_lines(table) > MAX_LINES:
        comments.append("May be taller than a page. Report on fewer runs or metrics at a time.")

    lines = [f"% {' '.join(comment.split())}" for comment in comments]
    tabulars = [f"{_RESIZE}{{%\n{_format_tabular(table, columns)}}}%" for columns in _split_columns(table)]
    lines += [_GROUP_START, "\n\\par\\medskip\n".join(tabulars), r"\endgroup"]
    return "\n".join(lines) + "\n"


def _estimate_line_length(table: Table, columns: list[int]) -> int:
    """Returns the approximate length of a row, in characters, with the labels and the given `columns`."""
    labels = zip(table.labels, *(row.labels for row in table.rows), strict=True)
    lengths = [min(max(map(len, texts)), MAX_LABEL_LENGTH) for texts in labels][table.block_label_count :]
    return sum(lengths) + sum(1 + _get_column_length(table, index) for index in columns)


def _get_column_length(table: Table, index: int) -> int:
    """Column titles wrap at spaces, so only their longest word counts."""
    _, title = table.columns[index]
    cells = [str(row.cells[index]).replace(" ", "") for row in table.rows]
    return max(map(len, title.split() + cells), default=1)


def _split_columns(table: Table) -> list[list[int]]:
    """Returns the column indices of each tabular. A table wider than a page becomes several, stacked vertically."""
    parts: list[list[int]] = [[]]
    for group in table.get_column_groups():
        fits_page = _estimate_line_length(table, group) <= MAX_PAGE_LENGTH
        for columns in [group] if fits_page else [[index] for index in group]:
            if parts[-1] and _estimate_line_length(table, parts[-1] + columns) > MAX_PAGE_LENGTH:
                parts.append([])
            parts[-1] += columns
    return parts


def _count_lines(table: Table) -> int:
    line_count = len(table.rows)
    if table.has_row_blocks:
        line_count += len({tuple(row.labels[:-1]) for row in table.rows})
    return line_count * len(_split_columns(table))


def _drop_published_values(table: Table) -> Table:
    """Drops the published rows or, if there are none, the differences from published values."""
    rows = [row for row in table.rows if not row.is_published]
    if len(rows) == len(table.rows):
        rows = [replace(row, cells=list(map(_drop_difference, row.cells))) for row in rows]
    if _format_cells(rows) == _format_cells(table.rows):
        return table
    note = "Published values are omitted so that the table fits on a page. The .md and .csv files include them."
    return replace(table, rows=rows, notes=[*table.notes, note])


def _format_cells(rows: list[TableRow]) -> list[str]:
    return [str(cell) for row in rows for cell in row.cells]


def _drop_difference(cell: Cell) -> Cell:
    return replace(cell, published=math.nan) if isinstance(cell, NumberCell) else cell


def _format_tabular(table: Table, columns: list[int]) -> str:
    first_label = table.block_label_count
    label_count = len(table.labels) - first_label

    def format_row(labels: list[str], cells: list[str]) -> str:
        texts = [_wrap_text(label, MAX_LABEL_LENGTH, "l", "t") for label in labels[first_label:]]
        # The braces stop a leading [ or * from being parsed as an option of the previous row's \\.
        return "{}" + " & ".join(texts + cells) + r" \\"

    lines = [rf"\begin{{tabular}}{{@{{}}{'l' * label_count}{'r' * len(columns)}@{{}}}}", r"\toprule"]
    if table.has_headings:
        lines += _format_headings(table, columns, label_count)
    titles = [_wrap_text(table.columns[index][1], _get_column_length(table, index), "r", "b") for index in columns]
    lines += [format_row(table.labels, titles), r"\midrule"]

    line_length = _estimate_line_length(table, columns)
    block_labels: list[str] = []
    for row in table.rows:
        if row.rule_above:
            lines.append(r"\midrule")
        if row.labels[:first_label] != block_labels:
            block_labels = row.labels[:first_label]
            title = _wrap_text(", ".join(block_labels), line_length, "l", "t")
            lines.append(rf"\multicolumn{{{label_count + len(columns)}}}{{@{{}}l@{{}}}}{{\itshape {title}}} \\")
        lines.append(format_row(row.labels, [_format_cell(row.cells[index]) for index in columns]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _format_headings(table: Table, columns: list[int], label_count: int) -> list[str]:
    """Returns the row of column headings and the line with their `\\cmidrule` commands."""
    cells = [""] * label_count
    rules = ""
    start = label_count + 1
    for heading, indices in table.get_column_spans(columns):
        span_length = sum(1 + _get_column_length(table, index) for index in indices)
        text = _wrap_text(heading, span_length, "c", "b")
        is_last = indices[-1] == columns[-1]
        alignment = "c@{}" if is_last else "c"
        cells.append(rf"\multicolumn{{{len(indices)}}}{{{alignment}}}{{{text}}}")
        if heading:
            trim = "l" if is_last else "lr"
            rules += rf"\cmidrule({trim}){{{start}-{start + len(indices) - 1}}}"
        start += len(indices)
    return [" & ".join(cells) + r" \\", rules]


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return _escape_latex(cell)
    if cell.value is None:
        return str(cell)
    value, std, difference = (_escape_latex(part.replace("-", "\N{MINUS SIGN}")) for part in cell.format_parts())
    text = rf"\textbf{{{value}}}" if cell.is_best else value
    if std:
        text += rf"{{\scriptsize$\pm${std}}}"
    if cell.is_significant:
        text += "$^*$"
    if difference:
        text += rf"{{\scriptsize~({difference})}}"
    return text


def _wrap_text(text: str, line_length: int, horizontal_alignment: str, vertical_alignment: str) -> str:
    """Returns the escaped `text`, as a nested tabular if it is longer than `line_length` characters."""
    lines = [_escape_latex(line) for line in textwrap.wrap(text, line_length)]
    if len(lines) <= 1:
        return "".join(lines)
    rows = r"\\{}".join(lines)
    return rf"\begin{{tabular}}[{vertical_alignment}]{{@{{}}{horizontal_alignment}@{{}}}}{rows}\end{{tabular}}"


def _escape_latex(text: str) -> str:
    one_line = " ".join(text.split())
    escaped = unicode_to_latex(one_line, unknown_char_policy="replace", unknown_char_warning=False)
    return escaped.replace("|", r"\textbar{}")
