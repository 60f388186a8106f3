"""Imports the user's modules from the source text that a run's id covers, and not from the files on disk."""

import builtins
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from clbench.user_code.source_files import CodeFile, get_top_level_name

#: A file that is referenced by path becomes a module named with this prefix and a digest of its code.
FILE_MODULE_PREFIX = "clbench_outside_"


class SourceImporter(MetaPathFinder, Loader):
    """Imports from `files`, the source of each module by name. `directories` are appended to `sys.path`."""

    is_user_code_loader = True

    def __init__(self, files: Mapping[str, CodeFile], directories: Iterable[Path]) -> None:
        self.files = dict(files)
        self.directories = list(directories)
        #: Called with each module after it has been executed.
        self.after_import: Callable[[ModuleType], None] | None = None

    def install(self) -> None:
        """Makes this the importer of its modules for the rest of the process, which must be a short-lived child."""
        pop_modules(map(get_top_level_name, self.files))
        sys.meta_path.insert(0, self)
        sys.path += [str(directory) for directory in self.directories if str(directory) not in sys.path]

    def activate(self) -> AbstractContextManager[None]:
        """Returns a context in which its modules can be imported. An installed importer needs none."""
        return nullcontext()

    def import_module(self, name: str) -> ModuleType:
        """Imports a module. A file that is both named by its path and imported by another is executed only once."""
        if name.startswith(FILE_MODULE_PREFIX):
            text = self.files[name].text
            name = next((alias for alias, file in self.files.items() if file.text == text and alias != name), name)
        with self.activate():
            return import_module(name)

    def find_file(self, name: str, package_path: Sequence[str] | None) -> CodeFile | None:
        """Returns the source of the module `name`, or None to defer to Python's finders."""
        return self.files.get(name)

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        file = self.find_file(fullname, path)
        if file is None:
            return None
        package_path = [str(file.path.parent)] if file.is_package else None
        spec = spec_from_file_location(fullname, file.path, loader=self, submodule_search_locations=package_path)
        assert spec is not None
        spec.loader_state = file
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Executes the source with a fixed random state. It bypasses the bytecode cache, which may be stale."""
        from clbench.utils.seeding import fork_seeded_rngs  # it imports torch, which `data fetch` does not need

        assert module.__spec__ is not None
        file = module.__spec__.loader_state
        # `torch.jit.script` and tracebacks read the source, and the file may have been edited since.
        lines = decode_source(file.text).splitlines(keepends=True)
        linecache.cache[str(file.path)] = (len(file.text), None, lines, str(file.path))
        with fork_seeded_rngs("import", file.digest):
            exec(compile(file.text, file.path, "exec", dont_inherit=True, optimize=0), vars(module))
        if self.after_import is not None:
            self.after_import(module)

    def get_data(self, path: str) -> bytes:
        """Supports `pkgutil.get_data`."""
        return Path(path).read_bytes()

    def get_resource_reader(self, module: str) -> Any:
        """Supports `importlib.resources`."""
        return SourceFileLoader(module, str(self.files[module].path)).get_resource_reader(module)


def pop_modules(top_names: Iterable[str]) -> dict[str, ModuleType]:
    """Removes these top-level modules and their submodules from `sys.modules`, and returns them."""
    removed = set(top_names)
    names = [name for name in list(sys.modules) if get_top_level_name(name) in removed] if removed else []
    return {name: sys.modules.pop(name) for name in names}


class ScopedImporter(SourceImporter):
    """Its modules are in `sys.modules` only within `activate`, and during their own import statements.

    `load_run` and `streams` need it to return live objects. Their process may hold several versions of one module:
    the caller's own, and the snapshot of each loaded run.
    """

    def __init__(self, files: Mapping[str, CodeFile], directories: Iterable[Path]) -> None:
        super().__init__(files, directories)
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        if not self.files or sys.meta_path[0] is self:
            yield
            return
        top_names = set(map(get_top_level_name, self.files))
        outer_modules, outer_path = pop_modules(top_names), list(sys.path)
        self.install()
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            for file in self.files.values():
                linecache.cache.pop(str(file.path), None)
            self._modules = pop_modules(top_names)
            sys.modules.update(outer_modules)
            sys.meta_path.remove(self)
            sys.path[:] = outer_path

    def exec_module(self, module: ModuleType) -> None:
        # An import statement within a function, such as `forward`, may run long after `activate` has exited.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)

    def _import(self, *args: Any, **kwargs: Any) -> ModuleType:
        with self.activate():
            return builtins.__import__(*args, **kwargs)
