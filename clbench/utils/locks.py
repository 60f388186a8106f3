"""Cluster-wide file locks that are released even if their holder is killed."""

import fcntl
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

#: A waiting process takes over a lease that its holder has not renewed for this long.
LEASE_SECONDS = 60.0


def make_lock(path: Path, exit_if_lost: bool = False) -> BaseFileLock:
    """Returns a lock on `path`: an flock, or a lease where the file system has none, as on some Lustre mounts.

    The kernel releases an flock when its process exits. filelock's own fallback is a marker file, which never expires
    if its holder was killed on another node. A holder that is suspended loses its lease, and with `exit_if_lost` it
    exits when it resumes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_flock_supported(path.parent.absolute()):
        return FileLock(path, fallback_to_soft=False)
    on_compromise = _exit_process if exit_if_lost else None
    return SoftFileLease(_get_lease_path(path), lease_duration=LEASE_SECONDS, on_compromise=on_compromise)


def is_locked(path: Path) -> bool:
    """Returns whether a live process holds the lock on `path`."""
    with suppress(FileNotFoundError):  # filelock expires a lease only for a process that has waited for it
        if time.time() - _get_lease_path(path).stat().st_mtime > LEASE_SECONDS:
            return False
    try:
        with make_lock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _get_lease_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def _exit_process(compromise: LeaseCompromise) -> None:
    print(f"clbench: lost the lock {compromise.lock_file} ({compromise.reason}). Repeat the command.", file=sys.stderr)
    os._exit(1)


@cache
def _is_flock_supported(directory: Path) -> bool:
    with TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
