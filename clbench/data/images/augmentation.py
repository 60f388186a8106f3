"""The image transforms of the setting `augment`, which use torch's global RNG.

A data loader worker crops each image and samples its operations. `Batch.augment` applies them on the device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2.functional import equalize

from clbench.models.inputs import Batch, resize

FILL_VALUE = 128
SHEAR_FACTOR = 0.15
TRANSLATION_PIXELS = 5
ROTATION_RADIANS = math.radians(15)

#: An index into OPERATIONS, and the sign of the magnitude.
SampledOperation = tuple[int, int]


@dataclass(frozen=True)
class UnaugmentedBatch(Batch):
    """A batch whose sampled `operations` have not been applied yet."""

    #: The sampled operations of each image.
    operations: list[list[SampledOperation]]

    def augment(self) -> Batch:
        assert self.images is not None
        images = self.images.clone()
        for image, operations in zip(images, self.operations, strict=True):
            for operation_index, sign in operations:
                image.copy_(OPERATIONS[operation_index](image, sign))
        other_fields = {field.name: getattr(self, field.name) for field in fields(Batch) if field.name != "images"}
        return Batch(images, **other_fields)


def apply_mtil_crop(image: Image.Image, size: int) -> Image.Image:
    """MTIL's augmentation: a random resized crop of at least 90% of the area."""
    return _apply_random_resized_crop(image, size, min_scale=0.9)


def apply_crop_and_flip(image: Image.Image, size: int, allow_flip: bool) -> Image.Image:
    """The ZAF paper's random resized crop of at least 50% of the area, and a horizontal flip with probability 0.5."""
    image = _apply_random_resized_crop(image, size, min_scale=0.5)
    should_flip = _sample_bernoulli()  # sampled unconditionally, so that the RNG state doesn't depend on `allow_flip`
    return ImageOps.mirror(image) if should_flip and allow_flip else image


def sample_operations() -> list[SampledOperation]:
    """Samples two of OPERATIONS with replacement, and keeps each with probability 0.5."""
    operations = []
    for operation_index in torch.randint(len(OPERATIONS), (2,)).tolist():
        if _sample_bernoulli():
            sign = 1 if _sample_bernoulli() else -1
            operations.append((operation_index, sign))
    return operations


def _apply_random_resized_crop(image: Image.Image, size: int, min_scale: float) -> Image.Image:
    top, left, height, width = RandomResizedCrop.get_params(image, scale=[min_scale, 1.0], ratio=[3 / 4, 4 / 3])
    return resize(image.crop((left, top, left + width, top + height)), size)


def _sample_bernoulli() -> bool:
    return bool(torch.rand(()) < 0.5)


def _apply_autocontrast(image: Tensor) -> Tensor:
    """Uses integer arithmetic, because torchvision's autocontrast rounds the maximum down to 254."""
    low = image.amin((1, 2), keepdim=True)
    high = image.amax((1, 2), keepdim=True)
    stretched = (image - low).int() * 255 // (high - low).clamp(min=1)
    return torch.where(high > low, stretched, image).byte()


def _apply_affine(image: Tensor, *matrix: float) -> Tensor:
    """`matrix` is 2x3 in row-major order, and maps output to input coordinates in pixels from the top left corner."""
    grid = _build_affine_grid(image.shape[-1], image.device, matrix)
    # grid_sample pads with zeros, so the offset makes the padding FILL_VALUE.
    warped = F.grid_sample(image[None].float() - FILL_VALUE, grid, align_corners=False)[0] + FILL_VALUE
    return warped.round().byte()


@cache
def _build_affine_grid(size: int, device: torch.device, matrix: tuple[float, ...]) -> Tensor:
    centers = torch.arange(size) + 0.5
    y, x = torch.meshgrid(centers, centers, indexing="ij")
    input_coordinates = [a * x + b * y + c for a, b, c in (matrix[:3], matrix[3:])]
    return (2 * torch.stack(input_coordinates, dim=-1)[None] / size - 1).to(device)


def _apply_rotation(image: Tensor, sign: int) -> Tensor:
    cos = math.cos(ROTATION_RADIANS)
    sin = sign * math.sin(ROTATION_RADIANS)
    center = image.shape[-1] / 2
    return _apply_affine(image, cos, -sin, center * (1 - cos + sin), sin, cos, center * (1 - cos - sin))


#: Each takes a uint8 image of shape (3, size, size) and a random sign. The first three are identity, and brightness
#: and sharpness at the paper's factor of 1. They are no-ops, but count toward the sampling probabilities.
OPERATIONS: list[Callable[[Tensor, int], Tensor]] = [
    lambda image, _: image,
    lambda image, _: image,
    lambda image, _: image,
    lambda image, _: _apply_autocontrast(image),
    lambda image, _: equalize(image),
    lambda image, sign: _apply_affine(image, 1, sign * SHEAR_FACTOR, 0, 0, 1, 0),
    lambda image, sign: _apply_affine(image, 1, 0, 0, sign * SHEAR_FACTOR, 1, 0),
    lambda image, sign: _apply_affine(image, 1, 0, sign * TRANSLATION_PIXELS, 0, 1, 0),
    lambda image, sign: _apply_affine(image, 1, 0, 0, 0, 1, sign * TRANSLATION_PIXELS),
    _apply_rotation,
]
