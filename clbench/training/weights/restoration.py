"""Restores a trained model from the pre-trained model, its learner and the saved weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clbench.errors import format_truncated_list
from clbench.models.adapters.lora import get_lora_layers
from clbench.models.backbone import Backbone
from clbench.training.checkpointing.module_attributes import decode_attributes, set_attributes
from clbench.training.plugins import Learner
from clbench.training.weights.saved_weights import ModelWeights, merge_groups
from clbench.utils.seeding import fork_seeded_rngs


class WeightMismatchError(Exception):
    """The saved weights do not match the model that the learner builds. The message lists the names."""


@dataclass(frozen=True)
class RestoredModel:
    """A trained model whose LoRA has not been merged."""

    model: Backbone
    #: By layer: A (rank, in_features) and B (out_features, rank). `B @ A` is to be added to the layer's weight.
    lora: dict[str, tuple[Tensor, Tensor]]
    #: The saved tensors that are not in the pre-trained model's `state_dict`.
    added: dict[str, Tensor]

    def merge_lora(self) -> Backbone:
        """Adds the LoRA to the model's weights in place, and returns the model."""
        for name, (a, b) in self.lora.items():
            weight = self.model.get_parameter(f"{name}.weight")
            weight.add_((b @ a).to(weight.device))
        return self.model


def restore_model(
    model: Backbone, learner: Learner | None, groups: list[dict[str, Tensor]], *, seed: int, stage_count: int
) -> RestoredModel:
    """Loads the saved weights into the pre-trained `model`, in place and on its current device.

    `learner` is a new instance, or None for a run that trained nothing. `groups` comes from
    `SavedWeights.select_groups`, and was saved after `stage_count` stages of a run with this `seed`.
    """
    device = next(model.parameters()).device
    pretrained_names = set(model.state_dict())
    model.requires_grad_(False).eval()
    if learner is not None:
        learner.backbone = model
        for stage in range(stage_count):
            with fork_seeded_rngs("build", seed, stage):
                learner.build(stage)
            model.to(device)
            # A later `build` may depend on training state, so it is called only to create modules that are missing.
            if not _find_missing_names(model, merge_groups(groups, model)):
                break
    model.requires_grad_(False).eval()

    weights = merge_groups(groups, model)
    # The LoRA that `build` initialized may be nonzero, so it is removed without merging.
    for name, layer in get_lora_layers(model).items():
        model.set_submodule(name, layer.base_layer)
    _load_weights(model, weights, device)

    added = {}
    for name, value in weights.tensors.items():
        if name not in pretrained_names and f"{name}.weight" not in pretrained_names:
            added[name] = value
    return RestoredModel(model, weights.lora, added)


def _find_missing_names(model: Backbone, weights: ModelWeights) -> list[str]:
    """Returns the names of the saved tensors and attributes that `model` has no destination for."""
    modules = dict(model.named_modules(remove_duplicate=False))
    missing_names = []
    for name in weights.tensors:
        module_name, _, tensor_name = name.rpartition(".")
        if module_name not in modules or not hasattr(modules[module_name], tensor_name):
            missing_names.append(name)
    for name in _decode_attributes(weights, torch.device("cpu")):
        if name.rpartition(".")[0] not in modules:
            missing_names.append(name)
    return missing_names


def _decode_attributes(weights: ModelWeights, device: torch.device) -> dict[str, object]:
    if not weights.encoded_attributes:
        return {}
    try:
        return decode_attributes(weights.encoded_attributes, device)
    except (KeyError, TypeError, ValueError):
        raise WeightMismatchError("the saved module attributes are not plain data") from None


def _load_weights(model: Backbone, weights: ModelWeights, device: torch.device) -> None:
    linear_layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    deltas = {name: value for name, value in weights.tensors.items() if name in linear_layers}
    mismatches = _find_missing_names(model, weights)
    mismatches += [name for name, value in deltas.items() if value.shape != linear_layers[name].weight.shape]
    mismatches += [name for name in model.head.state_dict(prefix="head.") if name not in weights.tensors]
    if mismatches:
        raise WeightMismatchError(format_truncated_list(mismatches, 3))

    for name, value in weights.tensors.items():
        if name not in deltas:
            _assign_tensor(model, name, value.to(device, copy=True))
    for name, delta in deltas.items():
        linear_layers[name].weight.add_(delta.to(device))
    set_attributes(model, _decode_attributes(weights, device))


def _assign_tensor(model: Backbone, name: str, value: Tensor) -> None:
    """Replaces the data of a parameter or buffer, whose shape may have changed since `build`."""
    module_name, _, tensor_name = name.rpartition(".")
    module = model.get_submodule(module_name)
    current_value = getattr(module, tensor_name)
    if isinstance(current_value, Tensor):
        current_value.data = value
    elif current_value is not None:
        raise WeightMismatchError(name)
    elif tensor_name in module._parameters:
        setattr(module, tensor_name, nn.Parameter(value, requires_grad=False))
    else:
        setattr(module, tensor_name, value)
