"""Threads that work on whole shards. Copying, hashing and writing release the GIL, so they run side by side."""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

SHARD_WORKERS = min(8, max(2, len(os.sched_getaffinity(0)) // 2))
_slots = threading.BoundedSemaphore(SHARD_WORKERS)
"""All datasets share these, which bounds the shards that the process has in hand."""


@contextmanager
def in_background() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Yields a function that hands work over, and waits only while every worker is busy. All ends with the block."""
    pending: deque[Future[object]] = deque()
    with ThreadPoolExecutor(SHARD_WORKERS, thread_name_prefix="shard-worker") as threads:

        def submit(work: Callable[[], object]) -> None:
            while pending and pending[0].done():
                pending.popleft().result()
            pending.append(_start(threads, work))

        yield submit
        for future in pending:
            future.result()


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Works ahead of the caller, by as many items as there are workers."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(SHARD_WORKERS, thread_name_prefix="shard-worker") as threads:
        for item in items:
            if len(pending) == SHARD_WORKERS:
                yield pending.popleft().result()
            pending.append(_start(threads, partial(function, item)))
        while pending:
            yield pending.popleft().result()


def _start(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
    _slots.acquire()
    future = threads.submit(contextvars.copy_context().run, work)
    future.add_done_callback(lambda _: _slots.release())
    return future
