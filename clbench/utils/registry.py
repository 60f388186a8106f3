"""Finds installed methods, backbones and benchmarks without importing them.

An entry point in the group `clbench.plugins` is named after a plugin kind and points to a package. Each file in that
package is one plugin: `ema_lora.py` is `ema-lora`, and the first line of its docstring is its description. An entry
point with any other name points to one method's class.
"""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from clbench.errors import UserError

PluginKind = Literal["method", "backbone", "benchmark"]
PLUGIN_KINDS: tuple[PluginKind, ...] = ("method", "backbone", "benchmark")
_parse_source = cache(ast.parse)


@dataclass(frozen=True)
class InstalledPlugin:
    module: str
    path: Path
    #: The class name, if the entry point specifies one.
    attribute: str | None = None

    @property
    def description(self) -> str:
        """The first line of the module's docstring."""
        docstring = ast.get_docstring(self._tree) or ""
        return docstring.partition("\n")[0]

    @property
    def combined_methods(self) -> list[str]:
        """The methods of a named combination, whose module declares `COMBINES = "first+second"`."""
        for statement in self._tree.body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "COMBINES":
                return ast.literal_eval(statement.value).split("+")
        return []

    @cached_property
    def _tree(self) -> ast.Module:
        try:
            return _parse_source(self.path.read_bytes())
        except SyntaxError as error:
            raise UserError(f"{self.path}, line {error.lineno}: {error.msg}. Fix or move the file.") from None


def find_installed_plugins(kind: PluginKind) -> dict[str, InstalledPlugin]:
    """Returns the installed plugins of one kind, by name, in alphabetical order."""
    plugins: dict[str, InstalledPlugin] = {}
    for entry_point in _get_entry_points(tuple(sys.path)):
        for name, plugin in _iterate_plugins(entry_point, kind):
            existing = plugins.setdefault(name, plugin)
            if existing != plugin:
                raise UserError(f"Two {kind}s are named '{name}': {existing.path} and {plugin.path}. Rename one.")
    return dict(sorted(plugins.items()))


@cache
def find_installed_name(module: str, attribute: str) -> str | None:
    """Returns the method name under which the class `attribute` of `module` is installed, or None."""
    for name, plugin in find_installed_plugins("method").items():
        if plugin.module == module and plugin.attribute in (None, attribute):
            return name
    return None


def get_name_from_module(module: str) -> str:
    """Returns the plugin name of `module`: `ema-lora` for `clbench_methods.ema_lora`."""
    return module.rpartition(".")[2].replace("_", "-")


@cache
def _get_entry_points(search_path: tuple[str, ...]) -> EntryPoints:
    """`search_path` is only the cache key, so that the entry points are read again when `sys.path` changes."""
    return entry_points(group="clbench.plugins")


def _iterate_plugins(entry_point: EntryPoint, kind: PluginKind) -> Iterator[tuple[str, InstalledPlugin]]:
    if entry_point.attr and kind == "method":
        module = find_spec(entry_point.module)
        if module is not None and module.origin is not None:
            yield entry_point.name, InstalledPlugin(entry_point.module, Path(module.origin), entry_point.attr)
    elif entry_point.name == f"{kind}s":
        package = find_spec(entry_point.module)
        directories = package.submodule_search_locations if package else None
        for directory in directories or []:
            for path in Path(directory).glob("[!_.]*.py"):
                yield get_name_from_module(path.stem), InstalledPlugin(f"{entry_point.module}.{path.stem}", path)
