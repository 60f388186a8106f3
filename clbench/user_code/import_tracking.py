"""Importers that track every user module that is imported from disk."""

import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import packages_distributions
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from clbench.errors import UserError
from clbench.user_code.importer import SourceImporter, pop_modules
from clbench.user_code.source_files import (
    CodeFile,
    find_module_in,
    find_top_level_module,
    get_top_level_name,
    is_in_site_packages,
    is_library,
    list_module_prefixes,
)


class TrackingImporter(SourceImporter):
    """Also finds the modules on disk that are not installed libraries."""

    def __init__(self, files: Mapping[str, CodeFile], directories: Iterable[Path]) -> None:
        super().__init__(files, directories)
        self._original_path = set(sys.path)

    def find_file(self, name: str, package_path: Sequence[str] | None) -> CodeFile | None:
        if name in self.files:
            return self.files[name]
        if package_path is not None:
            return find_module_in(name, package_path) if get_top_level_name(name) in self.files else None
        return None if is_library(name) else find_top_level_module(name, self.get_search_directories())

    def get_search_directories(self) -> list[Path]:
        """Returns `directories`, with the entries that the user's code has added to `sys.path` before or after them."""
        prepended = takewhile(self._is_added_by_user, sys.path)
        added = filter(self._is_added_by_user, sys.path)
        directories = [*map(Path, prepended), *self.directories, *map(Path, added)]
        return list(dict.fromkeys(directory.absolute() for directory in directories))

    def _is_added_by_user(self, directory: str) -> bool:
        return directory not in self._original_path and not is_in_site_packages(directory)


class RecordingImporter(TrackingImporter):
    """Adds to `files` each user module that is imported."""

    def install(self) -> None:
        """Also evicts any inherited module that has the name of a module in `directories`."""
        names = [module.name for module in pkgutil.iter_modules(map(str, self.directories))]
        pop_modules(name for name in names if name in sys.modules and not is_library(name))
        super().install()

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        self.files[module.__spec__.name] = module.__spec__.loader_state
        super().exec_module(module)

    def record_static_imports(self) -> None:
        """Adds the modules that the import statements in `files` name, also in functions that have not been called."""
        pending = list(self.files)
        while pending:
            module = pending.pop()
            for name in self.files[module].iterate_imports(module):
                pending += self.record_module(name)

    def record_module(self, module: str) -> list[str]:
        """Adds `module` and its packages if they are the user's, without executing them. Returns the new names."""
        added = []
        package_path = None
        for name in list_module_prefixes(module):
            file = self.find_file(name, package_path)
            if file is None:
                break
            if name not in self.files:
                self.files[name] = file
                added.append(name)
            package_path = [str(file.path.parent)] if file.is_package else []
        return added


class StrictImporter(TrackingImporter):
    """Raises UserError for a user module that is not in `files`, because the run id does not cover it."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name, file = module.__spec__.name, module.__spec__.loader_state
        if name not in self.files and file.text:
            raise UserError(
                f"{file.path} is imported dynamically, so the run id cannot cover it. Add the statement "
                f"'import {name}' at the top of the file that uses it."
            )
        self.files[name] = file
        super().exec_module(module)

    def find_file(self, name: str, package_path: Sequence[str] | None) -> CodeFile | None:
        file = super().find_file(name, package_path)
        # A library may lazily import another that is installed outside site-packages.
        if file is not None and get_top_level_name(name) not in self.files and name in packages_distributions():
            return None
        return file
