"""Backbones with random weights and a synthetic vocabulary, which need no download."""

import string
from typing import Any

from transformers import BertTokenizer, CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPTokenizer

from clbench.models.blip.model import Architecture, Blip
from clbench.models.dual_encoder.model import DualEncoder
from clbench.models.inputs import ImageResizer
from clbench.settings import Settings

BERT_VOCAB_SIZE = 30522


def build_paper_size_blip() -> Blip:
    """Returns BLIP with the architecture of the ZAF paper. Its tokenizer maps each single-letter word to one token."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokens += [f"[{index}]" for index in range(len(tokens), BERT_VOCAB_SIZE)]
    model = Blip(Architecture(), BertTokenizer(vocab=_build_vocab(tokens)))
    model.head_is_new = False
    return model


def build_paper_size_clip() -> DualEncoder:
    """Returns CLIP ViT-B/16, which differs from the default CLIPConfig only in `patch_size`."""
    return _build_random_clip(vision={"patch_size": 16}, text={}, projection_dim=512)


def build_small_clip(settings: Settings | None = None) -> DualEncoder:
    """Returns a two-layer CLIP. It accepts and ignores `settings`, so that it can serve as a backbone's `load`."""
    layer_config = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = layer_config | {"image_size": 32, "patch_size": 8}
    return _build_random_clip(vision, text=layer_config | {"vocab_size": 64}, projection_dim=16)


def _build_random_clip(vision: dict[str, Any], text: dict[str, Any], projection_dim: int) -> DualEncoder:
    """Returns a CLIP whose tokenizer maps each letter to one token."""
    word_ends = [f"{letter}</w>" for letter in string.ascii_lowercase]
    tokens = [*string.ascii_lowercase, *word_ends, ".</w>", "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer(_build_vocab(tokens), [])
    text = text | {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = CLIPConfig(text_config=text, vision_config=vision, projection_dim=projection_dim)
    model = CLIPModel(config)
    size = model.config.vision_config.image_size
    processor = CLIPImageProcessor(size={"shortest_edge": size}, crop_size={"height": size, "width": size})
    return DualEncoder(model, tokenizer, ImageResizer(processor))


def _build_vocab(tokens: list[str]) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(tokens)}
