"""Finds the paths among a plugin's option values. The run id covers their content, not their location."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from clbench.errors import UserError
from clbench.utils.digests import compute_file_digest, compute_json_digest
from clbench.utils.paths import is_dir, is_file

#: Metadata of operating systems and tools, which is excluded from a directory's digest.
IGNORED_NAMES = (".DS_Store", "Thumbs.db", "__pycache__", ".git", ".ipynb_checkpoints")


def find_paths(value: Any) -> dict[str, Path]:
    """Returns the existing files and directories in the option value `value`, by the path as written."""
    leaves: list[Any] = []
    _map_leaves(leaves.append, value)
    paths = {str(item): _to_existing_path(item) for item in leaves}
    return {text: path for text, path in paths.items() if path is not None}


def replace_paths_with_digests(value: Any, digests: Mapping[str, str]) -> Any:
    def replace_item(item: Any) -> Any:
        is_path = isinstance(item, str | Path) and str(item) in digests
        return {"content": digests[str(item)]} if is_path else item

    return _map_leaves(replace_item, value)


def mask_paths(value: Any, digests: Mapping[str, str]) -> Any:
    """Replaces with "path" each item of `value` that is in `digests`, or that may be a path on another machine."""

    def mask_item(item: Any) -> Any:
        if not isinstance(item, str):
            return "path" if isinstance(item, Path) else item
        looks_like_path = any(character in item for character in ("/", os.sep, "."))
        return "path" if looks_like_path or item in digests else item

    return _map_leaves(mask_item, value)


def compute_path_digest(path: Path, ancestors: tuple[Path, ...] = ()) -> str:
    """Returns a digest of a file's bytes, or of a directory tree. `ancestors` breaks symlink cycles."""
    try:
        if is_file(path):
            return compute_file_digest(path)
        if not is_dir(path) or path.resolve() in ancestors:
            return ""
        children = [child for child in path.iterdir() if child.name not in IGNORED_NAMES]
        ancestors += (path.resolve(),)
        return compute_json_digest({child.name: compute_path_digest(child, ancestors) for child in children})
    except OSError as error:
        raise UserError(f"The option value {path} cannot be read: {error}. Check its permissions.") from None


def _to_existing_path(item: Any) -> Path | None:
    # As a path, an empty string would be the working directory. A lone dot or slash is far more often a separator.
    is_path_string = isinstance(item, str) and item.strip("./") != ""
    if not (is_path_string or isinstance(item, Path)):
        return None
    path = os.path.expanduser(item)  # noqa: PTH111 - unlike Path's methods, these accept any string
    if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113
        return Path(path)
    return None


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((_map_leaves(function, item) for item in value), key=str)
    if isinstance(value, list | tuple):
        return [_map_leaves(function, item) for item in value]
    return function(value)
