"""Keeping several servers full, and going on when one fails."""

import asyncio
import contextvars
import logging
import queue
import random
import resource
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from draftmill.engines.protocol import OfSample, Refusal
from draftmill.engines.server.checks import ServerLimits
from draftmill.engines.server.http import (
    BusyError,
    Call,
    Caller,
    Credentials,
    RefusedError,
    ServerFaultError,
    TransientError,
)
from draftmill.errors import DraftmillError, EngineError, StoppedError
from draftmill.recipe import EngineSettings
from draftmill.runtime.progress import raise_if_stopped

logger = logging.getLogger(__name__)

Request = TypeVar("Request", bound=OfSample)
Result = TypeVar("Result")

MAX_FAULTS = 6
# A sample that crashes a server fails all that run beside it. So the more faults a sample has had, the fewer such
# suspects run with it, until it runs as the only one and can be blamed.
SUSPECTS_AT_ONCE = {3: 32, 4: 4, 5: 1}
FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30
RECHECK_SECONDS = 2
OTHER_OPEN_FILES = 512


class UnreachableError(EngineError):
    """No server passed its first check."""


@dataclass(eq=False)
class Server:
    url: str
    limits: ServerLimits | None = None
    """None while it is down."""
    given_up: bool = False
    parked: list["Slot"] = field(default_factory=list)


@dataclass(frozen=True)
class Slot:
    """Room for one request on one server."""

    server: Server
    caller: Caller

    async def send(self, call: Call) -> dict[str, Any]:
        return await self.caller.send(self.server.url, call)


class ServerPool:
    """`admit` checks the server at a URL, at the start and after each fault.

    It raises a `TransientError` while the server is down, and a `DraftmillError` if it will never do.
    """

    def __init__(
        self,
        urls: Sequence[str],
        settings: EngineSettings,
        credentials: Credentials,
        admit: Callable[[str], ServerLimits],
    ) -> None:
        _allow_connections(len(urls) * settings.concurrency)
        self._admit = admit
        self._outage_seconds = 60 * settings.outage_minutes
        self._servers = [Server(url) for url in urls]
        faults = {}
        for server in self._servers:
            try:
                server.limits = admit(server.url)
            except TransientError as error:
                faults[server] = error
        if len(faults) == len(urls):
            raise UnreachableError(f"engine.urls: can't reach {urls[0]}: {faults[self._servers[0]]}")

        self._failure: DraftmillError | None = None
        self._closed = threading.Event()
        self._last_fault = self._last_answer = time.monotonic()
        self._suspects = {faults: asyncio.Semaphore(count) for faults, count in SUSPECTS_AT_ONCE.items()}
        # The loop's thread starts others, which log to the same run and stop with it.
        self._context = contextvars.copy_context()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine-client", daemon=True)
        self._thread.start()

        async def make_caller() -> Caller:
            return Caller(credentials, 60 * settings.timeout_minutes)

        self._caller = asyncio.run_coroutine_threadsafe(make_caller(), self._loop).result()
        self.capacity = len(urls) * settings.concurrency
        self._free: asyncio.Queue[Slot] = asyncio.Queue()
        for server in self._servers * settings.concurrency:
            self._free.put_nowait(Slot(server, self._caller))
        for server, fault in faults.items():
            self._start_recovery(server, fault)

    def map(
        self,
        requests: Iterable[Request],
        work: Callable[[Slot, Request], Awaitable[Result]],
        ahead: int,
        then: Callable[[Result], Awaitable[Result]] | None = None,
    ) -> Generator[Result | Refusal, None, None]:
        """Yields results as they come, with at most `ahead` requests started and not yet handed over.

        `then` finishes a result after its slot has gone to the next request.
        """

        async def run(request: Request) -> Result | Refusal:
            result = await self._with_retries(request, work)
            return result if then is None or isinstance(result, Refusal) else await then(result)

        waiting = iter(requests)
        pending: set[Future[Result | Refusal]] = set()
        done: queue.SimpleQueue[Future[Result | Refusal]] = queue.SimpleQueue()
        try:
            while True:
                raise_if_stopped()
                if self._failure:
                    raise self._failure
                for request in islice(waiting, ahead - len(pending)):
                    future = asyncio.run_coroutine_threadsafe(run(request), self._loop)
                    future.add_done_callback(done.put)
                    pending.add(future)
                if not pending:
                    return
                try:
                    future = done.get(timeout=0.2)
                except queue.Empty:
                    continue
                pending.remove(future)
                if not future.cancelled():  # Only `close` cancels, and it has set the failure.
                    yield future.result()
        finally:
            if not self._closed.is_set():
                for future in pending:
                    future.cancel()

    def close(self) -> None:
        """Aborts what is in flight."""
        self._failure = self._failure or StoppedError("the engine was released")
        self._closed.set()
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            if task and not task.cancelling():  # A second cancel would cut its abort short.
                task.cancel()
        await asyncio.gather(*filter(None, tasks), return_exceptions=True)
        await self._caller.close()

    async def _with_retries(
        self, request: Request, work: Callable[[Slot, Request], Awaitable[Result]]
    ) -> Result | Refusal:
        attempt = faults = 0
        first_try = 0.0
        while True:
            attempt += 1
            async with self._suspects.get(faults) or nullcontext():
                slot = await self._acquire()
                first_try = first_try or time.monotonic()
                try:
                    result = await work(slot, request)
                except RefusedError as error:
                    return Refusal(request.sample_id, str(error))
                except BusyError as error:  # No fault of the sample's, so only time bounds it.
                    if time.monotonic() - max(first_try, self._last_answer) > self._outage_seconds:
                        raise EngineError(f"the servers stayed busy for engine.outage_minutes: {error}") from None
                    await _back_off(attempt, at_least=error.retry_after)
                except TransientError as error:
                    if isinstance(error, ServerFaultError) and slot.server.limits is not None:
                        self._start_recovery(slot.server, error)
                    # A server is readmitted only after it has answered a trial request, so this points at the sample.
                    faults = faults + 1
                    if faults >= MAX_FAULTS:
                        return Refusal(request.sample_id, f"it failed {faults} times, last with: {error}")
                    await _back_off(attempt)
                else:
                    self._last_answer = time.monotonic()
                    return result
                finally:
                    # After the backoff, so that a server that fails fast doesn't draw all the work.
                    self._free.put_nowait(slot)

    async def _acquire(self) -> Slot:
        while (slot := await self._free.get()).server.limits is None:
            slot.server.parked.append(slot)
        return slot

    def _start_recovery(self, server: Server, fault: Exception) -> None:
        server.limits = None
        self._last_fault = time.monotonic()
        # A daemon thread, since a launched server can take half an hour to come back.
        threading.Thread(target=self._context.copy().run, args=(self._recover, server, fault), daemon=True).start()

    def _recover(self, server: Server, fault: Exception) -> None:
        logger.warning("%s gets no work until it answers again: %s", server.url, fault)
        while not self._closed.is_set():
            try:
                limits = self._admit(server.url)
            except TransientError as error:
                all_down = all(other.limits is None for other in self._servers)
                if all_down and time.monotonic() - self._last_fault > self._outage_seconds:
                    self._failure = EngineError(f"no server answered for engine.outage_minutes; {server.url}: {error}")
                    return
                self._closed.wait(RECHECK_SECONDS)
            except Exception as error:  # Unreported, it would leave every request waiting for this server.
                server.given_up = True
                if all(other.given_up for other in self._servers):
                    self._failure = error if isinstance(error, DraftmillError) else EngineError(repr(error))
                else:
                    logger.warning("Going on without %s: %s", server.url, error)
                return
            else:
                with suppress(RuntimeError):  # The loop has just closed.
                    self._loop.call_soon_threadsafe(self._readmit, server, limits)
                return

    def _readmit(self, server: Server, limits: ServerLimits) -> None:
        server.limits = limits
        while server.parked:
            self._free.put_nowait(server.parked.pop())


async def _back_off(attempt: int, at_least: float = 0) -> None:
    longest = min(FIRST_BACKOFF_SECONDS * 2 ** min(attempt - 1, 20), MAX_BACKOFF_SECONDS)
    await asyncio.sleep(max(longest * random.uniform(0.5, 1), at_least))


def _allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files is too few for four servers."""
    needed = count + OTHER_OPEN_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise EngineError(
            f"engine.concurrency: {count:,} connections need {needed:,} open files; the limit is {hard:,}"
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
