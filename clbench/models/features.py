"""The embeddings and hidden states of a forward pass."""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Features:
    """The embeddings and hidden states of a batch, with gradients, as `Backbone.features` returns them.

    Captions are ordered as in `batch.tokens.flatten(0, 1)`, and hidden states include prompt tokens. BLIP encodes a
    triplet's captions with cross-attention to their image, and the shared captions of a classification batch without.
    """

    #: (images, embed_dim), L2-normalized float32. BLIP's is its class token. None for a text-only backbone.
    image_embeddings: Tensor | None
    #: (captions, embed_dim), L2-normalized float32. BLIP's and BERT's is the first token.
    text_embeddings: Tensor
    #: Each image encoder layer's output, (images, tokens, hidden_size). Empty for a text-only backbone.
    image_layers: tuple[Tensor, ...]
    #: Each text encoder layer's output, (captions, seq_len, hidden_size).
    text_layers: tuple[Tensor, ...]
    #: The attention mask of `text_layers`, (captions, seq_len), which is False on padding.
    text_mask: Tensor


@dataclass
class HiddenStateTrace:
    """Collects each layer's output during a forward pass, and a text encoder's attention mask."""

    layers: list[Tensor] = field(default_factory=list)
    mask: Tensor | None = None


def build_features(
    image_pooled: Tensor | None, text_pooled: Tensor, image_trace: HiddenStateTrace, text_trace: HiddenStateTrace
) -> Features:
    """Combines both towers' traces and pooled outputs, (batch, embed_dim)."""
    assert text_trace.mask is not None
    return Features(
        image_embeddings=None if image_pooled is None else normalize_embeddings(image_pooled),
        text_embeddings=normalize_embeddings(text_pooled),
        image_layers=tuple(image_trace.layers),
        text_layers=tuple(text_trace.layers),
        text_mask=text_trace.mask,
    )


def extract_patch_grid(hidden_states: Tensor, start: int, grid_size: int) -> Tensor:
    """Returns the patch tokens, which begin at index `start`, as (images, grid_size, grid_size, hidden_size)."""
    return hidden_states[:, start : start + grid_size**2].unflatten(1, (grid_size, grid_size))


def normalize_embeddings(embeddings: Tensor) -> Tensor:
    return F.normalize(embeddings.float(), dim=-1)
