"""Writes snapshots of the user's source code to a run directory, and reads and verifies them."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from clbench.errors import UserError, format_truncated_list
from clbench.user_code.importer import FILE_MODULE_PREFIX
from clbench.user_code.references import Code
from clbench.user_code.source_files import CodeFile
from clbench.utils.digests import compute_json_digest

MANIFEST_FILE = "code.json"
_RESTORE_HINT = "Restore it, or repeat the run."


class Manifest(BaseModel):
    module: str
    attribute: str
    #: The path of each module's file, relative to the snapshot directory.
    files: dict[str, str]
    is_learner: bool = False
    #: For a learner, the settings key of each option, by option name.
    option_keys: dict[str, str] = {}
    #: For a learner, the content digest of each path among its option values.
    contents: dict[str, str] = {}


class Snapshot(NamedTuple):
    manifest: Manifest
    code: Code

    @property
    def relative_path(self) -> str:
        """Its directory within the run directory. The name is a digest of its content, which makes edits detectable."""
        texts = {module: file.text.hex() for module, file in self.code.files.items()}
        return f"code/{compute_json_digest([self.manifest.model_dump(), texts])[:12]}"


def make_snapshot(code: Code) -> Snapshot:
    files = {module: _get_file_name(module, code) for module in sorted(code.files)}
    return Snapshot(Manifest(module=code.module, attribute=code.attribute, files=files), code)


def save_snapshots(snapshots: Mapping[str, Snapshot], run_directory: Path) -> dict[str, str]:
    """Writes `snapshots`, and returns the relative path of each under the same key."""
    for snapshot in snapshots.values():
        directory = run_directory / snapshot.relative_path
        for module, name in snapshot.manifest.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(snapshot.code.files[module].text)
        (directory / MANIFEST_FILE).write_text(snapshot.manifest.model_dump_json(indent=1), encoding="utf-8")
    return {reference: snapshot.relative_path for reference, snapshot in snapshots.items()}


def read_snapshot(run_directory: Path, relative_path: str) -> Snapshot:
    """Reads a snapshot without executing it. Raises UserError if a file is missing or was edited."""
    directory = (run_directory / relative_path).absolute()
    try:
        manifest = Manifest.model_validate_json((directory / MANIFEST_FILE).read_bytes())
        paths = {module: directory / name for module, name in manifest.files.items()}
        files = {module: CodeFile(path, path.read_bytes()) for module, path in paths.items()}
    except OSError as error:
        raise UserError(f"{error.filename} is missing or unreadable. {_RESTORE_HINT}") from None
    except ValidationError:
        raise UserError(f"{directory / MANIFEST_FILE} is corrupt. {_RESTORE_HINT}") from None
    snapshot = Snapshot(manifest, Code(manifest.module, manifest.attribute, files))
    if snapshot.relative_path != relative_path:
        names = format_truncated_list([*manifest.files.values(), MANIFEST_FILE])
        raise UserError(f"A file in {directory} ({names}) has changed since the run. {_RESTORE_HINT}")
    return snapshot


def _get_file_name(module: str, code: Code) -> str:
    file = code.files[module]
    if file.is_package:
        return f"{module.replace('.', '/')}/__init__.py"
    if module.startswith(FILE_MODULE_PREFIX) and file.path.stem not in code.files:
        return file.path.name
    return f"{module.replace('.', '/')}.py"
