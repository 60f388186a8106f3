"""Names, writes and validates a run's checkpoint files."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from clbench.utils.files import replace_atomically
from clbench.utils.paths import is_file

#: Increment it whenever the meaning of the content changes. A run whose checkpoints have another format restarts.
CHECKPOINT_FORMAT = "3"
#: A process that receives SIGKILL loses about this much work.
WRITE_INTERVAL_SECONDS = 600.0

CheckpointKind = Literal["epoch", "end"]
_FILE_NAME_PATTERN = re.compile(r"stage(?P<number>\d+)-(epoch|end)\.safetensors")


class CannotResumeError(Exception):
    """The checkpoints cannot reproduce an uninterrupted run, so the run must restart."""


class CheckpointWriter:
    """Buffers the latest checkpoint, and writes it on `flush` or once WRITE_INTERVAL_SECONDS have passed."""

    def __init__(self) -> None:
        self._pending: tuple[Path, dict[str, Tensor]] | None = None
        self._last_write_time = time.monotonic()

    def submit(self, path: Path, tensors: dict[str, Tensor]) -> None:
        self._pending = (path, tensors)
        if time.monotonic() - self._last_write_time >= WRITE_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._pending is None:
            return
        path, tensors = self._pending
        with replace_atomically(path) as temporary_path:
            save_file(tensors, temporary_path, _make_metadata(path))
        self._pending = None
        self._last_write_time = time.monotonic()

    def try_flush(self) -> None:
        """Flushes during termination, where an I/O error must not mask the original exception."""
        with suppress(OSError, SafetensorError):
            self.flush()

    def discard(self) -> None:
        self._pending = None


def get_file_name(stage_number: int, kind: CheckpointKind) -> str:
    """`stage_number` counts from 1."""
    return f"stage{stage_number}-{kind}.safetensors"


def find_checkpoints(directory: Path) -> list[Path]:
    """Raises CannotResumeError if a checkpoint is corrupt, or if that of an earlier stage is missing."""
    paths = []
    for path in sorted(directory.iterdir()):
        match = _FILE_NAME_PATTERN.fullmatch(path.name)
        if match is None:
            continue
        _validate_metadata(path)
        for number in range(1, int(match["number"])):
            earlier_path = directory / get_file_name(number, "end")
            if not is_file(earlier_path):
                raise CannotResumeError(f"{earlier_path} is missing.")
        paths.append(path)
    return paths


def _make_metadata(path: Path) -> dict[str, str]:
    """Includes the file name, to detect a renamed file."""
    return {"format": CHECKPOINT_FORMAT, "name": path.name}


def _validate_metadata(path: Path) -> None:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (SafetensorError, OSError):
        raise CannotResumeError(f"{path} is empty, truncated or unreadable.") from None
    if metadata.get("format") != CHECKPOINT_FORMAT:
        raise CannotResumeError(
            f"{path} is from another version of clbench: expected format {CHECKPOINT_FORMAT}, "
            f"got {metadata.get('format')}."
        )
    if metadata != _make_metadata(path):
        raise CannotResumeError(f"{path} was written as {metadata.get('name')}.")
