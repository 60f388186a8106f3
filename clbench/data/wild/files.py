"""Reads user-supplied wild data: a table, a directory of images, or a file of unpaired captions."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from clbench.data.images import ImageFolder, ImageStore
from clbench.data.sources.tables.boxes import read_image_names
from clbench.data.sources.tables.columns import get_required_cell, read_explicit_splits
from clbench.data.triplets import Triplet
from clbench.errors import UserError
from clbench.utils.paths import is_dir, walk
from clbench.utils.spreadsheets import read_raw_rows
from clbench.utils.table_formats import read_table_text

_LAYOUTS = [("image", "caption"), ("image", "positive", "negative")]
_CAPTION_AND_URL = re.compile(r"([^\t]+)\thttps?://[^\t]*")
#: Pillow has no decoder for these. They are listed as images, so that they are reported as unreadable.
_UNSUPPORTED_IMAGE_SUFFIXES = {".heic", ".heif", ".hif", ".jxl"}
_METADATA_SUFFIXES = {".csv", ".json", ".jsonl", ".md", ".tsv", ".txt", ".xml", ".yaml", ".yml"}


class WildFile(NamedTuple):
    """The rows of a wild table or directory, and their image store."""

    rows: list[Triplet]
    images: ImageStore
    #: The images that the table assigns to the validation or test split.
    held_out: frozenset[str] = frozenset()
    #: The files of a directory that have the suffix of neither an image nor text, such as raw photos and archives.
    ignored_files: tuple[str, ...] = ()


def read_wild_file(path: Path, needs_captions: bool = True) -> WildFile:
    """Returns the wild data in a table or a directory. If `needs_captions` is false, the captions are empty."""
    if is_dir(path):
        return _read_wild_directory(path)
    rows = read_raw_rows(path, _LAYOUTS if needs_captions else [("image",)])
    missing_hint = (
        f"The image paths in the wild table {path} must be relative to its directory. "
        "Correct them, or set skip_bad_images=true to drop their rows."
    )
    image_names, images = read_image_names(path, rows, ImageFolder(path.parent, missing_hint))
    triplets = {}
    for row_number, row in rows.items():
        positive, negative = "", ""
        if needs_captions:
            columns = ("caption", "caption") if "caption" in row else ("positive", "negative")
            positive, negative = (get_required_cell(path, row_number, row, column) for column in columns)
        triplets[row_number] = Triplet(image_names[row_number], positive, negative)
    splits = read_explicit_splits(path, rows, sample_columns=("caption", *Triplet._fields))
    held_out = [triplets[row_number].image for row_number, split in splits.items() if split != "train"]
    return WildFile(list(triplets.values()), images, frozenset(held_out))


def _read_wild_directory(directory: Path) -> WildFile:
    """Lists the images at any depth, except hidden ones. It opens no file, since only a sample may be used."""
    image_suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name in Image.OPEN}
    image_suffixes |= _UNSUPPORTED_IMAGE_SUFFIXES
    image_names, ignored_files = [], []
    for parent, directory_names, file_names in walk(directory, follow_links=True):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        for name in file_names:
            suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122 (faster than Path on a million files)
            if name.startswith(".") or suffix in _METADATA_SUFFIXES:
                continue
            if suffix in image_suffixes:
                image_names.append(prefix + name)
            else:
                ignored_files.append(prefix + name)
    rows = [Triplet(name, "", "") for name in sorted(image_names)]
    return WildFile(rows, ImageFolder(directory), ignored_files=tuple(sorted(ignored_files)))


def read_wild_captions(path: Path) -> tuple[str, ...]:
    """Returns the captions of a table with a column `caption`, or of a file of Conceptual Captions."""
    captions = _read_conceptual_captions(path) if path.suffix.lower() == ".tsv" else []
    if not captions:
        rows = read_raw_rows(path, [("caption",)])
        captions = [get_required_cell(path, row_number, row, "caption") for row_number, row in rows.items()]
    if len(captions) < 2:
        raise UserError(f"{path}: expected at least two captions to score an image against, got {len(captions)}.")
    return tuple(captions)


def _read_conceptual_captions(path: Path) -> list[str]:
    """Returns the captions if every line is a caption, a tab and a URL, with no header or quoting. Otherwise []."""
    lines = [line for line in read_table_text(path).split("\n") if line.strip()]
    captions = [match[1].strip() for line in lines if (match := _CAPTION_AND_URL.fullmatch(line))]
    return captions if len(captions) == len(lines) else []
