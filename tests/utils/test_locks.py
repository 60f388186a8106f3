"""Locks on a file system without flock."""

import errno
import fcntl
import os
import socket
import time

import pytest
from filelock import Timeout

from clbench.errors import ProcessDiedError
from clbench.utils import locks
from clbench.utils.processes import call_in_child


@pytest.fixture(autouse=True)
def disable_flock(monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


def test_the_lock_of_a_job_killed_on_another_node_expires(tmp_path):
    def acquire_on_other_node():
        socket.gethostname = lambda: "other-node"
        lock = locks.make_lock(tmp_path / "run")
        lock.acquire()
        os._exit(0)

    with pytest.raises(ProcessDiedError, match="exit status 0"):
        call_in_child(acquire_on_other_node)
    (marker,) = tmp_path.iterdir()
    assert "other-node" in marker.read_text()
    os.utime(marker, (0, 0))
    assert not locks.is_locked(tmp_path / "run")
    with locks.make_lock(tmp_path / "run").acquire(timeout=30) as lock:
        assert lock.is_locked


def test_a_live_holder_keeps_its_lock_past_the_lease_duration(tmp_path):
    with locks.make_lock(tmp_path / "run"):
        call_in_child(lambda: None)  # forking a run must not release the lock
        with pytest.raises(Timeout):
            locks.make_lock(tmp_path / "run").acquire(timeout=1.5 * locks.LEASE_SECONDS)
        assert locks.is_locked(tmp_path / "run")


def test_a_holder_that_loses_its_lease_exits(tmp_path):
    def lose_lease():
        with locks.make_lock(tmp_path / "run", exit_if_lost=True):
            (tmp_path / "run.lease").unlink()
            time.sleep(30)

    with pytest.raises(ProcessDiedError, match="exit status 1"):
        call_in_child(lose_lease)
