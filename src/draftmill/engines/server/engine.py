"""The target on servers: ones that are running, or one that we launch."""

import asyncio
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import httpx
import numpy as np

from draftmill.engines.protocol import (
    Completion,
    ExtractionRequest,
    GenerationRequest,
    MemoryFit,
    Refusal,
    Sampling,
    TokenIds,
)
from draftmill.engines.server.checks import CHECK_SECONDS, ServerLimits, SilentSpoolError
from draftmill.engines.server.host import MAX_BYTES_PER_SERVER, shared_memory, weight_bytes
from draftmill.engines.server.http import (
    Call,
    Credentials,
    RefusedError,
    Reply,
    ServerFaultError,
    TransientError,
    blocking_client,
)
from draftmill.engines.server.launcher import LaunchedServer
from draftmill.engines.server.pool import Server, ServerPool, Slot, UnreachableError
from draftmill.engines.server.spool import POLL_SECONDS, ByteBudget, Spool
from draftmill.engines.serving import Program, Speculation
from draftmill.errors import EngineError, first_line
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.runtime.devices import claim_device, release_memory
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.gpus import Gpu, list_gpus
from draftmill.runtime.progress import raise_if_stopped
from draftmill.store.states import SampleStates, with_layers
from draftmill.target import Target
from draftmill.target.weight_files import download_weights

logger = logging.getLogger(__name__)

OwnSpool = TypeVar("OwnSpool", bound=Spool)

EXTRACTIONS_AHEAD = 64
"""The limit holds for each server and dataset. Large samples meet the spool's budget of bytes first."""
_GIVEN_UP_SECONDS = 1800
"""While other files keep arriving, a request waits this long for its own."""


@dataclass(frozen=True)
class Asked:
    """What a request for an answer is to bring, beside its tokens."""

    sampling: Sampling
    logprobs: bool
    rivals: int
    captures: bool
    seeded: bool


@dataclass(frozen=True)
class _Connection(Generic[OwnSpool]):
    urls: Sequence[str]
    pool: ServerPool
    spool: OwnSpool | None
    budget: ByteBudget
    credentials: Credentials


@dataclass(frozen=True)
class _Answer:
    rid: str
    request: GenerationRequest
    completion: Completion
    capturing: tuple[Server, ServerLimits] | None
    """The server that has its states, and the limits that it had then. A restart gives it new ones."""


class ServerClient(ABC, Generic[OwnSpool]):
    """`extract` can be asked for any of the `layers`. A `speculation` needs a launched server."""

    program: Program

    def __init__(
        self,
        target: Target,
        settings: EngineSettings,
        layers: Sequence[int] | None = None,
        speculation: Speculation | None = None,
        trainer_gpus: int = 0,
    ) -> None:
        self._trainer_gpus = trainer_gpus
        self._target = target
        self.settings = settings
        self._layers = layers
        self._speculation = speculation
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._connection: _Connection[OwnSpool] | EngineError | None = None
        self._has_missed_states = False
        self._silent: set[str] = set()
        """Servers whose states did not come while they generated. Waiting for more would hold their slots."""

    @abstractmethod
    def forget(self) -> None:
        """Keeps later requests from gaining by what the server has cached of earlier ones."""

    @abstractmethod
    def _generation_call(self, request: GenerationRequest, asked: Asked, spool: OwnSpool | None) -> Call: ...

    @abstractmethod
    def _capture_call(self, request: ExtractionRequest, spool: OwnSpool) -> Call: ...

    @abstractmethod
    def _read_reply(self, body: dict[str, Any]) -> Reply:
        """Raises a TransientError if the server gave the request up."""

    @abstractmethod
    def _open_spool(self, folder: Path) -> OwnSpool | None: ...

    @abstractmethod
    def _check(self, url: str, client: httpx.Client, credentials: Credentials, spool: OwnSpool | None) -> ServerLimits:
        """Raises an EngineError unless the server is what the recipe means."""

    @abstractmethod
    def _beside_trainer(self, launch: LaunchSettings) -> Sequence[str]:
        """Gives the flags that leave the trainer its share of this host's GPUs."""

    @abstractmethod
    def _fit(self, settings: EngineSettings, weights: int, gpus: Sequence[Gpu]) -> MemoryFit | None: ...

    @abstractmethod
    def _launch(self, launch: LaunchSettings, spool: Path) -> LaunchedServer: ...

    @property
    def kind(self) -> str:
        return self.program.kind

    def connect(self) -> None:
        """Launches and checks the servers now, and not at the first request."""
        self._connected()

    def generate(
        self,
        groups: Iterable[Sequence[GenerationRequest]],
        sampling: Sampling,
        *,
        layers: Sequence[int] = (),
        logprobs: bool = True,
        rivals: int = 0,
        in_flight: int | None = None,
    ) -> Generator[Completion | Refusal, None, None]:
        # A server that someone else has started may give them after temperature.
        logprobs = logprobs and (self.settings.launch is not None or sampling.temperature in (0, 1))
        spool = self._spool(layers) if layers else None
        connection = self._connected()
        unread = set[str]()

        async def answer(slot: Slot, request: GenerationRequest) -> _Answer:
            limits = self._checked_limits(slot, request.prompt_ids)
            wanted = request.max_new_tokens
            room = limits.max_tokens - len(request.prompt_ids)
            # A smaller server must not decide where an answer ends: the fingerprint doesn't know of it.
            if room < (1 if limits.has_full_context else wanted):
                raise self._too_long(len(request.prompt_ids) + wanted, limits)
            request = replace(request, max_new_tokens=min(wanted, room))
            captures = bool(spool) and slot.server.url not in self._silent
            asked = Asked(sampling, logprobs, rivals, captures, limits.repeats_with_seeds)
            call = self._generation_call(request, asked, connection.spool)
            if captures:
                unread.add(call.request_id)
            sent = time.perf_counter()
            reply = await self._send(slot, call)
            completion = self._completion(request, reply, time.perf_counter() - sent)
            return _Answer(call.request_id, request, completion, (slot.server, limits) if captures else None)

        async def with_states(answered: _Answer) -> _Answer:
            states = await self._collect_states(spool, layers, answered) if spool else None
            return replace(answered, completion=replace(answered.completion, states=states))

        # Twice the slots, so that none waits while the caller is busy with a shard.
        ahead = in_flight or 2 * connection.pool.capacity
        results = connection.pool.map(chain.from_iterable(groups), answer, ahead, with_states)
        with _cleared(connection, unread), closing(results):
            for result in results:
                if not isinstance(result, Refusal):
                    unread.discard(result.rid)
                    connection.budget.release(result.rid)
                yield result if isinstance(result, Refusal) else result.completion

    def _completion(self, request: GenerationRequest, reply: Reply, seconds: float) -> Completion:
        output = reply.output_ids
        wanted = request.max_new_tokens
        if not output or (len(output), len(request.prompt_ids)) != (reply.output_tokens, reply.prompt_tokens):
            raise TransientError("the reply's token counts don't match its ids or the prompt")
        stopped = reply.stopped or output[-1] in self._target.stop_token_ids
        if not stopped and len(output) < wanted:
            raise RefusedError(f"the server cut the answer at {len(output)} of {wanted} tokens, by its own limit")
        return Completion(
            request.sample_id,
            output,
            "stop" if stopped else "length",
            reply.logprobs,
            reply.verification_steps,
            rivals=reply.rivals,
            seconds=seconds,
        )

    async def _collect_states(self, spool: Spool, layers: Sequence[int], answered: _Answer) -> SampleStates | None:
        """Gives None if they don't come. An answer is worth far more than its states, which a second pass can make."""
        if answered.capturing is None:
            return None
        server, limits = answered.capturing
        request = answered.request
        tokens = np.concatenate([request.prompt_ids, answered.completion.output_ids], dtype=np.int32)
        whole = ExtractionRequest(request.sample_id, tokens, len(request.prompt_ids))
        try:
            await self._reserve(spool, answered.rid, whole)
            spool.announce_rows(answered.rid, len(tokens) - 1)
            if not await _states_arrive(spool, answered.rid, server, limits) and server.limits is limits:
                self._silent.add(server.url)
            return await asyncio.to_thread(self._take, spool, layers, answered.rid, whole)
        except EngineError as error:
            if not self._has_missed_states:
                logger.warning("%s. Such samples are extracted in a second pass", error)
            self._has_missed_states = True
            return None

    async def _reserve(self, spool: Spool, rid: str, request: ExtractionRequest) -> None:
        """Waits until the request's states fit the budget."""
        values = (len(self._layers or ()) + 1) * self._target.shape.hidden_size * len(request.token_ids)
        size = values * (4 if self._target.dtype == "float32" else 2)
        connection = self._connection
        if isinstance(connection, _Connection):
            await connection.budget.reserve(rid, size)
        free = spool.free_bytes()
        if size > free:
            raise EngineError(
                f"engine.spool: {spool.folder} has {in_bytes(free)} free, and the states of sample "
                f"{request.sample_id} take {in_bytes(size)}; name a folder with more space"
            )

    def _take(self, spool: Spool, layers: Sequence[int], rid: str, request: ExtractionRequest) -> SampleStates:
        return with_layers(spool.take(rid, request, self._target.shape.hidden_size), self._layers or (), layers)

    def _spool(self, layers: Sequence[int]) -> OwnSpool:
        spool = self._connected().spool
        if spool is None or not set(layers) <= set(spool.layers):
            raise EngineError(f"this engine was not set up to capture layers {list(layers)}")
        return spool

    def extract(
        self, groups: Iterable[Sequence[ExtractionRequest]], layers: Sequence[int]
    ) -> Iterator[SampleStates | Refusal]:
        spool = self._spool(layers)
        connection = self._connected()
        unread = set[str]()

        async def capture(slot: Slot, request: ExtractionRequest) -> tuple[str, SampleStates]:
            limits = self._checked_limits(slot, request.token_ids)
            if len(request.token_ids) > limits.max_tokens:
                raise self._too_long(len(request.token_ids), limits)
            call = self._capture_call(request, spool)
            rid = call.request_id
            unread.add(rid)
            try:
                await self._reserve(spool, rid, request)
                limits = self._checked_limits(slot, request.token_ids)  # It may have gone down during the wait.
                await self._send(slot, call)
                if not await _states_arrive(spool, rid, slot.server, limits):
                    raise ServerFaultError(f"the server answered, but no states came to {spool.folder}")
                return rid, await asyncio.to_thread(self._take, spool, layers, rid, request)
            except BaseException:
                connection.budget.release(rid)
                raise

        ahead = EXTRACTIONS_AHEAD * max(1, len(self.settings.urls))
        results = connection.pool.map(chain.from_iterable(groups), capture, ahead)
        with _cleared(connection, unread), closing(results):
            for result in results:
                if not isinstance(result, Refusal):
                    unread.discard(result[0])
                    connection.budget.release(result[0])
                yield result if isinstance(result, Refusal) else result[1]

    def release(self) -> None:
        with self._lock:
            self._connection = None
            self._resources.close()

    async def _send(self, slot: Slot, call: Call) -> Reply:
        body = await slot.send(call)
        try:
            return self._read_reply(body)
        except (KeyError, ValueError, TypeError) as error:
            raise ServerFaultError(f"the reply is not as {self.program.title} gives it: {error!r}") from None

    def _too_long(self, tokens: int, limits: ServerLimits) -> RefusedError:
        return RefusedError(
            f"it needs room for {tokens:,} tokens, and the server has {limits.max_tokens:,}; "
            f"see its {self.program.context_flag}"
        )

    def _checked_limits(self, slot: Slot, token_ids: TokenIds) -> ServerLimits:
        """An id outside the vocabulary would kill SGLang."""
        if not len(token_ids):
            raise RefusedError("it has no tokens")
        if token_ids.min() < 0 or token_ids.max() >= self._target.shape.vocab_size:
            raise RefusedError(f"it has a token outside the vocabulary of {self._target.shape.vocab_size}")
        if slot.server.limits is None:
            raise TransientError("the server is down")
        return slot.server.limits

    def _connected(self) -> _Connection[OwnSpool]:
        with self._lock:
            raise_if_stopped()
            if self._connection is None:
                try:
                    self._connection = self._open()
                except EngineError as error:
                    if isinstance(error, ConnectionError):  # The task is tried again, and so is this.
                        raise
                    self._connection = error  # Or each dataset would wait through a launch of its own.
                finally:
                    if not isinstance(self._connection, _Connection):
                        self._resources.close()
            if isinstance(self._connection, EngineError):
                raise self._connection
            return self._connection

    def _open(self) -> _Connection[OwnSpool]:
        settings = self.settings
        urls = settings.urls
        launched = None
        folder = Path(settings.spool) if settings.spool else None
        if settings.launch is not None:
            claim_device()
            release_memory()
            download_weights(self._target)  # Half a terabyte must not count against engine.launch.startup_minutes.
            settings = self._fitted(settings.launch)
            assert settings.launch
            folder = folder or self._resources.enter_context(scratch_folder(shared_memory())) / "spool"
            launched = self._launch(settings.launch, folder)
            self._resources.callback(launched.stop)
            urls = (launched.url,)
        spool = self._open_spool(folder) if folder else None
        if spool:
            self._resources.callback(spool.close)
            spool.remove_stale()
        credentials = Credentials(settings.key_variable, launched.api_key if launched else None)
        admitted: set[str] = set()

        def admit(url: str) -> ServerLimits:
            if launched:
                launched.ensure_running()
            try:
                with blocking_client(url, credentials, CHECK_SECONDS) as client:
                    limits = self._check(url, client, credentials, spool)
            except httpx.RequestError as error:
                raise ServerFaultError(first_line(error)) from None
            except RefusedError as error:
                raise EngineError(f"{url} refused a first request, with {error}") from None
            except SilentSpoolError:
                if url in admitted:  # Its spool worked before, so the disk may only be slow.
                    raise ServerFaultError("its states don't reach the spool") from None
                raise
            admitted.add(url)
            return limits

        try:
            pool = ServerPool(urls, settings, credentials, admit)
        except UnreachableError as error:
            raise launched.first_request_failure() if launched else error from None
        self._resources.callback(pool.close)
        max_bytes = min(MAX_BYTES_PER_SERVER * len(urls), spool.free_bytes() // 2) if spool else 0
        return _Connection(urls, pool, spool, ByteBudget(max_bytes), credentials)

    def _fitted(self, launch: LaunchSettings) -> EngineSettings:
        """Gives the settings with the flags and the concurrency that this host's GPUs ask for."""
        gpus = list_gpus()
        if gpus and self._trainer_gpus:
            launch = launch.with_flags(self._beside_trainer(launch))
        settings = self.settings.model_copy(update={"launch": launch})
        fit = self._fit(settings, weight_bytes(self._target), gpus) if gpus else None
        if fit is None:
            return settings
        if fit.flags or fit.concurrency != settings.concurrency:
            chosen = " ".join(fit.flags) or "its own memory settings"
            title = self.program.title
            logger.info("To fit the GPUs, %s gets %s, and %d requests at a time", title, chosen, fit.concurrency)
        return settings.model_copy(update={"launch": launch.with_flags(fit.flags), "concurrency": fit.concurrency})


async def _states_arrive(spool: Spool, rid: str, server: Server, limits: ServerLimits) -> bool:
    """The reply comes before the file, and the server can die between the two."""
    replied = time.monotonic()
    while not spool.has_answer(rid):
        # While other files keep arriving the server is only behind, but it may also have given this request up.
        given_up = time.monotonic() - replied > _GIVEN_UP_SECONDS
        if given_up or spool.is_silent_since(replied) or server.limits is not limits:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True


@contextmanager
def _cleared(connection: _Connection[Any], unread: set[str]) -> Iterator[None]:
    try:
        yield
    finally:
        for rid in list(unread):
            connection.budget.release(rid)
            if connection.spool:
                connection.spool.discard(rid)
