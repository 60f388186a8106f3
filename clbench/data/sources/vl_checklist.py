"""Reads VL-CheckList's task files, and the ZAF authors' split and wild set, from the data directory."""

import io
import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from clbench.data.benchmark import Benchmark
from clbench.data.images import ImageFolder
from clbench.data.triplets import SPLITS, Triplet, assign_split_by_hash, clean_triplet
from clbench.errors import UserError, format_truncated_list
from clbench.utils.digests import compute_json_digest
from clbench.utils.paths import is_file

SPLIT_FILE = "data/split_file.pickle"
WILD_FILE = "zero_shot.json"
MAX_FILE_BYTES = 200 * 2**20
#: A digest of the released wild set's rows, not of its bytes, so that a re-saved copy also matches.
RELEASED_WILD_DIGEST = "2559cba35430bb8ba363dc00579102bc2fc2107a229249a516d4dac3114cade3"
#: The released wild set starts with this many generated rows. The rest were copied from the task files.
RELEASED_GENERATED_ROW_COUNT = 4847


def read_benchmark(data_directory: Path | None, task_files: Mapping[str, list[str]]) -> Benchmark:
    """`task_files` lists each task's files, relative to `data_directory / "data"` and without `.json`."""
    if data_directory is None:
        raise UserError("This benchmark needs --data DIR, the directory that 'clbench data fetch --data DIR' writes.")
    paths = _resolve_task_paths(data_directory, task_files)
    released_split = read_split_file(data_directory / SPLIT_FILE)

    def get_split(image: str) -> str:
        return released_split.get(image) or assign_split_by_hash(image)

    tasks: dict[str, dict[str, list[Triplet]]] = {}
    images = set()
    for task, files in paths.items():
        tasks[task] = {split: [] for split in SPLITS}
        for path in files:
            for triplet in read_triplets(path):
                tasks[task][get_split(triplet.image)].append(triplet)
                images.add(triplet.image)

    missing_hint = (
        f"Run 'clbench data fetch --data {data_directory}' to get them from Visual Genome, "
        "or use the backbone 'captions'."
    )
    return Benchmark(
        tasks=tasks,
        images=ImageFolder(data_directory / "images", missing_hint),
        split=_get_split_rule(images, released_split),
        wild=_read_wild_sets(data_directory / WILD_FILE, get_split),
        augment=True,
        cleans_captions=True,
        hash_split_tasks=tuple(tasks),
    )


def read_triplets(path: Path) -> list[Triplet]:
    """Returns the triplets of a task file or of the wild file, with their captions cleaned."""
    try:
        content = json.loads(_read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Delete it and fetch it again.") from None
    rows = content if isinstance(content, list) else [content]
    triplets = []
    for row_number, row in enumerate(rows, start=1):
        match row:
            case [str(image), {"POS": list(positives), "NEG": list(negatives)}] if _are_pairs(positives, negatives):
                for positive, negative in zip(positives, negatives, strict=True):
                    triplets.append(clean_triplet(Triplet(image, positive, negative)))
            case _:
                raise UserError(
                    f'{path}, row {row_number}: expected ["image.jpg", {{"POS": [...], "NEG": [...]}}], '
                    "with lists of equal length."
                )
    return triplets


def _resolve_task_paths(data_directory: Path, task_files: Mapping[str, list[str]]) -> dict[str, list[Path]]:
    paths = {}
    missing_paths = []
    for task, files in task_files.items():
        paths[task] = [data_directory / "data" / f"{file}.json" for file in files]
        missing_paths += [str(path) for path in paths[task] if not is_file(path)]
    if missing_paths:
        hint = f"Run 'clbench data fetch --data {data_directory}'."
        raise UserError(f"Task files are missing: {format_truncated_list(missing_paths)}. {hint}")
    return paths


def _get_split_rule(images: set[str], released_split: Mapping[str, str]) -> str:
    hashed_images = images.difference(released_split)
    if hashed_images == images:
        return "hash"
    return "released+hash" if hashed_images else "released"


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit for annotations. Check that file.")
    return path.read_bytes()


def _are_pairs(positives: list[Any], negatives: list[Any]) -> bool:
    return len(positives) == len(negatives) and all(isinstance(caption, str) for caption in positives + negatives)


def _read_wild_sets(path: Path, get_split: Callable[[str], str]) -> dict[str, list[Triplet]]:
    """Returns the wild sets `released` and `clean`, or {} if `path` does not exist."""
    if not is_file(path):
        return {}
    rows = read_triplets(path)
    generated_rows = rows[:RELEASED_GENERATED_ROW_COUNT] if compute_json_digest(rows) == RELEASED_WILD_DIGEST else rows
    return {"released": rows, "clean": [row for row in generated_rows if get_split(row.image) == "train"]}


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only built-in containers and scalars, because importing a global can execute arbitrary code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it references {module}.{name}, but only built-in types are allowed")


def read_split_file(path: Path) -> dict[str, str]:
    """Returns each image's split in the authors' split file, or {} if `path` does not exist."""
    if not is_file(path):
        return {}
    split_by_code = dict(enumerate(SPLITS))
    file = io.BytesIO(_read_bytes(path))
    try:
        codes = _RestrictedUnpickler(file).load()["image_splits"]
        return {image: split_by_code[code] for image, code in codes.items()}
    except Exception as error:  # a corrupt pickle raises many exception types
        raise UserError(
            f"{path} is not a dict whose image_splits maps images to 0, 1 or 2 ({error!r}). "
            "Delete it, and either fetch it again or use the split by file name."
        ) from None
