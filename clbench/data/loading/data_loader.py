"""The data loader: collates batches of preselected samples, in the calling process or in persistent workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Any

from clbench.data.loading.collation import ImageAndTexts
from clbench.data.loading.worker_pool import WorkerPool
from clbench.utils.seeding import fork_seeded_torch_rng

CollateFn = Callable[[Sequence[ImageAndTexts]], Any]
SampleBatches = Iterable[Sequence[ImageAndTexts]]
StreamKey = tuple[int | str, ...]

#: A stream has `num_workers` plus this many batches in flight.
EXTRA_PREFETCH_BATCH_COUNT = 2
#: One stream of task batches and one of wild batches, for both the current and the next epoch.
MAX_PREFETCHED_STREAM_COUNT = 4


@dataclass(frozen=True)
class _BatchRequest:
    """A callable that collates one batch. Equal requests return equal batches in any process."""

    samples: Sequence[ImageAndTexts]
    collate_fn: CollateFn
    seed_key: StreamKey

    def __call__(self) -> Any:
        with fork_seeded_torch_rng(*self.seed_key):
            return self.collate_fn(self.samples)


class PooledDataLoader:
    """Replaces torch's DataLoader, which would need separate workers for each stream of batches.

    Args:
        num_workers: The number of worker processes, which run until `close`. With 0, the caller collates.
        pin_memory: Whether batches from workers are received into pinned memory.
        persistent_objects: Objects that are sent to each worker only once, such as the image store and the tokenizer.
    """

    def __init__(self, num_workers: int = 0, pin_memory: bool = False, persistent_objects: Iterable[Any] = ()) -> None:
        self._pool = WorkerPool(num_workers, pin_memory, list(persistent_objects))
        self._prefetch_count = num_workers + EXTRA_PREFETCH_BATCH_COUNT
        #: The futures that `prefetch` submitted, by stream key and serialized request.
        self._prefetched: dict[StreamKey, dict[bytes, Future[Any]]] = {}

    @property
    def has_workers(self) -> bool:
        return self._pool.num_workers > 0

    def __call__(self, batches: SampleBatches, collate_fn: CollateFn, *stream_key: int | str) -> Iterator[Any]:
        """Yields `collate_fn(samples)` for each element of `batches`. `stream_key` seeds the augmentation."""
        requests = _make_requests(batches, collate_fn, stream_key)
        if not self.has_workers:
            return (request() for request in requests)
        return self._load_in_workers(requests, self._prefetched.pop(stream_key, {}))

    def prefetch(self, batches: SampleBatches, collate_fn: CollateFn, *stream_key: int | str) -> None:
        """Submits the first batches of an upcoming call with the same arguments, so that it does not wait for them."""
        if stream_key in self._prefetched:
            return
        requests = islice(_make_requests(batches, collate_fn, stream_key), self._prefetch_count)
        self._prefetched[stream_key] = {
            payload: self._pool.submit(payload) for payload in map(self._pool.serialize, requests)
        }
        if len(self._prefetched) > MAX_PREFETCHED_STREAM_COUNT:
            del self._prefetched[next(iter(self._prefetched))]

    def close(self) -> None:
        self._prefetched.clear()
        self._pool.close()

    def _load_in_workers(
        self, requests: Iterator[_BatchRequest], prefetched: dict[bytes, Future[Any]]
    ) -> Iterator[Any]:
        pending: deque[Future[Any]] = deque()
        for payload in map(self._pool.serialize, requests):
            pending.append(prefetched.pop(payload) if payload in prefetched else self._pool.submit(payload))
            if len(pending) == self._prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _make_requests(batches: SampleBatches, collate_fn: CollateFn, stream_key: StreamKey) -> Iterator[_BatchRequest]:
    return (_BatchRequest(samples, collate_fn, (*stream_key, index)) for index, samples in enumerate(batches))
