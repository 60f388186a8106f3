"""Builds a benchmark from the rows of a table, whichever file format they came from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.classes import LabelledImage
from clbench.data.images import ImageStore
from clbench.data.sources.dataset_source import DatasetSource
from clbench.data.sources.labels.class_names import resolve_class_names
from clbench.data.sources.labels.templates import PROMPTS_FILE
from clbench.data.sources.tables.boxes import read_image_names
from clbench.data.sources.tables.class_columns import read_class_columns
from clbench.data.sources.tables.columns import TableRows, build_table_benchmark, get_required_cell, normalize_task_name
from clbench.data.triplets import Triplet
from clbench.errors import UserError

_TEMPLATE_COLUMNS = ("template", "templates", "prompt", "prompts", "prompt_template")


def has_triplet_columns(columns: Iterable[str]) -> bool:
    return {"positive", "negative"}.issubset(columns)


def read_sample_table(
    source: DatasetSource, rows: TableRows, images: ImageStore, label_names: Mapping[str, str] | None = None
) -> Benchmark:
    """Returns a benchmark of triplets if `rows` have their columns, and otherwise one of labeled images.

    Args:
        images: The store in which the column `image` names the uncropped images.
        label_names: The class names that the file declares for the values of the column `label`.
    """
    path = source.path
    columns = next(iter(rows.values())).keys()
    if "task" not in columns:
        rows = {row_number: {**row, "task": source.name} for row_number, row in rows.items()}

    image_names, images = read_image_names(path, rows, images)

    if not has_triplet_columns(columns):
        return _read_class_table(source, rows, image_names, images, label_names or {})
    triplets = {}
    for row_number, row in rows.items():
        positive, negative = (get_required_cell(path, row_number, row, column) for column in ("positive", "negative"))
        triplets[row_number] = Triplet(image_names[row_number], positive, negative)
    return build_table_benchmark(path, rows, triplets, images)


def _read_class_table(
    source: DatasetSource,
    rows: TableRows,
    image_names: Mapping[int, str],
    images: ImageStore,
    label_names: Mapping[str, str],
) -> Benchmark:
    """Returns the benchmark in `rows`. `label_names` has the class names that the file declares, by label."""
    path = source.path
    _validate_no_template_column(path, rows)
    rows_by_task: dict[str, dict[int, Mapping[str, str]]] = defaultdict(dict)
    for row_number, row in rows.items():
        rows_by_task[normalize_task_name(row["task"])][row_number] = row

    labels: dict[int, str] = {}
    declared_names = {}
    for task, task_rows in rows_by_task.items():
        task_labels, declared_names[task] = read_class_columns(path, task_rows, label_names)
        labels |= task_labels
        if len(rows_by_task) == 1:  # A declared class without images stays a candidate, unless tasks partition them.
            declared_names[task] = {**label_names, **declared_names[task]}

    samples = {row_number: LabelledImage(image_names[row_number], labels[row_number]) for row_number in rows}
    benchmark = build_table_benchmark(path, rows, samples, images)
    _validate_single_label(path, rows, samples)
    return resolve_class_names(source, benchmark, declared_names)


def _validate_no_template_column(path: Path, rows: TableRows) -> None:
    """Such a column would be ignored, and the default template silently used instead."""
    header = next(iter(rows.values()), {})
    for column in _TEMPLATE_COLUMNS:
        if column in header:
            raise UserError(
                f"{path}: the column '{column}' would not be read. Remove it, and put the templates in a "
                f"{PROMPTS_FILE} beside the table, with the columns task,template."
            )


def _validate_single_label(path: Path, rows: TableRows, samples: Mapping[int, LabelledImage]) -> None:
    first_rows: dict[tuple[str, str], int] = {}
    for row_number, sample in samples.items():
        first_row = first_rows.setdefault((normalize_task_name(rows[row_number]["task"]), sample.image), row_number)
        if samples[first_row].label != sample.label:
            raise UserError(
                f"{path}, row {row_number}: {sample.image} is labeled '{sample.label}', but "
                f"'{samples[first_row].label}' in row {first_row}. Give an image one label in each task."
            )
