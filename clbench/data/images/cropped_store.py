"""An image store whose names may carry a bounding box, as in `1.jpg#xywh=0,0,64,48`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image

from clbench.data.images import IMAGE_ERRORS, ImageStore, VerifiedImageStore
from clbench.utils.digests import compute_json_digest

_CROP_NAME = re.compile(r"(.*)#xywh=(-?\d+),(-?\d+),(\d+),(\d+)")
#: A box may overhang the image, but one that is mostly out of bounds was made for another image size or convention.
_MIN_VISIBLE_FRACTION = 0.5


class Box(NamedTuple):
    """A rectangle in pixels, with the origin at the image's top left corner."""

    x: int
    y: int
    width: int
    height: int


def format_crop_name(source_name: str, box: Box) -> str:
    return f"{source_name}#xywh={box.x},{box.y},{box.width},{box.height}"


def parse_crop_name(name: str) -> tuple[str, Box | None]:
    """Returns the name of the uncropped image, and the box if `name` has one."""
    match = _CROP_NAME.fullmatch(name)
    if match is None:
        return name, None
    return match[1], Box(*map(int, match.groups()[1:]))


def get_source_name(name: str) -> str:
    """Returns `name` without its bounding box."""
    return parse_crop_name(name)[0]


class CroppedImageStore(VerifiedImageStore):
    """The images of `source_images`, and crops of them. A crop that is mostly out of bounds is UNREADABLE."""

    def __init__(self, source_images: ImageStore) -> None:
        super().__init__(_UnverifiedCropStore(source_images))
        self.source_images = source_images


class _UnverifiedCropStore:
    def __init__(self, source_images: ImageStore) -> None:
        self.source_images = source_images

    def __str__(self) -> str:
        return str(self.source_images)

    def open(self, name: str) -> Image.Image:
        source_name, box = parse_crop_name(name)
        image = self.source_images.open(source_name)
        if box is None:
            return image
        x_max, y_max = box.x + box.width, box.y + box.height
        visible_width = max(0, min(x_max, image.width) - max(box.x, 0))
        visible_height = max(0, min(y_max, image.height) - max(box.y, 0))
        if visible_width * visible_height < _MIN_VISIBLE_FRACTION * box.width * box.height:
            raise ValueError(
                f"most of its box is outside the image of {image.width} x {image.height} pixels; "
                "bbox_w and bbox_h must be a width and a height in pixels of this file"
            )
        return image.crop((box.x, box.y, x_max, y_max))  # Any overhang is black, as in ARO's loader.

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        crops = {name: parse_crop_name(name) for name in names}
        source_digests = self.source_images.digests(sorted({source_name for source_name, _ in crops.values()}))
        digests = {}
        for name, (source_name, box) in crops.items():
            digest = source_digests[source_name]
            digests[name] = digest if box is None or digest in IMAGE_ERRORS else compute_json_digest([digest, box])
        return digests
