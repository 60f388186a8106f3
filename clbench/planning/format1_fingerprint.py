"""Detects edits to the user code of a format 1 run, which stores a fingerprint of that code but no snapshot.

The fingerprint also covered the built-in methods and benchmarks of that release, so `format1_fingerprint.json` holds
the digest and the imports of each of their modules.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from clbench.errors import UserError, format_truncated_list
from clbench.planning.method import read_part, split_parts
from clbench.planning.sources import SourceKind, is_code_reference
from clbench.results.record import RunRecord
from clbench.user_code.legacy_unparse import compute_legacy_digest
from clbench.user_code.references import Code, read_definition, split_reference
from clbench.user_code.source_files import CodeFile, read_framework_file
from clbench.utils.digests import compute_json_digest
from clbench.utils.paths import is_file


def validate_code_unchanged(record: RunRecord) -> None:
    """Raises UserError if a format 1 run's code has changed. It executes that code, and passes if any is missing."""
    if record.format_version != 1:
        return
    parts = split_parts(record.references.method)
    sources: dict[SourceKind, str] = {"benchmark": record.references.benchmark, "backbone": record.references.backbone}
    user_sources = [reference for kind, reference in sources.items() if is_code_reference(kind, reference)]
    user_references = [part for part in parts if split_reference(part)] + user_sources
    if not user_references:
        return
    try:
        plugins = dict(map(_read_plugin, parts))
        functions = [_read_definition(reference) for reference in user_sources]
    except UserError:
        return

    # The run recorded neither whether clbench was a checkout, nor which variant of `ast.unparse` its Python had.
    for is_checkout, get_digest in product((True, False), (lambda file: file.digest, compute_legacy_digest)):
        compute = partial(_compute_fingerprint, is_checkout=is_checkout, get_digest=get_digest)
        fingerprint = compute_json_digest([compute(*plugins[name]) for name in sorted(plugins)])
        if functions:
            fingerprint = compute_json_digest([fingerprint, *(compute(*function) for function in functions)])
        if fingerprint == record.fingerprints.method:
            return
    raise UserError(
        f"The code of {record.run} ({format_truncated_list(user_references)}, or a file that it imports) was edited "
        "after the run, which stores no snapshot of it. Restore the code, or repeat the run."
    )


def _read_plugin(reference: str) -> tuple[str, tuple[Code | None, str]]:
    """Returns a part's name, with its code and the module that defines it."""
    builtin_module = f"clbench_methods.{reference.replace('-', '_')}"
    if builtin_module in _load_builtin_digests():
        return reference, (None, builtin_module)
    part = read_part(reference)
    if not split_reference(reference):  # an installed name
        reference = f"{part.code.module}:{part.code.attribute}"
    return part.info.name, _read_definition(reference)


def _read_definition(reference: str) -> tuple[Code | None, str]:
    location, _, name = reference.rpartition(":")
    return read_definition(location, name, lambda definition: definition.__module__)


def _compute_fingerprint(
    code: Code | None, root_module: str, is_checkout: bool, get_digest: Callable[[CodeFile], str]
) -> str:
    """Returns format 1's digest of `root_module` and its transitive imports, excluding libraries."""
    files = code.files if code else {}
    # Built-in modules that user code imports were fingerprinted in a checkout, but not in a wheel.
    includes_builtin = is_checkout or root_module in _load_builtin_digests()
    digests: dict[str, str] = {}
    pending = [root_module]
    while pending:
        module = pending.pop()
        if module in digests:
            continue
        if module in files and is_file(files[module].path):
            digests[module] = get_digest(files[module])
            pending += files[module].iterate_imports(module)
        elif module in _load_builtin_digests() and includes_builtin:
            digests[module] = _load_builtin_digests()[module]["digest"]
            pending += _load_builtin_digests()[module]["imports"]
    if not digests:  # a class of a library, such as one of Avalanche's plugins
        file = read_framework_file(root_module)
        return compute_json_digest([get_digest(file) if file else None])
    return compute_json_digest(sorted(digests.values()))


@cache
def _load_builtin_digests() -> dict[str, Any]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())
