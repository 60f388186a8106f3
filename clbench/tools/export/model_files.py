"""Writes a backbone in the transformers format, and a LoRA adapter in the peft format."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from safetensors.torch import save
from torch import Tensor, nn
from transformers import BlipConfig, BlipImageProcessor

from clbench.errors import UserError
from clbench.models.backbone import Backbone
from clbench.models.blip.bert_backbone import TextOnlyBert
from clbench.models.blip.model import PIXEL_MEAN, PIXEL_STD, Blip
from clbench.models.dual_encoder.model import DualEncoder
from clbench.models.inputs import ImageResizer
from clbench.models.pretrained.finetuned_parts import ADAPTER_DIRECTORY, ADDED_FILE, HEAD_FILE
from clbench.tools.export.restoring import RestoredRun

_ENCODER_PREFIXES = ("vision_model.", "visual_projection.", "text_encoder.", "text_model.", "text_projection.")
#: In config keys with these suffixes, transformers records the local path of a model or a tokenizer file.
_PATH_KEY_SUFFIXES = ("name_or_path", "_file")


def write_model_files(restored: RestoredRun, directory: Path) -> None:
    """Writes the model, its tokenizer and image processor, and any fine-tuned head, adapter and added modules."""
    model = restored.model
    config, weights = _convert_to_transformers(restored)
    config.dtype = "float32"
    config.save_pretrained(directory)
    _save_safetensors(weights, directory / "model.safetensors")
    model.tokenizer.pretrained.save_pretrained(directory)
    _write_image_processor(model, directory)
    for path in directory.glob("*config.json"):
        _remove_paths(path)

    # An unused new head is untrained, so a later run has to initialize another.
    if restored.objective_class.uses_head(model) or not model.head_is_new:
        _save_safetensors(model.head.state_dict(), directory / HEAD_FILE)
    if restored.lora:
        lora = {_get_transformers_name(model, layer): factors for layer, factors in restored.lora.items()}
        _write_adapter(lora, directory / ADAPTER_DIRECTORY)
    if restored.added:
        _save_safetensors(restored.added, directory / ADDED_FILE)


def _convert_to_transformers(restored: RestoredRun) -> tuple[Any, dict[str, Tensor]]:
    """Returns the config and the state dict of the transformers class that is equivalent to the backbone."""
    model = restored.model
    weights = {}
    for name, value in model.state_dict().items():
        if name.startswith(_ENCODER_PREFIXES) and name not in restored.added:
            weights[_get_transformers_name(model, name)] = value

    if isinstance(model, DualEncoder):
        config = copy.deepcopy(model.hf_config)
        config.architectures = ["CLIPModel" if model.is_clip else "SiglipModel"]
        weights |= model.logit_parameters
    elif isinstance(model, Blip):
        text_config, vision_config = model.text_encoder.config, model.vision_model.config
        config = BlipConfig(text_config=text_config.to_dict(), vision_config=vision_config.to_dict())
        config.architectures = ["BlipForImageTextRetrieval"]
        weights |= _build_retrieval_layers(model, config)
    elif isinstance(model, TextOnlyBert):
        config = copy.deepcopy(model.text_encoder.config)
        config.architectures = ["BertModel"]
    else:
        raise UserError(f"The backbone '{restored.record.backbone}' has no class in transformers. Use load_run.")
    return config, weights


def _get_transformers_name(model: Backbone, name: str) -> str:
    """Returns the transformers name of a parameter or module. In a BertModel, the text encoder is the root module."""
    return name.removeprefix("text_encoder.") if isinstance(model, TextOnlyBert) else name


def _build_retrieval_layers(model: Blip, config: Any) -> dict[str, Tensor]:
    """Returns the unused layers of BlipForImageTextRetrieval, which it would otherwise initialize randomly."""
    text_hidden_size = config.text_config.hidden_size
    shapes = {
        "vision_proj": (config.image_text_hidden_size, config.vision_config.hidden_size),
        "text_proj": (config.image_text_hidden_size, text_hidden_size),
        "itm_head": (2, text_hidden_size),
    }
    layers = {}
    for name, (out_features, in_features) in shapes.items():
        layers[f"{name}.weight"] = torch.zeros(out_features, in_features)
        layers[f"{name}.bias"] = torch.zeros(out_features)
    head = model.pretrained_head()
    if isinstance(head, nn.Linear):
        layers |= head.state_dict(prefix="itm_head.")
    return layers


def _write_image_processor(model: Backbone, directory: Path) -> None:
    if isinstance(model.fit_image, ImageResizer):
        model.fit_image.processor.save_pretrained(directory)
    elif model.image_size is not None:
        size = {"height": model.image_size, "width": model.image_size}
        BlipImageProcessor(size=size, image_mean=PIXEL_MEAN, image_std=PIXEL_STD).save_pretrained(directory)


def _remove_paths(config_file: Path) -> None:
    def drop_path_keys(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not key.endswith(_PATH_KEY_SUFFIXES)}

    config = json.loads(config_file.read_bytes(), object_hook=drop_path_keys)
    config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _write_adapter(lora: dict[str, tuple[Tensor, Tensor]], directory: Path) -> None:
    """Writes a peft adapter with a scaling of 1. The factors of every layer are zero-padded to the largest rank."""
    rank = max(len(lora_a) for lora_a, _ in lora.values())
    LoraConfig(r=rank, lora_alpha=rank, target_modules=list(lora), inference_mode=True).save_pretrained(str(directory))
    weights = {}
    for layer, (lora_a, lora_b) in lora.items():
        padding = rank - len(lora_a)
        weights[f"base_model.model.{layer}.lora_A.weight"] = F.pad(lora_a, (0, 0, 0, padding))
        weights[f"base_model.model.{layer}.lora_B.weight"] = F.pad(lora_b, (0, padding))
    _save_safetensors(weights, directory / "adapter_model.safetensors")


def _save_safetensors(weights: dict[str, Tensor], path: Path) -> None:
    contiguous = {name: value.contiguous() for name, value in weights.items()}
    # `save_file` would create a file that only its owner can read.
    path.write_bytes(save(contiguous, metadata={"format": "pt"}))
