"""The inputs of a backbone: batches, tokenization and image resizing."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

#: Limits memory use, because transformers holds a large encoding for every caption of a call.
CAPTION_CHUNK_SIZE = 4096
#: The attributes of a transformers tokenizer that affect token ids. Some tokenizer classes lack some of them.
_TOKENIZER_ATTRIBUTES = (
    *("padding_side", "truncation_side", "split_special_tokens", "do_lower_case", "sp_model_kwargs"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "add_bos_token", "add_eos_token"),
)


@dataclass(frozen=True)
class Batch:
    """Images and their tokenized captions. Every image has the same number of captions, or all share one set."""

    #: (images, 3, height, width), from 0 to 255. None for a text-only backbone.
    images: Tensor | None
    #: (images, captions, length), or (1, captions, length) if `shares_captions`.
    tokens: Tensor
    #: The attention mask, with the shape of `tokens`. It is False on padding.
    mask: Tensor
    shares_captions: bool = field(default=False, kw_only=True)
    #: The collated samples, one per image.
    rows: tuple[Any, ...] = field(default=(), kw_only=True)
    #: The caption texts, in the order of `tokens`.
    captions: tuple[str, ...] = field(default=(), kw_only=True)
    #: A digest of every image's pixels, which is its key in the embedding cache. Augmented images have none.
    image_keys: tuple[str, ...] = field(default=(), kw_only=True)
    #: The tensors that `rows`, `captions` and `image_keys` describe, to detect that a plugin has replaced one.
    original_tensors: tuple[Tensor, ...] = field(default=(), kw_only=True, repr=False)

    @property
    def has_original_images(self) -> bool:
        """Whether `images` have not been augmented, replaced or modified since collation."""
        return self._is_original(self.images)

    @property
    def has_original_captions(self) -> bool:
        """Whether `tokens` and `mask` have not been replaced or modified since collation."""
        return self._is_original(self.tokens) and self._is_original(self.mask)

    def __len__(self) -> int:
        """Returns the number of images, even if `images` is None."""
        if not self.shares_captions:
            return len(self.tokens)
        if self.images is None:
            return len(self.rows)
        return len(self.images)

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "Batch":
        """Returns the batch on `device`. `non_blocking` applies only on CUDA."""
        if non_blocking:
            return self._map_tensors(lambda tensor: to_device(tensor, device))
        return self._map_tensors(lambda tensor: tensor.to(device))

    def augment(self) -> "Batch":
        """Returns the batch with any pending augmentation applied. Call it after `to`, so that it runs on the GPU."""
        return self

    def pin_memory(self) -> "Batch":
        """Returns the batch in pinned memory. torch's DataLoader calls it."""
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        images = None if self.images is None else function(self.images)
        tokens = function(self.tokens)
        mask = function(self.mask)
        pairs = [(self.images, images), (self.tokens, tokens), (self.mask, mask)]
        original_tensors = tuple(new for old, new in pairs if new is not None and self._is_original(old))
        return replace(self, images=images, tokens=tokens, mask=mask, original_tensors=original_tensors)

    def _is_original(self, tensor: Tensor | None) -> bool:
        if tensor is None or tensor.requires_grad or not any(tensor is other for other in self.original_tensors):
            return False
        # `_version` counts in-place modifications, except in inference mode.
        return not tensor.is_inference() and tensor._version == 0


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copies `tensor` to `device`, without blocking on CUDA."""
    # On other accelerators a non-blocking copy can read freed memory. Tests use the meta device to mock CUDA.
    return tensor.to(device, non_blocking=torch.device(device).type in ("cuda", "meta"))


class Tokenizer:
    """Wraps the transformers tokenizer `pretrained`, and caches the token ids of every caption.

    Captions are truncated to `max_length` tokens, and after the first `eos_token_id`. `bos_token_id` replaces the first
    token. The padding of `pad_to_max_length` is not masked. `do_lower_case` is for a model that was trained on lower
    case, but whose tokenizer may not convert to it.
    """

    def __init__(
        self,
        pretrained: Any,
        max_length: int,
        bos_token_id: int | None = None,
        pad_to_max_length: bool = False,
        do_lower_case: bool = False,
        eos_token_id: int | None = None,
    ) -> None:
        self.pretrained = pretrained
        self.max_length = max_length
        self.bos_token_id = bos_token_id
        self.eos_token_id = eos_token_id
        self.padding = "max_length" if pad_to_max_length else False
        self.do_lower_case = do_lower_case
        self._cache: dict[str, tuple[int, ...]] = {}

    def __call__(self, captions: Sequence[Sequence[str]]) -> tuple[Tensor, Tensor]:
        """Takes the captions of every image, and returns the token ids and the mask, both (images, captions, length).

        The length is that of the longest caption, unless `pad_to_max_length` is set.
        """
        all_captions = [caption for group in captions for caption in group]
        uncached = list(set(all_captions).difference(self._cache))
        self._cache.update(zip(uncached, self.encode(uncached), strict=True))

        sequences = [self._cache[caption] for caption in all_captions]
        lengths = np.array([len(sequence) for sequence in sequences])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, self.pretrained.pad_token_id, dtype=np.int64)
        tokens[mask] = [token for sequence in sequences for token in sequence]
        shape = (len(captions), -1, mask.shape[1])
        return torch.from_numpy(tokens).view(shape), torch.from_numpy(mask).view(shape)

    def encode(self, captions: Sequence[str]) -> list[tuple[int, ...]]:
        """Returns the token ids of every caption, bypassing the cache."""
        unique_captions = list(dict.fromkeys(captions))
        token_ids: dict[str, tuple[int, ...]] = {}
        for start in range(0, len(unique_captions), CAPTION_CHUNK_SIZE):
            chunk = unique_captions[start : start + CAPTION_CHUNK_SIZE]
            encoded = self.pretrained(
                [self._apply_case(caption) for caption in chunk],
                padding=self.padding,
                truncation=True,
                max_length=self.max_length,
                return_attention_mask=False,
                return_token_type_ids=False,
            )
            for caption, tokens in zip(chunk, encoded["input_ids"], strict=True):
                if self.bos_token_id is not None:
                    tokens[0] = self.bos_token_id
                if self.eos_token_id in tokens:
                    tokens = tokens[: tokens.index(self.eos_token_id) + 1]
                token_ids[caption] = tuple(tokens)
        return [token_ids[caption] for caption in captions]

    def encode_words(self, words: str) -> list[int]:
        """Returns the token ids of `words`, without special tokens or padding."""
        return self.pretrained(self._apply_case(words), add_special_tokens=False)["input_ids"]

    def get_options(self) -> dict[str, Any]:
        """Returns the options, other than the vocabulary, that determine the token ids."""
        pretrained = self.pretrained
        options = {name: getattr(pretrained, name, None) for name in _TOKENIZER_ATTRIBUTES}
        options["class"] = type(pretrained).__name__
        options["added_tokens"] = {
            index: [token.lstrip, token.rstrip, token.single_word, token.normalized]
            for index, token in pretrained.added_tokens_decoder.items()
        }
        if pretrained.is_fast:
            backend = pretrained.backend_tokenizer
            components = [backend.normalizer, backend.pre_tokenizer, backend.model, backend.post_processor]
            serialized = [b"" if component is None else component.__getstate__() for component in components]
        else:
            serialized = [pretrained.sp_model.serialized_model_proto()] if hasattr(pretrained, "sp_model") else []
        options["pipeline"] = [hashlib.sha256(content).hexdigest() for content in serialized]
        return options

    def _apply_case(self, caption: str) -> str:
        return caption.lower() if self.do_lower_case else caption

    def __getstate__(self) -> dict[str, Any]:
        """Omits the cache from the pickle that is sent to every data loader worker."""
        return vars(self) | {"_cache": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns the tokenizer itself, so that a model's copies share it."""
        return self


def resize(image: Image.Image, size: int) -> Image.Image:
    """Resizes `image` to (size, size), ignoring its aspect ratio."""
    return image.resize((size, size), Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class ImageResizer:
    """Resizes and crops with a transformers image processor. The backbone rescales and normalizes on the device."""

    processor: Any

    def __call__(self, image: Image.Image, size: int) -> Image.Image:
        """Ignores `size`, because the backbone keeps the processor's size equal to it."""
        (pixels,) = self.processor(image, do_rescale=False, do_normalize=False)["pixel_values"]
        return Image.fromarray(np.asarray(pixels).transpose(1, 2, 0))

    def scale(self, factor: float) -> "ImageResizer":
        """Returns a copy whose `size` and `crop_size` are multiplied by `factor`."""
        options = json.loads(self.processor.to_json_string())
        for name in ("size", "crop_size"):
            if options.get(name):
                options[name] = {edge: round(pixels * factor) for edge, pixels in options[name].items() if pixels}
        return ImageResizer(type(self.processor).from_dict(options))

    def get_options(self) -> dict[str, Any]:
        """Returns all of the processor's options, including its class and backend."""
        options = json.loads(self.processor.to_json_string())
        options.pop("processor_class", None)
        return options | {"backend": self.processor.backend}

    def get_config(self) -> dict[str, Any]:
        """Returns the subset of `get_options` that is in the first part of `Backbone.fingerprint`."""
        options = json.loads(self.processor.to_json_string())
        return {name: options.get(name) for name in ("size", "crop_size", "resample", "image_mean", "image_std")}
