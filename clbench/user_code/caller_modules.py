"""Resolves references to modules that exist only in the caller's process: `__main__`, and those loaded from a path."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from clbench.user_code.main_definitions import serialize_definitions
from clbench.user_code.source_files import CodeFile, is_framework

_MODULE_REFERENCE = re.compile(r"(?<![\w.])([\w.]+):(\w+)")

#: The result of `collect_caller_modules` that a command process received. It is None in the caller's process.
_received_modules: Mapping[str, CodeFile] | None = None


def collect_caller_modules(text: str) -> dict[str, CodeFile]:
    """Returns, for each reference `module:name` in `text`, the source of that module if this process has it."""
    references = sorted(set(_MODULE_REFERENCE.findall(text)))
    files = {}
    for module, attribute in references:
        path = getattr(sys.modules.get(module), "__file__", None)
        if path and path.endswith(".py") and not is_framework(module):
            files[f"{module}:{attribute}"] = CodeFile(Path(path).resolve(), Path(path).read_bytes())

    main_names = [attribute for module, attribute in references if module == "__main__"]
    if main_names:
        for name, source in serialize_definitions(main_names).items():
            files[f"__main__:{name}"] = CodeFile(Path.cwd() / f"__main__.{name}.py", source)
    return files


def set_caller_modules(files: Mapping[str, CodeFile]) -> None:
    """Makes `find_caller_module` read from `files`, which the caller's process collected."""
    global _received_modules
    _received_modules = files


def find_caller_module(module: str, attribute: str) -> CodeFile | None:
    """Returns the source that the caller's process has for `module:attribute`, if it has one."""
    reference = f"{module}:{attribute}"
    files = collect_caller_modules(reference) if _received_modules is None else _received_modules
    return files.get(reference)
