"""Loads the learner and the backbone of a stored run, from its source snapshots or from the installed plugins."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from clbench.errors import UserError, format_truncated_list
from clbench.planning import format1_fingerprint
from clbench.planning.method import import_plugin_class, load_plugin, read_part, split_parts
from clbench.planning.plugin_options import get_option_keys, make_plugin
from clbench.planning.sources import Declarations, Source, call_user_function, find_source, is_code_reference
from clbench.results.record import RunRecord
from clbench.training.plugins import Learner
from clbench.user_code.importer import ScopedImporter
from clbench.user_code.path_options import compute_path_digest
from clbench.user_code.references import Code, merge_files
from clbench.user_code.source_snapshot import Snapshot, read_snapshot
from clbench.utils import registry
from clbench.utils.paths import exists

TRUST_CODE_HINT = "If you trust it, pass --trust-code, or trust_code=True in Python."

#: By the `id` of a live RunRecord.
_importers: dict[int, ScopedImporter] = {}


def load_stored_learner(record: RunRecord, run_directory: Path, trust_code: bool) -> Learner:
    """Returns a new learner with the code and the options that the run was trained with."""
    _validate_trust(record, trust_code)
    format1_fingerprint.validate_code_unchanged(record)
    parts = split_parts(record.references.method)
    for reference in parts:
        if reference in record.code:
            snapshot = read_snapshot(run_directory, record.code[reference])
            if snapshot.manifest.is_learner:
                return _load_snapshot_learner(record, run_directory, reference, trust_code, snapshot)
    learner = _find_learner_class([reference for reference in parts if reference not in record.code], record)
    return make_plugin(learner, record.settings)


def load_stored_backbone(record: RunRecord, run_directory: Path, trust_code: bool) -> Source:
    _validate_trust(record, trust_code)
    format1_fingerprint.validate_code_unchanged(record)
    reference = record.references.backbone
    if reference not in record.code:
        return find_source("backbone", reference)
    code = read_snapshot(run_directory, record.code[reference]).code
    if not trust_code:
        installed = find_source("backbone", reference)
        _validate_plugin_unchanged(reference, installed.code, code)
        return installed
    load = partial(call_user_function, code, importer=_get_snapshot_importer(record, run_directory))
    return Source("backbone", record.backbone, reference, load, Declarations(), code)


def activate_snapshots(record: RunRecord, run_directory: Path, trust_code: bool) -> AbstractContextManager[None]:
    """Returns a context in which, with `trust_code`, even `import_module` finds the run's snapshots."""
    return _get_snapshot_importer(record, run_directory).activate() if trust_code else nullcontext()


def _load_snapshot_learner(
    record: RunRecord, run_directory: Path, reference: str, trust_code: bool, snapshot: Snapshot
) -> Learner:
    manifest, code = snapshot
    for text, digest in manifest.contents.items():
        path = Path(text).expanduser()
        if exists(path) and compute_path_digest(path) != digest:
            raise UserError(f"{text}, which the learner of {record.run} reads, has changed since the run. Restore it.")
    if trust_code:
        learner = load_plugin(code, _get_snapshot_importer(record, run_directory))
    else:
        _validate_plugin_unchanged(reference, read_part(reference).code, code)
        learner = import_plugin_class(reference)

    # A plugin's keys start with its installed name, and it may not be installed here.
    values = {}
    for name, key in get_option_keys(learner).items():
        if manifest.option_keys.get(name) in record.settings:
            values[key] = record.settings[manifest.option_keys[name]]
    return make_plugin(learner, values)


def _find_learner_class(references: list[str], record: RunRecord) -> type[Learner]:
    """Returns the learner class among `references`. Other plugins are not needed for a model, and may be missing."""
    error_messages = []
    installed = registry.find_installed_plugins("method")
    for reference in sorted(references, key=lambda reference: reference not in installed):
        try:
            plugin = import_plugin_class(reference)
        except UserError as error:
            error_messages.append(str(error))
            continue
        if issubclass(plugin, Learner):
            return plugin
    raise UserError(" ".join([f"The learner of {record.run} can't be found.", *error_messages]))


def _validate_trust(record: RunRecord, trust_code: bool) -> None:
    """Requires `trust_code` if the run uses code that is not an installed plugin. It executes none of that code."""
    if trust_code:
        return
    references = record.references
    components: list[tuple[str, registry.PluginKind]] = [(part, "method") for part in split_parts(references.method)]
    components += [(references.backbone, "backbone"), (references.benchmark, "benchmark")]
    untrusted = [reference for reference, kind in components if _is_uninstalled(reference, kind, record)]
    if untrusted:
        raise UserError(
            f"{record.run} uses code that is not installed as a plugin ({format_truncated_list(untrusted)}), and "
            f"loading it may execute that code. {TRUST_CODE_HINT}"
        )


def _is_uninstalled(reference: str, kind: registry.PluginKind, record: RunRecord) -> bool:
    if reference in registry.find_installed_plugins(kind):
        return False
    if kind == "method":
        return reference in record.code or ":" in reference
    return reference in record.code or is_code_reference(kind, reference)


def _validate_plugin_unchanged(reference: str, installed: Code | None, snapshot_code: Code) -> None:
    if installed is None or installed.fingerprint != snapshot_code.fingerprint:
        raise UserError(
            f"The installed plugin '{reference}' has changed since the run, which stores a snapshot of the code "
            f"that it was trained with. {TRUST_CODE_HINT}"
        )


def _get_snapshot_importer(record: RunRecord, run_directory: Path) -> ScopedImporter:
    """Returns one importer for the lifetime of `record`, so that its parts share modules as they did in the run."""
    if id(record) not in _importers:
        codes = [read_snapshot(run_directory, path).code for path in record.code.values()]
        _importers[id(record)] = ScopedImporter(*merge_files(codes))
        weakref.finalize(record, _importers.pop, id(record))
    return _importers[id(record)]
