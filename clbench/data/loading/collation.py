"""Collates rows of image names and captions into a `Batch`."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from clbench.data.images import ImageArrays, ImageStore
from clbench.data.images.augmentation import UnaugmentedBatch, apply_crop_and_flip, apply_mtil_crop, sample_operations
from clbench.models.inputs import Batch, Tokenizer, resize
from clbench.settings import Augment

#: An image name followed by its texts, such as a `Triplet` or a `LabelledImage`.
ImageAndTexts = Sequence[str]

#: Direction words, which a horizontal flip invalidates. It also matches substrings, as in "leftmost" and "top_right".
_DIRECTION_WORDS = re.compile(r"left|(?<![bf])(?<!up)right|clockwise|\b(north|south)?(east|west)", re.IGNORECASE)


@dataclass(frozen=True)
class Collator:
    """The `collate_fn` of the data loader. It builds batches on the CPU, in the main process or in a worker."""

    images: ImageStore
    tokenizer: Tokenizer
    #: None for a text-only backbone.
    image_size: int | None
    augment: Augment = "none"
    flip_any_image: bool = False
    resize_fn: Callable[[Image.Image, int], Image.Image] = resize
    #: Sets `Batch.image_keys` for unaugmented images, which only a dual encoder's embedding cache needs.
    computes_image_keys: bool = False

    def __call__(self, rows: Sequence[ImageAndTexts]) -> Batch:
        """Returns a batch in which each image has the captions of its row."""
        captions = [row[1:] for row in rows]
        return self._build_batch(rows, captions, shares_captions=False)

    def collate_with_shared_captions(self, rows: Sequence[ImageAndTexts], captions: Sequence[str]) -> Batch:
        return self._build_batch(rows, [captions], shares_captions=True)

    def collate_labeled(self, samples: Sequence[ImageAndTexts]) -> list[Any]:
        """Returns the batch and its labels, which are Avalanche's x and y. Each objective overrides it."""
        raise NotImplementedError

    def collate_wild(self, rows: Sequence[ImageAndTexts]) -> Batch:
        """Returns a batch of wild rows, each of which is an image and two captions."""
        return self(rows)

    def get_text_length(self, sample: ImageAndTexts) -> int:
        """Returns a proxy for the activation memory that the captions of `sample` need in training."""
        return max(len(caption) for caption in sample[1:])

    def _build_batch(
        self, rows: Sequence[ImageAndTexts], captions: list[Sequence[str]], shares_captions: bool
    ) -> Batch:
        texts = tuple(caption for group in captions for caption in group)
        tokens, mask = self.tokenizer(captions)
        batch = Batch(
            None,
            tokens,
            mask,
            shares_captions=shares_captions,
            rows=tuple(rows),
            captions=texts,
            original_tensors=(tokens, mask),
        )
        if self.image_size is None:
            return batch

        arrays = [self._load_pixels(row, self.image_size) for row in rows]
        images = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)
        batch = replace(batch, images=images)
        if self.augment == "paper":
            return UnaugmentedBatch(**vars(batch), operations=[sample_operations() for _ in rows])
        if self.augment == "crop":
            return batch
        if self.computes_image_keys:
            batch = replace(batch, image_keys=tuple(hashlib.sha256(array.tobytes()).hexdigest() for array in arrays))
        return replace(batch, original_tensors=(images, tokens, mask))

    def _load_pixels(self, row: ImageAndTexts, size: int) -> np.ndarray:
        """Returns a uint8 array, (size, size, 3)."""
        if self.augment == "none" and self.resize_fn is resize and type(self.images) is ImageArrays:
            # Pillow costs 30 microseconds per image, which is measurable with a model as small as `tiny`.
            array = self.images.arrays[row[0]]
            if array.shape == (size, size, 3) and array.dtype == np.uint8:
                return array
        image = self.images.open(row[0])
        if self.augment == "none":
            return np.asarray(self.resize_fn(image, size))
        if self.augment == "crop":
            return np.asarray(apply_mtil_crop(image, size))
        allow_flip = self.flip_any_image or not any(_DIRECTION_WORDS.search(text) for text in row[1:])
        return np.asarray(apply_crop_and_flip(image, size, allow_flip=allow_flip))
