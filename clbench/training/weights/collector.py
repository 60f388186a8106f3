"""Collects the weights and attributes that are needed to restore a run's evaluated model."""

import torch
from torch import Tensor

from clbench.models.adapters.lora import get_lora_factor_names, get_lora_layers
from clbench.models.backbone import Backbone
from clbench.training.checkpointing.module_attributes import (
    encode_attributes,
    find_changed_attributes,
    get_attribute_signatures,
)
from clbench.training.plugins import Learner, frozen_copy
from clbench.training.weights.saved_weights import ATTRIBUTE_PREFIX, SavedWeights, get_tensors, merge_groups

#: A merged weight may differ from its pre-trained value plus its update by this fraction of its largest magnitude.
MERGE_TOLERANCE = 1e-6


class WeightCollector:
    """Combines `Learner.final_weights` with any other state in which an evaluated model differs from `pretrained`.

    `backbone` is the model in training, before the first call to `learner.build`.
    """

    def __init__(self, learner: Learner, backbone: Backbone, pretrained: Backbone) -> None:
        self._learner = learner
        self._pretrained = pretrained
        self._initial_tensors = get_tensors(backbone)

    def get_declared_weights(self) -> dict[str, Tensor]:
        """Returns the head and the learner's `final_weights`, plus the frozen factor of a partly frozen LoRA."""
        backbone = self._learner.backbone
        weights = backbone.head.state_dict(prefix="head.") | self._learner.final_weights()
        for layer_name in get_lora_layers(backbone):
            missing_factors = [name for name in get_lora_factor_names(layer_name) if name not in weights]
            if len(missing_factors) == 1:
                weights[missing_factors[0]] = backbone.get_parameter(missing_factors[0]).detach()
        return weights

    @torch.no_grad()
    def find_undeclared_state(self, evaluated: Backbone, task_number: int | None) -> dict[str, Tensor]:
        """Returns the entries that the weights file needs, on top of the declared ones, to restore `evaluated`.

        `task_number` identifies the model in a run that has one per task, and is otherwise None.
        """
        if get_lora_layers(evaluated):
            evaluated = frozen_copy(evaluated)
        groups = SavedWeights.from_tensors(self.get_declared_weights()).select_groups(task_number)
        declared = merge_groups(groups, self._learner.backbone)
        expected_tensors = self._get_pretrained_tensors() | declared.tensors

        state = {}
        for name, value in get_tensors(evaluated).items():
            layer_name = name.removesuffix(".weight")
            updates = []
            if layer_name != name and layer_name in declared.tensors:
                updates.append(declared.tensors[layer_name].to(value.device))
            if layer_name in declared.lora:
                a, b = declared.lora[layer_name]
                updates.append(b.to(value.device) @ a.to(value.device))

            base_value = value - sum(updates) if updates else value
            tolerance = MERGE_TOLERANCE * value.abs().max().item() if updates else 0.0
            if not _is_close(base_value, expected_tensors.get(name), tolerance):
                state[name] = base_value.to("cpu", copy=True)

        attributes = find_changed_attributes(evaluated, get_attribute_signatures(self._pretrained))
        if attributes:
            state |= {ATTRIBUTE_PREFIX + key: value for key, value in encode_attributes(attributes).items()}
        prefix = "" if task_number is None else f"task{task_number}/"
        return {prefix + name: value for name, value in state.items()}

    def _get_pretrained_tensors(self) -> dict[str, Tensor]:
        """Returns the pre-trained values, also under the new names of tensors whose module the learner wrapped."""
        tensors = get_tensors(self._pretrained)
        by_id = {id(value): tensors[name] for name, value in self._initial_tensors.items()}
        for name, value in get_tensors(self._learner.backbone).items():
            if id(value) in by_id:
                tensors[name] = by_id[id(value)]
        return tensors


def _is_close(value: Tensor, expected: Tensor | None, tolerance: float) -> bool:
    if expected is None or (expected.shape, expected.dtype) != (value.shape, value.dtype):
        return False
    expected = expected.to(value.device)
    if tolerance == 0:
        return torch.equal(value, expected)
    return bool((value - expected).abs().max() <= tolerance)
