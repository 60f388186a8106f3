"""Reads the columns that every table of samples has: `image`, `task` and `split`."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from clbench.data.benchmark import Benchmark, Sample
from clbench.data.images import ImageStore
from clbench.data.images.cropped_store import get_source_name
from clbench.data.triplets import SPLITS, assign_split_by_hash
from clbench.errors import UserError

#: Maps a row number to the row's cells by column name.
TableRows = Mapping[int, Mapping[str, str]]

_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "validate": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
#: Matches split names such as val2014 or trainval, so that a column of them is never silently ignored.
SPLIT_LIKE_NAME = re.compile(
    r"((train(ing)?|val(id|idate|idation)?|dev|test(ing)?|eval(uation)?|(hold|held)[\W_]?out)"
    r"([\W_]|\d|set|split|data)*)+",
    re.IGNORECASE,
)


def get_required_cell(path: Path, row_number: int, row: Mapping[str, str], column: str) -> str:
    """Returns `row[column]`. Raises UserError, naming `path` and `row_number`, if it is empty."""
    if not row[column]:
        raise UserError(f"{path}, row {row_number}: the {column} is empty. Fill it in or remove the row.")
    return row[column]


def read_image_name(path: Path, row_number: int, row: Mapping[str, str]) -> str:
    """Returns the row's image path, normalized and relative to the table's directory."""
    image_path = get_required_cell(path, row_number, row, "image").replace("\\", "/")
    return posixpath.normpath(image_path).removeprefix(f"{path.absolute().parent.as_posix()}/")


def normalize_task_name(name: str) -> str:
    """Replaces spaces and commas, which are separators in the setting `tasks`, with hyphens."""
    return re.sub(r"[\s,]+", "-", unicodedata.normalize("NFC", name.strip()))


def parse_split_name(name: str) -> str | None:
    """Returns the canonical split for an alias such as Training or dev, or None."""
    return _SPLIT_NAMES.get(name.lower())


def read_explicit_splits(path: Path, rows: TableRows, sample_columns: Collection[str]) -> dict[int, str]:
    """Returns the split of each row that specifies one, in any column that is not in `sample_columns`."""
    splits: dict[int, str] = {}
    columns = _find_split_columns(rows, sample_columns)
    for column in columns:
        for row_number, row in rows.items():
            if not row[column]:
                continue
            split = parse_split_name(row[column])
            if split is None:
                location = "" if column == "split" else f" in the column '{column}'"
                raise UserError(
                    f"{path}, row {row_number}: the split is '{row[column]}'{location}. "
                    "Expected train, validation or test."
                )
            if splits.setdefault(row_number, split) != split:
                raise UserError(
                    f"{path}, row {row_number}: the columns {' and '.join(columns)} name different splits. "
                    "Remove the incorrect column."
                )
    return splits


def build_table_benchmark(path: Path, rows: TableRows, samples: Mapping[int, Sample], images: ImageStore) -> Benchmark:
    """Builds a benchmark from `samples`, keyed by row number, using each row's task and split.

    A row without a split gets the one that another row assigns to its image, or else one from the file name's hash.
    All crops of one image count as that image.
    """
    first_sample = next(iter(samples.values()))
    explicit_splits = read_explicit_splits(path, rows, sample_columns=("task", *first_sample._fields))
    source_names = {row_number: get_source_name(sample.image) for row_number, sample in samples.items()}
    split_by_image = {}
    for row_number, split in sorted(explicit_splits.items(), key=lambda item: SPLITS.index(item[1])):
        split_by_image[source_names[row_number]] = split  # test overrides validation, which overrides train
    hashed_images = set(source_names.values()).difference(split_by_image)
    _validate_distinct_file_names(path, hashed_images)
    split_by_image.update({image: assign_split_by_hash(image) for image in hashed_images})

    tasks: dict[str, dict[str, list[Sample]]] = {}
    unsplit_tasks = []
    for task, row_numbers in _group_rows_by_task(path, rows).items():
        unassigned_rows = [row_number for row_number in row_numbers if source_names[row_number] in hashed_images]
        if not any(row_number in explicit_splits for row_number in row_numbers):
            unsplit_tasks.append(task)
        elif unassigned_rows:
            raise UserError(
                f"{path}, row {unassigned_rows[0]}: the split is empty, but other rows of '{task}' have one. "
                "Fill it in for the whole task, or for none of it."
            )
        tasks[task] = {split: [] for split in SPLITS}
        for row_number in row_numbers:
            split = explicit_splits.get(row_number) or split_by_image[source_names[row_number]]
            tasks[task][split].append(samples[row_number])

    split_rule = "table"
    if hashed_images:
        split_rule = "table+hash" if explicit_splits else "hash"
    return Benchmark(tasks, images, split_rule, hash_split_tasks=tuple(unsplit_tasks))


def _find_split_columns(rows: TableRows, sample_columns: Collection[str]) -> list[str]:
    """Returns the column `split` and every other column whose cells are split names."""
    cells_by_column = defaultdict(list)
    for row in rows.values():
        for column, cell in row.items():
            if cell and column not in sample_columns:
                cells_by_column[column].append(cell)
    if "split" not in cells_by_column:
        return [column for column, cells in cells_by_column.items() if _are_mostly_splits(cells)]
    split_columns = [column for column, cells in cells_by_column.items() if all(map(parse_split_name, cells))]
    return ["split", *(column for column in split_columns if column != "split")]


def _are_mostly_splits(cells: list[str]) -> bool:
    """Tolerates typos, so that the caller can report them with their row number."""
    splits = [cell for cell in cells if SPLIT_LIKE_NAME.fullmatch(cell)]
    return 2 * len(splits) >= len(cells)


def _group_rows_by_task(path: Path, rows: TableRows) -> dict[str, list[int]]:
    rows_by_task: dict[str, list[int]] = {}
    spellings: dict[str, str] = {}
    for row_number, row in rows.items():
        spelling = unicodedata.normalize("NFC", get_required_cell(path, row_number, row, "task"))
        task = normalize_task_name(spelling)
        first_spelling = spellings.setdefault(task.casefold(), spelling)
        if first_spelling != spelling:
            raise UserError(
                f"{path}, row {row_number}: the task '{spelling}' is '{first_spelling}' above. Use one spelling."
            )
        rows_by_task.setdefault(task, []).append(row_number)
    if len(rows_by_task) > 1 and all(map(parse_split_name, rows_by_task)):
        raise UserError(f"{path}: the column task contains split names. Rename it to split, and add a column task.")
    return rows_by_task


def _validate_distinct_file_names(path: Path, images: Iterable[str]) -> None:
    """Rejects images such as `*/frame.png`: the hash ignores directories, so it would put them all in one split."""
    counts = Counter(map(posixpath.basename, images))
    for name, count in counts.most_common(1):
        if count > max(10, counts.total() / 10):
            raise UserError(
                f"{path}: {count} of {counts.total()} images are named {name}, so a split by file name would put them "
                "all in one split. Add a split column, or give them unique file names."
            )
