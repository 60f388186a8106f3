"""Loads a benchmark from a directory: `[TASK/]SPLIT/CLASS/image`, `CLASS/image` or Parquet with images."""

import posixpath
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.classes import LabelledImage
from clbench.data.images import ImageFolder
from clbench.data.sources.dataset_source import DatasetSource
from clbench.data.sources.directories.layouts import LAYOUT_HINT, detect_layout, list_entries
from clbench.data.sources.directories.metadata import validate_metadata_files
from clbench.data.sources.labels.class_identifiers import get_natural_sort_key
from clbench.data.sources.labels.class_names import normalize_underscores, resolve_class_names
from clbench.data.sources.parquet.dataset import read_parquet_dataset
from clbench.data.sources.parquet.shards import find_parquet_files
from clbench.data.sources.tables.columns import normalize_task_name, parse_split_name
from clbench.data.triplets import SPLITS
from clbench.errors import UserError
from clbench.utils.digests import compute_json_digest
from clbench.utils.file_types import ARCHIVE_SUFFIXES
from clbench.utils.grouping import group_by
from clbench.utils.paths import is_dir


def load(path: Path, data_directory: Path | None) -> Benchmark:
    """The images are under `path`, so `data_directory` is unused."""
    layout = detect_layout(path)
    if layout == "parquet":
        return read_parquet_dataset(path, find_parquet_files(path))

    task_directories = {normalize_task_name(path.name): path}
    if layout == "tasks":
        task_directories = _list_named_directories(path, lambda entry: normalize_task_name(entry.name), "task")
    subdirectories = list(task_directories.values())
    tasks = {}
    for task in sorted(task_directories, key=get_natural_sort_key):
        if layout == "classes":
            tasks[task] = _split_stratified(_read_classes(path, path))
        else:
            split_directories = _list_named_directories(task_directories[task], _parse_split_directory, "split")
            subdirectories += split_directories.values()
            tasks[task] = {split: [] for split in SPLITS}
            tasks[task] |= {split: _read_classes(path, directory) for split, directory in split_directories.items()}

    source = DatasetSource.from_path(path, subdirectories)
    benchmark = Benchmark(tasks, ImageFolder(path), "stratified" if layout == "classes" else "folders")
    benchmark = resolve_class_names(source, benchmark, declared_names={})
    validate_metadata_files(source, benchmark)
    return replace(benchmark, tasks={task: benchmark.tasks[task] for task in benchmark.classes})


def _read_classes(root: Path, parent: Path) -> list[LabelledImage]:
    """Returns the images in the class directories of `parent`, sorted by label and then by file name."""
    directories = _list_named_directories(parent, lambda entry: normalize_underscores(entry.name), "class")
    return [
        LabelledImage(image.relative_to(root).as_posix(), label)
        for label in sorted(directories)
        for image in _list_images(directories[label])
    ]


def _split_stratified(rows: list[LabelledImage]) -> dict[str, list[LabelledImage]]:
    """Splits each class 80/10/10, in the order of its file names' hashes. Three images are enough for all splits."""
    shuffled_rows = sorted(rows, key=lambda row: compute_json_digest(posixpath.basename(row.image)))
    held_out_splits: dict[str, str] = {}
    for class_rows in group_by(shuffled_rows, lambda row: row.label):
        held_out_count = max(1, round(len(class_rows) / 10))
        candidates = [row.image for row in class_rows[1:]]  # Every class keeps a training image.
        held_out_splits |= dict.fromkeys(candidates[:held_out_count], "test")
        held_out_splits |= dict.fromkeys(candidates[held_out_count : 2 * held_out_count], "validation")
    return {split: [row for row in rows if held_out_splits.get(row.image, "train") == split] for split in SPLITS}


def _parse_split_directory(directory: Path) -> str:
    split = parse_split_name(directory.name)
    if split is None:
        raise UserError(f"{directory}: expected a split directory named train, validation or test. {LAYOUT_HINT}")
    return split


def _list_named_directories(parent: Path, get_name: Callable[[Path], str], level: str) -> dict[str, Path]:
    """Maps `get_name(directory)` to each subdirectory of `parent`. `level` is "task", "split" or "class"."""
    directories: dict[str, Path] = {}
    entries_by_casefold: dict[str, Path] = {}
    for entry in list_entries(parent):
        if not is_dir(entry):
            if entry.suffix.lower() in ARCHIVE_SUFFIXES:
                raise UserError(f"{entry} is an archive. Extract it if you have not, and move it out of the dataset.")
            raise UserError(f"{entry}: expected a {level} directory, got a file that may be an image. {LAYOUT_HINT}")
        name = get_name(entry)
        if not name:
            raise UserError(f"The directory '{entry}' gives an empty {level} name. Rename it.")
        first_entry = entries_by_casefold.setdefault(name.casefold(), entry)
        if first_entry != entry:
            raise UserError(f"{first_entry} and {entry} both map to the {level} '{name}'. Merge them, or rename one.")
        directories[name] = entry
    if not directories:
        raise UserError(f"{parent} contains no {level} directory. {LAYOUT_HINT}")
    return directories


def _list_images(class_directory: Path) -> list[Path]:
    images = list_entries(class_directory)
    if not images:
        raise UserError(f"The class directory {class_directory} contains no image. Add images, or remove it.")
    for image in images:
        if is_dir(image):
            raise UserError(f"{image}: expected an image file, got a directory. {LAYOUT_HINT}")
    return images
