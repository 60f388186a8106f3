"""Image stores, which open a benchmark's images by name and compute their content digests."""

import errno
import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image
from rich.progress import track

from clbench.data.images.decoding import MAX_IMAGE_BYTES, decode_image, set_thread_pixel_limit
from clbench.data.images.pixel_cache import signature_cache
from clbench.data.images.signature import ImageSignature
from clbench.errors import UserError, format_truncated_list
from clbench.utils.console import stderr_console
from clbench.utils.digests import compute_file_digest, compute_json_digest
from clbench.utils.paths import is_file

#: Sentinel values that replace the digest of a missing or undecodable image.
MISSING = "missing"
UNREADABLE = "unreadable"
IMAGE_ERRORS = (MISSING, UNREADABLE)

_THREAD_COUNT = 8
_IMAGE_CHUNK_SIZE = 1000
#: The decoded-pixel budget of all threads. An image above the per-thread limit is retried with fewer threads.
_MAX_CONCURRENT_PIXELS = 64_000_000
_DECODER_THREAD_COUNTS = (_THREAD_COUNT, 4, 2)
_DEFAULT_MISSING_HINT = "Restore the files or correct their paths, or set skip_bad_images=true to drop their rows."


class ImageStore(Protocol):
    """A collection of images, addressed by name."""

    def open(self, name: str) -> Image.Image:
        """Returns the image in RGB."""

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each of `names` to a digest of the image's bytes, or to MISSING or UNREADABLE.

        The digest is a cache key, so it must depend only on the content and never on the name.
        """


class ImageFolder:
    """Image files, named by their paths relative to `directory`."""

    def __init__(self, directory: Path, missing_hint: str = _DEFAULT_MISSING_HINT) -> None:
        self.directory = directory
        #: Appended to the error about missing images. Any `ImageStore` may define this attribute.
        self.missing_hint = missing_hint
        self._digests: dict[str, str] = {}

    def __str__(self) -> str:
        return str(self.directory)

    def open(self, name: str) -> Image.Image:
        return decode_image(self.directory / name)

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        requested_names = list(names)
        new_names = [name for name in requested_names if name not in self._digests]
        for chunk in _iterate_chunks(new_names, "Reading images"):
            with ThreadPoolExecutor(_THREAD_COUNT) as pool:
                content_digests = dict(zip(chunk, pool.map(self._hash_file, chunk), strict=True))
            signatures = _load_signatures(self, content_digests)
            for name, digest in content_digests.items():
                self._digests[name] = digest if name in signatures or digest == MISSING else UNREADABLE
        return {name: self._digests[name] for name in requested_names}

    def _hash_file(self, name: str) -> str:
        path = self.directory / name
        try:
            if not is_file(path):
                return MISSING
            if path.stat().st_size > MAX_IMAGE_BYTES:
                return UNREADABLE
            return compute_file_digest(path)
        except (OSError, MemoryError) as error:
            if _is_resource_error(error):
                raise _make_resource_error(name, self) from None
            return UNREADABLE


class ImageArrays:
    """In-memory images: uint8 arrays of shape (height, width, 3)."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays

    def open(self, name: str) -> Image.Image:
        return Image.fromarray(self.arrays[name])

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: hashlib.sha256(self.arrays[name].tobytes()).hexdigest() for name in names}


def compute_image_fingerprint(images: ImageStore, names: Iterable[str]) -> str:
    """Returns one digest of the images `names`. Raises UserError if any is missing or unreadable."""
    digests = images.digests(sorted(set(names)))
    missing = [name for name, digest in digests.items() if digest == MISSING]
    if missing:
        hint = getattr(images, "missing_hint", _DEFAULT_MISSING_HINT)
        raise UserError(
            f"{len(missing)} of {len(digests)} images in {images} are missing: {format_truncated_list(missing)}. {hint}"
        )
    unreadable = [name for name, digest in digests.items() if digest == UNREADABLE]
    if unreadable:
        raise UserError(
            f"{len(unreadable)} of {len(digests)} images in {images} are unreadable: "
            f"{format_truncated_list(unreadable)}. First error: {get_decoding_error(images, unreadable[0])}. "
            "Replace them, or set skip_bad_images=true to drop their rows."
        )
    return compute_json_digest(list(digests.values()))


def get_decoding_error(images: ImageStore, name: str) -> str:
    try:
        images.open(name)
    except Exception as error:
        return str(error).rstrip(".")
    return UNREADABLE


def get_pixel_digests(images: ImageStore, names: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` to the digest of its decoded pixels, or to MISSING or UNREADABLE."""
    content_digests = images.digests(sorted(set(names)))
    digests = {name: MISSING if digest == MISSING else UNREADABLE for name, digest in content_digests.items()}
    signatures = _load_signatures(images, content_digests)
    return digests | {name: signature.pixel_digest for name, signature in signatures.items()}


def get_signatures(images: ImageStore, names: Iterable[str]) -> dict[str, ImageSignature]:
    """Returns the signatures of the readable images among `names`, sorted by name."""
    return _load_signatures(images, images.digests(sorted(set(names))))


def _load_signatures(images: ImageStore, content_digests: Mapping[str, str]) -> dict[str, ImageSignature]:
    """Returns the signatures of the readable images by name, decoding only those that are not cached."""
    cache_keys = {name: digest for name, digest in content_digests.items() if digest not in IMAGE_ERRORS}
    serialized = signature_cache.get_many(cache_keys.values())
    uncached_names = [name for name, key in cache_keys.items() if key not in serialized]
    for chunk in _iterate_chunks(uncached_names, "Decoding images"):
        signatures = _compute_signatures(images, chunk)
        entries = {cache_keys[name]: signature.to_bytes() for name, signature in signatures.items()}
        signature_cache.put_many(entries)
        serialized |= entries
    return {name: ImageSignature.from_bytes(serialized[key]) for name, key in cache_keys.items() if key in serialized}


def _compute_signatures(images: ImageStore, names: list[str]) -> dict[str, ImageSignature]:
    """Decodes the images in parallel within a fixed memory budget, and omits the unreadable ones."""
    signatures: dict[str, ImageSignature | None] = dict.fromkeys(names)
    pending_names = names
    for thread_count in _DECODER_THREAD_COUNTS:
        set_pixel_limit = partial(set_thread_pixel_limit, _MAX_CONCURRENT_PIXELS // thread_count)
        with ThreadPoolExecutor(thread_count, initializer=set_pixel_limit) as pool:
            results = pool.map(partial(_try_compute_signature, images), pending_names)
            signatures.update(zip(pending_names, results, strict=True))
        pending_names = [name for name in pending_names if signatures[name] is None]
    for name in pending_names:
        signatures[name] = _compute_signature_serially(images, name)
    return {name: signature for name, signature in signatures.items() if signature is not None}


def _iterate_chunks(names: list[str], description: str) -> Iterable[list[str]]:
    """Splits `names` into chunks, so that results are cached incrementally. Shows a progress bar for several chunks."""
    chunks = [names[start : start + _IMAGE_CHUNK_SIZE] for start in range(0, len(names), _IMAGE_CHUNK_SIZE)]
    show_progress = len(chunks) > 1 and stderr_console.is_terminal
    return track(chunks, description, console=stderr_console, transient=True, disable=not show_progress)


def _try_compute_signature(images: ImageStore, name: str) -> ImageSignature | None:
    with suppress(Exception):
        return ImageSignature.from_image(images.open(name))
    return None


def _compute_signature_serially(images: ImageStore, name: str) -> ImageSignature | None:
    """Retries an image with no other thread running. Returns None if it is corrupt, and raises if out of memory."""
    try:
        return ImageSignature.from_image(images.open(name))
    except Exception as error:  # decoders raise many exception types for corrupt files
        if _is_resource_error(error):
            raise _make_resource_error(name, images) from None
        return None


def _is_resource_error(error: Exception) -> bool:
    """Returns whether `error` reports exhausted memory or file descriptors, not a corrupt file."""
    if isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return True
    return isinstance(error, MemoryError) or str(error).startswith("out of memory")  # the message of Pillow's decoders


def _make_resource_error(name: str, images: ImageStore) -> UserError:
    return UserError(
        f"This process ran out of memory or file descriptors while reading {name} in {images}. "
        "Raise its limits, or use smaller images."
    )


class VerifiedImageStore:
    """Wraps `unverified`, so that the digest of an image that it cannot decode is UNREADABLE."""

    def __init__(self, unverified: ImageStore) -> None:
        self.unverified = unverified
        self._digests: dict[str, str] = {}

    def __str__(self) -> str:
        return str(self.unverified)

    def open(self, name: str) -> Image.Image:
        return self.unverified.open(name)

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        requested_names = list(names)
        new_names = [name for name in requested_names if name not in self._digests]
        if new_names:
            content_digests = self.unverified.digests(new_names)
            for name, digest in get_pixel_digests(self.unverified, new_names).items():
                self._digests[name] = digest if digest in IMAGE_ERRORS else content_digests[name]
        return {name: self._digests[name] for name in requested_names}
