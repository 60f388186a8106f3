"""Loads a benchmark from a file: a table, a Parquet file with images, or CoOp's split JSON."""

from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.images import ImageFolder
from clbench.data.sources.coop_split import parse_coop_splits, read_coop_splits
from clbench.data.sources.dataset_source import DatasetSource
from clbench.data.sources.parquet.dataset import has_image_column, read_parquet_dataset
from clbench.data.sources.tables.sample_table import read_sample_table
from clbench.errors import UserError
from clbench.utils.spreadsheets import read_raw_rows

_TRIPLET_COLUMNS = ("task", "image", "positive", "negative")
_LABEL_COLUMNS = ("task", "image", "label")


def load(path: Path, data_directory: Path | None) -> Benchmark:
    """Only CoOp's split JSON uses `data_directory`, to find its images."""
    if path.suffix.lower() == ".parquet" and has_image_column(path):
        return read_parquet_dataset(path, [path])
    if path.suffix.lower() == ".json" and (splits := parse_coop_splits(path)):
        return read_coop_splits(path, splits, data_directory)
    rows = read_raw_rows(path, [_TRIPLET_COLUMNS, _LABEL_COLUMNS])
    if not rows:
        raise UserError(f"{path} has a header and no rows. Add a row for each sample.")
    return read_sample_table(DatasetSource.from_path(path), rows, ImageFolder(path.parent))
