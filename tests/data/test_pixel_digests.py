"""Pixel digests: their cache, and their behavior when memory or file descriptors run out."""

import errno
import multiprocessing
import resource
import sys
import threading
from contextlib import suppress

import psutil
import pytest
from PIL import Image, ImageFile

from clbench import UserError
from clbench.data import images
from clbench.data.images import MISSING, UNREADABLE, ImageFolder, get_pixel_digests
from clbench.data.images.pixel_cache import PixelCache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(images, "signature_cache", PixelCache("signatures"))
    Image.new("RGB", (4, 6), "red").save(tmp_path / "a.png")


def get_digests_with_cold_memory_cache(directory, *names):
    images.signature_cache = PixelCache("signatures")
    return get_pixel_digests(ImageFolder(directory), names)


def test_digest_depends_on_pixels_and_shape(tmp_path):
    Image.new("RGB", (4, 6), "red").convert("P").save(tmp_path / "same.gif")
    Image.new("RGB", (6, 4), "red").save(tmp_path / "transposed.png")
    (tmp_path / "text.png").write_text("not an image")
    digests = get_digests_with_cold_memory_cache(
        tmp_path, "a.png", "same.gif", "transposed.png", "text.png", "missing.png"
    )
    assert digests["a.png"] == digests["same.gif"] != digests["transposed.png"]
    assert (digests["text.png"], digests["missing.png"]) == (UNREADABLE, MISSING)


def test_a_file_is_decoded_once_until_its_content_changes(tmp_path, monkeypatch):
    decoded_names = []
    decode = images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda path: decoded_names.append(path.name) or decode(path))
    red_digest = get_digests_with_cold_memory_cache(tmp_path, "a.png")["a.png"]
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    Image.new("RGB", (4, 6), "blue").save(tmp_path / "a.png")
    digests = get_digests_with_cold_memory_cache(tmp_path, "a.png", "b.png")
    assert digests["b.png"] == red_digest != digests["a.png"]
    assert decoded_names == ["a.png", "a.png"]


def test_corrupt_cache_does_not_change_digests(tmp_path):
    expected_digests = get_digests_with_cold_memory_cache(tmp_path, "a.png")
    cache_files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    digest = expected_digests["a.png"].encode()
    assert any(digest in path.read_bytes() for path in cache_files)
    for path in cache_files:
        path.write_bytes(path.read_bytes().replace(digest, b"0" * len(digest)))
    assert get_digests_with_cold_memory_cache(tmp_path, "a.png") == expected_digests


def test_large_images_are_not_decoded_concurrently(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_MAX_CONCURRENT_PIXELS", 800)
    Image.new("RGB", (21, 20)).save(tmp_path / "large.png")
    thread_by_size = {}
    load = ImageFile.ImageFile.load

    def record_thread(image):
        thread_by_size[image.size] = threading.current_thread()
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", record_thread)
    assert UNREADABLE not in get_digests_with_cold_memory_cache(tmp_path, "a.png", "large.png").values()
    assert thread_by_size[21, 20] is threading.current_thread()
    assert thread_by_size[4, 6] is not threading.current_thread()


@pytest.mark.parametrize(
    "error", [MemoryError(), OSError("out of memory when reading image file"), OSError(errno.EMFILE, "Too many files")]
)
@pytest.mark.parametrize("failure_count", [1, 4])
def test_resource_error_never_marks_an_image_unreadable(tmp_path, monkeypatch, error, failure_count):
    errors = [error] * failure_count
    load = ImageFile.ImageFile.load

    def load_or_fail(image):
        if errors:
            raise errors.pop()
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", load_or_fail)
    store = ImageFolder(tmp_path)
    if failure_count == 4:  # the serial retry fails too
        with pytest.raises(UserError, match=r"ran out of memory.*a\.png"):
            store.digests(["a.png"])
    assert len(store.digests(["a.png"])["a.png"]) == 64


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize(("name", "options"), [("big.jpg", {"progressive": True}), ("big.webp", {"method": 0})])
def test_decoder_error_under_a_memory_limit_is_not_treated_as_corruption(tmp_path, name, options):
    Image.new("RGB", (4000, 4000)).save(tmp_path / name, **options)

    def read_under_memory_limit():
        limit = psutil.Process().memory_info().vms + 80 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with suppress(UserError):
            assert images._compute_signature_serially(ImageFolder(tmp_path), name) is not None

    process = multiprocessing.get_context("fork").Process(target=read_under_memory_limit)
    process.start()
    process.join()
    assert process.exitcode == 0
