"""Serializes a plugin's attributes as tensors and JSON. Deserialization imports and calls nothing that a file names.

`torch.load(weights_only=True)` is no substitute: it cannot reference the live model, it rejects deque and
defaultdict, and it calls every allowlisted class.

Numbers, strings and None are encoded as themselves. Any other value becomes `[tag, ..., memo key]`. Later references
to the same object become `["same", memo key]`, which preserves aliasing.
"""

import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn

_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
#: The name of the tensor that holds the JSON, as bytes.
_JSON_KEY = "json"


class SerializationError(Exception):
    """The message is the name of the unsupported type."""


class StateEncoder:
    """Encodes values as JSON, and collects their tensors. `live_objects` are encoded by name, as references."""

    def __init__(self, live_objects: Mapping[str, Any]) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._live_names = {id(value): name for name, value in live_objects.items()}
        # The reference to the value prevents its id from being reused.
        self._memo: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any) -> Any:
        """Returns the JSON-serializable form of `value`, or raises SerializationError."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._live_names:
            return ["live", self._live_names[id(value)]]
        if id(value) in self._memo:
            key, _ = self._memo[id(value)]
            return ["same", key]
        key = len(self._memo)
        self._memo[id(value)] = key, value
        return [*self._encode_value(value), key]

    def to_tensors(self, encoded: Any) -> dict[str, Tensor]:
        """Returns the collected tensors, and one that holds `encoded` as JSON."""
        text = bytearray(json.dumps(encoded).encode())
        return self._tensors | {_JSON_KEY: torch.frombuffer(text, dtype=torch.uint8)}

    def _encode_value(self, value: Any) -> list[Any]:
        """Returns the tag of `value`, followed by the data that reconstructs it."""
        cls = type(value)
        if isinstance(value, Tensor) and not _is_trainable_leaf(value):
            return ["tensor", self._add_tensor(value), value.is_cpu]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            is_scalar = isinstance(value, np.generic)
            return ["array", self._add_tensor(torch.from_numpy(np.array(value))), is_scalar]
        if isinstance(value, np.ndarray) and value.dtype.kind == "U":
            return ["string_array", value.tolist(), value.dtype.str]
        if cls is torch.device:
            return ["device", value.type == "cpu"]
        if cls in _COLLECTIONS.values():
            return [cls.__name__, self._encode_items(value)]
        if cls is deque:
            return ["deque", self._encode_items(value), value.maxlen]
        if cls in _MAPPINGS.values():
            return [cls.__name__, self._encode_mapping(value)]
        if cls is defaultdict:
            return ["defaultdict", self._encode_mapping(value), self.encode(value.default_factory)]
        if _is_named_tuple(cls):
            return ["named tuple", self.encode(cls), self._encode_items(value)]
        if isinstance(value, AvalancheDataset):
            return ["dataset", self._encode_items(_get_samples(value))]
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            return ["defined", value.__module__, _get_qualified_name(value)]
        if _is_plain_object(value):
            return ["object", self.encode(cls), self._encode_mapping(vars(value))]
        raise SerializationError(cls.__name__)

    def _encode_items(self, values: Any) -> list[Any]:
        return [self.encode(item) for item in values]

    def _encode_mapping(self, mapping: Mapping[Any, Any]) -> list[Any]:
        return [[self.encode(key), self.encode(item)] for key, item in mapping.items()]

    def _add_tensor(self, tensor: Tensor) -> str:
        key = str(len(self._tensors))
        self._tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return key


class StateDecoder:
    """Reconstructs values from the result of `StateEncoder.to_tensors`, whose argument it exposes as `encoded`.

    Tensors that were on an accelerator are moved to `device`, and datasets get `collate_fn`.
    """

    def __init__(
        self, tensors: dict[str, Tensor], live_objects: Mapping[str, Any], device: torch.device, collate_fn: Any
    ) -> None:
        self.encoded = json.loads(tensors[_JSON_KEY].numpy().tobytes())
        self._tensors = tensors
        self._live_objects = live_objects
        self._device = device
        self._collate_fn = collate_fn
        self._memo: dict[int, Any] = {}

    def decode(self, encoded: Any) -> Any:
        """Raises KeyError for an unknown tag or reference. Values must be decoded in the order of encoding."""
        match encoded:
            case ["live", name]:
                return self._live_objects[name]
            case ["same", key]:
                return self._memo[key]
            case ["object", cls, attributes, key]:
                # Memoized before its attributes are decoded, which may form a reference cycle.
                self._memo[key] = object.__new__(self.decode(cls))
                vars(self._memo[key]).update(self._decode_mapping(attributes))
                return self._memo[key]
            case [*contents, key]:
                self._memo[key] = self._decode_value(contents)
                return self._memo[key]
        return encoded

    def _decode_value(self, contents: list[Any]) -> Any:
        match contents:
            case ["tensor", key, is_on_cpu]:
                return self._tensors[key].to(self._get_device(is_on_cpu), copy=True)
            case ["array", key, is_scalar]:
                array = self._tensors[key].numpy().copy()
                return array[()] if is_scalar else array
            case ["string_array", strings, dtype]:
                return np.array(strings, dtype=dtype)
            case ["device", is_cpu]:
                return self._get_device(is_cpu)
            case [tag, items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._decode_items(items))
            case ["deque", items, maxlen]:
                return deque(self._decode_items(items), maxlen)
            case [tag, pairs] if tag in _MAPPINGS:
                return _MAPPINGS[tag](self._decode_mapping(pairs))
            case ["defaultdict", pairs, factory]:
                mapping = self._decode_mapping(pairs)
                return defaultdict(self.decode(factory), mapping)
            case ["named tuple", cls, items]:
                return tuple.__new__(self.decode(cls), self._decode_items(items))
            case ["dataset", samples]:
                return AvalancheDataset([self._decode_items(samples)], collate_fn=self._collate_fn)
            case ["defined", module, name]:
                return _resolve_name(module, name)
        raise KeyError(contents[0])

    def _decode_items(self, items: list[Any]) -> list[Any]:
        return [self.decode(item) for item in items]

    def _decode_mapping(self, pairs: list[Any]) -> dict[Any, Any]:
        return {self.decode(key): self.decode(item) for key, item in pairs}

    def _get_device(self, is_cpu: bool) -> torch.device:
        return torch.device("cpu") if is_cpu else self._device


def _is_trainable_leaf(tensor: Tensor) -> bool:
    """An optimizer may reference such a tensor, so a deserialized copy could not replace it."""
    return tensor.requires_grad and tensor.is_leaf


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _get_samples(dataset: AvalancheDataset) -> list[Any]:
    """Rejects a dataset of anything but samples, which would need its custom `collate_fn`."""
    samples = [dataset[index] for index in range(len(dataset))]
    if not all(_is_named_tuple(type(sample)) for sample in samples):
        raise SerializationError(type(dataset).__name__)
    return samples


def _resolve_name(module: str, name: str) -> Any:
    """Looks up the dotted `name` in `module`, which must already be imported. Raises KeyError otherwise."""
    value: Any = sys.modules[module]
    for part in name.split("."):
        value = vars(value)[part]
    return value


def _get_qualified_name(value: Any) -> str:
    """Returns the name under which `_resolve_name` finds a class or function. A lambda has none."""
    for name in (value.__qualname__, value.__name__):
        with suppress(KeyError):
            if _resolve_name(value.__module__, name) is value:
                return name
    raise SerializationError(type(value).__name__)


def _is_plain_object(value: Any) -> bool:
    """Returns whether `vars(value)` is the object's entire state."""
    cls: Any = type(value)
    if isinstance(value, nn.Module):
        return False  # Other objects reference its parameters and hooks by identity.
    has_default_constructor = cls.__new__ is object.__new__ and cls.__reduce__ is object.__reduce__
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return has_default_constructor and hasattr(value, "__dict__") and not has_slots
