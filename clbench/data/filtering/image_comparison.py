"""Decides whether one decoded image is a resized or re-encoded copy of another.

Each image in turn is taken as the original and processed in the ways that could have produced the other. The closest
result must match the other image in every neighborhood, so that one small changed object rules out a match.
"""

import io
import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

#: Images are compared at the size of the smaller one, reduced to at most this width and height.
MAX_COMPARISON_SIZE = 256
_PALETTE_SIZE = 256
_JPEG_QUALITIES = range(50, 100, 5)
_Resampling = Image.Resampling


class _Tolerance(NamedTuple):
    """An allowed error in 8-bit levels, which grows with the contrast in a window around each pixel."""

    base: float
    contrast_fraction: float
    window_size: int


# These tolerances bound the errors of JPEG at quality 50.
_FINE_LUMA_TOLERANCE = _Tolerance(22, 0.21, window_size=7)
_SMOOTH_LUMA_TOLERANCE = _Tolerance(12, 0.075, window_size=7)
_CHROMA_TOLERANCE = _Tolerance(12, 0.18, window_size=9)
#: The fraction of the tolerances that applies, at full contrast, if there is no sign of lossy compression.
_LOSSLESS_TOLERANCE_FRACTION = 0.4
#: Lossy compression changes at least this fraction of the flat pixels near its largest errors.
_MIN_RINGING_FRACTION = 0.08
#: The limit on the smoothed error relative to the image's own standard deviation, for images of low contrast.
_MAX_RELATIVE_ERROR = 0.35


def is_near_duplicate(first: Image.Image, second: Image.Image) -> bool:
    """Returns whether two RGB images differ only by resizing and lossy encoding."""
    smaller, larger = sorted((first, second), key=lambda image: image.width * image.height)
    return _is_derived_from(smaller, larger) or _is_derived_from(larger, smaller)  # downscaling is cheaper to simulate


def _is_derived_from(copy: Image.Image, original: Image.Image) -> bool:
    size = (
        min(copy.width, original.width, MAX_COMPARISON_SIZE),
        min(copy.height, original.height, MAX_COMPARISON_SIZE),
    )
    actual = _convert_to_ycbcr(copy, size)
    simulations = (_convert_to_ycbcr(image, size) for image in _simulate_copies(original, copy))
    expected = min(simulations, key=lambda simulation: np.square(simulation[0] - actual[0]).sum())
    error_ratios = _compute_error_ratios(expected, actual)
    if error_ratios.max() > 1:
        return False
    if _has_large_relative_error(expected, actual):
        # JPEG can change a nearly flat image as much as two such images differ, so only an exact match is evidence.
        return bool(np.ptp(actual[0])) and _is_exact_jpeg_copy(copy, original)
    return copy.size != original.size or not _is_lossless_edit(expected, actual, error_ratios)


def _simulate_copies(original: Image.Image, copy: Image.Image) -> Iterator[Image.Image]:
    """Yields `original` at the size of `copy`, after each kind of processing that is reproducible."""
    if original.size != copy.size:
        yield from _resize_with_all_filters(original, copy.size)
        return
    yield original
    width, height = original.size
    if max(width, height) <= 4 * MAX_COMPARISON_SIZE:  # for larger images, the comparison size hides the blur
        # Simulates a round trip through another size.
        for scale, resample in product((0.5, 0.75, 2), (_Resampling.BICUBIC, _Resampling.BILINEAR)):
            intermediate_size = (math.ceil(width * scale), math.ceil(height * scale))
            yield original.resize(intermediate_size, resample).resize(original.size, resample)
    if colors := copy.getcolors(_PALETTE_SIZE):
        yield original.convert("P")  # the dithered web palette
        if original.getcolors(_PALETTE_SIZE) is None:
            yield original.quantize(len(colors))
            yield original.convert("P", palette=Image.Palette.ADAPTIVE, colors=len(colors))  # as for a GIF


def _resize_with_all_filters(image: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    for resample in _Resampling:
        yield image.resize(size, resample)
    x_scale, y_scale = image.width / size[0], image.height / size[1]
    # Image.transform interpolates without antialiasing, as torch.nn.functional.interpolate does by default.
    for resample in (_Resampling.BILINEAR, _Resampling.BICUBIC):
        yield image.transform(size, Image.Transform.AFFINE, (x_scale, 0, 0, 0, y_scale, 0), resample)
    # torch's mode "nearest" samples at the top left corner of each output pixel instead of the center.
    corner_sampling = (x_scale, 0, 1e-4 - x_scale / 2, 0, y_scale, 1e-4 - y_scale / 2)
    yield image.transform(size, Image.Transform.AFFINE, corner_sampling, _Resampling.NEAREST)


def _is_exact_jpeg_copy(copy: Image.Image, original: Image.Image) -> bool:
    expected_bytes = copy.tobytes()
    resized_images = [original] if original.size == copy.size else _resize_with_all_filters(original, copy.size)
    for image in resized_images:
        for quality in _JPEG_QUALITIES:
            buffer = io.BytesIO()
            image.save(buffer, "JPEG", quality=quality)
            if Image.open(buffer).tobytes() == expected_bytes:
                return True
    return False


def _convert_to_ycbcr(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Returns an array of shape (3, height, width)."""
    rgb_image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(rgb_image.resize(size, _Resampling.BOX).convert("YCbCr"), dtype=np.float32).transpose(2, 0, 1)


def _has_large_relative_error(expected: np.ndarray, actual: np.ndarray) -> bool:
    smooth_expected = _apply_blur(expected)
    squared_error = np.square(_apply_blur(actual) - smooth_expected).mean(axis=(1, 2)).sum()
    return bool(squared_error > _MAX_RELATIVE_ERROR**2 * smooth_expected.var(axis=(1, 2)).sum())


def _is_lossless_edit(expected: np.ndarray, actual: np.ndarray, error_ratios: np.ndarray) -> bool:
    """Returns whether there are large errors while the background around them is identical.

    Two similar digits or drawings can differ by less than JPEG does, but without its ringing.
    """
    contrast = np.ptp(expected, axis=(1, 2)).max()
    has_large_error = error_ratios > _LOSSLESS_TOLERANCE_FRACTION * contrast / 255
    is_flat = ndimage.morphological_gradient(expected[0], size=3) == 0
    is_background = is_flat & ndimage.maximum_filter(has_large_error, size=9)
    is_changed = (expected != actual).any(axis=0)
    return bool(is_changed[is_background].sum() < _MIN_RINGING_FRACTION * is_background.sum())


def _compute_error_ratios(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns the largest ratio of an error to its tolerance at each pixel, with shape (height, width)."""

    def get_limit(channels: slice, tolerance: _Tolerance) -> np.ndarray:
        contrasts = [
            ndimage.morphological_gradient(image[channels], size=tolerance.window_size, axes=(1, 2))
            for image in (expected, actual)
        ]
        # The minimum, so that an object in only one of the images does not raise its own tolerance.
        return tolerance.base + tolerance.contrast_fraction * np.minimum(*contrasts).max(axis=0)

    luma, chroma = slice(0, 1), slice(1, 3)
    errors = actual - expected
    fine_errors = np.sqrt(ndimage.uniform_filter(np.square(errors[0]), size=3).clip(min=0))
    smooth_errors = np.abs(_apply_blur(errors))
    return np.maximum.reduce(
        [
            fine_errors / get_limit(luma, _FINE_LUMA_TOLERANCE),
            smooth_errors[0] / get_limit(luma, _SMOOTH_LUMA_TOLERANCE),
            smooth_errors[chroma].max(axis=0) / get_limit(chroma, _CHROMA_TOLERANCE),
        ]
    )


def _apply_blur(image: np.ndarray) -> np.ndarray:
    """Blurs chroma more than luma, because codecs store it at half the resolution."""
    luma = ndimage.gaussian_filter(image[:1], sigma=1, axes=(1, 2))
    chroma = ndimage.gaussian_filter(image[1:], sigma=2, axes=(1, 2))
    return np.concatenate([luma, chroma])
