"""Resizes a vision transformer's position embeddings for another image size."""

from typing import Any

import torch
from torch import nn

from clbench.errors import UserError


@torch.no_grad()
def resize_position_embeddings(vision_model: Any, image_size: int) -> None:
    """Interpolates the position embeddings of a BLIP, CLIP or SigLIP image encoder for `image_size`, in place.

    The values equal those that transformers computes on each forward pass with `interpolate_pos_encoding=True`.
    """
    embeddings = vision_model.embeddings
    patch_size = embeddings.patch_size
    if image_size % patch_size:
        nearest_size = max(round(image_size / patch_size), 1) * patch_size
        raise UserError(f"image_size={image_size} must be a multiple of patch_size={patch_size}, e.g. {nearest_size}.")
    patch_count = (image_size // patch_size) ** 2
    class_token_count = embeddings.num_positions - embeddings.num_patches
    token_count = class_token_count + patch_count
    placeholder = torch.empty(1, token_count, embeddings.embed_dim)
    positions = embeddings.interpolate_pos_encoding(placeholder, image_size, image_size)

    if isinstance(embeddings.position_embedding, nn.Embedding):
        embeddings.position_embedding = nn.Embedding.from_pretrained(positions[0].clone(), freeze=False)
        embeddings.position_ids = torch.arange(token_count, device=positions.device)[None]
    else:
        embeddings.position_embedding = nn.Parameter(positions.clone())
    embeddings.num_patches = patch_count
    embeddings.num_positions = token_count
    embeddings.image_size = image_size
    vision_model.config.image_size = image_size
