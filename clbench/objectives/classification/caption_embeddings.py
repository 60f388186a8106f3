"""Embeds captions with the text tower of a dual encoder."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.models.inputs import to_device

CAPTION_CHUNK_SIZE = 512
#: A teacher sees the task's prompts, the reference captions and one wild batch's captions in turn.
TEACHER_CACHE_SIZE = 3

_teacher_cache: WeakKeyDictionary[Backbone, dict[tuple[int, tuple[str, ...]], Tensor]] = WeakKeyDictionary()


def embed_captions(model: Backbone, captions: Sequence[str]) -> Tensor:
    """Returns normalized embeddings, (captions, embedding_size)."""
    chunks = []
    for start in range(0, len(captions), CAPTION_CHUNK_SIZE):
        tokens, mask = tokenize_captions(model, captions[start : start + CAPTION_CHUNK_SIZE])
        chunks.append(model.text_embeddings(model.embed(tokens), mask))
    return torch.cat(chunks)


def tokenize_captions(model: Backbone, captions: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Returns the token ids and the attention mask, both (1, captions, length), on the model's device."""
    device = next(model.parameters()).device
    tokens, mask = model.tokenizer([captions])
    return to_device(tokens, device), to_device(mask, device)


@torch.no_grad()
def embed_captions_cached(teacher: Backbone, captions: tuple[str, ...]) -> Tensor:
    """Returns `embed_captions` of a frozen model, through an LRU cache."""
    if teacher.training:  # Dropout makes every forward pass differ.
        return embed_captions(teacher, captions)
    cache = _teacher_cache.setdefault(teacher, {})
    # `_version` counts in-place updates, so modifying the teacher invalidates its entries.
    key = (sum(parameter._version for parameter in teacher.parameters()), captions)
    embeddings = cache.pop(key) if key in cache else embed_captions(teacher, captions)
    cache[key] = embeddings  # Reinserted, so the least recently used entry is first.
    if len(cache) > TEACHER_CACHE_SIZE:
        del cache[next(iter(cache))]
    return embeddings
