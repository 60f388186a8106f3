"""Detects state that user code keeps outside a plugin's attributes, which checkpoints do not contain."""

import io
import itertools
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.user_code.importer import FILE_MODULE_PREFIX, SourceImporter
from clbench.utils.checksums import compute_tensor_checksum


class ModuleState:
    """Compares the globals and class attributes of an importer's modules with their initial values."""

    def __init__(self, importer: SourceImporter) -> None:
        self._importer = importer
        modules = self._get_imported_modules()
        self._initial_summaries = {name: self._summarize_module(module) for name, module in modules.items()}
        importer.after_import = self._record_initial_state

    def find_changed_global(self) -> str | None:
        """Returns the name of a global or a class whose value has changed, such as `helpers.STEPS`, or None."""
        for name, module in self._get_imported_modules().items():
            current = self._summarize_module(module)
            initial = self._initial_summaries.setdefault(name, current)
            for key, summary in current.items():
                if key not in initial or summary != initial[key]:
                    return key if name.startswith(FILE_MODULE_PREFIX) else f"{name}.{key}"
        return None

    def _get_imported_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules[name] for name in self._importer.files if name in sys.modules}

    def _record_initial_state(self, module: ModuleType) -> None:
        self._initial_summaries[module.__name__] = self._summarize_module(module)

    def _summarize_module(self, module: ModuleType) -> dict[str, Any]:
        return _Summarizer(set(self._importer.files)).summarize_attributes(module)


class _Summarizer:
    """Converts values to comparable summaries that reveal in-place modifications."""

    def __init__(self, user_modules: set[str]) -> None:
        self._user_modules = user_modules
        self._seen: set[int] = set()

    def summarize_attributes(self, owner: Any) -> dict[str, Any]:
        summaries = {}
        for name, value in list(vars(owner).items()):
            if not name.startswith(("__", "_abc_")) and not isinstance(value, ModuleType):
                summaries[name] = self.summarize(value)
        return summaries

    def summarize(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str | np.generic | itertools.count):
            return repr(value)
        if id(value) in self._seen:
            return "seen"
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            has_plain_values = value.layout == torch.strided and not value.is_meta
            return id(value), value._version, has_plain_values and compute_tensor_checksum(value).item()
        if isinstance(value, np.ndarray):
            return hash(value.tobytes())
        if isinstance(value, Mapping):
            return [(self.summarize(key), self.summarize(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | set | deque):
            return [self.summarize(item) for item in value]
        if isinstance(value, nn.Module):
            return [self.summarize(tensor) for tensor in (*value.parameters(), *value.buffers())]
        if isinstance(value, SimpleNamespace | Namespace):
            return self.summarize_attributes(value)
        if getattr(value, "__module__", None) in self._user_modules and hasattr(value, "__dict__"):
            defaults = value.__defaults__ if isinstance(value, FunctionType) else None
            return self.summarize_attributes(value), self.summarize(defaults)
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return object()  # Its position cannot be read, so it always counts as changed.
        return _get_generator_state(value)


def _get_generator_state(value: Any) -> Any:
    """Returns the state of a random generator, and the identity of any other object."""
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    return id(value)
