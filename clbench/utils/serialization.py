"""Excludes instances of the user's classes from inter-process messages, since unpickling one imports its module."""

import io
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clbench.errors import UserError


def to_builtin_types(value: Any) -> Any:
    """Returns `value` with built-in types in place of any others: an enum becomes its value, and a dataclass a dict."""
    if isinstance(value, Mapping):
        return {to_builtin_types(key): to_builtin_types(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_builtin_types, value))
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Path):
        return value
    from pydantic_core import to_jsonable_python  # `import clbench` does not need it

    return to_jsonable_python(value, fallback=str)


def unpickle_without_imports(pickled: bytes) -> Any:
    """Unpickles `pickled`. Raises UserError if that would import a package from outside the standard library."""
    return _RestrictedUnpickler(io.BytesIO(pickled)).load()


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package == "__main__" or not (package in sys.modules or package in sys.stdlib_module_names):
            raise UserError(
                f"{module}.{name} cannot be passed between clbench's processes. Pass settings and options as numbers, "
                "strings, paths, enums, or lists and dicts of those."
            )
        return super().find_class(module, name)
