"""The data loader's worker processes. One pool serves task, wild, replay and evaluation batches."""

import gc
import io
import os
import pickle
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, BinaryIO

import torch

from clbench.data.loading.batch_ipc import SerializedBatch
from clbench.utils.processes import exit_with_parent, use_fork_start_method

#: In a worker, its copy of the pool's `persistent_objects`.
_persistent_objects: list[Any] = []


class WorkerPool:
    """Runs requests in `num_workers` lazily started processes, each of which holds a copy of `persistent_objects`."""

    def __init__(self, num_workers: int, pin_memory: bool, persistent_objects: list[Any]) -> None:
        self.num_workers = num_workers
        self._pin_memory = pin_memory
        self._persistent_objects = persistent_objects
        self._executor: ProcessPoolExecutor | None = None

    def serialize(self, request: Callable[[], Any]) -> bytes:
        """Pickles `request`, replacing each persistent object with its index."""
        payload = io.BytesIO()
        _RequestPickler(payload, self._persistent_objects).dump(request)
        return payload.getvalue()

    def submit(self, payload: bytes) -> Future[Any]:
        """Runs a request from `serialize` in the next idle worker."""
        if self._executor is None:
            with use_fork_start_method():
                self._executor = ProcessPoolExecutor(
                    self.num_workers, initializer=_initialize_worker, initargs=(self._persistent_objects,)
                )
        return self._executor.submit(_run_request, payload, self._pin_memory)

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)
            self._executor = None


class _RequestPickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, persistent_objects: list[Any]) -> None:
        super().__init__(file)
        self.index_by_id = {id(value): index for index, value in enumerate(persistent_objects)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.index_by_id:
            return _get_persistent_object, (self.index_by_id[id(value)],)
        return NotImplemented


def _get_persistent_object(index: int) -> Any:
    return _persistent_objects[index]


def _run_request(payload: bytes, pin_memory: bool) -> SerializedBatch:
    return SerializedBatch(pickle.loads(payload)(), pin_memory)


def _initialize_worker(persistent_objects: list[Any]) -> None:
    gc.freeze()  # collecting the parent's objects could call CUDA, which is unsafe after fork
    _persistent_objects[:] = persistent_objects
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # The training process handles Ctrl-C and Slurm's preemption signal, and then shuts down its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()
