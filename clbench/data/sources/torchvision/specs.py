"""The eleven datasets of MTIL, and how to list the images and labels of each torchvision class.

torchvision has no public way to list labels without decoding every image, so the listings read private attributes.
The tests compare each listing with the samples that the class yields.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clbench.errors import UserError, make_unknown_name_error
from clbench.utils.paths import is_dir

#: The only key of `split_sizes` for a dataset without a predefined split.
UNSPLIT = "whole"


class SampleListing(NamedTuple):
    """The samples of one split, in torchvision's order."""

    #: Image paths, or a uint8 array of shape (image_count, height, width, 3).
    images: Sequence[str | Path] | np.ndarray
    #: Each image's index into `classes`.
    labels: Sequence[int]
    classes: Sequence[str]


@dataclass(frozen=True)
class DatasetSpec:
    """Describes a torchvision dataset, which is stored in `data_directory / directory_name`."""

    torchvision_class: str
    directory_name: str
    #: The files that the directory must contain, for error messages.
    layout: str
    #: Takes an instance of torchvision's class.
    listing_fn: Callable[[Any], SampleListing]
    #: The image count of each split of the published dataset: `train` and `test`, or UNSPLIT.
    split_sizes: Mapping[str, int]
    #: The constructor arguments that select each split.
    split_arguments: Mapping[str, Mapping[str, Any]] = field(
        default_factory=lambda: {"train": {"split": "train"}, "test": {"split": "test"}, UNSPLIT: {}}
    )
    #: Whether torchvision has a working URL for it.
    is_downloadable: bool = True

    def build_dataset(self, data_directory: Path, split: str, download: bool = False) -> Any:
        """Instantiates the torchvision class for `split`."""
        from torchvision import datasets  # slow to import, and other benchmarks don't need it

        dataset_class = getattr(datasets, self.torchvision_class)
        return dataset_class(str(data_directory), download=download, **self.split_arguments[split])

    def list_samples(self, data_directory: Path, split: str) -> SampleListing:
        """Returns the images and labels of `split`, without downloading."""
        directory = data_directory / self.directory_name
        if not is_dir(directory):
            raise UserError(f"The directory {directory} does not exist. {self.format_download_hint(data_directory)}")
        try:
            return self.listing_fn(self.build_dataset(data_directory, split))
        except Exception as error:  # corrupt annotations raise many exception types
            error_message = str(error).partition(" You can use download=True")[0].rstrip(".")
            raise UserError(
                f"{directory} can't be read as {self.torchvision_class} ({type(error).__name__}: {error_message}). "
                f"Repair or delete it. {self.format_download_hint(data_directory)}"
            ) from None

    def format_download_hint(self, data_directory: Path) -> str:
        hint = "It is no longer online, so it can't be fetched."
        if self.is_downloadable:
            hint = f"'clbench data fetch --data {data_directory} --benchmark NAME' downloads it."
        return f"{hint} {self.format_manual_setup_hint(data_directory)}"

    def format_manual_setup_hint(self, data_directory: Path) -> str:
        return f"To supply your own copy, fill {data_directory / self.directory_name} with {self.layout}."


def _list_image_files(dataset: Any) -> SampleListing:
    return SampleListing(dataset._image_files, dataset._labels, dataset.classes)


def _list_caltech101(dataset: Any) -> SampleListing:
    # torchvision derives the file names from a directory's entry count, so a stray file would add a sample.
    files, labels = [], []
    for label, category in enumerate(dataset.categories):
        for file in sorted(Path(dataset.root, "101_ObjectCategories", category).glob("image_*.jpg")):
            files.append(file)
            labels.append(label)
    return SampleListing(files, labels, dataset.categories)


def _list_eurosat(dataset: Any) -> SampleListing:
    # macOS writes a ._x.jpg beside x.jpg, which torchvision treats as an image.
    samples = [(file, label) for file, label in dataset.samples if not Path(file).name.startswith("._")]
    return _build_listing(samples, dataset.classes)


def _list_mnist(dataset: Any) -> SampleListing:
    grayscale = dataset.data.numpy()
    pixels = np.broadcast_to(grayscale[..., None], (*grayscale.shape, 3))
    return SampleListing(pixels, dataset.targets.tolist(), dataset.classes)


def _list_sun397(dataset: Any) -> SampleListing:
    # torchvision uses the file system's order, which would make the split machine-dependent.
    samples = zip(map(Path.as_posix, dataset._image_files), dataset._labels, strict=True)
    return _build_listing(sorted(samples), dataset.classes)


def _build_listing(samples: Sequence[tuple[str, int]], classes: Sequence[str]) -> SampleListing:
    return SampleListing([file for file, _ in samples], [label for _, label in samples], classes)


_TRAIN_FLAG_ARGUMENTS = {"train": {"train": True}, "test": {"train": False}}

DATASET_SPECS = {
    "aircraft": DatasetSpec(
        "FGVCAircraft",
        "fgvc-aircraft-2013b",
        "data/images/*.jpg, data/variants.txt, data/images_variant_train.txt and data/images_variant_test.txt",
        _list_image_files,
        {"train": 3334, "test": 3333},
    ),
    "caltech101": DatasetSpec(
        "Caltech101",
        "caltech101",
        "101_ObjectCategories/CLASS/image_0001.jpg and so on, for the 101 classes and BACKGROUND_Google",
        _list_caltech101,
        {UNSPLIT: 8677},
    ),
    "cifar100": DatasetSpec(
        "CIFAR100",
        "cifar-100-python",
        "the files train, test and meta of CIFAR-100's Python version, unchanged",
        lambda dataset: SampleListing(dataset.data, dataset.targets, dataset.classes),
        {"train": 50000, "test": 10000},
        _TRAIN_FLAG_ARGUMENTS,
    ),
    "dtd": DatasetSpec(
        "DTD",
        "dtd",
        "dtd/images/CLASS/*.jpg, dtd/labels/train1.txt and dtd/labels/test1.txt",
        _list_image_files,
        {"train": 1880, "test": 1880},
    ),
    "eurosat": DatasetSpec("EuroSAT", "eurosat", "2750/CLASS/*.jpg, for 10 classes", _list_eurosat, {UNSPLIT: 27000}),
    "flowers": DatasetSpec(
        "Flowers102",
        "flowers-102",
        "jpg/image_00001.jpg and so on, and the unchanged imagelabels.mat and setid.mat",
        _list_image_files,
        {"train": 1020, "test": 6149},
    ),
    "food": DatasetSpec(
        "Food101",
        "food-101",
        "images/CLASS/*.jpg, meta/train.json and meta/test.json",
        _list_image_files,
        {"train": 75750, "test": 25250},
    ),
    "mnist": DatasetSpec(
        "MNIST",
        "MNIST",
        "raw/train-images-idx3-ubyte, raw/train-labels-idx1-ubyte, raw/t10k-images-idx3-ubyte and "
        "raw/t10k-labels-idx1-ubyte, decompressed",
        _list_mnist,
        {"train": 60000, "test": 10000},
        _TRAIN_FLAG_ARGUMENTS,
    ),
    "pets": DatasetSpec(
        "OxfordIIITPet",
        "oxford-iiit-pet",
        "images/*.jpg, annotations/trainval.txt and annotations/test.txt",
        lambda dataset: SampleListing(dataset._images, dataset._labels, dataset.classes),
        {"train": 3680, "test": 3669},
        {"train": {"split": "trainval"}, "test": {"split": "test"}},
    ),
    "cars": DatasetSpec(
        "StanfordCars",
        "stanford_cars",
        "cars_train/*.jpg, cars_test/*.jpg, cars_test_annos_withlabels.mat, devkit/cars_meta.mat and "
        "devkit/cars_train_annos.mat",
        lambda dataset: _build_listing(dataset._samples, dataset.classes),
        {"train": 8144, "test": 8041},
        is_downloadable=False,
    ),
    "sun397": DatasetSpec(
        "SUN397",
        "SUN397",
        "the extracted SUN397.tar.gz: ClassName.txt and the directories that it lists, such as a/abbey/sun_*.jpg",
        _list_sun397,
        {UNSPLIT: 108754},
        is_downloadable=False,  # torchvision's URL returns 404
    ),
}


def get_dataset_spec(name: str) -> DatasetSpec:
    if name not in DATASET_SPECS:
        raise make_unknown_name_error("dataset", name, DATASET_SPECS)
    return DATASET_SPECS[name]
