"""The paper's augmentation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from clbench.data.images import ImageArrays, augmentation
from clbench.data.loading.collation import Collator
from clbench.data.triplets import Triplet
from support import make_small_blip


@pytest.mark.parametrize(
    ("caption", "flip_any_image", "flip_probability"),
    [
        ("cat on dog", False, 0.5),
        ("bright upright cat", False, 0.5),
        ("cat left of dog", False, 0),
        ("right cat", True, 0.5),
    ],
)
def test_images_are_not_flipped_if_a_caption_mentions_a_direction(caption, flip_any_image, flip_probability):
    ramp = np.tile(np.linspace(0, 255, 64, dtype=np.uint8)[None, :, None], (64, 1, 3))
    collator = Collator(ImageArrays({"ramp": ramp}), make_small_blip().tokenizer, 64, "paper", flip_any_image)
    torch.manual_seed(0)
    rows = [Triplet("ramp", "wet cat", caption)] * 400
    pixels = collator(rows).images[:, 0, 32]
    flipped_fraction = (pixels[:, 20] > pixels[:, 44]).float().mean().item()
    assert flipped_fraction == pytest.approx(flip_probability, abs=0.08 if flip_probability else 0)
    resized = replace(collator, augment="none", image_size=24)(rows[:1]).images[0].permute(1, 2, 0)
    assert np.array_equal(resized, Image.fromarray(ramp).resize((24, 24), Image.Resampling.BICUBIC))


@pytest.mark.parametrize("caption", ["the leftmost cup", "cup left_of plate", "topRight cup", "cup at top_right"])
def test_direction_inside_a_word_prevents_the_flip(caption):
    ramp = np.tile(np.linspace(0, 255, 64, dtype=np.uint8)[None, :, None], (64, 1, 3))
    collator = Collator(ImageArrays({"ramp": ramp}), make_small_blip().tokenizer, 64, "paper")
    torch.manual_seed(0)
    pixels = collator([Triplet("ramp", caption, "wet cat")] * 30).images[:, 0, 32]
    assert (pixels[:, 20] < pixels[:, 44]).all()


def test_operations_move_a_point_to_the_expected_coordinates():
    pixels = torch.zeros(3, 100, 100, dtype=torch.uint8)
    pixels[0, 79:81, 39:41] = 255

    def compute_centroid(image):
        red = (image[0].double() - image[1]).numpy()
        return [round((red * axis).sum() / red.sum() + 0.5) for axis in np.indices(red.shape)]

    transformed = [operation(pixels, -1) for operation in augmentation.OPERATIONS]
    assert [compute_centroid(image) for image in transformed] == [[80, 40]] * 5 + [
        [80, 52],
        [86, 40],
        [80, 45],
        [85, 40],
        [76, 33],
    ]
    assert transformed[7][:, 50, 0].tolist() == [128] * 3


def test_autocontrast_stretches_and_equalize_flattens():
    low_contrast = (
        torch.tensor([100, 101, 102, 151], dtype=torch.uint8).repeat_interleave(1024).view(64, 64).repeat(3, 1, 1)
    )
    stretched, equalized = (operation(low_contrast, 1).unique().tolist() for operation in augmentation.OPERATIONS[3:5])
    assert (stretched, equalized) == ([0, 5, 10, 255], [0, 85, 171, 255])


def test_crop_scale_and_operation_count_have_the_expected_distributions(monkeypatch):
    areas = []
    monkeypatch.setattr(augmentation, "resize", lambda image, _: areas.append(image.width * image.height) or image)
    torch.manual_seed(0)
    for _ in range(2000):
        augmentation.apply_crop_and_flip(Image.new("RGB", (100, 100)), 8, allow_flip=False)
    assert 4900 < min(areas) < 5100 < 9500 < max(areas)
    signs = [[sign for _, sign in augmentation.sample_operations()] for _ in range(2000)]
    assert np.bincount([len(image_signs) for image_signs in signs]) / 2000 == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
    assert np.concatenate(signs).mean() == pytest.approx(0, abs=0.06)


def test_per_image_operations_are_applied_exactly_once():
    ramp = np.tile(np.linspace(50, 200, 64, dtype=np.uint8)[None, :, None], (64, 1, 3))
    collator = Collator(ImageArrays({"ramp": ramp}), make_small_blip().tokenizer, 64, augment="paper")
    unaugmented = replace(collator([Triplet("ramp", "cat", "dog")] * 3), operations=[[], [(3, 1)], [(3, 1), (7, -1)]])
    original_images, batch = unaugmented.images.clone(), unaugmented.to("cpu").augment().to("cpu").augment()
    assert torch.equal(unaugmented.images, original_images)
    assert torch.equal(unaugmented.to("cpu").images, original_images)
    assert torch.equal(batch.images[0], original_images[0])
    assert (batch.images[1].min(), batch.images[1].max()) == (0, 255)
    assert batch.images[2, 0, 0, :5].tolist() == [128] * 5 != batch.images[2, 0, 0, 5:10].tolist()


def test_backbone_augments_a_batch_that_avalanche_only_moved():
    model = make_small_blip()
    ramp = np.tile(np.linspace(50, 200, 16, dtype=np.uint8)[None, :, None], (16, 1, 3))
    collator = Collator(ImageArrays({"ramp": ramp}), model.tokenizer, 16, augment="paper")
    batch = replace(collator([Triplet("ramp", "cat", "dog")]), operations=[[(3, 1)]]).to("cpu")
    assert torch.equal(model(batch), model(batch.augment()))
    assert not torch.equal(model(batch), model(replace(batch, operations=[[]])))
    assert torch.equal(model.features(batch).image_layers[0], model.features(batch.augment()).image_layers[0])
