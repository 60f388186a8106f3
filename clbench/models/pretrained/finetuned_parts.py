"""Finds the fine-tuned parts stored next to a model's weights: a peft adapter, and the head of an exported run.

Ignoring one would silently discard the fine-tuning, so each is either applied or raises UserError.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from clbench.errors import UserError, format_truncated_list
from clbench.models.backbone import Backbone
from clbench.models.pretrained.hub import find_file

# File names in an export.
ADAPTER_DIRECTORY = "adapter"
HEAD_FILE = "head.safetensors"
ADDED_FILE = "added.safetensors"
TRAINING_FILE = "training.json"

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class FinetunedParts:
    """The adapter and head of `source`, which is a local directory or a Hub name."""

    source: str | Path
    adapter_directory: Path | None
    head_state_dict: dict[str, Tensor] | None

    def merge_adapter(self, hf_model: Any) -> Any:
        """Returns `hf_model` with the adapter, if there is one, merged into its weights."""
        if self.adapter_directory is None:
            return hf_model
        try:
            return _merge_lora_adapter(hf_model, self.adapter_directory)
        except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError, UnpicklingError) as error:
            error_message = " ".join(str(error).split())[:300]
            raise UserError(
                f"Could not apply the adapter in {self.adapter_directory} to {self.source}: {error_message} "
                "Use the adapter's own base model."
            ) from None

    def load_head(self, model: Backbone) -> None:
        """Loads the exported head, if there is one, into `model`, and marks it as pre-trained."""
        if self.head_state_dict is None:
            return
        model.head_is_new = False
        try:
            model.head.load_state_dict(self.head_state_dict)
        except RuntimeError:
            raise UserError(f"{HEAD_FILE} in {self.source} does not match its model. Export the run again.") from None


def find_finetuned_parts(source: str | Path) -> FinetunedParts:
    """Raises UserError if `source` is an incomplete export, or has modules that a backbone cannot load."""
    if find_file(source, ADDED_FILE):
        raise UserError(
            f"The method that trained {source} added modules ({ADDED_FILE}), which a backbone cannot load, so "
            "its training would be lost. Use load_run on the run directory instead."
        )
    missing_names = [name for name in _read_exported_file_names(source) if not find_file(source, name)]
    if missing_names:
        raise UserError(f"The export {source} lacks {format_truncated_list(missing_names)}. Export the run again.")
    return FinetunedParts(source, _find_adapter_directory(source), _read_head(source))


def _read_exported_file_names(source: str | Path) -> list[str]:
    """Returns the files that `source` must contain if it is an export, and otherwise an empty list."""
    path = find_file(source, TRAINING_FILE)
    if path is None:
        return []
    try:
        metadata = json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is corrupt. If {source} is an export, export the run again.") from None
    is_clbench_export = isinstance(metadata, dict) and "fingerprints" in metadata
    if not is_clbench_export:
        return []
    # clbench 0.1 wrote no such list, and stored the head of CLIP and SigLIP only in the model card's code.
    return metadata.get("exported_files", [HEAD_FILE])


def _find_adapter_directory(source: str | Path) -> Path | None:
    """Returns the local directory of the adapter, which is next to the weights or in `ADAPTER_DIRECTORY`."""
    candidates = (".", ADAPTER_DIRECTORY)
    subdirectories = [name for name in candidates if find_file(source, Path(name, _ADAPTER_CONFIG).as_posix())]
    if len(subdirectories) > 1:
        raise UserError(f"{source} has an adapter beside its weights and another in {ADAPTER_DIRECTORY}/. Remove one.")
    if not subdirectories:
        _validate_no_other_adapters(Path(source))
        return None
    if not find_file(source, "config.json"):
        raise UserError(f"{source} has a peft adapter but no base model. Copy the base model's files next to it.")
    for name in _ADAPTER_WEIGHTS:
        weights_path = find_file(source, Path(subdirectories[0], name).as_posix())
        if weights_path:
            return weights_path.parent
    raise UserError(f"{source} has an {_ADAPTER_CONFIG} but no {_ADAPTER_WEIGHTS[0]} beside it. Restore that file.")


def _validate_no_other_adapters(directory: Path) -> None:
    """Rejects other adapter weights, such as a named peft adapter's, because it is unclear whether to apply them."""
    paths = [*directory.glob("adapter_model.*"), *directory.glob("*/adapter_model.*")]
    if paths:
        names = sorted(path.relative_to(directory).as_posix() for path in paths)
        raise UserError(
            f"{directory} has adapter weights that would be ignored: {format_truncated_list(names)}. Put one adapter "
            f"and its {_ADAPTER_CONFIG} next to the model's weights, or move them all out of the directory."
        )


def _read_head(source: str | Path) -> dict[str, Tensor] | None:
    path = find_file(source, HEAD_FILE)
    if path is None:
        return None
    try:
        return load_file(path)
    except (OSError, SafetensorError):
        raise UserError(f"{path} is corrupt. Export the run again.") from None


def _merge_lora_adapter(hf_model: Any, adapter_directory: Path) -> Any:
    config = PeftConfig.from_pretrained(str(adapter_directory))
    if not isinstance(config, LoraConfig):
        raise UserError(
            f"The adapter in {adapter_directory} is a {type(config).__name__}, and clbench applies only LoRA. "
            "Merge it with peft, and save the whole model."
        )
    # `PeftModel.from_pretrained` would silently ignore missing and unexpected keys.
    peft_model = PeftModel(hf_model, config)
    state_dict = load_peft_weights(str(adapter_directory), device="cpu")
    missing_keys = get_peft_model_state_dict(peft_model, save_embedding_layers=False).keys() - state_dict.keys()
    unexpected_keys = set_peft_model_state_dict(peft_model, state_dict).unexpected_keys
    if missing_keys or unexpected_keys:
        examples = format_truncated_list(sorted([*missing_keys, *unexpected_keys]), 2)
        raise UserError(
            f"The adapter in {adapter_directory} does not match the model: {len(missing_keys)} missing and "
            f"{len(unexpected_keys)} unexpected keys ({examples}). Use the adapter's base model."
        )
    return peft_model.merge_and_unload(safe_merge=True).requires_grad_(True)
