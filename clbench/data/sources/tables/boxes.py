"""Reads a table's bounding boxes from ARO's four columns, and rejects boxes in any other convention."""

import math
import re
from collections import defaultdict
from pathlib import Path

from clbench.data.images import ImageStore
from clbench.data.images.cropped_store import Box, CroppedImageStore, format_crop_name
from clbench.data.sources.tables.columns import TableRows, read_image_name
from clbench.errors import UserError
from clbench.utils.spreadsheets import parse_number

BOX_COLUMNS = ("bbox_x", "bbox_y", "bbox_w", "bbox_h")
_BOX_HINT = f"{','.join(BOX_COLUMNS)} (left edge, top edge, width and height, in pixels)"

#: These patterns match a column name without its punctuation. Four coordinates with one prefix are a box.
_COORDINATE_COLUMN = re.compile(
    r"(?P<prefix>.*?)"
    r"((min|max|cent(er|re)|c)[xy]|[xy](min|max|cent(er|re)|c|[012])?|left|top|right|bottom|w|h|width|height)"
)
_NUMBERED_COLUMN = re.compile(r"(?P<prefix>.*box)\d")
_BOX_PREFIX = re.compile(r".*(bbox|box|boxes|rect|roi|region|crop|xywh|xyxy|coord(inate)?s)")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def read_image_names(path: Path, rows: TableRows, images: ImageStore) -> tuple[dict[int, str], ImageStore]:
    """Returns each row's image name with its box, and the store that opens those names. `images` is uncropped."""
    names = {row_number: read_image_name(path, row_number, row) for row_number, row in rows.items()}
    boxes = _read_boxes(path, rows)
    names |= {row_number: format_crop_name(names[row_number], box) for row_number, box in boxes.items()}
    return names, CroppedImageStore(images) if boxes else images


def _read_boxes(path: Path, rows: TableRows) -> dict[int, Box]:
    """Returns the box of each row that has one, by row number."""
    columns = next(iter(rows.values()), {}).keys()
    if not set(BOX_COLUMNS).issubset(columns):
        if box_columns := find_box_columns(rows):
            raise UserError(
                f"{path}: the bounding boxes in the columns {','.join(box_columns)} would be ignored. To crop the "
                f"images, convert them to the columns {_BOX_HINT}. To use whole images, remove them."
            )
        return {}

    coordinates = {}
    for row_number, row in rows.items():
        if any(row[column] for column in BOX_COLUMNS):
            coordinates[row_number] = [_parse_coordinate(path, row_number, name, row[name]) for name in BOX_COLUMNS]
    boxes = {}
    for row_number, (x, y, width, height) in coordinates.items():
        # The edges are rounded, as PIL.Image.crop rounds them.
        box = boxes[row_number] = Box(round(x), round(y), round(x + width) - round(x), round(y + height) - round(y))
        if max(width, height) <= 1 or min(box.width, box.height) < 1:
            raise UserError(
                f"{path}, row {row_number}: bbox_w={width:g} and bbox_h={height:g}, which is at most one pixel. "
                f"The columns are {_BOX_HINT}, not fractions of the image size."
            )
    return boxes


def find_box_columns(rows: TableRows) -> list[str]:
    """Returns the columns that hold bounding boxes in any convention, or an empty list."""
    first_cells: dict[str, str] = {}
    for row in rows.values():
        for column, cell in row.items():
            if cell and column not in first_cells:
                first_cells[column] = cell

    columns_by_prefix = defaultdict(list)
    for column, cell in first_cells.items():
        name = re.sub(r"[\W_]", "", column)
        is_box_column = _BOX_PREFIX.fullmatch(name) or (cell.startswith(("{", "[")) and "bbox" in cell)
        if is_box_column and len(_NUMBER.findall(cell)) >= 4:
            return [column]
        match = _NUMBERED_COLUMN.fullmatch(name) or _COORDINATE_COLUMN.fullmatch(name)
        if match and not math.isnan(parse_number(cell)):
            columns_by_prefix[match["prefix"]].append(column)
    for prefix, columns in columns_by_prefix.items():
        if len(columns) >= 4 or (len(columns) >= 2 and _BOX_PREFIX.fullmatch(prefix)):
            return columns
    return []


def _parse_coordinate(path: Path, row_number: int, column: str, cell: str) -> float:
    value = parse_number(cell)
    # "1,024" may have a thousands separator or a decimal comma.
    if not math.isfinite(value) or "%" in cell or re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise UserError(
            f"{path}, row {row_number}: {column} is '{cell}'. Expected a number of pixels, such as 1024. "
            "To use the whole image, leave all four box columns empty."
        )
    return value
