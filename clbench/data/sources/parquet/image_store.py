"""Random access to the encoded images in a column of Parquet files.

Parquet cannot read one value without decoding the others in its row group. So each row group is streamed once, on first
use, into an unnamed temporary file, from which an image is one `pread`. Only offsets and digests stay in memory.
"""

import hashlib
import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet
from PIL import Image

from clbench.data.images import MISSING
from clbench.data.images.decoding import decode_image
from clbench.errors import UserError
from clbench.utils.cache import get_cache_directory
from clbench.utils.paths import is_file

_BATCH_SIZE = 32
_READ_BUFFER_BYTES = 2**20  # Without a buffer size, pyarrow reads a whole column chunk into memory.


def format_image_name(shard: str, row_index: int) -> str:
    """Returns the name of the image in a row of `shard`, which is a path relative to the store's directory."""
    return f"{shard}#{row_index}"


class _Location(NamedTuple):
    file_descriptor: int
    offset: int
    size: int
    digest: str


class ParquetImageStore:
    """The images in `column` of the Parquet files under `directory`. Threads and forked processes may share it."""

    def __init__(self, directory: Path, column: str) -> None:
        self.directory = directory
        self.column = column
        #: Keyed by shard and row index. None marks a row without an image.
        self._locations: dict[tuple[str, int], _Location | None] = {}
        self._metadata: dict[str, pyarrow.parquet.FileMetaData] = {}
        #: By process id: a forked process reads its parent's file, and appends only to its own.
        self._spool_files: dict[int, IO[bytes]] = {}
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return str(self.directory)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetImageStore, (self.directory, self.column)

    def open(self, name: str) -> Image.Image:
        location = self._locate_image(name)
        if location is None:
            raise FileNotFoundError(f"{name} has neither image bytes nor the path of an existing file")
        return decode_image(os.pread(location.file_descriptor, location.size, location.offset))

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the SHA-256 of each image's bytes, or MISSING, by name. It decodes no image."""
        locations = {name: self._locate_image(name) for name in names}
        return {name: MISSING if location is None else location.digest for name, location in locations.items()}

    def _locate_image(self, name: str) -> _Location | None:
        shard, _, row_index = name.rpartition("#")
        key = (shard, int(row_index))
        if key not in self._locations:
            with self._lock:
                if key not in self._locations:
                    self._spool_row_group(*key)
        return self._locations[key]

    def _spool_row_group(self, shard: str, row_index: int) -> None:
        """Copies the images of the row group that contains `row_index` to this process's temporary file."""
        try:
            spool_file = self._get_spool_file()
            locations: dict[tuple[str, int], _Location | None] = {}
            for index, content in self._read_row_group(shard, row_index):
                locations[shard, index] = None
                if content is not None:
                    digest = hashlib.sha256(content).hexdigest()
                    locations[shard, index] = _Location(spool_file.fileno(), spool_file.tell(), len(content), digest)
                    spool_file.write(content)
            spool_file.flush()
        except OSError as error:
            raise UserError(
                f"Cannot copy the images of {self.directory / shard} to a temporary file in {get_cache_directory()} "
                f"({error.strerror}). Set CLBENCH_CACHE to a writable directory with free space for the dataset."
            ) from None
        self._locations.update(locations)

    def _get_spool_file(self) -> IO[bytes]:
        process_id = os.getpid()
        if process_id not in self._spool_files:
            # The system's temporary directory is often a tmpfs, which would hold the dataset in memory.
            spool_file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115 (closed by the finalizer)
            weakref.finalize(self, spool_file.close)
            self._spool_files[process_id] = spool_file
        return self._spool_files[process_id]

    def _read_row_group(self, shard: str, row_index: int) -> Iterator[tuple[int, bytes | None]]:
        """Yields the row index and the image bytes of each row in the row group that contains `row_index`."""
        path = self.directory / shard
        try:
            if shard not in self._metadata:
                self._metadata[shard] = pyarrow.parquet.read_metadata(path)
            metadata = self._metadata[shard]
            row_counts = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
            first_rows = list(accumulate(row_counts, initial=0))
            group_index = bisect_right(first_rows, row_index) - 1
            with pyarrow.parquet.ParquetFile(
                path, metadata=metadata, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False
            ) as file:
                batches = file.iter_batches(_BATCH_SIZE, [group_index], [self.column], use_threads=False)
                cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
                for index, cell in enumerate(cells, start=first_rows[group_index]):
                    yield index, self._read_cell(cell)
        except (OSError, pyarrow.ArrowInvalid) as error:
            raise UserError(f"Cannot read the images of {path} ({error}). Download or write the file again.") from None

    def _read_cell(self, cell: dict[str, Any] | bytes | None) -> bytes | None:
        """Returns the bytes of a binary cell, or of a `datasets.Image` cell, which may hold only a file's path."""
        if not isinstance(cell, dict):
            return cell
        if cell["bytes"] is None and cell.get("path") and is_file(self.directory / cell["path"]):
            return (self.directory / cell["path"]).read_bytes()
        return cell["bytes"]
