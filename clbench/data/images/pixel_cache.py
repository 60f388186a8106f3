"""Caches results that depend only on decoded pixels, so that the runs of a sweep compute them once."""

from collections.abc import Iterable, Mapping

import PIL

from clbench.utils.cache import KeyValueCache

#: Increment this when decoding, signatures or near-duplicate matching change.
_VERSION = 2


class PixelCache:
    """A `KeyValueCache` with an in-memory layer."""

    def __init__(self, name: str) -> None:
        # Another version of Pillow may decode a file to other pixels.
        self._persistent_cache = KeyValueCache(f"{name}-{_VERSION}-pillow-{PIL.__version__}")
        self._in_memory: dict[str, bytes] = {}

    def get_many(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Returns the values of those `keys` that are cached."""
        requested_keys = set(keys)
        if missing_keys := requested_keys.difference(self._in_memory):
            self._in_memory |= self._persistent_cache.get_many(missing_keys)
        return {key: self._in_memory[key] for key in requested_keys if key in self._in_memory}

    def put_many(self, entries: Mapping[str, bytes]) -> None:
        """Stores `entries` in memory and on disk."""
        self._in_memory.update(entries)
        self._persistent_cache.put_many(entries)


#: Serialized `ImageSignature`s, by the digest of the image's content.
signature_cache = PixelCache("image-signatures")
#: The near-duplicates between two sets of images, by a digest of both sets.
near_duplicate_cache = PixelCache("near-duplicates")
