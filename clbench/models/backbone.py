"""`Backbone`, the interface between a model and the methods and objectives that use it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clbench.errors import UserError
from clbench.models.features import Features
from clbench.models.hooks import has_any_hook
from clbench.models.inputs import Batch, ImageResizer, Tokenizer, resize
from clbench.models.layers.compilation import compile_layer
from clbench.models.prompts import Prompter, Prompters, TowerSize
from clbench.utils.digests import compute_json_digest

Tower = Literal["image", "text"]
SiteKind = Literal["query", "key", "value", "qkv", "attention-output", "mlp"]

#: Limits peak memory when a cross-attention backbone scores every image against every shared caption.
MAX_TOKENS_PER_CHUNK = 16384
_TOWERS_BY_MODULE_NAME: dict[str, Tower] = {
    "vision_model": "image",
    "visual_projection": "image",
    "prompters.image": "image",
    "text_model": "text",
    "text_encoder": "text",
    "text_projection": "text",
    "prompters.text": "text",
}
#: The first matching entry applies.
_SITE_KINDS_BY_SUFFIX: dict[tuple[str, ...], SiteKind] = {
    (".query", ".q_proj"): "query",
    (".key", ".k_proj"): "key",
    (".value", ".v_proj"): "value",
    (".qkv",): "qkv",
    (".self_attn.projection", ".out_proj", "attention.output.dense"): "attention-output",
    (".fc1", ".fc2", ".intermediate.dense", ".output.dense"): "mlp",
}
_NOT_DUAL_ENCODER_MESSAGE = "Expected a dual encoder, but this backbone has no separate embeddings. Use CLIP or SigLIP."


class SideSite(NamedTuple):
    """A parallel adapter's position: it reads the input of `input_module` and adds to `output_module`'s output.

    If the encoder pools one token, that token comes first in the adapter's input.
    """

    input_module: str
    output_module: str
    in_features: int
    out_features: int


class Backbone(nn.Module, ABC):
    """A vision-language model that encodes images, embeds captions and scores captions against encoded images.

    Calling it on a `Batch` returns the logits. A subclass sets `tokenizer`, `head` and `image_size`, and implements
    `encode`, `embed`, `score`, `lora_sites` and `side_sites`. All other methods have defaults.
    """

    #: Converts captions to `input_ids` and an attention mask.
    tokenizer: Tokenizer
    #: The matching head, which maps a caption's features to two logits: no match and match.
    head: nn.Module
    #: The height and width of input images in pixels, or None for a text-only model.
    image_size: int | None = None
    #: Resizes an unaugmented image to `image_size`. A bound method would send the whole model to DataLoader workers.
    fit_image: Callable[[Image.Image, int], Image.Image] = staticmethod(resize)
    pixel_mean: Tensor
    pixel_std: Tensor
    #: Whether `head` is initialized from the run's seed and trained on the first task, rather than pre-trained.
    head_is_new: bool = True
    #: Whether `run_layer` applies gradient (activation) checkpointing. It follows the setting `recompute`.
    gradient_checkpointing: bool = False
    #: Whether `run_layer` applies `torch.compile`. It follows the setting `compile`.
    compile_layers: bool = False
    #: Whether `add_lora` uses `MergingLoraLinear`, which is faster in bfloat16 than peft's layer.
    merge_lora_on_forward: bool = True
    #: Whether this is a dual encoder, which implements `image_embeddings`, `text_embeddings` and `logit_scale`.
    embeds_separately: bool = False
    #: Whether class names and templates are canonicalized for zero-shot classification, as in SigLIP.
    canonicalizes_prompts: bool = False
    #: Whether `set_image_size` has changed `image_size`.
    is_resized: bool = False
    #: An optional `ImageCache` of a frozen image encoder's outputs, shared by all copies of the model.
    image_cache: Any = None
    #: The frozen factor by which a dual encoder multiplies cosine similarities, such as CLIP's 100.
    logit_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.prompters = Prompters()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Without this, a subclass's submodule named `features` would be shadowed by the method of that name.
        if isinstance(value, nn.Module) and hasattr(Backbone, name):
            vars(self)[name] = value

    # Abstract methods

    @abstractmethod
    def encode(self, images: Tensor | None, reused: bool = False) -> Any:
        """Encodes `images`, (images, 3, height, width) in [0, 255], into an opaque value that `score` accepts.

        `images` is None for a text-only model. `reused` is a hint that the result will be scored many times.
        """

    @abstractmethod
    def embed(self, input_ids: Tensor) -> Tensor:
        """Maps `input_ids`, (images, captions, seq_len), to embeddings (images, captions, seq_len, hidden_size)."""

    @abstractmethod
    def score(self, encoded: Any, embedded: Tensor, attention_mask: Tensor) -> Tensor:
        """Scores each image's captions, given the outputs of `encode` and `embed`.

        `attention_mask`, (images, captions, seq_len), is False on padding. Returns logits (images * captions, 2),
        grouped by image. Class 1 is a match.
        """

    @abstractmethod
    def lora_sites(self) -> dict[str, float]:
        """Returns LoRA's target modules: each linear layer's name, with the std for normal initialization."""

    @abstractmethod
    def side_sites(self) -> list[SideSite]:
        """Returns a `SideSite` for each position of a parallel adapter, such as those of `moe-adapters`."""

    # Forward pass

    def forward(self, batch: Batch) -> Tensor:
        """Returns the logits of `batch`, with the shape that `logits` describes."""
        return self.logits(self.encode_batch(batch), batch)

    def encode_batch(self, batch: Batch) -> Any:
        """Returns `encode(batch.images)`, from `image_cache` unless that would bypass prompts or hooks."""
        batch = batch.augment()  # Avalanche's strategies and plugins do not call it. It is a no-op the second time.
        if self.image_cache is None or self._has_image_prompts_or_hooks():
            return self.encode(batch.images)
        return self.image_cache.encode(self, batch)

    def _has_image_prompts_or_hooks(self) -> bool:
        if "image" in self.prompters:
            return True
        return any(has_any_hook(child) for name, child in self.named_children() if self.tower_of(name) == "image")

    def logits(self, encoded: Any, batch: Batch) -> Tensor:
        """Scores `batch`, given `encoded`, the output of `encode` for its images.

        Returns (images * captions, 2) as `score` does, or (images, captions) if `batch.shares_captions`.
        """
        embedded = self.embed(batch.tokens)
        if not batch.shares_captions:
            return self.score(encoded, embedded, batch.mask)
        if self.embeds_separately:
            image_embeddings = self.image_embeddings(encoded)
            text_embeddings = self.text_embeddings(embedded, batch.mask)
            with torch.autocast(image_embeddings.device.type, enabled=False):
                return self.logit_scale * image_embeddings @ text_embeddings.T
        return self._compute_pairwise_log_odds(encoded, embedded, batch.mask, len(batch))

    def _compute_pairwise_log_odds(
        self, encoded: Any, embedded: Tensor, attention_mask: Tensor, image_count: int
    ) -> Tensor:
        """Returns the log-odds of a match, (images, captions), scoring the shared captions in chunks."""
        chunk_size = max(MAX_TOKENS_PER_CHUNK // (image_count * attention_mask.shape[-1]), 1)
        chunks = zip(embedded.split(chunk_size, dim=1), attention_mask.split(chunk_size, dim=1), strict=True)
        columns = []
        for embedded_chunk, chunk_mask in chunks:
            logits = self.score(
                encoded, embedded_chunk.repeat(image_count, 1, 1, 1), chunk_mask.repeat(image_count, 1, 1)
            )
            log_odds = logits[:, 1] - logits[:, 0]
            columns.append(log_odds.view(image_count, -1))
        return torch.cat(columns, dim=1)

    def image_embeddings(self, encoded: Any) -> Tensor:
        """Maps a dual encoder's `encode` output to L2-normalized float32 embeddings, (images, embed_dim)."""
        raise UserError(_NOT_DUAL_ENCODER_MESSAGE)

    def text_embeddings(self, embedded: Tensor, attention_mask: Tensor) -> Tensor:
        """Maps a dual encoder's `embed` output to L2-normalized float32 embeddings, (images * captions, embed_dim)."""
        raise UserError(_NOT_DUAL_ENCODER_MESSAGE)

    # Features and prompts

    def features(self, batch: Batch) -> Features:
        """Runs a forward pass on `batch`, and returns its embeddings and per-layer hidden states, with gradients."""
        raise UserError(f"The backbone {type(self).__name__} does not implement the method `features`.")

    def patch_map(self, states: Tensor) -> Tensor:
        """Returns the patch tokens of `states`, an element of `Features.image_layers`, as a grid.

        The result is (images, rows, columns, hidden_size), from the top left, without the class token or prompt tokens.
        """
        raise UserError("This backbone does not implement `patch_map`. Use BLIP, CLIP or SigLIP.")

    def tower_sizes(self) -> dict[Tower, TowerSize]:
        """Returns the hidden size (`width`) and layer count (`layers`) of each tower that supports prompts.

        The keys are "image" and "text". `captions` has only "text", and `plain` and the base class have neither.
        """
        return {}

    def add_prompter(self, tower: Tower, prompter: Prompter) -> None:
        """Registers `prompter` as the submodule `prompters[tower]`, which every forward pass of that tower calls.

        Call it in a learner's `build`. Raises UserError unless `tower` is a key of `tower_sizes()`.
        """
        if tower not in self.tower_sizes():
            raise UserError(f"This backbone has no {tower} encoder that supports prompts. Use another backbone.")
        self.prompters[tower] = prompter

    def prompt_loss(self) -> Tensor | None:
        """Returns the mean `Prompts.loss` of the last forward pass with gradients, summed over towers, or None.

        Call it in a learner's `loss`, before any other forward pass.
        """
        return self.prompters.compute_loss()

    def embed_words(self, words: str) -> Tensor:
        """Returns a copy of the token embeddings of `words`, (tokens, hidden_size), to initialize a text prompt."""
        raise UserError("This backbone has no text encoder that supports prompts. Use another backbone.")

    # Module names

    def tower_of(self, name: str) -> Tower | None:
        """Returns the tower that contains the parameter or module `name`, or None if none does, as for the head."""
        for module_name, tower in _TOWERS_BY_MODULE_NAME.items():
            if name == module_name or name.startswith(f"{module_name}."):
                return tower
        return None

    def site_kind(self, name: str) -> SiteKind:
        """Returns the role of the linear layer `name`, a key of `lora_sites()`, such as "query" or "mlp"."""
        for suffixes, kind in _SITE_KINDS_BY_SUFFIX.items():
            if name.endswith(suffixes):
                return kind
        raise UserError(f"Cannot infer the kind of layer {name}. Override the backbone's method `site_kind`.")

    # Setup and fingerprint

    def set_image_size(self, image_size: int) -> None:
        """Changes the input resolution, or raises UserError if that is unsupported. Call it before training."""
        if self.image_size is None:
            raise UserError(f"Got image_size={image_size}, but this backbone is text-only. Leave image_size unset.")
        if image_size == self.image_size:
            return
        self.resize_image_encoder(image_size)
        if isinstance(self.fit_image, ImageResizer):
            self.fit_image = self.fit_image.scale(image_size / self.image_size)
        self.image_size = image_size
        self.is_resized = True

    def resize_image_encoder(self, image_size: int) -> None:
        """Adapts the weights to `image_size`. A backbone that supports other resolutions overrides this."""
        raise UserError(f"Got image_size={image_size}, but this backbone supports only {self.image_size}. Unset it.")

    def reset_head(self) -> None:
        """Reinitializes `head` if `head_is_new`."""
        if not self.head_is_new:
            return
        for layer in self.head.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def pretrained_head(self) -> nn.Module | None:
        """Returns the checkpoint's matching head, or None if it has none."""
        return None if self.head_is_new else self.head

    def configuration(self) -> dict[str, Any]:
        """Returns the options that affect the outputs. Their keys and values are hashed into `fingerprint`."""
        return {"image_size": self.image_size} if self.is_resized else {}

    def get_preprocessing_options(self) -> dict[str, Any]:
        """Returns the options from the model's files that affect its outputs and that `configuration` omits."""
        options = {}
        # A tokenizer without a path was constructed in code, which the run id already covers.
        if self.tokenizer.pretrained.name_or_path:
            options["tokenizer"] = self.tokenizer.get_options()
        if isinstance(self.fit_image, ImageResizer):
            options["image_processor"] = self.fit_image.get_options()
        return options

    def fingerprint(self) -> str:
        """Returns a digest of everything that determines the model's outputs, independent of its file paths.

        It has the form `WEIGHTS-OPTIONS`, or `WEIGHTS` for a model without preprocessing options. The first part covers
        the configuration, the vocabulary and the pre-trained weights, and is all that runs of clbench 0.2 recorded.
        """
        config_digest = compute_json_digest([self.configuration(), self.tokenizer.pretrained.get_vocab()])
        parameters = [parameter for name, parameter in self.named_parameters() if not name.startswith("head.")]
        head = self.pretrained_head()
        if head is not None:
            parameters.extend(head.parameters())

        digest = hashlib.sha256(config_digest.encode())
        for parameter in parameters:
            digest.update(parameter.detach().cpu().contiguous().numpy().data)
        options = self.get_preprocessing_options()
        return f"{digest.hexdigest()}-{compute_json_digest(options)[:16]}" if options else digest.hexdigest()

    # Helpers for subclasses

    def set_pixel_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Sets the per-channel `mean` and `std` that `normalise` applies, both for pixel values in [0, 1]."""
        for name, values in {"pixel_mean": mean, "pixel_std": std}.items():
            self.register_buffer(name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        """Maps `images`, (images, 3, height, width) in [0, 255], to normalized `pixel_values` of the same shape."""
        # Expanding the statistics in the images' memory format is 4x faster than broadcasting for channels_last.
        mean = torch.empty_like(images[0], dtype=self.pixel_mean.dtype).copy_(self.pixel_mean)
        std = torch.empty_like(mean).copy_(self.pixel_std)
        return (images.to(mean.dtype) - mean).div_(std)

    def classify(self, features: Tensor) -> Tensor:
        """Applies `head` in float32, because lower-precision logits would tie and distort distillation losses."""
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.float())

    def run_layer(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        """Returns `layer(*inputs)`, with gradient checkpointing and `torch.compile` if they are enabled."""
        if self.compile_layers:
            layer = compile_layer(layer)
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)


def compute_match_probability(logits: Tensor) -> Tensor:
    """Maps `logits`, (captions, 2), to each caption's match probability, (captions,)."""
    return logits.softmax(-1)[:, 1]
