"""Reads a benchmark from Parquet files that contain their images, as Hugging Face's `datasets` writes them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow
import pyarrow.parquet

from clbench.data.benchmark import Benchmark
from clbench.data.images import VerifiedImageStore
from clbench.data.sources.dataset_source import DatasetSource
from clbench.data.sources.labels.class_names import normalize_underscores
from clbench.data.sources.parquet.image_store import ParquetImageStore, format_image_name
from clbench.data.sources.parquet.shards import get_shard_split, validate_shards
from clbench.data.sources.tables.columns import parse_split_name
from clbench.data.sources.tables.sample_table import has_triplet_columns, read_sample_table
from clbench.errors import UserError, format_truncated_list
from clbench.utils.table_formats import format_cell, normalize_column_name

#: In order of preference. CIFAR-100 has `fine_label` and `coarse_label`, and is evaluated on the first.
_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label")
_UNLABELED_CELLS = ("-1", "")


@dataclass(frozen=True)
class _Columns:
    image: str
    #: None in a dataset of triplets.
    label: str | None
    #: The columns that hold no binary data.
    text: list[str]
    #: For each `ClassLabel` column, its names by index.
    class_labels: dict[str, dict[str, str]]


def has_image_column(path: Path) -> bool:
    """Returns whether `path` is a valid Parquet file with a column of encoded images."""
    try:
        schema = pyarrow.parquet.read_schema(path)
    except (OSError, pyarrow.ArrowInvalid):
        return False
    text_columns = {normalize_column_name(field.name) for field in schema if not _contains_bytes(field.type)}
    is_table_of_paths = text_columns.issuperset(("task", "image"))
    return not is_table_of_paths and any(_is_image_type(field.type) for field in schema)


def read_parquet_dataset(path: Path, files: Sequence[Path]) -> Benchmark:
    """Returns the benchmark in `files`. `path` is their dataset directory, or else the only file."""
    source = DatasetSource.from_path(path, subdirectories={file.parent for file in files})
    shards = [file.relative_to(source.directory) for file in files]
    if path not in files:
        validate_shards(path, shards)
    columns = _select_columns(files[0])
    for file in files[1:]:
        if _select_columns(file) != columns:
            raise UserError(f"{files[0]} and {file} differ in their columns or ClassLabel names. Use one schema.")

    splits = {shard: get_shard_split(shard) for shard in shards}
    if set(splits.values()) == {"train"}:  # `datasets` gives this name to data that has not been split.
        splits = dict.fromkeys(shards)
    rows = [row for shard, split in splits.items() for row in _read_rows(source, shard, split, columns)]
    if not rows:
        raise UserError(f"{path} has no rows. Download or write the dataset again.")
    unlabeled_splits = _find_unlabeled_splits(rows) if columns.label else set()
    rows = [row for row in rows if row.get("split") not in unlabeled_splits]
    label_names = columns.class_labels.get(columns.label or "", {})
    if columns.label:
        _validate_labels(source, rows, label_names)

    images = VerifiedImageStore(ParquetImageStore(source.directory, columns.image))
    benchmark = read_sample_table(source, dict(enumerate(rows, start=1)), images, label_names)
    split_rule = "files" if any(splits.values()) else benchmark.split
    return replace(benchmark, split=split_rule, unlabeled_splits=tuple(sorted(unlabeled_splits)))


def _is_image_type(data_type: pyarrow.DataType) -> bool:
    """Returns whether the type is binary, or the struct of `bytes` and `path` in which `datasets` stores an image."""
    if pyarrow.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return data_type in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


def _contains_bytes(data_type: pyarrow.DataType) -> bool:
    child_types = (data_type.field(index).type for index in range(data_type.num_fields))
    return _is_image_type(data_type) or any(map(_contains_bytes, child_types))


def _select_columns(file: Path) -> _Columns:
    try:
        schema = pyarrow.parquet.read_schema(file)
    except (OSError, pyarrow.ArrowInvalid) as error:
        raise UserError(
            f"{file} is not a valid Parquet file ({error}). Download it again, with 'git lfs pull' in a Git clone."
        ) from None
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_labels = {}
    for column, feature in features.items():
        if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_labels[column] = {
                str(index): normalize_underscores(name) for index, name in enumerate(feature["names"])
            }

    image_columns = [field.name for field in schema if _is_image_type(field.type)]
    text_columns = [field.name for field in schema if not _contains_bytes(field.type)]
    image_column = _select_column(file, image_columns, _IMAGE_COLUMNS, schema.names)
    if has_triplet_columns(map(normalize_column_name, text_columns)):
        return _Columns(image_column, None, text_columns, class_labels)

    candidates = [
        column
        for column in text_columns
        if normalize_column_name(column) in _LABEL_COLUMNS
        or (column in class_labels and normalize_column_name(column) not in ("task", "split"))
    ]
    label_column = _select_column(file, candidates, _LABEL_COLUMNS, schema.names)
    if pyarrow.types.is_nested(schema.field(label_column).type):
        raise UserError(f"{file}: the column '{label_column}' has several values per row. Give each image one label.")
    return _Columns(image_column, label_column, text_columns, class_labels)


def _select_column(file: Path, candidates: list[str], preferred_names: Sequence[str], columns: list[str]) -> str:
    """Returns the candidate with a preferred name, or else the only candidate."""
    for preferred_name in preferred_names:
        for candidate in candidates:
            if normalize_column_name(candidate) == preferred_name:
                return candidate
    if len(candidates) == 1:
        return candidates[0]
    role = preferred_names[0]
    problem = f"several {role} columns: {format_truncated_list(candidates)}"
    if not candidates:
        problem = f"no {role} column, only {format_truncated_list(columns, max_count=8)}"
    raise UserError(f"{file} has {problem}. Rename the column to use to '{role}', as with Dataset.rename_column.")


def _read_rows(source: DatasetSource, shard: Path, split: str | None, columns: _Columns) -> list[dict[str, str]]:
    """Returns the shard's rows as those of a table, in which `image` is a name in ParquetImageStore."""
    path = source.directory / shard
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            records = file.read(columns.text).to_pylist()
    except (OSError, pyarrow.ArrowInvalid) as error:
        raise UserError(f"Cannot read the rows of {path} ({error}). Download or write the file again.") from None
    shard_name = shard.as_posix()
    names = {column: normalize_column_name(column) for column in columns.text}
    rows = []
    for row_index, record in enumerate(records):
        row = {}
        for column, value in record.items():
            cell = format_cell(value).strip()
            if column == columns.label:
                row["label"] = normalize_underscores(cell)
            else:
                row[names[column]] = columns.class_labels.get(column, {}).get(cell, cell)
        row["image"] = format_image_name(shard_name, row_index)
        if split is not None:
            _set_split(source, row, split)
        rows.append(row)
    return rows


def _set_split(source: DatasetSource, row: dict[str, str], file_split: str) -> None:
    if parse_split_name(row.get("split", "")) not in (None, file_split):
        raise UserError(
            f"{source.directory / row['image']}: the column split is '{row['split']}', but the file name specifies "
            f"{file_split}. Remove the column, or rename the file."
        )
    row["split"] = file_split


def _find_unlabeled_splits(rows: list[dict[str, str]]) -> set[str]:
    """Returns the test split if all its labels are withheld, as ImageNet's are, and other splits remain."""
    test_rows = [row for row in rows if row.get("split") == "test"]
    is_withheld = 0 < len(test_rows) < len(rows) and all(row["label"] in _UNLABELED_CELLS for row in test_rows)
    return {"test"} if is_withheld else set()


def _validate_labels(source: DatasetSource, rows: list[dict[str, str]], label_names: dict[str, str]) -> None:
    for row in rows:
        if not row["label"] or (label_names and row["label"] not in label_names):
            raise UserError(
                f"{source.directory / row['image']}: the label is {row['label'] or 'null'}, which is not a class. "
                "Label such rows, or remove them, as with Dataset.filter."
            )
