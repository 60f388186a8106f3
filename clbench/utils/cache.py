"""The directory in which clbench stores downloads and computed values between commands."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import platformdirs

from clbench.errors import UserError
from clbench.utils.cache_segments import RecordLocation, SegmentIndex, SegmentWriter, evict_segments, read_records

#: The size limit of each `KeyValueCache`. Every further concurrent writer can exceed it by one segment.
MAX_CACHE_BYTES = 4 * 2**30
MAX_SEGMENT_BYTES = 2**25
CHECKSUM_BYTES = 16
#: A miss reloads the index to find other processes' entries, but reloading takes at most this fraction of the time.
MAX_RELOAD_TIME_FRACTION = 0.02


def get_cache_directory() -> Path:
    """Returns `CLBENCH_CACHE` or the user's default cache directory, and creates it if necessary."""
    directory = _get_cache_root()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the cache {directory} ({error.strerror}). Set CLBENCH_CACHE.") from None
    return directory


class KeyValueCache:
    """A persistent, lock-free cache in the subdirectory `name` of the cache directory.

    A key must determine its value, so it has to include the version of whatever computes the value. Each value is
    verified against a checksum of the key and the value: a corrupt, truncated or unreadable entry is a miss, and a
    failed write is dropped. Processes on any number of hosts can share the directory.

    An instance holds the index in memory and writes its own files, so reuse it. It can be inherited through `fork`.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._store: _ProcessStore | None = None

    def get_many(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Returns the values of those `keys` that have a valid entry."""
        store = self._get_store()
        requested_keys = set(keys)
        values = store.read_values(requested_keys)
        if len(values) < len(requested_keys) and time.monotonic() >= store.next_reload_time:
            store.reload_index()
            values |= store.read_values(requested_keys - values.keys())
        return values

    def put_many(self, entries: Mapping[str, bytes]) -> None:
        """Stores `entries`, unless the file system is full or read-only."""
        if entries:
            with suppress(OSError):
                self._get_store().write_values(entries)

    def _get_store(self) -> "_ProcessStore":
        directory = _get_cache_root() / self._name
        if self._store is None or (self._store.directory, self._store.process_id) != (directory, os.getpid()):
            self._store = _ProcessStore(directory)
        return self._store


class _ProcessStore:
    """One process's view of a cache directory: an index snapshot, and the entries that it has written since."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.process_id = os.getpid()
        self._writer: SegmentWriter | None = None
        self.reload_index()

    def reload_index(self) -> None:
        start_time = time.monotonic()
        self._index = SegmentIndex(self.directory)
        self._new_locations: dict[int, RecordLocation] = {}
        self.next_reload_time = start_time + (time.monotonic() - start_time) / MAX_RELOAD_TIME_FRACTION

    def read_values(self, keys: Iterable[str]) -> dict[str, bytes]:
        keys_by_hash = {_hash_key(key): key for key in keys}
        locations = list(self._index.find_locations(list(keys_by_hash)))
        for key_hash in keys_by_hash.keys() & self._new_locations.keys():
            locations.append((key_hash, self._new_locations[key_hash]))
        values = {}
        for key_hash, record in read_records(self.directory, locations):
            key, value = keys_by_hash[key_hash], record[CHECKSUM_BYTES:]
            if record[:CHECKSUM_BYTES] == _compute_checksum(key, value):
                values[key] = value
        return values

    def write_values(self, entries: Mapping[str, bytes]) -> None:
        if self._writer is None or self._writer.total_bytes >= MAX_SEGMENT_BYTES:
            evict_segments(self.directory, MAX_CACHE_BYTES - MAX_SEGMENT_BYTES)
            self._writer = SegmentWriter(self.directory)
        records = {_hash_key(key): _compute_checksum(key, value) + value for key, value in entries.items()}
        self._new_locations |= self._writer.append_records(records)


def _get_cache_root() -> Path:
    return Path(os.environ.get("CLBENCH_CACHE") or platformdirs.user_cache_dir("clbench"))


def _compute_key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _hash_key(key: str) -> int:
    return int.from_bytes(_compute_key_digest(key)[:8])


def _compute_checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(_compute_key_digest(key) + value).digest()[:CHECKSUM_BYTES]
