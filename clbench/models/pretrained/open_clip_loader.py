"""Loads a backbone from open_clip's format: a directory, a Hub repository or a checkpoint file."""

import json
from pathlib import Path
from typing import Any

from transformers import CLIPTokenizer
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from clbench.errors import UserError
from clbench.models.dual_encoder.model import DualEncoder
from clbench.models.inputs import ImageResizer
from clbench.models.pretrained.hub import find_file, load_config, load_image_resizer, load_tokenizer, validate_config
from clbench.models.pretrained.open_clip_checkpoint import load_open_clip_model, read_open_clip_state_dict
from clbench.models.pretrained.open_clip_config import OPEN_CLIP_CONFIG_NAME, read_open_clip_config
from clbench.settings import Settings
from clbench.utils.paths import is_file

OPEN_CLIP_WEIGHTS_NAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
#: This repository has open_clip's built-in vocabulary in transformers' format.
DEFAULT_TOKENIZER = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
_TRANSFORMERS_WEIGHTS_NAMES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
_TOKENIZER_NAMES = ("tokenizer.json", "vocab.json")


def is_open_clip(source: str | Path) -> bool:
    """Returns whether `source` is a checkpoint file, or has open_clip's files and no model in transformers' format."""
    if is_file(Path(source)):
        return True
    has_local_weights = any(is_file(Path(source, name)) for name in OPEN_CLIP_WEIGHTS_NAMES)
    if not has_local_weights and find_file(source, OPEN_CLIP_CONFIG_NAME) is None:
        return False
    return not (_has_transformers_config(source) and _find_first_file(source, _TRANSFORMERS_WEIGHTS_NAMES))


def load_open_clip(backbone: str, settings: Settings) -> DualEncoder:
    """Returns the model in `settings.checkpoint`, or else in `backbone`."""
    source = settings.checkpoint or backbone
    weights_path = Path(source) if is_file(Path(source)) else _find_first_file(source, OPEN_CLIP_WEIGHTS_NAMES)
    if weights_path is None:
        raise UserError(
            f"{source} has {OPEN_CLIP_CONFIG_NAME} but no {' or '.join(OPEN_CLIP_WEIGHTS_NAMES)}. "
            "Pass its weights file with --set checkpoint=FILE."
        )
    state_dict = read_open_clip_state_dict(weights_path)
    config_source = _find_config_source(source, backbone)
    config, image_resizer = _load_configs(config_source)
    tokenizer = _load_tokenizer(config_source, settings.tokenizer, config.text_config.vocab_size)
    return DualEncoder(load_open_clip_model(weights_path, state_dict, config), tokenizer, image_resizer)


def _find_config_source(source: str | Path, backbone: str) -> str | Path:
    """Returns the directory or repository whose config describes the weights: their own, or else the backbone's."""
    for candidate in (source, backbone):
        location = Path(candidate).parent if is_file(Path(candidate)) else candidate
        if find_file(location, OPEN_CLIP_CONFIG_NAME):
            return location
    if source != backbone and not is_file(Path(backbone)):
        return backbone
    raise UserError(
        f"The weights of {source} have no {OPEN_CLIP_CONFIG_NAME} beside them, and do not determine the activation "
        "(QuickGELU or GELU), the head counts or the preprocessing. Add that file, or pass the model that they were "
        f"trained from: --backbone MODEL --set checkpoint={source}."
    )


def _load_configs(source: str | Path) -> tuple[Any, ImageResizer]:
    """Returns a `CLIPConfig` and the image preprocessing, from open_clip's config or else from transformers'."""
    path = find_file(source, OPEN_CLIP_CONFIG_NAME)
    if path is not None:
        open_clip_config = read_open_clip_config(path)
        return open_clip_config.to_clip_config(), ImageResizer(open_clip_config.to_image_processor())
    config = load_config(source)
    if config.model_type != "clip":
        raise UserError(
            f"An open_clip checkpoint needs a CLIP as --backbone, but {source} has model_type='{config.model_type}'. "
            "Pass the CLIP that the checkpoint was trained from."
        )
    validate_config(config, source)
    return config, load_image_resizer(source, config.vision_config.image_size)


def _load_tokenizer(config_source: str | Path, tokenizer_directory: Path | None, vocab_size: int) -> Any:
    source = tokenizer_directory or config_source
    if tokenizer_directory is None and _find_first_file(config_source, _TOKENIZER_NAMES) is None:
        source = DEFAULT_TOKENIZER
    tokenizer = load_tokenizer(source, CLIPTokenizer)
    if len(tokenizer) != vocab_size or tokenizer.eos_token_id != vocab_size - 1:
        raise UserError(
            f"The model needs a tokenizer with vocab_size={vocab_size} whose last token is the EOS token, but that of "
            f"{source} has {len(tokenizer)} tokens and eos_token_id={tokenizer.eos_token_id}. "
            "Set tokenizer to a directory with the model's own."
        )
    return tokenizer


def _has_transformers_config(source: str | Path) -> bool:
    """timm also names its config `config.json`, but writes no `model_type`."""
    path = find_file(source, CONFIG_NAME)
    try:
        return path is not None and "model_type" in json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is not valid JSON. Restore the file.") from None


def _find_first_file(source: str | Path, names: tuple[str, ...]) -> Path | None:
    return next(filter(None, (find_file(source, name) for name in names)), None)
