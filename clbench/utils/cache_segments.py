"""The files of a `KeyValueCache`.

A segment is a pair of append-only files with a random name. `NAME.values` holds records, and `NAME.index` holds the key
hash, offset and length of each record. Only the process that created a segment writes to it, so no lock is needed.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

INDEX_SUFFIX = ".index"
VALUES_SUFFIX = ".values"
INDEX_DTYPE = np.dtype([("key_hash", "<u8"), ("offset", "<u8"), ("length", "<u4")])
#: Eviction counts a smaller segment as this size, which bounds the number of files.
MIN_SEGMENT_BYTES = 2**21


class RecordLocation(NamedTuple):
    """The byte range of a record in the values file of a segment."""

    segment_name: str
    offset: int
    length: int


class SegmentWriter:
    """Appends records to a new segment in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._segment_name = uuid4().hex
        self._values_bytes = 0
        self._index_bytes = 0

    @property
    def total_bytes(self) -> int:
        """The size of both files."""
        return self._values_bytes + self._index_bytes

    def append_records(self, records: dict[int, bytes]) -> dict[int, RecordLocation]:
        """Writes `records` and returns their locations, both by key hash. A failed write is overwritten by the next."""
        locations = {}
        offset = self._values_bytes
        for key_hash, record in records.items():
            locations[key_hash] = RecordLocation(self._segment_name, offset, len(record))
            offset += len(record)
        index_rows = [(key_hash, location.offset, location.length) for key_hash, location in locations.items()]
        index_content = np.array(index_rows, dtype=INDEX_DTYPE).tobytes()

        self._directory.mkdir(parents=True, exist_ok=True)
        self._write_at_offset(VALUES_SUFFIX, self._values_bytes, b"".join(records.values()))
        self._write_at_offset(INDEX_SUFFIX, self._index_bytes, index_content)
        self._values_bytes = offset
        self._index_bytes += len(index_content)
        return locations

    def _write_at_offset(self, suffix: str, offset: int, content: bytes) -> None:
        descriptor = os.open(self._directory / f"{self._segment_name}{suffix}", os.O_WRONLY | os.O_CREAT, 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.seek(offset)
            file.write(content)


class SegmentIndex:
    """A snapshot of the index files in `directory`, sorted by key hash. Unreadable files are skipped."""

    def __init__(self, directory: Path) -> None:
        rows_by_segment = {}
        for path in directory.glob(f"*{INDEX_SUFFIX}"):
            with suppress(OSError):
                content = path.read_bytes()
                rows_by_segment[path.stem] = np.frombuffer(content, INDEX_DTYPE, len(content) // INDEX_DTYPE.itemsize)
        self._segment_names = list(rows_by_segment)
        self._segment_ends = np.cumsum([len(rows) for rows in rows_by_segment.values()])
        self._rows = np.concatenate([np.empty(0, INDEX_DTYPE), *rows_by_segment.values()])
        self._sort_order = np.argsort(self._rows["key_hash"])
        self._sorted_hashes = self._rows["key_hash"][self._sort_order]

    def find_locations(self, key_hashes: Sequence[int]) -> Iterator[tuple[int, RecordLocation]]:
        """Yields each key hash with every location that is indexed for it."""
        queries = np.array(key_hashes, dtype=np.uint64)
        starts = np.searchsorted(self._sorted_hashes, queries, side="left").tolist()
        stops = np.searchsorted(self._sorted_hashes, queries, side="right").tolist()
        matches = [position for start, stop in zip(starts, stops, strict=True) for position in range(start, stop)]
        row_indices = np.sort(self._sort_order[matches])  # file order, for sequential reads
        segment_indices = np.searchsorted(self._segment_ends, row_indices, side="right").tolist()
        rows = self._rows[row_indices].tolist()
        for segment_index, (key_hash, offset, length) in zip(segment_indices, rows, strict=True):
            yield key_hash, RecordLocation(self._segment_names[segment_index], offset, length)


def read_records(directory: Path, locations: Iterable[tuple[int, RecordLocation]]) -> Iterator[tuple[int, bytes]]:
    """Yields each key hash with the unverified bytes at its location. Unreadable locations are skipped."""
    locations_by_segment = defaultdict(list)
    for key_hash, location in locations:
        locations_by_segment[location.segment_name].append((key_hash, location))
    for segment_name, segment_locations in locations_by_segment.items():
        with suppress(OSError), (directory / f"{segment_name}{VALUES_SUFFIX}").open("rb", buffering=0) as file:
            file_size = os.fstat(file.fileno()).st_size
            for key_hash, location in segment_locations:
                if location.offset + location.length <= file_size:
                    yield key_hash, os.pread(file.fileno(), location.length, location.offset)


def evict_segments(directory: Path, max_bytes: int) -> None:
    """Deletes the least recently written segments until the rest take at most `max_bytes`."""
    sizes: dict[str, int] = defaultdict(int)
    modification_times = {}
    for suffix in (INDEX_SUFFIX, VALUES_SUFFIX):
        for path in directory.glob(f"*{suffix}"):
            with suppress(OSError):  # another process may be evicting it
                status = path.stat()
                sizes[path.stem] += status.st_size
                modification_times[path.stem] = status.st_mtime_ns
    total_bytes = 0
    for segment_name in sorted(modification_times, key=modification_times.__getitem__, reverse=True):
        total_bytes += max(sizes[segment_name], MIN_SEGMENT_BYTES)
        if total_bytes > max_bytes:
            for suffix in (INDEX_SUFFIX, VALUES_SUFFIX):
                (directory / f"{segment_name}{suffix}").unlink(missing_ok=True)
