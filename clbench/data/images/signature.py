"""The per-image summary that leak detection caches, so that each image is decoded only once."""

import hashlib
import struct
from typing import NamedTuple, Self

from PIL import Image

THUMBNAIL_SIZE = 8
_STRIP_HEIGHT = 256
_LAYOUT = struct.Struct(f"<64sII{3 * THUMBNAIL_SIZE**2}s")


class ImageSignature(NamedTuple):
    """A summary of a decoded RGB image, which depends on neither the file format nor the metadata."""

    pixel_digest: str
    width: int
    height: int
    #: YCbCr bytes of shape (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), whatever the aspect ratio of the image.
    thumbnail: bytes

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
        for top in range(0, image.height, _STRIP_HEIGHT):  # tobytes() would copy the whole image twice
            digest.update(image.crop((0, top, image.width, min(top + _STRIP_HEIGHT, image.height))).tobytes())
        thumbnail = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR).convert("YCbCr")
        return cls(digest.hexdigest(), image.width, image.height, thumbnail.tobytes())

    @classmethod
    def from_bytes(cls, serialized: bytes) -> Self:
        pixel_digest, width, height, thumbnail = _LAYOUT.unpack(serialized)
        return cls(pixel_digest.decode(), width, height, thumbnail)

    def to_bytes(self) -> bytes:
        return _LAYOUT.pack(self.pixel_digest.encode(), self.width, self.height, self.thumbnail)
