"""How long work reports its progress, and learns that it should stop.

Both travel in context variables, which Prefect copies into each task's thread.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from draftmill.errors import StoppedError

_SECONDS_FOR_A_RATE = 5
"""Results come a batch at a time, so a shorter stretch gives no true rate."""


@dataclass(eq=False)
class Meter:
    label: str
    unit: str
    total: int | None
    resumed: int = 0
    """Work that an earlier run did. It counts as done, but not towards the rate."""
    advanced: int = 0
    note: str = ""
    closed: bool = False
    started: float = field(default_factory=time.monotonic)
    _first: tuple[float, int] | None = None

    @property
    def done(self) -> int:
        return self.resumed + self.advanced

    @property
    def rate(self) -> float:
        return self.advanced / max(time.monotonic() - self.started, 1e-9)

    @property
    def seconds_left(self) -> float | None:
        """Goes by the rate since the first item, whose own wait may have been a server's start."""
        if self.total is None or self._first is None:
            return None
        began, done_then = self._first
        seconds = time.monotonic() - began
        if self.advanced == done_then or seconds < _SECONDS_FOR_A_RATE:
            return None
        return (self.total - self.done) * seconds / (self.advanced - done_then)

    def advance(self, amount: int = 1, note: str = "") -> None:
        self.advanced += amount
        if self.advanced and not self._first:
            self._first = time.monotonic(), self.advanced
        self.note = note
        _notify(self)
        raise_if_stopped()


Watcher = Callable[[Meter], None]

_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


def _notify(meter: Meter) -> None:
    for watcher in _watchers.get():
        watcher(meter)


@contextmanager
def track(label: str, unit: str, total: int | None, resumed: int = 0) -> Iterator[Meter]:
    raise_if_stopped()
    meter = Meter(label, unit, total, resumed)
    _notify(meter)
    try:
        yield meter
    finally:
        meter.closed = True
        _notify(meter)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


@contextmanager
def stop_on_exit() -> Iterator[None]:
    """Threads can't be killed, so those started in this block give up at their next check once it is left."""
    stop = threading.Event()
    token = _stop.set(stop)
    try:
        yield
    finally:
        stop.set()
        _stop.reset(token)


def raise_if_stopped() -> None:
    stop = _stop.get()
    if stop is not None and stop.is_set():
        raise StoppedError("the run was stopped")


def announce_slow_imports() -> None:
    """Comes after the quick checks, so that a mistake which they find is still the only line."""
    if "torch" not in sys.modules:
        logging.getLogger(__name__).info("Loading PyTorch and transformers")
