"""Parses one row of a result table according to the types of its columns."""

import math
import re
import unicodedata
from typing import Any

from clbench.errors import UserError
from clbench.results.imported.aggregates import is_aggregate_label
from clbench.results.imported.units import PERCENT_COLUMNS
from clbench.results.metrics import METRIC_INFO
from clbench.results.runs import MEASUREMENT_PREFIX, RUN_FIELDS, SETTING_COLUMNS, SETUP_COLUMNS
from clbench.utils.spreadsheets import MISSING_VALUES, parse_number

#: A row's values by column name. Blank cells are absent.
ParsedRow = dict[str, Any]

_DIFFERENCE_COLUMNS = tuple(name for name, metric in METRIC_INFO.items() if metric.is_difference)
_COUNT_COLUMNS = ("n", "steps", "trainable_parameters", "skipped_images", "dropped_rows")
_INTEGER_COLUMNS = ("seed", "after_task", "task", "learned_tasks", "numerics", *_COUNT_COLUMNS)
_NUMERIC_COLUMNS = (*PERCENT_COLUMNS, *_INTEGER_COLUMNS, "train_seconds")
_NAME_COLUMNS = ("method", *SETUP_COLUMNS)
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def is_clbench_row(row: ParsedRow) -> bool:
    """Returns whether clbench produced `row`, in which case accuracies are in percent and names are case-sensitive."""
    return bool(row.get("data_fingerprint")) and not row.get("source")


def parse_row(cells: dict[str, str], location: str) -> ParsedRow:
    """Parses the non-blank `cells`. `location` identifies the row in error messages."""
    is_from_clbench = is_clbench_row(cells)
    if not cells["method"]:
        raise UserError(f"{location}: the method is empty. Fill it in or remove the row.")
    if not is_from_clbench:
        _validate_not_aggregate(cells, location)

    row: ParsedRow = {}
    for column, cell in cells.items():
        is_pandas_index = column.startswith("unnamed:")
        if not cell or is_pandas_index:
            continue
        if column in _NUMERIC_COLUMNS or column.startswith(MEASUREMENT_PREFIX):
            if cell.lower() not in MISSING_VALUES:
                row[column] = _parse_numeric_cell(column, cell, location)
        elif column in ("stores_data", "sequential"):
            row[column] = cell.lower() in ("true", "yes", "1", "1.0")
        elif column in _NAME_COLUMNS and not is_from_clbench:
            row[column] = unicodedata.normalize("NFKC", cell).lower().rstrip(".")  # "LoRA" is `lora`
        elif column in (*RUN_FIELDS, "task_name"):
            row[column] = cell
        else:
            row[column] = _parse_setting(cell)
    return row


def split_fields_and_settings(row: ParsedRow) -> tuple[ParsedRow, ParsedRow]:
    """Any column that `runs.csv` does not define is a setting."""
    keys_by_column = {column: key for key, column in SETTING_COLUMNS.items()}
    fields = {column: row[column] for column in row if column in RUN_FIELDS or column.startswith(MEASUREMENT_PREFIX)}
    settings = {keys_by_column.get(column, column): value for column, value in row.items() if column not in fields}
    settings |= {key: row[key] for key in ("precision", "eval_split") if key in row}
    return fields, settings


def _validate_not_aggregate(cells: dict[str, str], location: str) -> None:
    for column in ("method", "label", "run", "seed", "benchmark", "backbone", "task", "after_task", "task_name"):
        if is_aggregate_label(cells.get(column, "")):
            raise UserError(
                f"{location}: {column} is {cells[column]!r}, which marks a row of means. Remove the row, because the "
                "report computes the means, or rename it if it is a single run."
            )


def _parse_numeric_cell(column: str, cell: str, location: str) -> float:
    value = parse_number(cell)
    if column.startswith(MEASUREMENT_PREFIX):
        if math.isnan(value):
            raise UserError(f"{location}: {column} is {cell!r}, expected a number.")
        return value
    if column in PERCENT_COLUMNS:
        minimum = -100 if column in _DIFFERENCE_COLUMNS else 0
        if not minimum <= value <= 100:
            raise UserError(f"{location}: {column} is {cell!r}, expected a percentage from {minimum} to 100.")
        return value

    with_commas = cell.replace(".", ",") if column in _COUNT_COLUMNS else cell
    if _THOUSANDS_PATTERN.fullmatch(with_commas):
        raise UserError(f"{location}: {column} is {cell!r}. Remove the separator: it may mark thousands or decimals.")
    if not value >= 0:
        raise UserError(f"{location}: {column} is {cell!r}, expected a non-negative number.")
    if column not in _INTEGER_COLUMNS:
        return value
    if not value.is_integer():
        raise UserError(f"{location}: {column} is {cell!r}, expected an integer.")
    return int(value)


def _parse_setting(cell: str) -> Any:
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    number = parse_number(cell)
    return cell if math.isnan(number) else number
