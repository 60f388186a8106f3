"""Path checks that raise OSError if a path is inaccessible.

The pathlib equivalents treat an inaccessible path as missing, which would silently omit runs or data.
"""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def exists(path: Path) -> bool:
    return _get_file_mode(path) is not None


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_get_file_mode(path) or 0)


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_get_file_mode(path) or 0)


def list_directory(directory: Path) -> list[Path]:
    """Returns the sorted entries of `directory`, or [] if it does not exist."""
    try:
        return sorted(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(root: Path, follow_links: bool = False) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`, but raises OSError for an unreadable directory. A directory that no longer exists is skipped."""
    return os.walk(root, onerror=_raise_unless_not_found, followlinks=follow_links)


def _get_file_mode(path: Path) -> int | None:
    try:
        return path.stat().st_mode
    except OSError as error:
        _raise_unless_not_found(error)
        return None
    except ValueError:  # the path contains a null character
        return None


def _raise_unless_not_found(error: OSError) -> None:
    if error.errno not in _NOT_FOUND_ERRNOS:
        raise error
