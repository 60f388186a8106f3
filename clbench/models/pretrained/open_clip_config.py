"""Validates an `open_clip_config.json`, and translates it into transformers' config and image processor.

The defaults are those of open_clip's `CLIPVisionCfg`, `CLIPTextCfg` and `PreprocessCfg`. A field with a single allowed
value selects a feature that transformers' `CLIPModel` lacks.
"""

from pathlib import Path
from typing import Literal

from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError
from transformers import CLIPConfig, CLIPImageProcessor
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from clbench.errors import UserError, format_truncated_list

OPEN_CLIP_CONFIG_NAME = "open_clip_config.json"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _TowerConfig(_Section):
    layers: PositiveInt = 12
    mlp_ratio: PositiveFloat = 4.0
    ls_init_value: None = None
    act_kwargs: None = None
    norm_kwargs: None = None
    final_ln_after_pool: Literal[False] = False


class _VisionConfig(_TowerConfig):
    width: PositiveInt = 768
    head_width: PositiveInt = 64
    patch_size: PositiveInt = 16
    image_size: PositiveInt = 224
    #: An augmentation of open_clip's training, which has no effect on a trained model's outputs.
    patch_dropout: float = 0.0
    pool_type: Literal["tok"] = "tok"
    pos_embed_type: Literal["learnable"] = "learnable"
    attentional_pool: Literal[False] = False
    no_ln_pre: Literal[False] = False


class _TextConfig(_TowerConfig):
    width: PositiveInt = 512
    heads: PositiveInt = 8
    context_length: PositiveInt = 77
    vocab_size: PositiveInt = 49408
    pool_type: Literal["argmax"] = "argmax"
    no_causal_mask: Literal[False] = False
    proj_bias: Literal[False] = False


class _ModelConfig(_Section):
    embed_dim: PositiveInt
    vision_cfg: _VisionConfig
    text_cfg: _TextConfig
    quick_gelu: bool = False
    #: It only changes the names of the text tower's weights.
    custom_text: bool = False
    #: The checkpoint's `logit_scale` replaces it.
    init_logit_scale: float | None = None
    init_logit_bias: None = None


class _PreprocessConfig(_Section):
    mean: tuple[float, float, float] | float | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat | None = None
    #: At test time, "random" is bicubic.
    interpolation: Literal["bicubic", "bilinear", "random"] | None = None
    resize_mode: Literal["shortest", "squash"] | None = None
    mode: Literal["RGB"] = "RGB"
    #: open_clip overrides it with `vision_cfg.image_size`.
    size: int | tuple[int, int] | None = None
    #: Only the unsupported `resize_mode` "longest" reads it.
    fill_color: int = 0


class OpenClipConfig(_Section):
    """The supported subset of an `open_clip_config.json`."""

    model_cfg: _ModelConfig
    preprocess_cfg: _PreprocessConfig = _PreprocessConfig()

    def to_clip_config(self) -> CLIPConfig:
        """Returns transformers' config of the same architecture."""
        vision = self.model_cfg.vision_cfg
        text = self.model_cfg.text_cfg
        activation = "quick_gelu" if self.model_cfg.quick_gelu else "gelu"
        vision_config = {
            "hidden_size": vision.width,
            "intermediate_size": int(vision.width * vision.mlp_ratio),
            "num_hidden_layers": vision.layers,
            "num_attention_heads": vision.width // vision.head_width,
            "hidden_act": activation,
            "image_size": vision.image_size,
            "patch_size": vision.patch_size,
        }
        text_config = {
            "hidden_size": text.width,
            "intermediate_size": int(text.width * text.mlp_ratio),
            "num_hidden_layers": text.layers,
            "num_attention_heads": text.heads,
            "hidden_act": activation,
            "max_position_embeddings": text.context_length,
            "vocab_size": text.vocab_size,
            # open_clip pools the token with the highest id, which is the EOS token.
            "bos_token_id": text.vocab_size - 2,
            "eos_token_id": text.vocab_size - 1,
        }
        return CLIPConfig(text_config=text_config, vision_config=vision_config, projection_dim=self.model_cfg.embed_dim)

    def to_image_processor(self) -> CLIPImageProcessor:
        """Returns transformers' equivalent of open_clip's test-time transform."""
        preprocess = self.preprocess_cfg
        image_size = self.model_cfg.vision_cfg.image_size
        square = {"height": image_size, "width": image_size}
        return CLIPImageProcessor(
            size=square if preprocess.resize_mode == "squash" else {"shortest_edge": image_size},
            crop_size=square,
            resample=Image.Resampling.BILINEAR if preprocess.interpolation == "bilinear" else Image.Resampling.BICUBIC,
            image_mean=OPENAI_CLIP_MEAN if preprocess.mean is None else preprocess.mean,
            image_std=OPENAI_CLIP_STD if preprocess.std is None else preprocess.std,
        )


def read_open_clip_config(path: Path) -> OpenClipConfig:
    """Returns the validated config. Raises UserError, naming the keys, if it is malformed or unsupported."""
    try:
        config = OpenClipConfig.model_validate_json(path.read_bytes())
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}. Check its permissions.") from None
    except ValidationError as error:
        raise UserError(_describe_validation_error(path, error)) from None
    vision = config.model_cfg.vision_cfg
    text = config.model_cfg.text_cfg
    if vision.width % vision.head_width or text.width % text.heads:
        raise UserError(
            f"In {path}, vision_cfg.width must be a multiple of head_width={vision.head_width}, and text_cfg.width of "
            f"heads={text.heads}. Use the config that the model was trained with."
        )
    return config


def _describe_validation_error(path: Path, error: ValidationError) -> str:
    details = error.errors()
    if details[0]["type"] == "json_invalid":
        return f"{path} is not valid JSON ({details[0]['msg']}). Restore the file."
    missing_keys = [".".join(map(str, detail["loc"])) for detail in details if detail["type"] == "missing"]
    if missing_keys:
        return (
            f'{path} lacks {format_truncated_list(missing_keys)}. Expected {{"model_cfg": CONFIG}}, where CONFIG is '
            "the model's file in open_clip's model_configs directory."
        )
    unsupported = dict.fromkeys(f"{'.'.join(map(str, detail['loc'][:3]))}={detail['input']!r}" for detail in details)
    return (
        f"{path} has unsupported options: {format_truncated_list(unsupported)}. clbench supports open_clip's standard "
        "ViT and text transformer, with resize_mode 'shortest' or 'squash'. For a SigLIP, use its release in "
        "transformers' format. For any other architecture, write a backbone (docs/extending.md)."
    )
