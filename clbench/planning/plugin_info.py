"""A plugin class's metadata as plain data, so that the planning process never imports the class."""

import inspect
from dataclasses import dataclass
from typing import Any

from avalanche.core import BaseSGDPlugin

from clbench.errors import UserError
from clbench.planning.plugin_options import get_option_defaults, get_option_keys, is_choice
from clbench.settings import flatten
from clbench.training.plugin_validation import compatibility
from clbench.training.plugins import Learner, Regulariser, get_plugin_name
from clbench.utils.serialization import to_builtin_types


@dataclass(frozen=True)
class PluginInfo:
    """Most fields are copies of the class attributes that `training/plugins.py` documents."""

    name: str
    is_learner: bool
    is_sequential: bool
    takes_steps: bool
    trains_everything: bool
    stores_data: bool
    uses_wild: bool
    needs_earlier: str
    default_settings: dict[str, Any]
    #: The dotted key of each option, by the name of its field or argument.
    option_keys: dict[str, str]
    #: The other mappings and sets use dotted keys.
    option_defaults: dict[str, Any]
    #: The options with a Literal annotation, whose values are never paths.
    choice_keys: frozenset[str]
    output_keys: frozenset[str]
    #: By protocol, including the values that its base classes declare.
    protocol_options: dict[str, dict[str, Any]]
    #: By option name, as the class declares it.
    search_space: dict[str, list[Any]]


def is_plugin_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, BaseSGDPlugin)


def describe_plugin(plugin: Any, location: str) -> PluginInfo:
    """Returns the description of the class `plugin`. Raises UserError, naming `location`, if it is not a plugin."""
    if inspect.isclass(plugin):
        compatibility.validate_plugin_class(plugin)
    if not is_plugin_class(plugin):
        raise UserError(f"{location} is not a subclass of Learner, Regulariser or Avalanche's SupervisedPlugin.")
    if plugin.__abstractmethods__:
        missing = " and ".join(sorted(plugin.__abstractmethods__))
        raise UserError(f"{location}: {plugin.__name__} must define {missing}.")

    keys = get_option_keys(plugin)
    learner = plugin if issubclass(plugin, Learner) else Learner
    regularizer = plugin if issubclass(plugin, Regulariser) else Regulariser
    search_space = {name: list(values) for name, values in getattr(plugin, "search_space", {}).items()}
    return PluginInfo(
        name=get_plugin_name(plugin),
        is_learner=learner is plugin,
        is_sequential=bool(learner.is_sequential),
        takes_steps=bool(learner.takes_steps),
        trains_everything=bool(learner.trains_everything),
        stores_data=bool(compatibility.stores_data(plugin)),
        uses_wild=bool(regularizer.uses_wild),
        needs_earlier=regularizer.needs_earlier,
        default_settings=to_builtin_types(flatten(learner.default_settings)),
        option_keys=keys,
        option_defaults=to_builtin_types(get_option_defaults(plugin)),
        choice_keys=frozenset(key for key in keys.values() if is_choice(plugin, key)),
        output_keys=frozenset(key for name, key in keys.items() if name in getattr(plugin, "outputs", ())),
        protocol_options=to_builtin_types(_get_protocol_options(plugin, keys)),
        search_space=to_builtin_types(search_space),
    )


def _get_protocol_options(plugin: type, keys: dict[str, str]) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {}
    for base in reversed(plugin.__mro__):
        for protocol, values in getattr(base, "protocol_options", {}).items():
            options.setdefault(protocol, {}).update({keys[name]: values[name] for name in values if name in keys})
    return options
