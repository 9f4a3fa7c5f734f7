"""The target on SGLang servers: ones that are running, or one that we launch."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

import httpx
import numpy as np

from draftmill.engines.protocol import Completion, ExtractionRequest, GenerationRequest, Refusal, Sampling, TokenIds
from draftmill.engines.serving import Speculation
from draftmill.engines.sglang.capture import ABANDONED_SECONDS
from draftmill.engines.sglang.checks import Capture, ServerLimits, SilentSpoolError, check_server
from draftmill.engines.sglang.command import capture_flags, capture_ids, launch_flags, serving_flags
from draftmill.engines.sglang.host import beside_trainer, fit_here, fitted
from draftmill.engines.sglang.http import (
    Credentials,
    RefusedError,
    ServerFaultError,
    TransientError,
    blocking_client,
    capture_payload,
    generation_payload,
    marked,
)
from draftmill.engines.sglang.launcher import LaunchedServer
from draftmill.engines.sglang.pool import Server, ServerPool, Slot
from draftmill.engines.sglang.spool import MAX_BYTES_PER_SERVER, POLL_SECONDS, ByteBudget, Spool
from draftmill.errors import EngineError, first_line
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.runtime.devices import claim_device, release_memory
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.progress import raise_if_stopped
from draftmill.store.states import SampleStates, with_layers
from draftmill.target import Target
from draftmill.target.weight_files import download_weights

logger = logging.getLogger(__name__)

EXTRACTIONS_AHEAD = 64
"""The limit holds for each server and dataset. Large samples meet the spool's budget of bytes first."""
_IDLE_SECONDS = 120
"""How long requests that were given up may take to leave the server."""


@dataclass(frozen=True)
class _Connection:
    urls: Sequence[str]
    pool: ServerPool
    capture: Capture | None
    budget: ByteBudget
    credentials: Credentials


@dataclass(frozen=True)
class _Answer:
    rid: str
    request: GenerationRequest
    completion: Completion
    capturing: tuple[Server, ServerLimits] | None
    """The server that has its states, and the limits that it had then. A restart gives it new ones."""


class SGLangEngine:
    """`extract` can be asked for any of the `layers`. A `speculation` needs a launched server."""

    kind = "sglang"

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
        self._connection: _Connection | EngineError | None = None
        self._has_missed_states = False
        self._silent: set[str] = set()
        """Servers whose states did not come while they generated. Waiting for more would hold their slots."""

    def connect(self) -> None:
        """Launch and check the servers now, and not at the first request."""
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
        # Unless it was started with SGLANG_RETURN_ORIGINAL_LOGPROB, a server gives them after temperature.
        logprobs = logprobs and (self.settings.launch is not None or sampling.temperature in (0, 1))
        stops = list(self._target.stop_token_ids)
        spool = self._spool(layers) if layers else None
        unread = set[str]()

        async def answer(slot: Slot, request: GenerationRequest) -> _Answer:
            limits = self._checked_limits(slot, request.prompt_ids)
            wanted = request.max_new_tokens
            room = limits.max_tokens - len(request.prompt_ids)
            # A smaller server must not decide where an answer ends: the fingerprint doesn't know of it.
            if room < (1 if limits.has_full_context else wanted):
                raise RefusedError(_too_long(len(request.prompt_ids) + wanted, limits))
            wanted = min(wanted, room)
            payload = generation_payload(
                request, sampling, wanted, stops, logprobs=logprobs, seeded=limits.repeats_with_seeds
            )
            if captures := bool(spool) and slot.server.url not in self._silent:
                payload |= marked(len(request.prompt_ids))
                unread.add(payload["rid"])
            if rivals:
                payload |= {"return_logprob": True, "top_logprobs_num": rivals}
            sent = time.perf_counter()
            reply = await slot.generate(payload)
            seconds = time.perf_counter() - sent

            output = reply["output_ids"]
            meta = reply["meta_info"]
            if (
                not output
                or len(output) != meta["completion_tokens"]
                or meta["prompt_tokens"] != len(request.prompt_ids)
            ):
                raise TransientError("the reply's token counts don't match its ids or the prompt")
            stopped = output[-1] in stops or meta["finish_reason"]["type"] == "stop"
            if not stopped and len(output) < wanted:
                raise RefusedError(f"the server cut the answer at {len(output)} of {wanted} tokens, by its own limit")
            scores = [math.nan if score is None else score for score, *_ in meta.get("output_token_logprobs") or ()]
            reason: Literal["stop", "length"] = "stop" if stopped else "length"
            likeliest = [{token: score for score, token, _ in top} for top in meta.get("output_top_logprobs") or ()]
            steps = meta.get("spec_verify_ct")
            completion = Completion(request.sample_id, output, reason, scores, steps, rivals=likeliest, seconds=seconds)
            return _Answer(payload["rid"], request, completion, (slot.server, limits) if captures else None)

        async def with_states(answered: _Answer) -> _Answer:
            states = await self._collect_states(spool, layers, answered) if spool else None
            return replace(answered, completion=replace(answered.completion, states=states))

        connection = self._connected()
        # Twice the slots, so that none waits while the caller is busy with a shard.
        ahead = in_flight or 2 * connection.pool.capacity
        results = connection.pool.map(chain.from_iterable(groups), answer, ahead, with_states)
        with _cleared(connection, unread), closing(results):
            for result in results:
                if not isinstance(result, Refusal):
                    unread.discard(result.rid)
                    connection.budget.release(result.rid)
                yield result if isinstance(result, Refusal) else result.completion

    def forget(self) -> None:
        connection = self._connected()
        (url,) = connection.urls
        try:
            with blocking_client(url, connection.credentials, 2 * _IDLE_SECONDS) as client:
                client.post("/flush_cache", params={"timeout": _IDLE_SECONDS}).raise_for_status()
        except httpx.HTTPError as error:
            raise EngineError(f"SGLang did not empty its cache: {first_line(error)}") from None

    async def _collect_states(self, spool: Spool, layers: Sequence[int], answered: _Answer) -> SampleStates | None:
        """Gives None if they don't come. An answer is worth far more than its states, which a second pass can make."""
        if answered.capturing is None:
            return None
        (server, limits) = answered.capturing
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

    def _spool(self, layers: Sequence[int]) -> Spool:
        capture = self._connected().capture
        if capture is None or not set(layers) <= set(capture.layers):
            raise EngineError(f"this engine was not set up to capture layers {list(layers)}")
        return capture.spool

    def extract(
        self, groups: Iterable[Sequence[ExtractionRequest]], layers: Sequence[int]
    ) -> Iterator[SampleStates | Refusal]:
        spool = self._spool(layers)
        connection = self._connected()
        unread = set[str]()

        async def capture(slot: Slot, request: ExtractionRequest) -> tuple[str, SampleStates]:
            limits = self._checked_limits(slot, request.token_ids)
            if len(request.token_ids) > limits.max_tokens:
                raise RefusedError(_too_long(len(request.token_ids), limits))
            payload = capture_payload(request)
            rid = payload["rid"]
            unread.add(rid)
            try:
                await self._reserve(spool, rid, request)
                limits = self._checked_limits(slot, request.token_ids)  # It may have gone down during the wait.
                await slot.generate(payload)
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

    def _checked_limits(self, slot: Slot, token_ids: TokenIds) -> ServerLimits:
        """An id outside the vocabulary would kill the server."""
        if not len(token_ids):
            raise RefusedError("it has no tokens")
        if token_ids.min() < 0 or token_ids.max() >= self._target.shape.vocab_size:
            raise RefusedError(f"it has a token outside the vocabulary of {self._target.shape.vocab_size}")
        if slot.server.limits is None:
            raise TransientError("the server is down")
        return slot.server.limits

    def _connected(self) -> _Connection:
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

    def _open(self) -> _Connection:
        settings = self.settings
        urls = self.settings.urls
        launched = None
        folder = Path(settings.spool) if settings.spool else None
        if settings.launch is not None:
            claim_device()
            release_memory()
            download_weights(self._target)  # Half a terabyte must not count against engine.launch.startup_minutes.
            settings = beside_trainer(settings, self._target, self._trainer_gpus)
            fit = fit_here(settings, self._target)
            if fit and (fit.flags or fit.concurrency != settings.concurrency):
                chosen = " ".join(fit.flags) or "its own memory settings"
                logger.info("To fit the GPUs, SGLang gets %s, and %d requests at a time", chosen, fit.concurrency)
            settings = fitted(settings, fit)
            assert settings.launch
            launched = LaunchedServer(self._target, settings.launch, self._flags(settings.launch), folder)
            self._resources.callback(launched.stop)
            urls = (launched.url,)
            folder = launched.spool
        capture = Capture(self._layers, Spool(folder, len(self._layers))) if self._layers and folder else None
        if capture:
            capture.spool.remove_stale()
        credentials = Credentials(settings.api_key_variable, launched.api_key if launched else None)
        admitted: set[str] = set()

        def admit(url: str) -> ServerLimits:
            if launched:
                launched.ensure_running()
            try:
                limits = check_server(url, self._target, settings, credentials, capture)
            except SilentSpoolError:
                if url in admitted:  # Its plugin and spool worked before, so the disk may only be slow.
                    raise ServerFaultError("its states don't reach the spool") from None
                raise
            admitted.add(url)
            return limits

        pool = ServerPool(urls, settings, credentials, admit)
        self._resources.callback(pool.close)
        max_bytes = min(MAX_BYTES_PER_SERVER * len(urls), capture.spool.free_bytes() // 2) if capture else 0
        return _Connection(urls, pool, capture, ByteBudget(max_bytes), credentials)

    def _flags(self, launch: LaunchSettings) -> list[str]:
        if self._layers:
            return [*capture_flags(capture_ids(self._target, self._layers)), *launch_flags(launch)]
        return serving_flags(self._target, self._speculation, launch)


async def _states_arrive(spool: Spool, rid: str, server: Server, limits: ServerLimits) -> bool:
    """The reply comes before the file, and the server can die between the two."""
    replied = time.monotonic()
    while not spool.has_answer(rid):
        # While other files keep arriving the plugin is only behind, but it may also have given this request up.
        given_up = time.monotonic() - replied > ABANDONED_SECONDS
        if given_up or spool.is_silent_since(replied) or server.limits is not limits:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True


@contextmanager
def _cleared(connection: _Connection, unread: set[str]) -> Iterator[None]:
    try:
        yield
    finally:
        for rid in list(unread):
            connection.budget.release(rid)
            if connection.capture:
                connection.capture.spool.discard(rid)


def _too_long(tokens: int, limits: ServerLimits) -> str:
    return f"it needs room for {tokens:,} tokens, and the server has {limits.max_tokens:,}; see its --context-length"
