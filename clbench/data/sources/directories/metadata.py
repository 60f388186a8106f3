"""Validates a `metadata.csv` against the class directories beside it.

Hugging Face's `imagefolder` takes the labels from such a file and ignores the directory names, unlike clbench.
"""

import posixpath
from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.sources.dataset_source import DatasetSource
from clbench.data.sources.labels.class_identifiers import is_identifier, is_number
from clbench.data.sources.labels.class_names import normalize_underscores
from clbench.data.sources.tables.boxes import find_box_columns
from clbench.data.sources.tables.class_columns import NAME_COLUMN
from clbench.data.sources.tables.columns import TableRows, parse_split_name
from clbench.errors import UserError
from clbench.utils.spreadsheets import read_optional_rows
from clbench.utils.table_formats import TABLE_SUFFIXES

_IMAGE_COLUMNS = ("file_name", "filename", "image", "image_path", "path", "file")
_LABEL_COLUMNS = ("label", "labels", "class")


def validate_metadata_files(source: DatasetSource, benchmark: Benchmark) -> None:
    """Raises UserError if a metadata table has boxes, or gives an image another class or split than `benchmark`."""
    for path in source.sidecar_files:
        if path.stem.lower() != "metadata" or path.suffix.lower() not in TABLE_SUFFIXES:
            continue
        rows = read_optional_rows(path, [(column,) for column in _IMAGE_COLUMNS])
        box_columns = find_box_columns(rows)
        conflict = f"it has bounding boxes in {','.join(box_columns)}" if box_columns else None
        conflict = conflict or _find_conflict(path.parent.relative_to(source.directory), rows, benchmark)
        if conflict:
            raise UserError(
                f"{path} would be ignored, but {conflict}. To use it, pass a table with the columns "
                "task,image,label,split as --benchmark. To use the directories alone, move or rename the file."
            )


def _find_conflict(directory: Path, rows: TableRows, benchmark: Benchmark) -> str | None:
    samples = {
        sample.image: (task, split, sample.label)
        for task, splits in benchmark.tasks.items()
        for split, split_samples in splits.items()
        for sample in split_samples
    }
    class_ids: dict[tuple[str, str, str], str] = {}
    for row_number, row in rows.items():
        file_name = next(row[column] for column in _IMAGE_COLUMNS if column in row)
        image = posixpath.normpath(posixpath.join(directory.as_posix(), file_name.replace("\\", "/")))
        if image not in samples:
            continue
        task, split, name = samples[image]
        if parse_split_name(row.get("split", "")) not in (None, split):
            return f"its row {row_number} puts {image} in the split {row['split']}, not {split}"
        for column, cell in row.items():
            if not cell or not (column in _LABEL_COLUMNS or NAME_COLUMN.fullmatch(column)):
                continue
            if is_number(cell) or is_identifier(cell):
                is_consistent = class_ids.setdefault((task, column, name), cell) == cell
            else:
                spellings = (name, Path(image).parent.name)
                is_consistent = _casefold_name(cell) in map(_casefold_name, spellings)
            if not is_consistent:
                return f"its row {row_number} gives {image} the {column} '{cell}', not its directory's class '{name}'"
    return None


def _casefold_name(name: str) -> str:
    return normalize_underscores(name).casefold()
