"""Finds copies of held-out images among the training, validation and wild images."""

import os
from collections.abc import Iterable
from functools import cached_property

from clbench.data.filtering.near_duplicates import NearDuplicateIndex
from clbench.data.images import ImageFolder, ImageStore, get_signatures
from clbench.data.images.cropped_store import CroppedImageStore, get_source_name
from clbench.data.images.signature import ImageSignature


class LeakDetector:
    """Detects copies of the held-out images `names` of the store `images`, under any name and in any store.

    Readable images match by their pixels, even if resized or re-encoded. The others match by name or path, as do
    all images if `by_pixels` is false, in which case no image is opened. A crop counts as its uncropped image.
    """

    def __init__(self, images: ImageStore, names: Iterable[str], by_pixels: bool) -> None:
        if isinstance(images, CroppedImageStore):
            images, names = images.source_images, map(get_source_name, names)
        self.by_pixels = by_pixels
        self._images = images
        unique_names = sorted(set(names))
        self._signatures = self._get_signatures(images, unique_names)
        self._name_by_key: dict[str, str] = {}
        for name, keys in _get_exact_keys(images, unique_names, self._signatures).items():
            for key in keys:
                self._name_by_key.setdefault(key, name)

    def find_leaked_names(self, images: ImageStore, names: Iterable[str]) -> set[str]:
        """Returns the subset of `names` whose image in `images` is a copy of a held-out image."""
        return set(self.find_leaks(images, names))

    def find_leaks(self, images: ImageStore, names: Iterable[str]) -> dict[str, str]:
        """Maps each of `names` that is a copy of a held-out image to the name of that image."""
        if not self._name_by_key:
            return {}
        if isinstance(images, CroppedImageStore):
            source_names = {name: get_source_name(name) for name in names}
            source_leaks = self.find_leaks(images.source_images, source_names.values())
            return {name: source_leaks[source] for name, source in source_names.items() if source in source_leaks}
        unique_names = sorted(set(names))
        signatures = self._get_signatures(images, unique_names)
        leaks = {}
        for name, keys in _get_exact_keys(images, unique_names, signatures).items():
            for key in keys:
                if key in self._name_by_key:
                    leaks[name] = self._name_by_key[key]
        unmatched = {name: signature for name, signature in signatures.items() if name not in leaks}
        if unmatched and self._signatures:
            leaks |= self._index.find_originals(images, unmatched)
        return leaks

    @cached_property
    def _index(self) -> NearDuplicateIndex:
        return NearDuplicateIndex(self._images, self._signatures)

    def _get_signatures(self, images: ImageStore, names: list[str]) -> dict[str, ImageSignature]:
        return get_signatures(images, names) if self.by_pixels else {}


def _get_exact_keys(
    images: ImageStore, names: list[str], signatures: dict[str, ImageSignature]
) -> dict[str, tuple[str, ...]]:
    """Returns the keys that identify each image: its pixel digest if it has one, and otherwise its name and path."""
    # A wild table in another directory has other names for the same files.
    directory = images.directory.resolve() if isinstance(images, ImageFolder) else ""
    keys: dict[str, tuple[str, ...]] = {}
    for name in names:
        if name in signatures:
            keys[name] = (signatures[name].pixel_digest,)
        else:
            keys[name] = (name, os.path.normpath(os.path.join(directory, name)))  # noqa: PTH118 (five times as fast)
    return keys
