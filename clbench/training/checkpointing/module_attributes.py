"""Saves and loads the plain attributes of a model's modules, which `state_dict` omits.

An attribute is plain if it holds a scalar, a string, a tensor, an array, or a container of those. Attributes are
identified by their dotted name within the model, such as `prompters.image.temperature`.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.training.checkpointing.serialization import SerializationError, StateDecoder, StateEncoder

#: nn.Module's internal attributes, and the attributes that the training loop sets for a run or a forward pass.
_IGNORED_ATTRIBUTES = {*vars(nn.Module()), "gradient_checkpointing", "compile_layers", "image_cache", "_losses"}


def get_attribute_signatures(model: nn.Module) -> dict[str, Any]:
    """Returns an immutable signature of each plain attribute. Two signatures are equal if their values are."""
    signatures = {}
    for module_name, module in model.named_modules():
        attributes = vars(module)
        for name in sorted(attributes.keys() - _IGNORED_ATTRIBUTES):
            with suppress(SerializationError):
                signatures[f"{module_name}.{name}" if module_name else name] = _compute_signature(attributes[name])
    return signatures


def find_changed_attributes(model: nn.Module, baseline: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the plain attributes that differ from the signatures in `baseline` or are missing from it."""
    attributes = {}
    for name, signature in get_attribute_signatures(model).items():
        if baseline.get(name) != signature:
            module_name, _, attribute_name = name.rpartition(".")
            attributes[name] = getattr(model.get_submodule(module_name), attribute_name)
    return attributes


def set_attributes(model: nn.Module, attributes: Mapping[str, Any]) -> None:
    """Assigns each attribute on its module, which must exist."""
    for name, value in attributes.items():
        module_name, _, attribute_name = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute_name, value)


def encode_attributes(attributes: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the attributes as tensors for a safetensors file."""
    encoder = StateEncoder(live_objects={})
    return encoder.to_tensors(encoder.encode(attributes))


def decode_attributes(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """Inverts `encode_attributes`. Tensors that were on an accelerator are moved to `device`.

    Raises KeyError for anything but plain data.
    """
    decoder = _PlainDataDecoder(tensors, live_objects={}, device=device, collate_fn=list)
    return decoder.decode(decoder.encoded)


class _PlainDataDecoder(StateDecoder):
    """Rejects references to classes and functions, because a weights file is loaded without `trust_code`."""

    def _decode_value(self, contents: list[Any]) -> Any:
        if contents[0] == "defined":
            raise KeyError(contents[0])
        return super()._decode_value(contents)


def _compute_signature(value: Any) -> Any:
    """Raises SerializationError if `value` is not plain data."""
    value_type = type(value)
    if value is None or value_type in (bool, int, float, str):
        return repr(value)
    if value_type in (list, tuple, set, frozenset, deque, torch.Size):
        return tuple(_compute_signature(item) for item in value)
    if value_type in (dict, OrderedDict, Counter):
        return _compute_signature(list(value.items()))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.requires_grad:
        flattened = value.cpu().contiguous().as_strided([value.numel()], [1])
        return value.shape, value.dtype, flattened.view(torch.uint8).numpy().tobytes()
    raise SerializationError(value_type.__name__)
