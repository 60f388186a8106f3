"""Builds a benchmark from torchvision's datasets, with MTIL's splits, class names and templates.

The templates and three lists of class names are in mtil_prompts.json. They come from ZSCL's code
(Thunderbeee/ZSCL at b96e714), and most of them originate in OpenAI's CLIP.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset, random_split

from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes, LabelledImage
from clbench.data.sources.torchvision.image_store import TorchvisionImageStore
from clbench.data.sources.torchvision.specs import UNSPLIT, get_dataset_spec
from clbench.errors import UserError, format_truncated_list
from clbench.utils.console import stderr_console
from clbench.utils.seeding import make_numpy_rng

TRAIN_FRACTION = 0.8
SPLIT_SEED = 42
Rows = list[LabelledImage]


def build_torchvision_benchmark(
    data_directory: Path | None,
    tasks: Sequence[str],
    orders: Mapping[str, Sequence[str]],
    templates: tuple[str, ...] | None = None,
) -> Benchmark:
    """Returns a benchmark with one lazily loaded task per dataset. `templates` override the templates of every task."""
    if data_directory is None:
        raise UserError("This benchmark needs --data DIR, the directory that 'clbench data fetch --data DIR' writes.")
    images = TorchvisionImageStore(data_directory.expanduser().absolute())
    read_task = cache(_DatasetReader(images, templates).read_task)
    return Benchmark(
        tasks=_LazyTaskMapping(tasks, lambda task: read_task(task)[0]),
        images=images,
        split="mtil",
        objective="classification",
        classes=_LazyTaskMapping(tasks, lambda task: read_task(task)[1]),
        orders=orders,
        validation_is_held_out=True,
    )


class _LazyTaskMapping[Value](Mapping[str, Value]):
    """Maps each of `tasks` to `load_fn(task)`. Iteration and membership tests load nothing."""

    def __init__(self, tasks: Sequence[str], load_fn: Callable[[str], Value]) -> None:
        self._tasks = tasks
        self._load_fn = load_fn

    def __getitem__(self, task: str) -> Value:
        if task not in self._tasks:
            raise KeyError(task)
        return self._load_fn(task)

    def __contains__(self, task: object) -> bool:
        return task in self._tasks

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)


class _DatasetReader:
    def __init__(self, images: TorchvisionImageStore, templates: tuple[str, ...] | None) -> None:
        self._images = images
        self._data_directory = images.data_directory
        self._templates = templates
        self._prompts: dict[str, Any] = json.loads(files(__package__).joinpath("mtil_prompts.json").read_bytes())

    def read_task(self, task: str) -> tuple[dict[str, Rows], Classes]:
        """Returns the splits and the classes of the dataset `task`."""
        if UNSPLIT in get_dataset_spec(task).split_sizes:
            names, rows = self._read_split(task, UNSPLIT)
            train, test = _split_train_test(rows)
        else:
            names, train = self._read_split(task, "train")
            test_names, test = self._read_split(task, "test")
            if test_names != names:
                raise self._make_error(task, "has different classes in its train and test splits")
        train, validation = _split_train_validation(train)
        classes = Classes(names, self._templates or tuple(self._prompts[task]["templates"]))
        return {"train": train, "validation": validation, "test": test}, classes

    def _read_split(self, task: str, split: str) -> tuple[tuple[str, ...], Rows]:
        """Returns the class names and the rows of `split`."""
        spec = get_dataset_spec(task)
        listing = spec.list_samples(self._data_directory, split)
        names = self._get_class_names(task, listing.classes)
        if not set(listing.labels) <= set(range(len(names))) or len(listing.labels) != len(listing.images):
            raise self._make_error(task, "has labels that are out of range, or not one label per image")
        if split == UNSPLIT:
            # Such a dataset has no file list, so an empty class is the only sign of a partially extracted archive.
            present_labels = set(listing.labels)
            empty_classes = [name for label, name in enumerate(listing.classes) if label not in present_labels]
            if empty_classes:
                raise self._make_error(task, f"has no image of the class {format_truncated_list(empty_classes)}")
        image_count, expected_count = len(listing.labels), spec.split_sizes[split]
        if image_count != expected_count:
            stderr_console.print(
                f"{self._data_directory / spec.directory_name} is not the published dataset: expected "
                f"{expected_count:,} images, got {image_count:,}. Its scores are not comparable with others.",
                soft_wrap=True,
            )
        images = self._images.add_listing(task, split, listing)
        return names, [LabelledImage(image, names[label]) for image, label in zip(images, listing.labels, strict=True)]

    def _get_class_names(self, task: str, raw_names: Sequence[str]) -> tuple[str, ...]:
        published_names = self._prompts[task].get("classes")
        if published_names is None:
            return tuple(name.replace("_", " ") for name in raw_names)
        # The published names are matched by index, so an extra or missing directory would shift them.
        if len(raw_names) != len(published_names):
            raise self._make_error(task, f"has {len(raw_names)} classes, expected {len(published_names)}")
        return tuple(published_names)

    def _make_error(self, task: str, problem: str) -> UserError:
        spec = get_dataset_spec(task)
        hint = spec.format_download_hint(self._data_directory)
        return UserError(f"{self._data_directory / spec.directory_name} {problem}. Repair or delete it. {hint}")


def _split_train_test(rows: Rows) -> tuple[Rows, Rows]:
    """Reproduces MTIL's random 80/20 split of a dataset without a predefined split."""
    train_size = int(TRAIN_FRACTION * len(rows))
    generator = torch.Generator().manual_seed(SPLIT_SEED)
    train, test = random_split(TensorDataset(torch.arange(len(rows))), [train_size, len(rows) - train_size], generator)
    return [rows[index] for index in sorted(train.indices)], [rows[index] for index in sorted(test.indices)]


def _split_train_validation(rows: Rows) -> tuple[Rows, Rows]:
    """Splits `rows` 90/10, stratified by class to within one image."""
    permutation = make_numpy_rng("hold out").permutation(len(rows)).tolist()
    indices_by_class = sorted(permutation, key=lambda index: rows[index].label)
    validation_indices = set(indices_by_class[9::10])
    train_rows = [row for index, row in enumerate(rows) if index not in validation_indices]
    return train_rows, [rows[index] for index in sorted(validation_indices)]
