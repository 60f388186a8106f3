"""Resolves a name such as `lora+antidote` to a method, which is one learner and any number of other plugins."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from avalanche.core import SupervisedPlugin

from clbench.errors import UserError, make_unknown_name_error
from clbench.models.backbone import Backbone
from clbench.planning.plugin_info import PluginInfo, describe_plugin, is_plugin_class
from clbench.planning.plugin_options import get_option_keys, make_plugin, resolve_option_values
from clbench.training.plugin_validation import compatibility
from clbench.training.plugins import Learner, Plugin, get_plugin_name
from clbench.user_code.importer import SourceImporter
from clbench.user_code.references import (
    Code,
    get_importer,
    install_code,
    make_reference_absolute,
    read_definition,
    split_reference,
)
from clbench.utils import registry
from clbench.utils.digests import compute_json_digest
from clbench.utils.processes import call_in_child
from clbench.utils.serialization import to_builtin_types


@dataclass(frozen=True)
class MethodPart:
    #: Its installed name, or a reference with an absolute path.
    reference: str
    code: Code
    info: PluginInfo = field(compare=False)


@dataclass(frozen=True)
class Method:
    """The plugins of a method, as plain data.

    The class properties, `build_plugins` and `find_compatibility_error` import user code into the current process.
    Planning calls them only in a child process, and otherwise reads `infos`.
    """

    #: The canonical name: a named combination if one applies, and then the other parts in alphabetical order.
    name: str
    #: The learner comes first, and the others follow in the order of their names.
    parts: tuple[MethodPart, ...]
    #: The results of `resolve_options`, by the repr of the option values.
    _options_cache: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.name, self.parts, self._options_cache)

    @property
    def reference(self) -> str:
        """A name that resolves to this method from any working directory."""
        return "+".join(sorted(part.reference for part in self.parts))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its code as it was read, so that editing a method changes the run id."""
        return compute_json_digest([part.code.fingerprint for part in self.parts])

    @property
    def infos(self) -> list[PluginInfo]:
        return [part.info for part in self.parts]

    @property
    def learner_info(self) -> PluginInfo:
        return self.parts[0].info

    @property
    def uses_wild(self) -> bool:
        return any(info.uses_wild for info in self.infos)

    @property
    def stores_data(self) -> bool:
        return any(info.stores_data for info in self.infos)

    def resolve_options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns every option of every part by its key. Raises UserError if a type or a constructor rejects one."""
        keys = [key for info in self.infos for key in info.option_keys.values()]
        cache_key = repr([(key, values[key]) for key in keys if key in values])
        if cache_key not in self._options_cache:
            validate = partial(self._validate_options, values)
            has_user_code = any(part.code.files for part in self.parts)
            self._options_cache[cache_key] = call_in_child(validate) if has_user_code else validate()
        return dict(self._options_cache[cache_key])

    def get_option_defaults(self) -> dict[str, Any]:
        return {key: value for info in self.infos for key, value in info.option_defaults.items()}

    def get_path_candidates(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options that could be input paths: all except the outputs and the Literal choices."""
        excluded = self.get_output_keys().union(*(info.choice_keys for info in self.infos))
        return {key: value for key, value in self.resolve_options(values).items() if key not in excluded}

    def get_output_keys(self) -> set[str]:
        """Returns the keys of the output path options, which a plugin lists in `outputs`."""
        return {key for info in self.infos for key in info.output_keys}

    def get_protocol_options(self, protocol: str) -> dict[str, Any]:
        """Returns the values that the parts and their base classes declare for a protocol, by their keys."""
        return {key: value for info in self.infos for key, value in info.protocol_options.get(protocol, {}).items()}

    @cached_property
    def classes(self) -> tuple[type[SupervisedPlugin], ...]:
        return tuple(load_plugin(part.code, self._importer) for part in self.parts)

    @property
    def learner_class(self) -> type[Learner]:
        return self.classes[0]

    def build_plugins(self, values: Mapping[str, Any]) -> tuple[Learner, list[SupervisedPlugin]]:
        """Instantiates the learner and the other plugins with their options from `values`."""
        with self._importer.activate():
            learner, *others = [make_plugin(plugin_class, values) for plugin_class in self.classes]
        return learner, others

    def find_compatibility_error(
        self,
        values: Mapping[str, Any],
        backbone: Backbone,
        has_boundaries: bool = True,
        objective: str = "matching",
        steps: Sequence[int] = (),
    ) -> str | None:
        """Returns why the method is incompatible with this run, or None. `steps` has each stage's update count."""
        learner, others = self.build_plugins(values)
        for plugin in (learner, *others):
            # A plain Avalanche plugin gets the default implementations of `Plugin`.
            plugin_class: Any = type(plugin) if isinstance(plugin, Plugin) else Plugin
            objectives = getattr(plugin, "objectives", None)
            reason: str | None
            if objectives is not None and objective not in objectives:
                reason = f"it works only for {' and '.join(objectives)}, and this benchmark's objective is {objective}"
                if getattr(plugin, "objectives_reason", ""):
                    reason += f" ({plugin.objectives_reason})"
            elif not has_boundaries and plugin_class.needs_boundaries(plugin, learner):
                reason = "it needs task boundaries, which the setting blend removes"
            else:
                reason = plugin_class.refusal(plugin, learner, backbone)
                reason = reason or compatibility.find_plugin_error(plugin, learner, steps)
            if reason:
                return f"Method '{self.name}' can't use '{get_plugin_name(type(plugin))}': {reason}."
        return None

    @cached_property
    def _importer(self) -> SourceImporter:
        return get_importer(part.code for part in self.parts)

    def _validate_options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        install_code(part.code for part in self.parts)
        self.build_plugins(values)
        return {
            key: to_builtin_types(value)
            for plugin in self.classes
            for key, value in resolve_option_values(plugin, values).items()
        }


def parse_method(text: str) -> Method:
    """Parses a method name, such as `zaf` or `lora+my_file.py:MyPlugin`."""
    installed_plugins = registry.find_installed_plugins("method")
    parts = [read_part(reference) for reference in _expand_combinations(split_parts(text), installed_plugins)]
    names = [part.info.name for part in parts]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Method '{text}' has '{name}' twice (it is {'+'.join(names)}). Pass each part once.")

    learners = sorted(part.info.name for part in parts if part.info.is_learner)
    if not learners:
        raise UserError(f"Method '{text}' has no learner, which defines what is trained. Add one, as in 'lora+{text}'.")
    if len(learners) > 1:
        raise UserError(f"Method '{text}' has the learners {' and '.join(learners)}. Only one can train the model.")

    learner = learners[0]
    others = sorted(name for name in names if name != learner)
    parts_by_name = dict(zip(names, parts, strict=True))
    ordered_parts = tuple(parts_by_name[name] for name in [learner, *others])
    return Method(_get_canonical_name(learner, others, installed_plugins), ordered_parts)


def load_plugin(code: Code, importer: SourceImporter) -> Any:
    with importer.activate():
        plugin = code.load(importer)
        get_option_keys(plugin)  # caches the options now, since string annotations are resolved through sys.modules
    return plugin


def split_parts(text: str) -> list[str]:
    """Splits a method's name at each `+` that is not within an absolute path."""
    return re.findall(r"(?:^|\+)(/[^:]*\.py:\w+(?=\+|$)|[^+]*)", text)


def import_plugin_class(reference: str) -> type[SupervisedPlugin]:
    """Imports the class of one method part into the current process."""
    code = read_part(reference).code
    return load_plugin(code, get_importer([code]))


def read_part(reference: str) -> MethodPart:
    """Resolves an installed name or a `location:Class` reference. User code is imported only in a child process."""
    installed_plugins = registry.find_installed_plugins("method")
    location_and_name = split_reference(reference)
    if reference in installed_plugins:
        installed = installed_plugins[reference]
        attribute = installed.attribute or partial(_find_plugin_name, installed)
        describe = partial(describe_plugin, location=str(installed.path))
        code, info = read_definition(installed.module, attribute, describe)
    elif location_and_name:
        code, info = read_definition(*location_and_name, partial(describe_plugin, location=reference))
    else:
        raise make_unknown_name_error("method", reference, installed_plugins)
    return MethodPart(make_reference_absolute(reference), code, info)


def _find_plugin_name(installed: registry.InstalledPlugin, module: ModuleType) -> str:
    """Returns the name of the one plugin class that `module` defines."""
    plugins = {value for value in filter(is_plugin_class, vars(module).values()) if value.__module__ == module.__name__}
    if len(plugins) != 1:
        raise UserError(f"{installed.path} defines {len(plugins)} plugin classes. Expected exactly one.")
    return plugins.pop().__name__


def _expand_combinations(names: list[str], installed_plugins: Mapping[str, registry.InstalledPlugin]) -> list[str]:
    parts = []
    for name in map(str.strip, names):
        if name.endswith(".py"):
            raise UserError(f"Name the class in {name}, for example {name}:MyPlugin.")
        if name in installed_plugins and installed_plugins[name].combined_methods:
            parts += _expand_combinations(installed_plugins[name].combined_methods, installed_plugins)
        else:
            parts.append(name)
    return parts


def _get_canonical_name(learner: str, others: list[str], plugins: Mapping[str, registry.InstalledPlugin]) -> str:
    """Returns the named combination that covers the learner and the most other parts, followed by the rest."""
    short_name, covered = learner, {learner}
    for name, installed in plugins.items():
        if not installed.combined_methods:
            continue
        combined_parts = set(_expand_combinations([name], plugins))
        is_applicable = learner in combined_parts and combined_parts.issubset([learner, *others])
        if is_applicable and len(combined_parts) > len(covered):
            short_name, covered = name, combined_parts
    return "+".join([short_name, *(name for name in others if name not in covered)])
