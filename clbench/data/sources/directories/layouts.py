"""Detects the layout of a dataset directory, and raises UserError with a hint if it is unsupported."""

import re
from collections import Counter
from pathlib import Path
from typing import Literal

from clbench.data.sources.dataset_source import LIST_SUFFIXES, is_list_file
from clbench.data.sources.parquet.dataset import has_image_column
from clbench.data.sources.parquet.shards import find_parquet_files, get_shard_split
from clbench.data.sources.tables.columns import SPLIT_LIKE_NAME, parse_split_name
from clbench.errors import UserError, format_truncated_list
from clbench.utils.file_types import ARCHIVE_SUFFIXES
from clbench.utils.paths import is_dir, list_directory
from clbench.utils.table_formats import TABLE_SUFFIXES

LAYOUT_HINT = (
    "Arrange all images in one of the layouts TASK/SPLIT/CLASS/image, SPLIT/CLASS/image or CLASS/image, "
    "such as train/cat/1.jpg, and move other files out of the directory."
)
_TABLE_HINT = "pass a table with the columns task,image,label,split as --benchmark"
_GENERIC_DIRECTORY_NAMES = ("images", "imgs", "img", "jpegimages", "jpg", "annotations", "masks", "data")
_MAX_DEPTH = 4
Layout = Literal["classes", "splits", "tasks", "parquet"]
# Only known non-samples are ignored. Any other file counts as an image, and is an error if it can't be decoded.
# fmt: off
_IGNORED_DIRECTORY_NAMES = {
    "__macosx", "__pycache__", "@eadir", ".appledouble", ".cache", ".dvc", ".fseventsd", ".git", ".hg", ".idea",
    ".ipynb_checkpoints", ".spotlight-v100", ".svn", ".thumbnails", ".trashes", ".vscode",
}
_IGNORED_FILE_SUFFIXES = {
    *LIST_SUFFIXES, ".bib", ".cff", ".csv#", ".db", ".dvc", ".html", ".identifier", ".ini", ".ipynb", ".log", ".md",
    ".py", ".rst", ".sh", ".xml",
}
# fmt: on
_IGNORED_FILE_NAMES = {"readme", "license", "licence", "copying", "notice", "makefile", "icon\r"}


def detect_layout(root: Path) -> Layout:
    """Returns the layout that most of the subdirectories of `root` have. The reader rejects any that deviates."""
    directories = [entry for entry in list_entries(root) if is_dir(entry)]
    depth_counts = Counter(filter(None, (_find_image_depth(directory, 1) for directory in directories)))
    depth = max(depth_counts, key=lambda depth: (depth_counts[depth], depth), default=0)
    has_split_level = any(parse_split_name(directory.name) for directory in directories)
    has_task_level = depth >= 3 and any(
        parse_split_name(entry.name) for directory in directories for entry in list_entries(directory)
    )
    if has_task_level:
        return "tasks"
    if depth >= 2 and has_split_level:
        return "splits"

    parquet_files = find_parquet_files(root)
    # A file that has only a shard's name may be an incomplete download, which the Parquet reader reports.
    if any(map(has_image_column, parquet_files)) or (not depth and any(map(_is_invalid_shard, parquet_files))):
        return "parquet"
    _validate_no_other_format(root)
    if depth >= 3:
        return "tasks"
    names = [directory.name for directory in directories]
    if depth == 2:
        raise UserError(
            f"{root} has two directory levels above its images, but the first ({format_truncated_list(names)}) "
            "is not train, validation or test. If these are splits, rename them. If they are tasks, arrange each as "
            "TASK/SPLIT/CLASS/image. If one of them contains the class directories, pass it as --benchmark."
        )
    if depth == 0 or not _are_class_names(names):
        raise UserError(f"{root} has no class directories. {_get_missing_classes_hint(root)}")
    _validate_no_split_lists(root)
    return "classes"


def _find_image_depth(directory: Path, depth: int) -> int | None:
    """Returns the number of directory levels above the first image in `directory`, which is at level `depth`."""
    entries = list_entries(directory)
    subdirectories = [entry for entry in entries if is_dir(entry)]
    if 2 * len(subdirectories) < len(entries) or (entries and depth == _MAX_DEPTH):
        return depth
    return next(filter(None, (_find_image_depth(subdirectory, depth + 1) for subdirectory in subdirectories)), None)


def _is_invalid_shard(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4))
        return file.read() != b"PAR1" and get_shard_split(Path(path.name)) is not None


def _are_class_names(names: list[str]) -> bool:
    """Returns False for directories such as images/, or train/ and test/. One class among others may be "train"."""
    split_count = sum(any(map(SPLIT_LIKE_NAME.fullmatch, re.split(r"[\W_]+", name))) for name in names)
    has_generic_name = any(name.lower() in _GENERIC_DIRECTORY_NAMES for name in names)
    are_splits = split_count > 1 and 2 * split_count > len(names)
    return len(names) > 1 and not are_splits and not has_generic_name


def _validate_no_other_format(root: Path) -> None:
    for path in list_directory(root):
        if path.match("split_zhou_*.json"):
            raise UserError(f"{root} is a CoOp dataset. Pass its split file as --benchmark: {path}")
        if path.name in ("dataset_dict.json", "state.json") and any([*root.glob("*.arrow"), *root.glob("*/*.arrow")]):
            raise UserError(
                f"{root} contains Arrow files from save_to_disk, which clbench does not read. Load them with "
                "datasets.load_from_disk, write each split with to_parquet('DIR/SPLIT.parquet'), and pass DIR."
            )


def _get_missing_classes_hint(root: Path) -> str:
    paths = [path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in sorted(root.glob(pattern))]
    for path in paths:
        if path.stem == "metadata" and is_list_file(path):
            return f"To use the labels in {path}, {_TABLE_HINT}: its column file_name becomes image."
    for path in paths:
        if path.suffix.lower() in ARCHIVE_SUFFIXES:
            return f"It contains archives, such as {path.relative_to(root)}. Extract them. {LAYOUT_HINT}"
    tables = [path.name for path in paths if path.parent == root and path.suffix.lower() in TABLE_SUFFIXES]
    if tables:
        return f"If one of its tables lists the samples ({format_truncated_list(tables)}), pass it as --benchmark."
    return f"{LAYOUT_HINT} Or {_TABLE_HINT}."


def _validate_no_split_lists(root: Path) -> None:
    for path in list_directory(root):
        words = re.split(r"[\W_]+", path.stem.lower())
        if is_list_file(path) and any(word in ("split", "splits") or SPLIT_LIKE_NAME.fullmatch(word) for word in words):
            raise UserError(
                f"{path} would be ignored, because CLASS/image is split 80/10/10. To use its split, "
                f"arrange the images as SPLIT/CLASS/image, or {_TABLE_HINT}. Otherwise move or rename the file."
            )


def list_entries(directory: Path) -> list[Path]:
    """Returns the entries of `directory` sorted by name, without system files, tool caches and documentation."""
    try:
        entries = sorted(directory.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {directory} ({error.strerror}). Check the path and its permissions.") from None
    return [entry for entry in entries if not _is_ignored(entry)]


def _is_ignored(entry: Path) -> bool:
    name = entry.name.lower()
    if is_dir(entry):
        return name in _IGNORED_DIRECTORY_NAMES
    is_resource_fork = name.startswith("._")
    is_dotfile = name.startswith(".") and not entry.suffix  # such as .DS_Store or .gitkeep
    is_document = name in _IGNORED_FILE_NAMES or entry.suffix.lower() in _IGNORED_FILE_SUFFIXES
    return is_resource_fork or is_dotfile or is_document
