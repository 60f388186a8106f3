"""Decodes an image file to 8-bit RGB, and rejects files that would decode to incorrect pixel values."""

import io
import threading
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

MAX_IMAGE_BYTES = 500 * 2**20
MAX_PIXELS = 150_000_000
#: An upper bound on the memory that any decoder needs.
_MAX_BYTES_PER_PIXEL = 16
#: A 16-bit image whose high bytes are all below this value may be 14-bit data, whose high bytes round to at most 64.
_MIN_PEAK_HIGH_BYTE = 65
#: Bytes 4 to 12 of a HEIF file: the name of its first box, and its major brand.
_HEIF_HEADERS = (b"ftypheic", b"ftypheix", b"ftypmif1")

_thread_state = threading.local()


def set_thread_pixel_limit(max_pixel_count: int) -> None:
    """Makes `decode_image` raise MemoryError in the calling thread for images above `max_pixel_count`."""
    _thread_state.max_pixel_count = max_pixel_count


def decode_image(source: Path | bytes) -> Image.Image:
    """Decodes an image file, or its bytes, to RGB: rotated by its EXIF orientation, and white where transparent."""
    byte_count = len(source) if isinstance(source, bytes) else source.stat().st_size
    if byte_count == 0:
        raise ValueError("it is empty")
    if byte_count > MAX_IMAGE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_IMAGE_BYTES >> 20} MB")
    with _open_image(source) as image:
        pixel_count = image.width * image.height
        if pixel_count > MAX_PIXELS:
            raise ValueError(f"its {image.width} x {image.height} pixels are over the limit of {MAX_PIXELS:,}")
        if pixel_count > getattr(_thread_state, "max_pixel_count", MAX_PIXELS):
            raise MemoryError(f"{pixel_count} pixels exceed the limit of this thread")
        has_16_bit_color = _has_16_bit_color(image)  # load() discards this information
        try:
            image.load()
        except Exception:
            _validate_free_memory(pixel_count)
            raise
        if has_16_bit_color:
            _validate_16_bit_range(int(np.asarray(image)[..., :3].max()))
        _apply_exif_orientation(image)
        return _convert_to_rgb(image)


def _open_image(source: Path | bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    except UnidentifiedImageError:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            if file.read(12)[4:] in _HEIF_HEADERS:
                raise ValueError("it is a HEIC file, which Pillow can't decode; convert it to JPEG or PNG") from None
        raise
    except OSError as error:
        if "decoder object" in str(error):  # the WebP decoder allocates before it reports the image size
            _validate_free_memory(MAX_PIXELS)
        raise


def _validate_free_memory(pixel_count: int) -> None:
    """Raises MemoryError if an image of this size might not fit. Some decoders report that as corrupt data."""
    np.empty(pixel_count * _MAX_BYTES_PER_PIXEL, dtype=np.uint8)


def _apply_exif_orientation(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:
        # Malformed EXIF data raises many types. If the orientation was readable, it has been applied by now.
        return


def _has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Returns whether the file has several 16-bit channels, which Pillow reduces to 8 bits while loading."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "PNG":
        return any(str(tile.args).endswith(";16B") for tile in image.tile)
    if image.format == "PPM":
        return any(tile.args == ("RGB", 65535) for tile in image.tile)
    return image.format == "TIFF" and 16 in getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())


def _validate_16_bit_range(peak_high_byte: int) -> None:
    if peak_high_byte < _MIN_PEAK_HIGH_BYTE:
        raise ValueError(
            f"its 16-bit values are all below {(peak_high_byte + 1) * 256}, so it is either 10-, 12- or 14-bit data "
            "or a very dark image; convert the dataset to 8 bits by its actual bit depth (for 10 bits, divide by 4)"
        )


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    # Pillow loads some 16-bit formats in its 32-bit mode.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        values = np.asarray(image)
        high_bytes = (values >> 8).astype(np.uint8)  # convert() would clip values over 255 to white
        # An 8-bit image that was scaled to 16 bits has only multiples of 257, so its range is not ambiguous.
        if (values % 257).any():
            _validate_16_bit_range(int(high_bytes.max()))
        image = Image.fromarray(high_bytes)
    elif image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit values have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
