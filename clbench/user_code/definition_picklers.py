"""The picklers that serialize and fingerprint the definitions of `__main__`."""

import dataclasses
import dis
import functools
import io
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAliasType

import cloudpickle

#: Attributes that depend on where or when a definition was executed, or that Python fills in lazily.
_UNSTABLE_ATTRIBUTES = {
    *("__annotate_func__", "__annotations__", "__annotations_cache__", "__dict__", "__doc__", "__file__"),
    *("__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl"),
}
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


def is_main_definition(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and value.__module__ == "__main__"


def make_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    """Restores a function under `functools.cache`. Stored pickles refer to this by name."""
    return functools.lru_cache(**parameters)(function)


class DefinitionPickler(cloudpickle.Pickler):
    """Pickles by value what cloudpickle would look up in `__main__`. The functions' globals are a persistent id."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._main_globals: dict[str, Any] = self.globals_ref.setdefault(id(vars(sys.modules["__main__"])), {})

    def persistent_id(self, value: Any) -> Any:
        return "globals" if value is self._main_globals else None

    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # it is compared by identity
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, TypeAliasType) and value.__module__ == "__main__":
            return operator.getitem, ([value.__value__], 0)
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
            return make_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class FingerprintPickler(DefinitionPickler):
    """Writes bytes that are equal for equal definitions, whatever their process, cell or line. They cannot be loaded.

    It collects the `definitions` and the `used_globals` of `__main__`, and the `modules` that the object refers to.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.modules: set[str] = set()
        self.used_globals: dict[str, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # a new object, since the memo would record whether two equal strings are identical
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            return [_list_operations(value), value.co_exceptiontable, value.co_varnames]
        if type(value) is dict and "__firstlineno__" in value:  # the namespace of a class body, in a closure
            return sorted(_drop_unstable(value))  # its values are the attributes of the class, and refer back to it
        if isinstance(value, dataclasses.Field):
            return [value.name, value.type, value.default, value.default_factory]
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):  # its own pickle holds a memory address
            content = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            return [type(value), str(value.dtype), list(value.shape), value.requires_grad, content]
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif is_main_definition(value):
            self.definitions.append(value)
            # The state is written after the object is memoized, which ends the recursion through `__class__` cells.
            return list, (), None, iter([value.__qualname__, *self._get_state(value)])
        elif isinstance(value, type | FunctionType) and value.__module__ in sys.modules:
            self.modules.add(value.__module__)
        return super().reducer_override(value)

    def _get_state(self, definition: Any) -> list[Any]:
        if isinstance(definition, type):
            return [definition.__bases__, _drop_unstable(vars(definition))]
        instructions = list(_walk_instructions(definition.__code__))
        self.modules |= _get_imported_names(instructions)
        names = {instruction.argval for instruction in instructions if instruction.opname in _GLOBAL_LOADS}
        used_globals = {name: definition.__globals__[name] for name in sorted(names & definition.__globals__.keys())}
        if definition.__globals__ is vars(sys.modules["__main__"]):
            self.used_globals |= used_globals
        defaults = [definition.__defaults__, definition.__kwdefaults__]
        return [definition.__code__, defaults, definition.__closure__, vars(definition), _drop_unstable(used_globals)]


def _drop_unstable(attributes: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in _UNSTABLE_ATTRIBUTES}


def _list_operations(code: CodeType) -> list[tuple[str, Any]]:
    """Returns each instruction with its argument, except for the line number that a class body stores."""
    operations = [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)]
    pairs = pairwise([*operations, None])
    return [operation for operation, following in pairs if operation and following != ("STORE_NAME", "__firstlineno__")]


def _walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of `code` and of its nested functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_instructions(constant)


def _get_imported_names(instructions: Iterable[dis.Instruction]) -> set[str]:
    """Returns the modules that import statements name. What follows `from module import` may be a module too."""
    names = set()
    module = ""
    for instruction in instructions:
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
            names.add(module)
        elif instruction.opname == "IMPORT_FROM":
            names.add(f"{module}.{instruction.argval}")
    return names
