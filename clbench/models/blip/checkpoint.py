"""Downloads and loads the checkpoints that BLIP's authors released."""

import math
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clbench.errors import UserError
from clbench.models.blip.model import Architecture, Blip
from clbench.models.pretrained.hub import describe_mismatches, load_bert_tokenizer
from clbench.settings import Settings
from clbench.utils.cache import get_cache_directory
from clbench.utils.download import download_file
from clbench.utils.paths import is_dir, is_file

RELEASE_BASE_URL = "https://storage.googleapis.com/sfr-vision-language-research/BLIP/models/"
DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"

_POSITION_EMBEDDING_KEY = "vision_model.embeddings.position_embedding"
#: The NLVR2 model takes two images, so it has a second cross-attention and a merge layer.
_UNUSED_KEY_PATTERN = re.compile(r"\.position_ids$|\.crossattention\.(self1|output\.dense1|output\.merge_layer)\.")
#: Maps substrings of the released state dict keys to transformers' equivalents.
_KEY_RENAMES = {
    "visual_encoder.cls_token": "vision_model.embeddings.class_embedding",
    "visual_encoder.pos_embed": _POSITION_EMBEDDING_KEY,
    "visual_encoder.patch_embed.proj.": "vision_model.embeddings.patch_embedding.",
    "visual_encoder.blocks.": "vision_model.encoder.layers.",
    "visual_encoder.norm.": "vision_model.post_layernorm.",
    ".attn.qkv": ".self_attn.qkv",
    ".attn.proj": ".self_attn.projection",
    ".norm1.": ".layer_norm1.",
    ".norm2.": ".layer_norm2.",
    ".crossattention.self0.": ".crossattention.self.",
    ".crossattention.output.dense0.": ".crossattention.output.dense.",
    "cls_head.": "head.",
}


def load_released_checkpoint(file_name: str, settings: Settings, has_classifier: bool) -> Blip:
    """Loads the released checkpoint `file_name`, or the local copy `settings.checkpoint`."""
    if settings.checkpoint and is_dir(settings.checkpoint):
        raise UserError(
            f"checkpoint={settings.checkpoint} is a directory, but this backbone expects a file such as {file_name}. "
            "For a model in transformers' format, pass the directory as --backbone."
        )
    tokenizer = load_bert_tokenizer(settings.tokenizer or DEFAULT_TOKENIZER)
    path = settings.checkpoint or fetch_released_checkpoint(file_name)[0]
    return load_checkpoint(path, Architecture(), tokenizer, has_classifier)


def fetch_released_checkpoint(file_name: str, mirror: str | None = None) -> tuple[Path, bool]:
    """Returns the cache path of the released checkpoint `file_name`, and whether this call downloaded it."""
    path = get_cache_directory() / file_name
    hint = f"If you have a copy, put it at {path} or run with --set checkpoint=PATH."
    return path, download_file((mirror or RELEASE_BASE_URL) + file_name, path, hint)


def load_checkpoint(path: Path, architecture: Architecture, tokenizer: Any, has_classifier: bool) -> Blip:
    """Loads a BLIP from `path`. The head is the checkpoint's `cls_head` if `has_classifier`, and otherwise new."""
    head_prefix = "cls_head." if has_classifier else "itm_head."
    state_dict = {}
    for name, value in _read_state_dict(path).items():
        if name.startswith(("visual_encoder.", "text_encoder.", head_prefix)) and not _UNUSED_KEY_PATTERN.search(name):
            state_dict[convert_key(name)] = value
    if _POSITION_EMBEDDING_KEY in state_dict:
        grid_size = architecture.image_size // architecture.patch_size
        state_dict[_POSITION_EMBEDDING_KEY] = _interpolate_positions(state_dict[_POSITION_EMBEDDING_KEY], grid_size)

    model = Blip(architecture, tokenizer)
    modules: dict[str, nn.Module] = {"vision_model": model.vision_model, "text_encoder": model.text_encoder}
    if has_classifier:
        modules["head"] = model.head
    else:
        modules["itm_head"] = nn.Linear(architecture.hidden_size, 2)
        model.itm_head = [modules["itm_head"]]
    target = nn.ModuleDict(modules)
    if mismatches := describe_mismatches(state_dict, target):
        raise UserError(f"{path} does not match this backbone: {mismatches}. Use the backbone's released checkpoint.")
    target.load_state_dict(state_dict)
    model.head_is_new = not has_classifier
    return model


def convert_key(key: str) -> str:
    """Returns transformers' name for a `key` of a released state dict."""
    for old, new in _KEY_RENAMES.items():
        key = key.replace(old, new)
    return key


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if not is_file(path):
        raise UserError(f"The checkpoint file {path} does not exist. Check the setting checkpoint.")
    try:
        if zipfile.is_zipfile(path):  # torch.load does not verify the CRCs, and torch's legacy format has none
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
        return dict(torch.load(path, map_location="cpu", weights_only=True)["model"])
    except Exception as error:  # A corrupt pickle can raise almost anything.
        raise UserError(
            f"{path} is not a complete BLIP checkpoint of plain tensors under the key 'model' "
            f"({type(error).__name__}). Delete it and download it again."
        ) from None


def _interpolate_positions(positions: Tensor, grid_size: int) -> Tensor:
    """Returns position embeddings (1, 1 + grid_size**2, hidden_size). The class token's is unchanged."""
    saved_patch_count = positions.shape[1] - 1
    saved_grid_size = math.isqrt(saved_patch_count)
    is_square = saved_grid_size**2 == saved_patch_count
    if saved_grid_size == grid_size or not is_square:  # `load_checkpoint` reports a shape mismatch.
        return positions
    grid = positions[:, 1:].float().unflatten(1, (saved_grid_size, saved_grid_size)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, (grid_size, grid_size), mode="bicubic", align_corners=False)
    return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)
