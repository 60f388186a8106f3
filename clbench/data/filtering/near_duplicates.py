"""Finds resized and re-encoded copies of a set of reference images.

A k-d tree over thumbnails proposes a bounded number of candidates for each image, and `is_near_duplicate` verifies
them on the decoded pixels. The number of comparisons is therefore linear, regardless of image similarity.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import batched

import numpy as np
from scipy import fft, ndimage
from scipy.spatial import KDTree

from clbench.data.filtering.image_comparison import is_near_duplicate
from clbench.data.images import ImageStore
from clbench.data.images.pixel_cache import near_duplicate_cache
from clbench.data.images.signature import THUMBNAIL_SIZE, ImageSignature
from clbench.utils.digests import compute_json_digest

NEIGHBOR_COUNT = 8
MAX_CANDIDATE_COUNT = 4
_CHUNK_SIZE = 2000
#: The number of DCT frequencies per thumbnail axis in a descriptor.
_LUMA_FREQUENCY_COUNT = 5
_CHROMA_FREQUENCY_COUNT = 2
#: The search is approximate: it may skip a neighbor unless that is (1 + epsilon) times closer than the last one found.
_SEARCH_EPSILON = 2.0
_SEARCH_RADIUS = 400.0
#: The maximum compression error of a thumbnail's Y, Cb and Cr, in 8-bit levels.
_COMPRESSION_TOLERANCE = np.array([8.0, 16.0, 16.0], dtype=np.float32)
#: How far resampling may displace an edge, in pixels of the smaller image, if the sizes are equal and if they differ.
_SAME_SIZE_DISPLACEMENT = 0.5
_RESIZED_DISPLACEMENT = 1.2


class NearDuplicateIndex:
    """An index of the reference images with the `signatures`, by name, in the store `images`."""

    def __init__(self, images: ImageStore, signatures: Mapping[str, ImageSignature]) -> None:
        self._images = images
        self._names, self._signatures = _sort_unique(signatures)
        self._digest = compute_json_digest([signature.pixel_digest for signature in self._signatures])

    def find_originals(self, images: ImageStore, signatures: Mapping[str, ImageSignature]) -> dict[str, str]:
        """Maps the name of each near-duplicate in `images` to the name of its reference image."""
        unique_names, unique_signatures = _sort_unique(signatures)
        reference_indices: dict[str, int] = {}
        for start in range(0, len(unique_names), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            reference_indices |= self._match_with_cache(images, unique_names[chunk], unique_signatures[chunk])
        return {
            name: self._names[reference_indices[signature.pixel_digest]]
            for name, signature in signatures.items()
            if signature.pixel_digest in reference_indices
        }

    def _match_with_cache(
        self, images: ImageStore, names: list[str], signatures: list[ImageSignature]
    ) -> dict[str, int]:
        """Maps the pixel digest of each near-duplicate to the index of its reference image."""
        key = compute_json_digest([self._digest, [signature.pixel_digest for signature in signatures]])
        if cached_matches := near_duplicate_cache.get_many([key]):
            return json.loads(cached_matches[key])
        matches = {}
        for name, signature, candidates in zip(names, signatures, self._find_candidates(signatures), strict=True):
            if not candidates:
                continue
            image = images.open(name)
            for index in candidates:
                if is_near_duplicate(image, self._images.open(self._names[index])):
                    matches[signature.pixel_digest] = index
                    break
        near_duplicate_cache.put_many({key: json.dumps(matches).encode()})
        return matches

    def _find_candidates(self, signatures: list[ImageSignature]) -> list[list[int]]:
        """Returns, for each signature, the indices of the references with a compatible thumbnail, nearest first."""
        thumbnails = _stack_thumbnails(signatures)
        _, neighbors = self._tree.query(
            _compute_descriptors(thumbnails), NEIGHBOR_COUNT, _SEARCH_EPSILON, distance_upper_bound=_SEARCH_RADIUS
        )
        # The tree pads with the number of references where it finds fewer neighbors.
        query_indices, ranks = np.nonzero(neighbors < len(self._signatures))
        reference_indices = neighbors[query_indices, ranks]
        references = [self._signatures[index] for index in reference_indices]
        differences = np.abs(thumbnails[query_indices] - _stack_thumbnails(references))

        displacements = _get_max_displacements(_stack_sizes(signatures)[query_indices], _stack_sizes(references))
        contrasts = ndimage.morphological_gradient(thumbnails, size=3, axes=(1, 2))[query_indices]
        tolerances = _COMPRESSION_TOLERANCE + contrasts * displacements.reshape(-1, 1, 1, 1)
        is_compatible = (differences <= tolerances).all(axis=(1, 2, 3))

        candidates: list[list[int]] = [[] for _ in signatures]
        for pair in np.argsort(np.square(differences).sum(axis=(1, 2, 3)), kind="stable"):
            if is_compatible[pair]:
                candidates[query_indices[pair]].append(int(reference_indices[pair]))
        return [indices[:MAX_CANDIDATE_COUNT] for indices in candidates]

    @cached_property
    def _tree(self) -> KDTree:
        chunks = batched(self._signatures, _CHUNK_SIZE)
        return KDTree(np.concatenate([_compute_descriptors(_stack_thumbnails(chunk)) for chunk in chunks]))


def _sort_unique(signatures: Mapping[str, ImageSignature]) -> tuple[list[str], list[ImageSignature]]:
    """Returns one name and signature per distinct image, by pixel digest, so that names and row order don't matter."""
    name_by_digest = {signature.pixel_digest: name for name, signature in signatures.items()}
    names = [name_by_digest[digest] for digest in sorted(name_by_digest)]
    return names, [signatures[name] for name in names]


def _stack_thumbnails(signatures: Sequence[ImageSignature]) -> np.ndarray:
    """Returns an array of shape (image_count, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)."""
    values = np.frombuffer(b"".join(signature.thumbnail for signature in signatures), dtype=np.uint8)
    return values.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3).astype(np.float32)


def _stack_sizes(signatures: Sequence[ImageSignature]) -> np.ndarray:
    return np.array([(signature.width, signature.height) for signature in signatures]).reshape(-1, 2)


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the low-frequency DCT coefficients of each thumbnail, which resampling and compression change least."""
    coefficients = fft.dctn(thumbnails, axes=(1, 2), norm="ortho").round()
    luma = coefficients[:, :_LUMA_FREQUENCY_COUNT, :_LUMA_FREQUENCY_COUNT, 0]
    chroma = coefficients[:, :_CHROMA_FREQUENCY_COUNT, :_CHROMA_FREQUENCY_COUNT, 1:]
    return np.hstack([luma.reshape(len(thumbnails), -1), chroma.reshape(len(thumbnails), -1)])


def _get_max_displacements(first_sizes: np.ndarray, second_sizes: np.ndarray) -> np.ndarray:
    """Returns, for each pair of image sizes, how far resampling may displace an edge, in thumbnail pixels."""
    is_same_size = (first_sizes == second_sizes).all(axis=1)
    displacements = np.where(is_same_size, _SAME_SIZE_DISPLACEMENT, _RESIZED_DISPLACEMENT)
    return displacements * THUMBNAIL_SIZE / np.minimum(first_sizes, second_sizes).min(axis=1)
