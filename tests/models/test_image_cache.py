"""A corrupt or locked embedding cache changes no embedding, and is repaired."""

import fcntl
import os
import time
from dataclasses import replace

import pytest
import torch

from clbench.models import image_cache
from clbench.models.image_cache import CACHE_NAME, ImageCache
from clbench.models.inputs import Batch

IMAGE_COUNT = 4


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path))
    return tmp_path / CACHE_NAME


@pytest.fixture
def encode_images(make_backbone, directory, monkeypatch):
    """Returns a function that encodes fixed images through a new cache, and also returns the number of misses."""
    model = make_backbone("clip").requires_grad_(False)
    shape = (IMAGE_COUNT, 3, model.image_size, model.image_size)
    images = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tokens = torch.zeros(1, 1, dtype=torch.long)
    batch = replace(
        Batch(images, tokens, tokens), image_keys=tuple(map(str, range(IMAGE_COUNT))), original_tensors=(images,)
    )
    missed_images = []
    encode_uncached = image_cache._encode_in_fixed_batches

    def record_misses(model, images):
        missed_images.extend(images)
        return encode_uncached(model, images)

    def encode_with_new_cache():
        missed_images.clear()
        return ImageCache(model, ["weights"]).encode(model, batch), len(missed_images)

    monkeypatch.setattr(image_cache, "_encode_in_fixed_batches", record_misses)
    return encode_with_new_cache


def zero_last_bytes(path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))


def truncate_to_half(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("suffix", [".values", ".index"])
@pytest.mark.parametrize(
    ("corrupt_file", "expected_miss_count"), [(zero_last_bytes, 1), (truncate_to_half, 2), (os.unlink, IMAGE_COUNT)]
)
def test_corrupt_entries_are_recomputed_once(encode_images, directory, suffix, corrupt_file, expected_miss_count):
    expected_embeddings, miss_count = encode_images()
    assert miss_count == IMAGE_COUNT
    (path,) = directory.glob(f"*{suffix}")
    corrupt_file(path)
    for expected_count in (expected_miss_count, 0):
        embeddings, miss_count = encode_images()
        assert torch.equal(embeddings, expected_embeddings)
        assert miss_count == expected_count


@pytest.mark.parametrize("suffix", [".values", ".index"])
def test_a_locked_file_is_read_without_waiting(encode_images, directory, suffix):
    expected_embeddings, _ = encode_images()
    (path,) = directory.glob(f"*{suffix}")
    with path.open("rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        start_time = time.monotonic()
        embeddings, miss_count = encode_images()
        assert time.monotonic() - start_time < 10
    assert torch.equal(embeddings, expected_embeddings)
    assert miss_count == 0
