"""The image store of torchvision's datasets, which keep their images in files or in arrays."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clbench.data.images import ImageArrays, ImageFolder, ImageStore
from clbench.data.sources.torchvision.specs import SampleListing, get_dataset_spec
from clbench.utils.grouping import group_by

_INDEX_SEPARATOR = "#"


class TorchvisionImageStore:
    """Opens a file by its path in `data_directory`, and an array's image by a name such as `mnist/train#7`."""

    def __init__(self, data_directory: Path) -> None:
        self.data_directory = data_directory
        self.missing_hint = (
            "The dataset is incomplete. Extract its archive again, or delete its directory and run "
            f"'clbench data fetch --data {data_directory} --benchmark NAME'."
        )
        self._file_store = ImageFolder(data_directory)
        self._array_stores: dict[str, ImageArrays] = {}

    def __str__(self) -> str:
        return str(self.data_directory)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the directory. Each worker loads the arrays that it needs."""
        return TorchvisionImageStore, (self.data_directory,)

    def add_listing(self, dataset: str, split: str, listing: SampleListing) -> list[str]:
        """Registers the images of `listing`, and returns their names in this store."""
        if not isinstance(listing.images, np.ndarray):
            return [Path(file).relative_to(self.data_directory).as_posix() for file in listing.images]
        array_name = f"{dataset}/{split}"
        pixels = {f"{array_name}{_INDEX_SEPARATOR}{index}": image for index, image in enumerate(listing.images)}
        self._array_stores[array_name] = ImageArrays(pixels)
        return list(pixels)

    def open(self, name: str) -> Image.Image:
        return self._get_store(name).open(name)

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        requested_names = list(names)
        digests: dict[str, str] = {}
        for store_names in group_by(requested_names, lambda name: id(self._get_store(name))):
            digests |= self._get_store(store_names[0]).digests(store_names)
        return {name: digests[name] for name in requested_names}

    def _get_store(self, name: str) -> ImageStore:
        array_name, separator, index = name.rpartition(_INDEX_SEPARATOR)
        if not (separator and index.isdigit()):
            return self._file_store
        if array_name not in self._array_stores:
            dataset, split = array_name.split("/")
            self.add_listing(dataset, split, get_dataset_spec(dataset).list_samples(self.data_directory, split))
        return self._array_stores[array_name]
