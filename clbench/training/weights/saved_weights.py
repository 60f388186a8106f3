"""The layout of a run's weights file.

A key may start with the prefix of a task, such as `task2/`. The rest of the key is one of these:

- the name of a parameter or buffer;
- the name of a LoRA factor, where the factors of all applicable tasks add up;
- the name of a linear layer, for a delta that is added to its weight;
- `attributes/` and a key from `encode_attributes`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from safetensors.torch import save
from torch import Tensor, nn

from clbench.models.adapters.lora import ADAPTER_NAME, get_lora_factor_names, get_lora_layers
from clbench.results.store import ADAPTERS_FILE

ATTRIBUTE_PREFIX = "attributes/"
_TASK_PREFIX = re.compile(r"task(\d+)/")


@dataclass(frozen=True)
class SavedWeights:
    """The contents of a weights file, grouped by task prefix."""

    shared: dict[str, Tensor]
    #: Keyed by the task's number, which starts at 1.
    by_task: dict[int, dict[str, Tensor]]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        shared = {}
        by_task: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, value in tensors.items():
            prefix = _TASK_PREFIX.match(name)
            if prefix:
                by_task[int(prefix[1])][name[prefix.end() :]] = value
            else:
                shared[name] = value
        return cls(shared, dict(by_task))

    def select_groups(self, task_number: int | None) -> list[dict[str, Tensor]]:
        """Returns the groups that make up one model. A later group overrides an earlier one.

        `task_number` selects the model of a run that has one per task, and is otherwise None.
        """
        if task_number is None:
            return [*(self.by_task[number] for number in sorted(self.by_task)), self.shared]
        return [self.shared, self.by_task.get(task_number, {})]


@dataclass(frozen=True)
class ModelWeights:
    #: Parameters, buffers and weight deltas, named as in the model without its LoRA layers.
    tensors: dict[str, Tensor]
    #: By layer: A (rank, in_features) and B (out_features, rank). `B @ A` is added to the layer's weight.
    lora: dict[str, tuple[Tensor, Tensor]]
    encoded_attributes: dict[str, Tensor]


def merge_groups(groups: list[dict[str, Tensor]], model: nn.Module) -> ModelWeights:
    """Merges the groups, and concatenates their factors for each LoRA layer of `model`."""
    groups = [dict(group) for group in groups]
    layers = get_lora_layers(model)
    lora = {}
    for name, layer in layers.items():
        a_name, b_name = get_lora_factor_names(name)
        complete_groups = [group for group in groups if a_name in group and b_name in group]
        if complete_groups:
            a = torch.cat([group.pop(a_name) for group in complete_groups])
            b = torch.cat([group.pop(b_name) for group in complete_groups], dim=1)
            lora[name] = a, layer.scaling[ADAPTER_NAME] * b

    tensors = {}
    encoded_attributes = {}
    for group in groups:
        for name, value in group.items():
            layer_name, _, parameter_name = name.rpartition(".base_layer.")
            if name.startswith(ATTRIBUTE_PREFIX):
                encoded_attributes[name.removeprefix(ATTRIBUTE_PREFIX)] = value
            elif layer_name in layers:
                tensors[f"{layer_name}.{parameter_name}"] = value
            else:
                tensors[name] = value
    return ModelWeights(tensors, lora, encoded_attributes)


def get_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's parameters and buffers by name, including non-persistent buffers."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(model.named_buffers(remove_duplicate=False))


def get_weights_file_name(after_task: int, learned_task_count: int) -> str:
    return ADAPTERS_FILE if after_task == learned_task_count else f"after_task{after_task}.safetensors"


def serialize_weights(weights: dict[str, Tensor]) -> bytes:
    """Returns the content of a safetensors file. `save_file` would create a file that only its owner can read."""
    return save({name: value.cpu().contiguous() for name, value in weights.items()})
