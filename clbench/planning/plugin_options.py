"""Instantiates plugins from settings. The options are the constructor's parameters, under keys such as `lora.rank`."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import EnumType
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAliasType, get_args, get_origin, get_type_hints

from clbench.errors import UserError
from clbench.settings import validate_option
from clbench.training.plugins import get_plugin_name
from clbench.utils.signatures import get_signature

_SIMPLE_TYPES = (bool, int, float, str)
_NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class _Option:
    #: The name of the constructor parameter.
    name: str
    default: Any
    #: The type that values are validated against, or None if it is unknown.
    annotation: Any

    def parse(self, key: str, value: Any) -> Any:
        """Converts `value`, which may be a command-line string, to the constructor's type."""
        if self.annotation is not None:
            return validate_option(key, value, self.annotation)
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value)
        except ValueError:
            return None if value.lower() == "none" else value


def make_plugin(plugin: type, values: Mapping[str, Any]) -> Any:
    """Instantiates the class `plugin` with those of `values` that are its options."""
    options = _inspect_options(plugin)
    arguments = {options[key].name: value for key, value in _parse_overrides(plugin, values).items()}
    try:
        return plugin(**arguments)
    except (AssertionError, AttributeError, ImportError, OSError, TypeError, ValueError) as error:
        raise UserError(f"Invalid options for {get_plugin_name(plugin)}: {type(error).__name__}: {error}") from None


def resolve_option_values(plugin: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the validated value of each of the plugin's options, by key."""
    resolved = get_option_defaults(plugin)
    for key, value in _parse_overrides(plugin, values).items():
        # An equal default is retained, so that a default of 1 and an override of 1.0 give the same run id.
        if key not in resolved or value != resolved[key]:
            resolved[key] = value
    return resolved


def get_option_defaults(plugin: type) -> dict[str, Any]:
    """Returns the default of each option that has one, by key."""
    defaults = {key: option.default for key, option in _inspect_options(plugin).items()}
    return {key: _serialize_default(default) for key, default in defaults.items() if default is not _NO_DEFAULT}


def get_option_keys(plugin: type) -> dict[str, str]:
    """Returns the key of each option, by parameter name."""
    return {option.name: key for key, option in _inspect_options(plugin).items()}


def is_choice(plugin: type, key: str) -> bool:
    """Returns whether the option accepts only Literal strings, so that its value is never a path."""
    return _has_only_literal_strings(_resolve_alias(_inspect_options(plugin)[key].annotation))


def _has_only_literal_strings(annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return True
    parts = get_args(annotation)
    return str not in parts and Path not in parts and any(map(_has_only_literal_strings, parts))


def _parse_overrides(plugin: type, values: Mapping[str, Any]) -> dict[str, Any]:
    overrides = {}
    for key, option in _inspect_options(plugin).items():
        if key not in values:
            if option.default is _NO_DEFAULT:
                raise UserError(f"The option {key} has no default. Pass it with --set {key}=VALUE.")
            continue
        # A stored run records an object default by its type name, which here means the default itself.
        is_serialized_default = not _is_plain(option.default) and values[key] == _serialize_default(option.default)
        if not is_serialized_default:
            overrides[key] = option.parse(key, values[key])
    return overrides


def _serialize_default(default: Any) -> Any:
    """Returns plain data unchanged, and the type name of any other object, whose repr may differ between processes."""
    return default if _is_plain(default) else type(default).__name__


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or value is _NO_DEFAULT or isinstance(value, (*_SIMPLE_TYPES, Path))


@cache
def _inspect_options(plugin: type) -> dict[str, _Option]:
    # An inherited field keeps the key of the class that defined it, so `lora.rank` applies to every LoRA subclass.
    owners: dict[str, type] = {}
    for base in filter(is_dataclass, plugin.__mro__):
        owners |= {field.name: base for field in fields(base)}
    hints, factories = {}, {}
    if is_dataclass(plugin):
        hints = _resolve_type_hints(plugin)
        factories = {field.name: field.default_factory for field in fields(plugin)}

    options = {}
    for name, parameter in get_signature(plugin).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        factory: Any = factories.get(name, MISSING)
        default = parameter.default if factory is MISSING else factory()
        annotation = hints[name] if name in hints else _infer_type(parameter)
        options[f"{get_plugin_name(owners.get(name, plugin))}.{name}"] = _Option(name, default, annotation)
    return options


def _resolve_type_hints(plugin: type) -> dict[str, Any]:
    try:
        return get_type_hints(plugin, include_extras=True)
    except NameError as error:
        raise UserError(f"An annotation of {plugin.__name__} cannot be resolved: {error}. Import that name.") from None


def _resolve_alias(annotation: Any) -> Any:
    """Returns the value of an alias from a `type` statement, and any other annotation unchanged."""
    if isinstance(annotation, TypeAliasType):
        with suppress(NameError):  # it may use a name that is imported under TYPE_CHECKING
            return annotation.__value__
    return annotation


def _infer_type(parameter: inspect.Parameter) -> Any:
    """Infers the type of a non-dataclass parameter from its annotation, or else from its default."""
    annotation = _resolve_alias(parameter.annotation)
    if annotation in (*_SIMPLE_TYPES, Path):
        return annotation
    for candidate in (annotation, type(parameter.default)):
        if isinstance(candidate, EnumType):  # an enum member is sent to the run's process as its value
            return candidate
    if isinstance(parameter.default, Path):
        return Path
    default_type = type(parameter.default)
    if default_type is int:
        return int | float  # a default of 1 often means 1.0
    return default_type if default_type in _SIMPLE_TYPES else None
