"""Decoding of unusual image files, and the errors for missing and corrupt ones."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from clbench import UserError
from clbench.data.images import ImageFolder, compute_image_fingerprint
from clbench.data.images.decoding import decode_image
from clbench.data.sources.torchvision.image_store import TorchvisionImageStore
from clbench.data.wild.files import read_wild_file
from clbench_benchmarks import vg_7

GRADIENT = np.arange(256, dtype=np.uint16).reshape(16, 16)


def encode_image(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_16_bit_image(values, encoding):
    """Encodes 16 x 16 gray values. Pillow writes no 16-bit RGB, so those formats are assembled here."""
    rgb_values = np.dstack([values] * 3).astype(">u2")
    if encoding == "RGB PPM":
        return b"P6 16 16 65535\n" + rgb_values.tobytes()
    if encoding == "RGB PNG":
        scanlines = b"".join(b"\0" + row.tobytes() for row in rgb_values)
        chunks = [
            b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(scanlines),
            b"IEND",
        ]
        return b"\x89PNG\r\n\x1a\n" + b"".join(
            struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
        )
    if encoding == "RGB TIFF":
        # Width, height, bits per sample, RGB, strip offset, samples per pixel, strip bytes.
        tags = {256: 16, 257: 16, 258: 16, 262: 2, 273: 98, 277: 3, 279: rgb_values.nbytes}
        entries = b"".join(struct.pack(">HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
        return b"MM\0*" + struct.pack(">IH", 8, len(tags)) + entries + bytes(4) + rgb_values.tobytes()
    return encode_image(Image.fromarray(values), encoding)


@pytest.mark.parametrize("encoding", ["PNG", "TIFF", "PPM", "RGB PNG", "RGB TIFF", "RGB PPM"])
def test_16_bit_file_is_read_only_if_it_uses_its_range(encoding):
    decoded = decode_image(encode_16_bit_image(GRADIENT * 257, encoding))
    assert np.array_equal(decoded, np.dstack([GRADIENT] * 3))
    for bit_depth in (8, 10, 12, 14):
        with pytest.raises(ValueError, match="10-, 12- or 14-bit"):
            decode_image(encode_16_bit_image(GRADIENT << (bit_depth - 8), encoding))


def test_dark_image_scaled_from_8_bits_is_not_brightened():
    dark_values = GRADIENT // 16
    assert np.array_equal(decode_image(encode_16_bit_image(dark_values * 257, "PNG")).getchannel("R"), dark_values)


def test_10_bit_dataset_is_rejected():
    directory = Path(__file__).parent / "leak_cases/ten-bit"
    names = [path.relative_to(directory).as_posix() for path in directory.rglob("*.png")]
    with pytest.raises(UserError, match=r"8 of 8 images .* below 1024, so it is either 10-.*convert the dataset"):
        compute_image_fingerprint(ImageFolder(directory), names)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0", b"II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_malformed_exif_is_ignored(file_format, exif):
    image = Image.linear_gradient("L").resize((8, 16)).convert("RGB")
    # With a resolution in the JFIF header, Pillow does not parse EXIF while it opens the file.
    content = encode_image(image, file_format, exif=b"Exif\0\0" + exif, dpi=(72, 72))
    assert np.array_equal(decode_image(content), Image.open(io.BytesIO(content)).convert("RGB"))


def test_orientation_is_applied_despite_another_malformed_tag():
    orientation = struct.pack("<HHIHxx", 274, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert decode_image(encode_image(Image.new("RGB", (8, 16)), "JPEG", exif=exif, dpi=(72, 72))).size == (16, 8)


def test_missing_image_hint_depends_on_the_store(data, tmp_path):
    (tmp_path / "wild.csv").write_text("image,caption\ngone.png,a cat\n")
    stores = {
        "Visual Genome": vg_7.load(data).images,
        "correct their paths": ImageFolder(tmp_path),
        "dataset is incomplete": TorchvisionImageStore(tmp_path),
        "wild table": read_wild_file(tmp_path / "wild.csv").images,
    }
    for expected_hint, images in stores.items():
        with pytest.raises(UserError) as error:
            compute_image_fingerprint(images, ["gone.png"])
        assert [hint for hint in stores if hint in str(error.value)] == [expected_hint]


def test_error_lists_missing_and_corrupt_images(data):
    images = ImageFolder(data / "images")
    with pytest.raises(UserError, match=r"1 of 2 images in .* are missing.*VG_100K_2/7\.jpg"):
        compute_image_fingerprint(images, ["VG_100K/1.jpg", "VG_100K_2/7.jpg"])
    (data / "images/VG_100K/2.jpg").write_bytes(b"")
    truncated_path = data / "images/VG_100K/3.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-300])
    with pytest.raises(UserError, match=r"2 of 5 images.*VG_100K/2\.jpg, VG_100K/3\.jpg"):
        compute_image_fingerprint(images, [f"VG_100K/{index}.jpg" for index in range(5)])


@pytest.mark.parametrize("mode", ["L", "LA", "CMYK", "P", "RGBA"])
def test_images_of_any_mode_become_rgb(tmp_path, mode):
    Image.new("RGB", (4, 4), (102,) * 3).convert(mode).save(tmp_path / "gray.tiff")
    assert ImageFolder(tmp_path).open("gray.tiff").getpixel((0, 0)) == (102, 102, 102)


@pytest.mark.parametrize("name", ["gray.tiff", "gray.png", "gray.pgm"])
def test_16_bits_are_scaled_and_not_clipped(tmp_path, name):
    Image.new("I;16", (4, 4), 102 * 257).save(tmp_path / name)
    assert ImageFolder(tmp_path).open(name).getpixel((0, 0)) == (102, 102, 102)


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_transparent_pixels_are_white(tmp_path, mode, options):
    Image.new(mode, (4, 4)).save(tmp_path / "clear.png", **options)
    assert ImageFolder(tmp_path).open("clear.png").getpixel((0, 0)) == (255, 255, 255)


def test_an_exif_rotation_is_applied(tmp_path):
    upright = Image.linear_gradient("L").resize((32, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif)
    assert np.allclose(ImageFolder(tmp_path).open("phone.jpg"), upright.convert("RGB"), rtol=0, atol=4)


@pytest.mark.parametrize(
    ("mode", "image_size", "message"),
    [("L", 41, "41 x 41 pixels are over the limit"), ("RGB", 40, "over the limit of 0 MB"), ("F", 4, "32-bit")],
)
def test_image_over_a_limit_is_rejected_with_the_decoding_error(tmp_path, monkeypatch, mode, image_size, message):
    monkeypatch.setattr("clbench.data.images.decoding.MAX_PIXELS", 1600)
    monkeypatch.setattr("clbench.data.images.decoding.MAX_IMAGE_BYTES", 4000)
    Image.new(mode, (image_size, image_size)).save(tmp_path / "odd.tiff")
    with pytest.raises(UserError, match=rf"unreadable: odd\.tiff.*{message}"):
        compute_image_fingerprint(ImageFolder(tmp_path), ["odd.tiff"])
