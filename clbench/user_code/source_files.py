"""Finds and reads the Python files of user code, without executing them."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from clbench.utils.digests import compute_json_digest
from clbench.utils.paths import is_file

#: The built-in methods and benchmarks. The run id covers them, but they are imported only once.
BUILTIN_PACKAGES = ("clbench_methods", "clbench_benchmarks")
_CORE_LIBRARIES = ("avalanche", "numpy", "pandas", "peft", "torch", "torchvision", "transformers")
#: These never count as user code, even if they are installed from a checkout.
FRAMEWORK_PACKAGES = ("clbench", *BUILTIN_PACKAGES, *_CORE_LIBRARIES)


@dataclass(frozen=True)
class CodeFile:
    """A module's text as it was read, which later edits to its file do not change."""

    path: Path
    text: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def digest(self) -> str:
        """A digest of the code that ignores comments, docstrings and formatting."""
        return _compute_code_digest(self)

    def parse_without_docstrings(self) -> ast.Module:
        tree = ast.parse(self.text, self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                node.body = [statement for statement in node.body if not _is_docstring(statement)]
        return tree

    def iterate_imports(self, module: str) -> Iterator[str]:
        """Yields each name that it may import, also within functions. `module` is its own name."""
        package = module if self.is_package else module.rpartition(".")[0]
        for name in _list_imported_names(self):
            if not name.startswith("."):
                yield name
            elif package and not name.startswith("." * (package.count(".") + 2)):  # it stays within the top package
                yield resolve_name(name, package)


def get_top_level_name(module: str) -> str:
    return module.partition(".")[0]


def list_module_prefixes(module: str) -> list[str]:
    """Returns `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def is_framework(module: str) -> bool:
    """Returns whether the module belongs to Python, to clbench or to a library that clbench is built on."""
    top = get_top_level_name(module)
    return top in sys.stdlib_module_names or top in FRAMEWORK_PACKAGES or top == "__main__"


def is_library(module: str) -> bool:
    """Returns whether importing `module` gives a library. A user's file may shadow one, such as `datasets`."""
    top = get_top_level_name(module)
    if top in FRAMEWORK_PACKAGES or top == "__main__":
        return True
    if top not in sys.stdlib_module_names and not _is_installed(top):
        return False
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else PathFinder.find_spec(top)
    if spec is None or spec.origin is None or not spec.has_location:
        return True
    return is_in_site_packages(spec.origin) or Path(spec.origin).is_relative_to(sysconfig.get_path("stdlib"))


def is_user_module(module_globals: Mapping[str, Any]) -> bool:
    """Returns whether the module with these globals was loaded as user code."""
    return getattr(module_globals.get("__loader__"), "is_user_code_loader", False)


def _is_installed(top: str) -> bool:
    directories = [directory for directory in sys.path if is_in_site_packages(directory)]
    return PathFinder.find_spec(top, directories) is not None


def is_in_site_packages(directory: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(directory).parts)


def find_module_in(module: str, directories: Iterable[str | Path]) -> CodeFile | None:
    """Reads the module named by the last component of `module` from the first of `directories` that holds it."""
    spec = PathFinder.find_spec(module.rpartition(".")[2], list(map(str, directories)))
    return _read_spec_file(spec)


def find_top_level_module(top: str, priority_directories: Sequence[str | Path] = ()) -> CodeFile | None:
    """Reads a top-level module from `priority_directories`, `sys.path` or an editable installation."""
    file = find_module_in(top, [*priority_directories, *sys.path])
    if file is not None and is_file(file.path):
        return file
    for finder in sys.meta_path:
        if finder is PathFinder or getattr(finder, "is_user_code_loader", False) or not hasattr(finder, "find_spec"):
            continue
        installed = _read_spec_file(finder.find_spec(top, None))
        if installed is not None:
            return installed
    return file


@cache
def read_framework_file(module: str) -> CodeFile | None:
    """Reads a module that is imported only once. It is cached, since a later edit is not the code that runs."""
    parent_name = module.rpartition(".")[0]
    if not parent_name:
        return find_top_level_module(module)
    parent = read_framework_file(parent_name)
    if parent is None or not parent.is_package:
        return None
    return find_module_in(module, [parent.path.parent])


def collect_builtin_files(modules: Iterable[str]) -> dict[str, CodeFile]:
    """Returns the built-in methods and benchmarks among `modules` and their transitive imports, by name."""
    files: dict[str, CodeFile] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module in files or module in BUILTIN_PACKAGES or get_top_level_name(module) not in BUILTIN_PACKAGES:
            continue
        file = read_framework_file(module)
        if file is not None:
            files[module] = file
            pending += file.iterate_imports(module)
    return files


def _read_spec_file(spec: ModuleSpec | None) -> CodeFile | None:
    if spec is None:
        return None
    if spec.origin is not None and spec.origin.endswith(".py"):
        path = Path(spec.origin).absolute()
        return CodeFile(path, path.read_bytes())
    directories = list(spec.submodule_search_locations or [])
    if spec.origin is None and directories:  # a package that has no __init__.py
        return CodeFile(Path(directories[0], "__init__.py").absolute(), b"")
    return None


@cache
def _list_imported_names(file: CodeFile) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(file.text, file.path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            dots = "." * node.level
            prefix = f"{dots}{node.module}." if node.module else dots
            # What follows `import` may be a module too.
            names += [dots + (node.module or ""), *(prefix + alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            literal_arguments = [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
            names += [name for name in literal_arguments if isinstance(name, str)]
    return names


@cache
def _compute_code_digest(file: CodeFile) -> str:
    return compute_json_digest(ast.unparse(file.parse_without_docstrings()))


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
