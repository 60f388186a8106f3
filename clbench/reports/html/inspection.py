"""Writes `forgotten.csv`, and `inspect.html` with a sample of its examples and their images."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from clbench.errors import UserError
from clbench.reports.analysis.forgotten import ForgottenExamples, build_forgotten_table
from clbench.reports.html.page import write_page
from clbench.results.store import is_run_directory
from clbench.utils.paths import exists, is_dir
from clbench.utils.spreadsheets import write_csv

CSV_FILE, PAGE_FILE = "forgotten.csv", "inspect.html"
#: The leading bytes that identify a file as written by clbench.
FILE_SIGNATURES = {CSV_FILE: b"task,task_name,", PAGE_FILE: b"<!doctype html>\n<!-- Written by clbench. -->"}
#: Bounds the page size, so that it loads quickly.
MAX_EXAMPLES = 300
THUMBNAIL_SIZE = 224
#: Returns the image with the given name, or None if it is unreadable.
ImageReader = Callable[[str], Image.Image | None]


def validate_output_directory(output_directory: Path) -> None:
    """Raises if `output_directory` is a file or a run directory, or if a user's file would be overwritten."""
    if is_run_directory(output_directory):
        raise UserError(f"--out {output_directory} is a run directory. Choose another directory.")
    if exists(output_directory) and not is_dir(output_directory):
        raise UserError(f"--out {output_directory} is a file, but must be a directory.")
    for name, signature in FILE_SIGNATURES.items():
        path = output_directory / name
        if exists(path) and not path.read_bytes().startswith(signature):
            raise UserError(f"{path} was not written by clbench, and would be replaced. Move it, or change --out.")


def write_inspection(forgotten: ForgottenExamples, output_directory: Path, read_image: ImageReader, hint: str) -> int:
    """Writes both files, and returns the number of missing images. The page shows `hint` if there are any."""
    output_directory.mkdir(parents=True, exist_ok=True)
    write_csv(forgotten.examples, output_directory / CSV_FILE)

    by_task = forgotten.examples.groupby("task_name", sort=False)
    examples_per_task = max(1, MAX_EXAMPLES // max(1, by_task.ngroups))
    sections = []
    for task, examples in by_task:
        sample = _sample_examples(examples, examples_per_task)
        cards = [_build_card(row, forgotten, read_image) for row in sample.to_dict("records")]
        sections.append({"task": task, "count": len(examples), "cards": cards})
    missing_count = sum(card["jpeg"] is None for section in sections for card in section["cards"])
    values = {"record": forgotten.record, "table": build_forgotten_table(forgotten), "sections": sections}
    write_page("inspect.html.jinja", output_directory / PAGE_FILE, hint=hint if missing_count else "", **values)
    return missing_count


def _sample_examples(examples: pd.DataFrame, count: int) -> pd.DataFrame:
    """Samples randomly with a fixed seed, since the first rows often all have the same class."""
    sample = examples.sample(min(count, len(examples)), random_state=0)
    return sample.sort_index().sort_values("broken_by_task", kind="stable")


def _build_card(row: dict[str, Any], forgotten: ForgottenExamples, read_image: ImageReader) -> dict[str, Any]:
    image = read_image(row["image"])
    return row | {
        "jpeg": None if image is None else _encode_thumbnail(image),
        "description": _format_columns(row, forgotten.sample_columns),
        "prediction": _format_columns(row, forgotten.prediction_columns),
    }


def _format_columns(row: dict[str, Any], columns: list[str]) -> dict[str, str]:
    texts = {}
    for column in columns:
        value = row[column]
        texts[column.replace("_", " ")] = f"{value:.2f}" if isinstance(value, float) else str(value)
    return texts


def _encode_thumbnail(image: Image.Image) -> bytes:
    thumbnail = image.convert("RGB")
    thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    # Chroma subsampling would blur the colors of very small images.
    thumbnail.save(buffer, format="JPEG", quality=85, subsampling=0)
    return buffer.getvalue()
