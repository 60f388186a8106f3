"""Downloads the files of benchmarks and backbones, so that runs work offline."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from clbench import paper
from clbench.data.sources.torchvision.downloads import download_dataset, is_dataset_present
from clbench.data.sources.torchvision.specs import get_dataset_spec
from clbench.data.sources.torchvision.tasks import build_torchvision_benchmark
from clbench.data.sources.visual_genome import fetch_images
from clbench.data.sources.vl_checklist import SPLIT_FILE, WILD_FILE, read_split_file, read_triplets
from clbench.errors import UserError
from clbench.planning.sources import Source, find_source
from clbench.settings import Settings
from clbench.utils.download import download_file
from clbench.utils.paths import exists

ZAF_REPOSITORY_URL = (
    "https://raw.githubusercontent.com/Zi-Jian-Gao/Stabilizing-Zero-Shot-Prediction-ZAF/"
    "87b10986907d9deee2a1b050bdf3e26b7be99ca4/"
)
VISUAL_GENOME_URL = "https://cs.stanford.edu/people/rak248/VG_100K_2/"


class FetchResult(NamedTuple):
    what: str
    #: Empty if clbench stores no file for the item.
    path: str
    state: Literal["fetched", "present", "loads"]


def fetch(
    data_directory: Path,
    benchmarks: Sequence[str],
    backbones: Sequence[str],
    visual_genome: Sequence[Path] = (),
    mirror: str | None = None,
) -> pd.DataFrame:
    """Downloads the files of `benchmarks` and `backbones`, and returns a table of `FetchResult` rows.

    If both are empty, they default to those of the ZAF paper. Existing files are not overwritten.
    """
    if not benchmarks and not backbones:
        benchmarks, backbones = paper.BENCHMARKS, paper.BACKBONES
    for path in visual_genome:
        if not exists(path):
            raise UserError(f"--visual-genome {path}: no such directory or archive.")
    if mirror:
        if not mirror.startswith(("http://", "https://")):
            raise UserError(f"--mirror is {mirror!r}, expected a URL that starts with http:// or https://.")
        mirror = mirror.rstrip("/") + "/"
    benchmark_sources = [find_source("benchmark", name) for name in dict.fromkeys(benchmarks)]
    backbone_sources = [find_source("backbone", name) for name in dict.fromkeys(backbones)]

    task_files: list[str] = []
    dataset_names: list[str] = []
    for source in benchmark_sources:
        dataset_names += source.declarations.data_sets
        for files in source.declarations.files.values():
            task_files += files

    rows: list[FetchResult] = []
    if task_files:
        try:
            rows += _fetch_vl_checklist(data_directory, list(dict.fromkeys(task_files)), visual_genome, mirror)
        except OSError as error:
            raise UserError(f"{error}. Check that {data_directory} is writable and has free space.") from None

    # Errors are deferred, so that an unavailable dataset does not block the other downloads.
    error_messages = []
    for name in dict.fromkeys(dataset_names):
        try:
            rows.append(_fetch_dataset(data_directory, name, mirror))
        except UserError as error:
            error_messages.append(f"{name}: {error}")
    for source in benchmark_sources:
        if not source.declarations.files and not source.declarations.data_sets:
            source.load(data_directory)
            rows.append(FetchResult(f"benchmark {source.name}", "", "loads"))
    for source in backbone_sources:
        try:
            rows.append(_fetch_backbone(source, mirror))
        except UserError as error:
            error_messages.append(str(error))
    if error_messages:
        raise UserError("\n".join(error_messages))
    return pd.DataFrame(rows, columns=list(FetchResult._fields))


def _make_result(name: str, path: Path, is_new: bool) -> FetchResult:
    return FetchResult(name, str(path), "fetched" if is_new else "present")


def _fetch_vl_checklist(
    data_directory: Path, task_files: list[str], local_copies: Sequence[Path], mirror: str | None
) -> list[FetchResult]:
    def fetch_file(name: str, file: str, validate: Callable[[Path], object], hint: str = "") -> FetchResult:
        upstream_path = "configs/continual/" if file == WILD_FILE else "datasets/vl-checklist/"
        base_url = mirror or ZAF_REPOSITORY_URL + upstream_path
        path = data_directory / file
        is_new = download_file(base_url + file, path, f"If you have a copy, put it at {path}.{hint}", validate)
        return _make_result(name, path, is_new)

    annotation_files = [f"data/{file}.json" for file in task_files]
    rows = [fetch_file("task file", file, read_triplets) for file in annotation_files]
    rows.append(fetch_file("wild set", WILD_FILE, read_triplets))
    split_error = None
    split_hint = " Without it, images are split by the hash of their names."
    try:
        rows.append(fetch_file("split", SPLIT_FILE, read_split_file, split_hint))
    except UserError as error:  # the split file is optional, so the images are still downloaded
        split_error = error

    images: set[str] = set()
    for file in [*annotation_files, WILD_FILE]:
        images.update(triplet.image for triplet in read_triplets(data_directory / file))
    image_directory = data_directory / "images"
    had_all_images = all(exists(image_directory / image) for image in images)
    fetch_images(sorted(images), image_directory, local_copies, mirror or VISUAL_GENOME_URL)
    if split_error:
        raise split_error
    read_split_file(data_directory / SPLIT_FILE)
    rows.append(_make_result(f"{len(images):,} images", image_directory, is_new=not had_all_images))
    return rows


def _fetch_dataset(data_directory: Path, name: str, mirror: str | None) -> FetchResult:
    spec = get_dataset_spec(name)
    is_new = not is_dataset_present(spec, data_directory)
    if is_new:
        if mirror and spec.is_downloadable:
            hint = spec.format_manual_setup_hint(data_directory)
            raise UserError(f"torchvision downloads cannot use a mirror. Omit --mirror. {hint}")
        download_dataset(spec, data_directory)
    build_torchvision_benchmark(data_directory, [name], orders={}).tasks[name]  # raises if the files are unreadable
    return _make_result(f"data set {name}", data_directory / spec.directory_name, is_new)


def _fetch_backbone(source: Source, mirror: str | None) -> FetchResult:
    name = f"backbone {source.name}"
    row = FetchResult(name, "", "loads")
    if source.declarations.release:
        from clbench.models.blip.checkpoint import (
            fetch_released_checkpoint,  # deferred, because it imports transformers
        )

        path, is_new = fetch_released_checkpoint(source.declarations.release, mirror)
        row = _make_result(name, path, is_new)
    source.load(Settings())  # downloads any Hub files, and validates the checkpoint
    return row
