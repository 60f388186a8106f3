"""Loads an open_clip checkpoint file into transformers' `CLIPModel`."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import CLIPConfig, CLIPModel

from clbench.errors import UserError
from clbench.models.pretrained.hub import describe_mismatches, silence_transformers

#: DistributedDataParallel and torch.compile add the first two, and open_clip's CustomTextCLIP adds the third.
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)*(text\.)?")
#: OpenAI's state dicts hold these sizes as tensors.
_METADATA_KEYS = ("input_resolution", "context_length", "vocab_size")
_PREFIX_RENAMES = {
    "visual.class_embedding": "vision_model.embeddings.class_embedding",
    "visual.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    "visual.conv1.": "vision_model.embeddings.patch_embedding.",
    "visual.ln_pre.": "vision_model.pre_layrnorm.",
    "visual.transformer.resblocks.": "vision_model.encoder.layers.",
    "visual.ln_post.": "vision_model.post_layernorm.",
    "token_embedding.": "text_model.embeddings.token_embedding.",
    "positional_embedding": "text_model.embeddings.position_embedding.weight",
    "transformer.resblocks.": "text_model.encoder.layers.",
    "ln_final.": "text_model.final_layer_norm.",
}
_LAYER_RENAMES = {
    ".ln_1.": ".layer_norm1.",
    ".ln_2.": ".layer_norm2.",
    ".attn.": ".self_attn.",
    ".mlp.c_fc.": ".mlp.fc1.",
    ".mlp.c_proj.": ".mlp.fc2.",
}
#: open_clip stores these as (in_features, out_features).
_PROJECTIONS = {"visual.proj": "visual_projection.weight", "text_projection": "text_projection.weight"}


def load_open_clip_model(path: Path, state_dict: dict[str, Tensor], config: CLIPConfig) -> CLIPModel:
    """Returns the model in float32. Raises UserError unless `state_dict`, read from `path`, matches `config`."""
    weights = _convert_state_dict(state_dict)
    with torch.device("meta"):
        meta_model = CLIPModel(config)
    if mismatches := describe_mismatches(weights, meta_model):
        raise UserError(
            f"The weights in {path} do not match the model's config: {mismatches}. "
            "Use the config of the architecture that the checkpoint was trained with."
        )
    with silence_transformers():
        return CLIPModel.from_pretrained(None, config=config, state_dict=weights, dtype="float32")


def read_open_clip_state_dict(path: Path) -> dict[str, Tensor]:
    """Returns the weights of a state dict file or a training checkpoint, without wrapper prefixes."""
    try:
        if path.suffix == ".safetensors":
            checkpoint = load_file(path)
        else:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt pickle can raise almost anything.
        raise UserError(
            f"Could not read {path} as a checkpoint ({type(error).__name__}). If it is incomplete, copy it again. "
            "A TorchScript archive or a pickled model can run code, so it is not loaded: save its state_dict() instead."
        ) from None

    state_dict = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(state_dict, dict) or not all(isinstance(value, Tensor) for value in state_dict.values()):
        raise UserError(f"{path} holds no state dict. Save the model's state_dict(), alone or under 'state_dict'.")
    state_dict = {_WRAPPER_PREFIX.sub("", str(name)): value for name, value in state_dict.items()}
    if not any(name.startswith("visual.") for name in state_dict):
        raise UserError(
            f"{path} is not an open_clip checkpoint: it has no 'visual.*' weights. For a model in transformers' "
            "format, pass its directory. For a file from BLIP's authors, use --backbone blip --set checkpoint=FILE."
        )
    return {name: value for name, value in state_dict.items() if name not in _METADATA_KEYS}


def _convert_state_dict(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns float32 copies of the weights under transformers' names. An unknown name is kept."""
    weights = {}
    for open_clip_name, value in state_dict.items():
        name = _rename_weight(open_clip_name)
        if name in _PROJECTIONS:
            weights[_PROJECTIONS[name]] = value.t()
        elif ".in_proj_" in name:
            for projection, chunk in zip(("q_proj", "k_proj", "v_proj"), value.tensor_split(3), strict=True):
                weights[name.replace(".in_proj_", f".{projection}.")] = chunk
        elif name == "logit_scale":
            weights[name] = value.squeeze()
        else:
            weights[name] = value
    return {
        name: value.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for name, value in weights.items()
    }


def _rename_weight(name: str) -> str:
    for old_prefix, new_prefix in _PREFIX_RENAMES.items():
        if name.startswith(old_prefix):
            name = new_prefix + name.removeprefix(old_prefix)
    for old_part, new_part in _LAYER_RENAMES.items():
        name = name.replace(old_part, new_part)
    return name
