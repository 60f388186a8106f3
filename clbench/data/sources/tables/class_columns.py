"""Finds the columns of a table that hold each row's class id and class name."""

import re
from collections.abc import Mapping
from pathlib import Path

from clbench.data.sources.labels.class_identifiers import (
    are_serial_ids,
    is_identifier,
    is_number,
    is_placeholder,
    normalize_label,
)
from clbench.data.sources.labels.class_names import normalize_class_name
from clbench.data.sources.tables.columns import TableRows, get_required_cell
from clbench.errors import UserError

_ID_COLUMN = re.compile(r"(class|label)[-_]?(id|idx|index|num|number)|wnid|synset(_id)?")
NAME_COLUMN = re.compile(r"(class|label)[-_]?(names?|text|str|string)|text_label")
#: These may also hold a coarser category or an image's title, so they supply names only for labels that are not names.
_GENERIC_NAME_COLUMNS = ("name", "class", "category", "category_name")
_SAMPLE_COLUMNS = ("task", "image", "label", "split")


def read_class_columns(
    path: Path, rows: TableRows, label_names: Mapping[str, str]
) -> tuple[dict[int, str], dict[str, str]]:
    """Returns each row's class id by row number, and each class's name by id, for the rows of one task.

    Without an id column the id is the `label`. Without a name column the name is `label_names[label]`, or else
    the label itself.
    """
    labels = _read_column(path, rows, "label")
    names = {row_number: label_names.get(label, label) for row_number, label in labels.items()}
    columns = [column for column in next(iter(rows.values())) if any(row[column] for row in rows.values())]

    name_column = _select_name_column(path, rows, columns, names)
    if name_column is not None:
        names = _read_column(path, rows, name_column)
    id_column = next(filter(_ID_COLUMN.fullmatch, columns), None)
    ids = labels
    are_labels_ids = bool(label_names) or (name_column is not None and _are_identifiers(labels))
    if id_column is not None and not are_labels_ids:
        ids = _read_column(path, rows, id_column)
    if ids != names:
        ids = {row_number: normalize_label(cell) if is_number(cell) else cell for row_number, cell in ids.items()}

    first_rows: dict[str, int] = {}
    for row_number, class_id in ids.items():
        first_row = first_rows.setdefault(class_id, row_number)
        if names[first_row] != names[row_number] and not is_placeholder(class_id):
            raise UserError(
                f"{path}, row {row_number}: the class id {class_id} is named '{names[row_number]}', "
                f"but '{names[first_row]}' in row {first_row}. Give each class id one name within a task."
            )
    return ids, {class_id: names[row_number] for class_id, row_number in first_rows.items()}


def _read_column(path: Path, rows: TableRows, column: str) -> dict[int, str]:
    return {
        row_number: normalize_class_name(get_required_cell(path, row_number, row, column))
        for row_number, row in rows.items()
    }


def _are_identifiers(labels: Mapping[int, str]) -> bool:
    distinct_labels = set(labels.values())
    return are_serial_ids(distinct_labels) or all(is_number(label) or is_identifier(label) for label in distinct_labels)


def _select_name_column(path: Path, rows: TableRows, columns: list[str], labels: Mapping[int, str]) -> str | None:
    candidates = list(filter(NAME_COLUMN.fullmatch, columns))
    if not candidates and _are_identifiers(labels):
        name_like_columns = [
            column for column in columns if column not in _SAMPLE_COLUMNS and _is_name_column(rows, column, labels)
        ]
        candidates = [column for column in name_like_columns if column in _GENERIC_NAME_COLUMNS]
        # With one row for each class, every column of distinct values looks like names.
        if name_like_columns and not candidates and len(rows) > len(set(labels.values())):
            raise UserError(
                f"{path}: the labels are identifiers, and the column '{name_like_columns[0]}', which has one text for "
                "each of them, would be ignored. Rename it to classname to use it for the prompts, or remove it."
            )
    for column in candidates[1:]:
        if any(row[column] != row[candidates[0]] for row in rows.values()):
            raise UserError(f"{path}: the columns {candidates[0]} and {column} have different class names. Remove one.")
    return candidates[0] if candidates else None


def _is_name_column(rows: TableRows, column: str, labels: Mapping[int, str]) -> bool:
    """Returns whether `column` holds words that correspond one-to-one to `labels`."""
    pairs = {(labels[row_number], row[column]) for row_number, row in rows.items()}
    cells = {cell for _, cell in pairs}
    is_one_to_one = 1 < len(pairs) == len(cells) == len(set(labels.values()))
    return is_one_to_one and all(cell and not is_number(cell) and not is_identifier(cell) for cell in cells)
