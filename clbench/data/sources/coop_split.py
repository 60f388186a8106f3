"""Reads CoOp's split JSON, which maps `train`, `val` and `test` to lists of `[path, label, class name]`."""

import json
from pathlib import Path
from typing import Any

from clbench.data.benchmark import Benchmark
from clbench.data.images import ImageFolder
from clbench.data.sources.dataset_source import DatasetSource
from clbench.data.sources.labels.class_names import normalize_underscores
from clbench.data.sources.tables.columns import parse_split_name
from clbench.data.sources.tables.sample_table import read_sample_table
from clbench.errors import UserError, format_truncated_list
from clbench.utils.paths import is_file
from clbench.utils.table_formats import read_table_text

#: For each of CoOp's split files, the dataset's directory and the image root within it (KaiyangZhou/CoOp, datasets/).
_DIRECTORIES = {
    "split_zhou_Caltech101": ("caltech-101", "101_ObjectCategories"),
    "split_zhou_DescribableTextures": ("dtd", "images"),
    "split_zhou_EuroSAT": ("eurosat", "2750"),
    "split_zhou_Food101": ("food-101", "images"),
    "split_zhou_OxfordFlowers": ("oxford_flowers", "jpg"),
    "split_zhou_OxfordPets": ("oxford_pets", "images"),
    "split_zhou_StanfordCars": ("stanford_cars", ""),
    "split_zhou_SUN397": ("sun397", "SUN397"),
    "split_zhou_UCF101": ("ucf101", "UCF-101-midframes"),
}
#: The files from which CoOp built the class names in its split files.
_SUPERSEDED_FILES = ("ClassName.txt", "cat_to_name.json")
_PROBED_IMAGE_COUNT = 20


def parse_coop_splits(path: Path) -> dict[str, Any] | None:
    """Returns the JSON object in `path` if it has a list under a split's name. Otherwise None: it may be a table."""
    text = read_table_text(path)
    if not text.lstrip().startswith("{"):
        return None
    try:
        splits = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return splits if any(parse_split_name(key) and isinstance(value, list) for key, value in splits.items()) else None


def read_coop_splits(path: Path, splits: dict[str, Any], data_directory: Path | None) -> Benchmark:
    """Returns the benchmark of one task that `splits`, the content of `path`, describe."""
    rows = []
    for split, entries in splits.items():
        if parse_split_name(split) is None or not isinstance(entries, list):
            raise UserError(f"{path}: '{split}' is not a list named train, val or test. Rename or remove it.")
        for position, entry in enumerate(entries, start=1):
            if not _is_valid_entry(entry):
                raise UserError(
                    f"{path}: entry {position} of '{split}' is {json.dumps(entry)[:200]}. "
                    'In CoOp\'s format an entry is [path, label, class name], such as ["cat/1.jpg", 0, "cat"].'
                )
            image, label, name = entry
            rows.append({"image": image, "label": str(label), "classname": normalize_underscores(name), "split": split})
    if not rows:
        raise UserError(f"{path} has only empty splits. Add an entry [path, label, class name] for each image.")

    image_root = _find_image_root(path, [row["image"].replace("\\", "/") for row in rows], data_directory)
    source = DatasetSource(path, path.parent, ignored_files=_SUPERSEDED_FILES)
    return read_sample_table(source, dict(enumerate(rows, start=1)), ImageFolder(image_root))


def _is_valid_entry(entry: object) -> bool:
    match entry:
        case [str(image), int() | float() | str(), str(name)]:
            return bool(image.strip() and name.strip())
    return False


def _find_image_root(path: Path, images: list[str], data_directory: Path | None) -> Path:
    """Returns the directory to which `images` are relative. It searches `data_directory` first."""
    directories = [_DIRECTORIES[path.stem]] if path.stem in _DIRECTORIES else list(_DIRECTORIES.values())
    image_directories = [image_directory for _, image_directory in directories]
    candidate_groups = [[path.parent / name for name in (*image_directories, "")]]
    if data_directory is not None:
        data_candidates = [data_directory / name for name in (*image_directories, "")]
        if path.stem in _DIRECTORIES:
            data_candidates.insert(0, data_directory.joinpath(*_DIRECTORIES[path.stem]))
        candidate_groups.insert(0, data_candidates)

    probed_images = images[:: max(1, len(images) // _PROBED_IMAGE_COUNT)]
    for candidates in candidate_groups:
        roots = [root for root in dict.fromkeys(candidates) if any(is_file(root / image) for image in probed_images)]
        if data_directory in roots:
            return roots[roots.index(data_directory)]
        if len({(root / probed_images[0]).resolve() for root in roots}) > 1:
            raise UserError(
                f"{path}: its images exist under {format_truncated_list(map(str, roots))}. Pass one of them as --data."
            )
        if roots:
            return roots[0]
    searched = format_truncated_list(dict.fromkeys(str(root) for candidates in candidate_groups for root in candidates))
    raise UserError(
        f"{path} lists images such as {images[0]}, which are not under {searched}. "
        "Pass the directory to which these paths are relative as --data."
    )
