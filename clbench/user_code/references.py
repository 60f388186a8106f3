"""Reads the code that a reference names, such as `my_file.py:Name` or `my.module:Name`, and imports it for a run."""

import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from clbench.errors import UserError, make_unknown_name_error
from clbench.user_code.caller_modules import find_caller_module
from clbench.user_code.import_tracking import RecordingImporter, StrictImporter
from clbench.user_code.importer import FILE_MODULE_PREFIX, ScopedImporter, SourceImporter
from clbench.user_code.source_files import (
    BUILTIN_PACKAGES,
    CodeFile,
    collect_builtin_files,
    find_top_level_module,
    get_top_level_name,
    is_framework,
    is_in_site_packages,
    is_user_module,
    read_framework_file,
)
from clbench.utils.digests import compute_json_digest
from clbench.utils.paths import is_file
from clbench.utils.processes import call_in_child

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):(\w+)")
_REIMPORT_HINT = "Each run imports this code again, and a run directory stores only its Python files."


@dataclass(frozen=True)
class Code:
    """Where a class or function is defined, with the text of the user's files that it needs."""

    module: str
    attribute: str
    #: By module name. It is empty for the code of clbench and of its libraries.
    files: Mapping[str, CodeFile] = field(default_factory=dict, hash=False)
    #: The directories that are searched first for its imports.
    directories: tuple[Path, ...] = ()

    @property
    def fingerprint(self) -> str:
        """A digest of its files, and of those of clbench's methods and benchmarks that they import."""
        files = dict(self.files)
        if not files:
            files[self.module] = read_framework_file(self.module) or CodeFile(Path(self.module), b"")
        imported = [name for module, file in files.items() for name in file.iterate_imports(module)]
        files |= collect_builtin_files(imported)
        digests = {module: file.digest for module, file in files.items() if file.text}
        # The same files may define several plugins whose classes have one name.
        return compute_json_digest([digests, self.module, self.attribute] if self.files else digests)

    @property
    def is_builtin(self) -> bool:
        return get_top_level_name(self.module) in ("clbench", *BUILTIN_PACKAGES)

    def load(self, importer: SourceImporter) -> Any:
        if not self.files:
            return getattr(import_module(self.module), self.attribute)
        with _wrap_import_errors(str(self.files[self.module].path), _REIMPORT_HINT):
            return getattr(importer.import_module(self.module), self.attribute)


def split_reference(text: str) -> tuple[str, str] | None:
    """Returns the file or module and the name in it, or None if the text is not of that form."""
    match = _REFERENCE.fullmatch(text)
    return (match[1], match[2]) if match else None


def make_reference_absolute(text: str) -> str:
    """Resolves the path in a file reference, and returns any other text unchanged."""
    location, name = split_reference(text) or ("", "")
    return f"{Path(location).resolve()}:{name}" if location.endswith(".py") else text


def read_definition[Description](
    location: str, select_attribute: str | Callable[[ModuleType], str], describe: Callable[[Any], Description]
) -> tuple[Code, Description]:
    """Returns the code of an attribute of the file or module `location`, and what `describe` returns for it.

    `select_attribute` is the attribute's name, or a function that finds it in the module. The user's code is executed
    only in a child process, so the description must be plain data.
    """

    def read() -> tuple[Code, Description]:
        known_attribute = select_attribute if isinstance(select_attribute, str) else ""
        module, files, directories = _import_and_record(location, known_attribute)
        attribute = select_attribute if isinstance(select_attribute, str) else select_attribute(module)
        if not hasattr(module, attribute):
            defined = [
                key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
            ]
            raise make_unknown_name_error(f"name in {location},", attribute, defined)
        return Code(module.__name__, attribute, files, directories), describe(getattr(module, attribute))

    return call_in_child(read) if _is_user_code(location) else read()


def install_code(codes: Iterable[Code]) -> SourceImporter:
    """Installs and returns an importer of `codes` for the rest of this child process."""
    importer = StrictImporter(*merge_files(codes))
    if importer.files:
        importer.install()
    return importer


def get_importer(codes: Iterable[Code]) -> SourceImporter:
    """Returns the importer that `install_code` installed for `codes`, or else a new scoped one."""
    files, directories = merge_files(codes)
    for finder in sys.meta_path:
        if isinstance(finder, StrictImporter) and files.keys() <= finder.files.keys():
            return finder
    return ScopedImporter(files, directories)


def merge_files(codes: Iterable[Code]) -> tuple[dict[str, CodeFile], list[Path]]:
    """Returns the files and the directories of `codes`. Raises UserError for two different modules of one name."""
    files: dict[str, CodeFile] = {}
    directories: list[Path] = []
    for code in codes:
        directories += code.directories
        for module, file in code.files.items():
            first = files.setdefault(module, file)
            if first.digest != file.digest:
                raise UserError(f"One run would import both {first.path} and {file.path} as '{module}'. Rename one.")
    return files, list(dict.fromkeys(directories))


@contextmanager
def _wrap_import_errors(location: str, hint: str = "") -> Iterator[None]:
    """Converts an exception during an import to a UserError that names the line in the user's code."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        user_frames = [(frame.f_code.co_filename, line) for frame, line in frames if is_user_module(frame.f_globals)]
        lines = [line for file, line in user_frames if Path(file) == Path(location).resolve()]
        message = f"{location}, line {lines[0]}," if lines else location
        message += f" can't be imported: {type(error).__name__}: {error}"
        if user_frames and Path(user_frames[-1][0]) != Path(location).resolve():
            message += " (in {}, line {})".format(*user_frames[-1])
        hint = hint or _get_package_hint(Path(location), error)
        raise UserError(f"{message}. {hint}" if hint else message) from None


def _get_package_hint(path: Path, error: Exception) -> str:
    if not isinstance(error, ImportError) or path.suffix != ".py" or not is_file(path.with_name("__init__.py")):
        return ""
    return f"It is in a package, so reference it as a module, such as {path.resolve().parent.name}.{path.stem}."


def _is_user_code(location: str) -> bool:
    return location.endswith(".py") or location == "__main__" or not is_framework(location)


def _import_and_record(location: str, attribute: str) -> tuple[ModuleType, dict[str, CodeFile], tuple[Path, ...]]:
    """Returns the module at `location`, the user's files that it needs, and the directories that hold them."""
    invalidate_caches()
    with _wrap_import_errors(location):
        if not _is_user_code(location):
            return import_module(location), {}, ()
        name, importer = _make_importer(location, attribute)
        importer.install()
        module = importer.import_module(name)
        importer.record_static_imports()  # only now, since the code may have changed sys.path
    return module, importer.files, tuple(importer.get_search_directories())


def _make_importer(location: str, attribute: str) -> tuple[str, RecordingImporter]:
    """Returns the name of the module at `location`, and an importer that has read its source."""
    if location.endswith(".py"):
        path = Path(location).resolve()
        if not is_file(path):
            raise UserError(f"There is no file {location}. Check the path.")
        return _make_file_importer(CodeFile(path, path.read_bytes()))

    caller_file = find_caller_module(location, attribute)
    if location == "__main__":
        assert caller_file is not None
        return _make_file_importer(caller_file, searches_directory=False)  # `sys.path` is the caller's
    importer = _make_module_importer(location, []) or _make_module_importer(location, [Path.cwd()])
    # A module that the caller loaded from a path, as pytest does, may not be the one that its name finds.
    if caller_file and (importer is None or importer.files[location].path.resolve() != caller_file.path):
        return _make_file_importer(caller_file)
    if importer is None:
        raise ModuleNotFoundError(f"No module named '{location}'")
    return location, importer


def _make_module_importer(module: str, priority_directories: list[Path]) -> RecordingImporter | None:
    """Returns an importer that has read `module` from `priority_directories` or `sys.path`, if either holds it."""
    top_name = get_top_level_name(module)
    package = find_top_level_module(top_name, priority_directories)
    if package is None:
        return None
    root = package.path.parents[1 if package.is_package else 0]
    # The referenced package counts as user code even if it is installed, unlike the others in site-packages.
    importer = RecordingImporter({top_name: package}, [] if is_in_site_packages(str(root)) else [root])
    importer.record_module(module)
    return importer if module in importer.files else None


def _make_file_importer(file: CodeFile, searches_directory: bool = True) -> tuple[str, RecordingImporter]:
    name = FILE_MODULE_PREFIX + file.digest[:12]
    # As when Python runs a script, the modules beside it can be imported.
    return name, RecordingImporter({name: file}, [file.path.parent] if searches_directory else [])
