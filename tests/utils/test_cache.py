"""`KeyValueCache` returns the stored value or a miss, whatever the state of its files."""

import fcntl
import multiprocessing
import os
import resource
import shutil
import time
from contextlib import ExitStack

import numpy as np
import pytest

from clbench.utils import cache, cache_segments
from clbench.utils.cache import KeyValueCache


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "test"


def make_entries(count, prefix="key"):
    return {f"{prefix}-{index}": f"{prefix} value {index:04}".encode() for index in range(count)}


def read_with_new_instance(keys):
    return KeyValueCache("test").get_many(keys)


def run_in_forked_processes(function, count):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function, args=[rank]) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


def test_values_round_trip_and_batches_share_one_segment(directory):
    entries = make_entries(50) | {"empty": b"", "n\udcffn-utf8": b"\0"}
    writer = KeyValueCache("test")
    assert writer.get_many(entries) == {}
    for key, value in entries.items():
        writer.put_many({key: value})
    assert writer.get_many(iter([*entries, "absent"])) == entries
    assert read_with_new_instance(entries) == entries
    assert KeyValueCache("other").get_many(entries) == {}
    assert len(list(directory.iterdir())) == 2


@pytest.mark.parametrize("suffix", [".values", ".index"])
def test_any_corrupt_byte_causes_exactly_one_miss(directory, suffix):
    entries = make_entries(3)
    KeyValueCache("test").put_many(entries)
    (path,) = directory.glob(f"*{suffix}")
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :])
        values = read_with_new_instance(entries)
        assert len(values) == 2
        assert values.items() <= entries.items()


def test_an_intact_record_of_another_key_is_a_miss(directory):
    entries = make_entries(2)
    KeyValueCache("test").put_many(entries)
    (path,) = directory.glob("*.index")
    rows = np.fromfile(path, cache_segments.INDEX_DTYPE)
    rows["offset"] = rows["offset"][::-1].copy()
    rows.tofile(path)
    assert read_with_new_instance(entries) == {}


@pytest.mark.parametrize("suffix", [".values", ".index"])
@pytest.mark.parametrize("is_same_instance", [True, False])
def test_entries_of_a_truncated_file_are_stored_again(directory, suffix, is_same_instance):
    entries = make_entries(10)
    writer = KeyValueCache("test")
    writer.put_many(entries)
    (path,) = directory.glob(f"*{suffix}")
    os.truncate(path, path.stat().st_size // 2 + 3)
    assert read_with_new_instance(entries) == make_entries(5)

    (writer if is_same_instance else KeyValueCache("test")).put_many(entries)
    assert read_with_new_instance(entries) == entries


def test_the_directory_can_be_deleted_while_in_use(directory):
    writer = KeyValueCache("test")
    writer.put_many(make_entries(3))
    shutil.rmtree(directory.parent)
    assert writer.get_many(make_entries(3)) == {}
    writer.put_many(make_entries(3))
    assert read_with_new_instance(make_entries(3)) == make_entries(3)


def test_file_locks_block_neither_reads_nor_writes(directory):
    writer = KeyValueCache("test")
    writer.put_many(make_entries(3))

    def use_cache(rank):
        start_time = time.monotonic()
        writer.put_many(make_entries(6))
        assert read_with_new_instance(make_entries(6)) == make_entries(6)
        assert time.monotonic() - start_time < 5

    with ExitStack() as stack:
        for path in directory.iterdir():
            file = stack.enter_context(path.open("rb+"))
            fcntl.flock(file, fcntl.LOCK_EX)
            fcntl.lockf(file, fcntl.LOCK_EX)
        run_in_forked_processes(use_cache, 1)


def test_forked_processes_write_concurrently_without_losing_entries(monkeypatch):
    monkeypatch.setattr(cache, "MAX_RELOAD_TIME_FRACTION", 1)
    inherited_cache = KeyValueCache("test")
    inherited_cache.put_many(make_entries(5))

    def write_entries(rank):
        assert inherited_cache.get_many(make_entries(5)) == make_entries(5)
        for key, value in make_entries(50, f"rank{rank}").items():
            inherited_cache.put_many({key: value, "shared": b"same"})

    run_in_forked_processes(write_entries, 4)
    expected_entries = make_entries(5) | {"shared": b"same"}
    for rank in range(4):
        expected_entries |= make_entries(50, f"rank{rank}")
    assert inherited_cache.get_many(expected_entries) == expected_entries


def test_writing_resumes_after_a_partial_write(directory):
    def write_past_file_size_limit(rank):
        writer = KeyValueCache("test")
        writer.put_many(make_entries(2))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (101, limits[1]))
        writer.put_many(make_entries(20, "dropped"))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.put_many(make_entries(2, "later"))

    run_in_forked_processes(write_past_file_size_limit, 1)
    expected_entries = make_entries(2) | make_entries(2, "later")
    assert read_with_new_instance(expected_entries | make_entries(20, "dropped")) == expected_entries
    assert len(list(directory.iterdir())) == 2


def test_a_directory_that_cannot_be_created_disables_the_cache(directory):
    directory.parent.touch()
    writer = KeyValueCache("test")
    writer.put_many(make_entries(2))
    assert writer.get_many(make_entries(2)) == {}


@pytest.mark.parametrize(("value_bytes", "min_segment_bytes"), [(964, 1), (1, 1000)])
def test_the_oldest_segments_are_evicted(directory, monkeypatch, value_bytes, min_segment_bytes):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 4000)
    monkeypatch.setattr(cache, "MAX_SEGMENT_BYTES", 1)
    monkeypatch.setattr(cache_segments, "MIN_SEGMENT_BYTES", min_segment_bytes)
    writer = KeyValueCache("test")
    for key in "abcdefgh":
        writer.put_many({key: bytes(value_bytes)})
        for path in directory.iterdir():  # consecutive writes can get equal timestamps
            os.utime(path, (0, path.stat().st_mtime - 1))
    assert set(read_with_new_instance("abcdefgh")) == set("efgh")
    assert len(list(directory.iterdir())) == 8
    assert sum(path.stat().st_size for path in directory.iterdir()) <= 4000
