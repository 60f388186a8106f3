"""Resolves `--benchmark` and `--backbone` to an installed plugin, user code, a file, a directory or a Hub model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from clbench.errors import UserError, make_unknown_name_error
from clbench.user_code.importer import SourceImporter
from clbench.user_code.references import Code, get_importer, make_reference_absolute, read_definition, split_reference
from clbench.utils import registry
from clbench.utils.paths import is_dir, is_file
from clbench.utils.serialization import to_builtin_types
from clbench.utils.table_formats import TABLE_SUFFIXES

SourceKind = Literal["benchmark", "backbone"]


@dataclass(frozen=True)
class Declarations:
    """The optional module constants beside a benchmark's or a backbone's `load`, each named in upper case.

    Built-in modules declare read-only mappings, so that user code that imports them cannot modify built-in runs.
    """

    #: Default settings for every method. A benchmark's override the protocol's, and a backbone's don't.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Default settings for a learner that trains all weights.
    full_fine_tuning: Mapping[str, Any] = field(default_factory=dict)
    #: A benchmark's tasks, if they are known without its data.
    tasks: Sequence[str] = ()
    #: A benchmark's named task orders, if they are known without its data.
    orders: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: The VL-CheckList files of each of a benchmark's tasks, which `data fetch` downloads.
    files: Mapping[str, list[str]] = field(default_factory=dict)
    #: The torchvision datasets of a benchmark, which `data fetch` downloads.
    data_sets: Sequence[str] = ()
    #: The name of the checkpoint that BLIP's authors released for a backbone.
    release: str | None = None


@dataclass(frozen=True)
class Source:
    """A benchmark or a backbone that is resolved but not yet loaded."""

    kind: SourceKind
    #: The name shown in results, without parent directories.
    name: str
    #: Resolves to this source from any working directory.
    reference: str
    #: Takes the data directory for a benchmark, and the settings for a backbone.
    load: Callable[[Any], Any] = field(compare=False)
    declarations: Declarations = field(compare=False, repr=False)
    #: The code of a user-defined `load`. Built-in ones are identified by the clbench version.
    code: Code | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.code is None:
            return find_source, (self.kind, self.reference)
        return Source, (self.kind, self.name, self.reference, self.load, self.declarations, self.code)


def find_source(kind: SourceKind, text: str) -> Source:
    """Resolves the name, reference or path `text`. User code is executed only in a child process."""
    installed = registry.find_installed_plugins(kind)
    if not text:  # as a path, it would be the working directory
        raise make_unknown_name_error(kind, text, installed)
    path = Path(text)
    if text in installed:
        return _make_installed_source(kind, text, installed[text])
    if is_code_reference(kind, text):
        return _make_reference_source(kind, _add_default_function(text))
    if kind == "benchmark" and is_dir(path):
        return _make_location_source(kind, path.resolve().name, path.resolve(), "clbench.data.sources.user_directory")
    if kind == "benchmark" and (path.suffix.lower() in TABLE_SUFFIXES or is_file(path)):
        return _make_location_source(kind, path.stem, path.absolute(), "clbench.data.sources.user_file")
    if kind == "backbone" and is_file(path):
        # Symlinks are not resolved: in the Hub cache, the target has neither the suffix nor the config beside it.
        return _make_location_source(kind, path.name, str(path.absolute()), "clbench.models.pretrained.loader")
    if kind == "backbone" and is_dir(path):
        return _make_location_source(kind, path.resolve().name, str(path.resolve()), "clbench.models.pretrained.loader")
    if kind == "backbone" and "/" in text:
        return _make_location_source(kind, text, text, "clbench.models.pretrained.loader")
    raise make_unknown_name_error(kind, text, installed)


def is_code_reference(kind: SourceKind, text: str) -> bool:
    """Returns whether `find_source` would execute code that is not an installed plugin. It executes none itself."""
    is_installed = text in registry.find_installed_plugins(kind)
    return not is_installed and split_reference(_add_default_function(text)) is not None


def call_user_function(code: Code, argument: Any, importer: SourceImporter | None = None) -> Any:
    """Imports the user's function into this process, and calls it with a fixed seed to make it deterministic."""
    from clbench.utils.seeding import reseed  # it imports torch, which `data fetch` does not need

    importer = importer or get_importer([code])
    function = code.load(importer)
    reseed("source", 0)
    with importer.activate():
        return function(argument)


def _add_default_function(text: str) -> str:
    return f"{text}:load" if text.endswith(".py") else text


def _make_installed_source(kind: SourceKind, name: str, entry: registry.InstalledPlugin) -> Source:
    def find_load(module: ModuleType) -> str:
        if not hasattr(module, "load"):
            raise UserError(f"{entry.path} does not define load. See docs/extending.md.")
        return "load"

    code, declared = read_definition(entry.module, find_load, _read_declarations)
    if code.is_builtin:
        return Source(kind, name, name, import_module(entry.module).load, declared)
    return Source(kind, name, name, partial(call_user_function, code), declared, code)


def _make_reference_source(kind: SourceKind, reference: str) -> Source:
    def describe(function: Any) -> Declarations:
        if not callable(function):
            raise UserError(f"{reference} is not a function. See docs/extending.md.")
        return _read_declarations(function)

    location, _, function_name = reference.rpartition(":")
    code, declared = read_definition(location, function_name, describe)
    name = function_name
    if function_name == "load":
        name = Path(location).stem if location.endswith(".py") else location
    load = partial(call_user_function, code)
    return Source(kind, registry.get_name_from_module(name), make_reference_absolute(reference), load, declared, code)


def _make_location_source(kind: SourceKind, name: str, location: str | Path, module_name: str) -> Source:
    """Returns the source that the built-in module `module_name` loads from a file, a directory or the Hub."""
    load = import_module(module_name).load
    return Source(kind, name, str(location), partial(load, location), _read_declarations(load))


def _read_declarations(load: Callable[..., Any]) -> Declarations:
    module_globals = getattr(inspect.unwrap(load), "__globals__", {})
    keys = [declaration.name for declaration in fields(Declarations)]
    values = {key: module_globals[key.upper()] for key in keys if key.upper() in module_globals}
    return Declarations(**to_builtin_types(values))
