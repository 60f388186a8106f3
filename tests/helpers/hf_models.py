"""Writes small random CLIP, SigLIP, BLIP and BERT models in transformers' format."""

import io
import string

import numpy as np
import sentencepiece
import torch
import transformers
from PIL import Image

from clbench.backbones.tiny import read_vocabulary
from support import make_bert_tokenizer

IMAGE_SIZE = 16
CAPTIONS = ["red circle", "a small cross left of a large square", "solid"]
_LAYER_CONFIG = {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-2}
VISION_CONFIG = {"hidden_size": 16, "image_size": IMAGE_SIZE, "patch_size": 4, **_LAYER_CONFIG}
TEXT_CONFIG = {"hidden_size": 12, "max_position_embeddings": 40, **_LAYER_CONFIG, "num_attention_heads": 3}
SQUARE_SIZE = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
PIXEL_STATISTICS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def make_random_image(image_width=45, image_height=28):
    return Image.fromarray(
        np.random.default_rng(image_width).integers(256, size=(image_height, image_width, 3), dtype="uint8")
    )


def write_model(kind, directory):
    """Saves a "clip", "siglip", "blip" or "bert" with large random weights in the new `directory`, and returns it."""
    directory.mkdir(parents=True)
    model, *processors = {"clip": _build_clip, "siglip": _build_siglip, "blip": _build_blip, "bert": _build_bert}[kind](
        directory
    )
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_norm_weight = "norm" in name.lower() and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=2.0 if name == "logit_scale" else float(is_norm_weight), std=0.3)
    for component in (model, *processors):
        component.save_pretrained(directory)
    return directory


def _build_clip(directory):
    tokens = [*(letter + suffix for letter in string.ascii_lowercase for suffix in ("", "</w>")), "<|startoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: index for index, token in enumerate([*tokens, "<|endoftext|>"])}, [])
    text_config = TEXT_CONFIG | {
        "vocab_size": len(tokenizer),
        "bos_token_id": len(tokens) - 1,
        "eos_token_id": len(tokens),
    }
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text_config, vision_config=VISION_CONFIG, projection_dim=8)
    )
    return (
        model,
        tokenizer,
        transformers.CLIPImageProcessor(
            size={"shortest_edge": IMAGE_SIZE + 2}, crop_size=SQUARE_SIZE, **PIXEL_STATISTICS
        ),
    )


def _build_siglip(directory):
    spiece_model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_lowercase)]),
        model_writer=spiece_model,
        model_type="char",
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(spiece_model.getvalue())
    tokenizer = transformers.SiglipTokenizer(str(directory / "spiece.model"))
    text_config = TEXT_CONFIG | {
        "vocab_size": len(tokenizer),
        "projection_size": 16,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text_config, vision_config=VISION_CONFIG))
    return model, tokenizer, transformers.SiglipImageProcessor(size=SQUARE_SIZE, resample=Image.Resampling.BILINEAR)


def _build_blip(directory):
    tokenizer = make_bert_tokenizer(read_vocabulary())
    text_config = TEXT_CONFIG | {"vocab_size": len(tokenizer) + 2, "bos_token_id": None}
    model = transformers.BlipForImageTextRetrieval(
        transformers.BlipConfig(text_config=text_config, vision_config=VISION_CONFIG)
    )
    return model, tokenizer, transformers.BlipImageProcessor(size=SQUARE_SIZE, **PIXEL_STATISTICS)


def _build_bert(directory):
    tokenizer = make_bert_tokenizer(read_vocabulary())
    return transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **TEXT_CONFIG)), tokenizer
