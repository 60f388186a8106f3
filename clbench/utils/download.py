"""Atomic, resumable download of a single file."""

import shutil
from collections.abc import Callable
from pathlib import Path

import gdown

from clbench.errors import UserError
from clbench.utils.console import make_progress_bar, stderr_console
from clbench.utils.locks import make_lock
from clbench.utils.paths import exists

RETRIES = 5
TIMEOUT_SECONDS = 60


def download_file(url: str, path: Path, fallback_hint: str, validate: Callable[[Path], object] | None = None) -> bool:
    """Downloads `url` to `path`. Returns False if `path` already exists.

    `fallback_hint` is appended to the error message, and says how to proceed without the download. `validate` raises
    UserError if the downloaded content is invalid.
    """
    if exists(path):
        return False
    staging_directory = path.with_name(f".{path.name}.download")
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with make_lock(lock_path):  # several jobs may download the same checkpoint concurrently
            if not exists(path):
                _download_staged(url, staging_directory, path, validate)
        lock_path.unlink(missing_ok=True)
    except (OSError, gdown.DownloadError, UserError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        message = f"Could not download {url}: {reason}."
        if any(staging_directory.glob("*")):
            message += f" Repeat the command to resume, or delete {staging_directory} to restart."
        raise UserError(f"{message} {fallback_hint}") from None
    return True


def _download_staged(url: str, staging_directory: Path, path: Path, validate: Callable[[Path], object] | None) -> None:
    """An interrupted download stays in `staging_directory` to be resumed. A complete but invalid one is deleted."""
    staging_directory.mkdir(exist_ok=True)
    downloaded_path = staging_directory / path.name
    _download_with_progress(url, downloaded_path)
    try:
        _validate_not_empty_or_html(downloaded_path)
        if validate:
            validate(downloaded_path)
        # gdown creates files that only their owner can read, but data directories are shared.
        downloaded_path.chmod(staging_directory.stat().st_mode & 0o666)
        downloaded_path.replace(path)
    finally:
        shutil.rmtree(staging_directory)


def _download_with_progress(url: str, path: Path) -> None:
    stderr_console.print(f"Downloading {url}", soft_wrap=True)
    with make_progress_bar() as bar:
        task = bar.add_task(path.name, total=None, detail="")
        gdown.download(
            url,
            str(path),
            quiet=True,
            use_cookies=False,
            user_agent="clbench",
            resume=True,
            retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
            progress=lambda size, total: bar.update(task, completed=size, total=total, detail=f"{size >> 20:,} MB"),
        )


def _validate_not_empty_or_html(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(1024).strip()
    if not header:
        raise UserError("the server sent an empty response")
    if header.startswith(b"<"):
        raise UserError("the server sent a web page instead of the file")
