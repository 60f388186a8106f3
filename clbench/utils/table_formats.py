"""Parses each supported table format into rows of strings. To add a format, register its reader in `_READERS`."""

import csv
import io
import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import openpyxl
import pyarrow.parquet

from clbench.errors import UserError, format_truncated_list
from clbench.utils.file_types import validate_file_type, validate_text_file
from clbench.utils.paths import is_file

MAX_TABLE_BYTES = 500 * 2**20
_BINARY_SUFFIXES = (".xlsx", ".parquet")
_MULTILINE_OBJECT_START = re.compile(r"\s*\{[ \t]*[\r\n]")

#: Alternative sets of required columns. A table must have all the columns of one of them.
Layouts = Sequence[Sequence[str]]
#: The cells of each row, keyed by the row number that error messages show.
NumberedCells = dict[int, list[str]]


class MissingColumnsError(UserError):
    """The file is not a table with the columns that the caller expects."""


def read_table_file(path: Path, layouts: Layouts) -> NumberedCells:
    """Returns all cells of a table, in the format given by its suffix. An unknown suffix is read as CSV."""
    _validate_file(path, is_text=path.suffix.lower() not in _BINARY_SUFFIXES)
    reader = _READERS.get(path.suffix.lower(), _read_delimited)
    try:
        return reader(path, layouts)
    except (OSError, ValueError, KeyError, SyntaxError, NotImplementedError, BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} cannot be read as a table ({error}). It is corrupt, or its format is not {path.suffix}: "
            "download or save it again, or correct its suffix."
        ) from None


def read_table_text(path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or UTF-32.

    Any other encoding raises UserError, because the file does not declare its code page and a guess could corrupt text.
    """
    _validate_file(path, is_text=True)
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: invalid UTF-8. Save the file in UTF-8 (in Excel, as 'CSV UTF-8'), or as "
            ".xlsx."
        ) from None
    if "\0" in text:
        raise UserError(f"{path} cannot be read as a table (it has null bytes). Download or save it again.")
    return text


def normalize_column_name(label: str) -> str:
    """Returns `label` stripped and in lowercase, with whitespace replaced by `_`."""
    return re.sub(r"\s+", "_", label.strip().lower())


def describe_layouts(layouts: Layouts) -> str:
    return " or ".join(",".join(layout) for layout in layouts)


def strip_trailing_blanks(cells: list[str]) -> list[str]:
    end = len(cells)
    while end > 0 and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _validate_file(path: Path, is_text: bool) -> None:
    if not is_file(path):
        raise UserError(f"There is no file {path}. Check the path.")
    validate_file_type(path)
    if is_text:
        validate_text_file(path)
    _validate_size(path, path.stat().st_size)


def _validate_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(
            f"{path} has {size >> 20} MB, which exceeds the limit for a table of {MAX_TABLE_BYTES >> 20} MB. Use fewer "
            "rows."
        )


def _read_delimited(path: Path, layouts: Layouts) -> NumberedCells:
    text = read_table_text(path)
    delimiter = _detect_delimiter(text, layouts)
    rows: NumberedCells = {}
    try:
        for cells in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True):
            rows[len(rows) + 1] = cells
    except csv.Error as error:
        raise UserError(f"{path}, row {len(rows) + 1}: invalid CSV ({error}). Check its quotes.") from None
    return rows


def _detect_delimiter(text: str, layouts: Layouts) -> str:
    """Captions can contain any delimiter, so only the header is inspected if the file has one."""
    lines = [line for line in text.splitlines() if line.strip()]
    for line in lines:
        words = set(re.split(r"\W+", line.lower()))
        if any(words.issuperset(layout) for layout in layouts):
            lines = [line]
            break
    for candidate in ("\t", ";"):  # a comma may be a decimal separator, so it is the fallback
        matching_line_count = sum(candidate in line for line in lines)
        if 2 * matching_line_count >= len(lines):
            return candidate
    return ","


def _read_workbook(path: Path, layouts: Layouts) -> NumberedCells:
    with ZipFile(path) as archive:
        _validate_size(path, sum(member.file_size for member in archive.infolist()))
    rows_by_sheet = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs write incorrect dimensions
            rows = [strip_trailing_blanks(list(map(_format_workbook_cell, cells))) for cells in sheet.iter_rows()]
            if any(rows):
                rows_by_sheet[sheet.title] = rows
    if len(rows_by_sheet) > 1:
        raise UserError(f"{path} has the sheets {format_truncated_list(rows_by_sheet)}, expected a single sheet.")
    only_sheet = next(iter(rows_by_sheet.values()), [])
    return dict(enumerate(only_sheet, start=1))


def _format_workbook_cell(cell: Any) -> str:
    """Returns the cell as a spreadsheet displays it. Its number format can turn 0.9 into 90%, or 7 into 007."""
    if cell.value is None:
        return ""
    if cell.data_type == "n":
        unquoted_format = re.sub(r'".*?"|\\.', "", cell.number_format)  # a quoted percent sign is a literal
        if "%" in unquoted_format:
            return f"{100 * cell.value:.15g}%"
        if set(cell.number_format) == {"0"}:
            return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value)


def _read_json(path: Path, layouts: Layouts) -> NumberedCells:
    """Reads a JSON list of objects, or JSON Lines. Either can occur with either suffix."""
    text = read_table_text(path)
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_build_object_with_unique_keys)
    line_location = ""
    try:
        if text.lstrip().startswith("["):
            objects = dict(enumerate(decoder.decode(text), start=1))
        elif _MULTILINE_OBJECT_START.match(text):
            decoder.decode(text)  # Reports a syntax error at its own line.
            raise _make_format_error(path, layouts, "it is one JSON object")
        else:
            objects = {}
            for row_number, line in enumerate(text.split("\n"), start=1):
                line_location = f"line {row_number}, "
                if line.strip():
                    objects[row_number] = decoder.decode(line)
    except json.JSONDecodeError as error:
        location = line_location or f"line {error.lineno}, "
        raise _make_format_error(path, layouts, f"{location}column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise _make_format_error(path, layouts, str(error)) from None
    return _convert_objects_to_cells(path, objects, layouts)


def _build_object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"an object has the key {key} twice")
        values[key] = value
    return values


def _read_parquet(path: Path, layouts: Layouts) -> NumberedCells:
    with pyarrow.parquet.ParquetFile(path) as file:
        row_groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        _validate_size(path, sum(group.total_byte_size for group in row_groups))
        table = file.read()
    if len(set(table.column_names)) < len(table.column_names):
        raise UserError(f"{path} has duplicate column names. Remove one of the columns.")
    return _convert_objects_to_cells(path, dict(enumerate(table.to_pylist(), start=1)), layouts)


def _convert_objects_to_cells(path: Path, objects: Mapping[int, Any], layouts: Layouts) -> NumberedCells:
    """Returns the union of the objects' keys as row 0, and the values of each object under its row number."""
    keys: dict[str, None] = {}
    for row_number, values in objects.items():
        if not isinstance(values, dict):
            raise _make_format_error(path, layouts, f"row {row_number} is not an object")
        keys.update(dict.fromkeys(values))
    names = {key: normalize_column_name(key) for key in keys}
    if layouts and not any(set(layout) <= set(names.values()) for layout in layouts):
        raise _make_format_error(path, layouts, f"its keys are {format_truncated_list(keys, max_count=8) or 'none'}")

    required_names = {name for layout in layouts for name in layout}
    rows = {0: list(keys)}
    for row_number, values in objects.items():
        for key, value in values.items():
            if names[key] in required_names and isinstance(value, list | dict | bytes):
                raise _make_format_error(path, layouts, f"in row {row_number}, {key} is not a string or number")
        rows[row_number] = [format_cell(values.get(key)) for key in keys]
    return rows


def format_cell(value: Any) -> str:
    """Returns a JSON or Parquet value as text. Null and NaN are empty."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return "" if value is None or is_nan else str(value)


def _make_format_error(path: Path, layouts: Layouts, reason: str) -> UserError:
    columns = f"the columns {describe_layouts(layouts)}" if layouts else "plain columns"
    return MissingColumnsError(
        f"{path} is not a table with {columns} ({reason}). Their values must be strings or numbers. "
        "In JSON, a table is a list of objects, or one object on each line."
    )


_READERS: dict[str, Callable[[Path, Layouts], NumberedCells]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_delimited,
    ".xlsx": _read_workbook,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
TABLE_SUFFIXES = tuple(_READERS)
