"""Talking to a server over HTTP, and what each kind of failure means."""

import asyncio
import functools
import json
import os
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import httpx

from draftmill.errors import EngineError, first_line

CONNECT_SECONDS = 10
ABORT_SECONDS = 3
_IDLE_SECONDS = 2
"""Both engines close an idle connection after 5 seconds."""
# An answer can be silent for an hour, and a host that loses power says nothing. These notice that in two minutes.
_TCP_KEEPALIVE = [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 4))
    if hasattr(socket, name)
]


class RefusedError(Exception):
    """The server can't take this sample, and never will."""


class TransientError(Exception):
    """Worth another try."""


class BusyError(TransientError):
    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ServerFaultError(TransientError):
    """The server may be down, so it gets no more work until it has been checked."""


@dataclass(frozen=True)
class Call:
    """A request for tokens, and the request that gives it up."""

    request_id: str
    path: str
    body: dict[str, Any]
    abort_path: str
    abort_body: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    output_ids: list[int]
    prompt_tokens: int
    output_tokens: int
    """The server's own counts, against which the ids are checked."""
    stopped: bool
    logprobs: list[float]
    rivals: list[dict[int, float]]
    verification_steps: int | None


class Credentials:
    """The API key: a launched server's, or else the environment's. It goes nowhere but into a header."""

    def __init__(self, variable: str, key: str | None = None) -> None:
        self.variable = variable
        self._key = key or os.environ.get(variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise EngineError(f"the API key in {variable} holds characters that a header can't")

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def redact(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def blocking_client(url: str, credentials: Credentials, timeout: float) -> httpx.Client:
    # No proxy from the environment: it would cut long answers short, and see the key.
    limits = httpx.Timeout(timeout, connect=CONNECT_SECONDS)
    return httpx.Client(base_url=url, headers=credentials.headers(), timeout=limits, trust_env=False, verify=_tls())


class Caller:
    """Sends the samples' requests, from the event loop that it was made in.

    It uses aiohttp, since httpx took about half of the worker's time for a short sample.
    """

    def __init__(self, credentials: Credentials, timeout: float) -> None:
        self._credentials = credentials
        self._timeout = timeout
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=_tls(), socket_factory=_socket_with_keepalive
        )
        self._session = aiohttp.ClientSession(connector=connector, headers=credentials.headers(), trust_env=False)

    async def send(self, url: str, call: Call) -> dict[str, Any]:
        """Tells the server if it gives the request up, so that no GPU works on for nobody."""
        try:
            response, content = await self._post(url + call.path, call.body, self._timeout)
        except aiohttp.ClientError as error:  # First, since a connection that times out is a TimeoutError too.
            raise ServerFaultError(first_line(error)) from None
        except (asyncio.CancelledError, TimeoutError) as error:
            with suppress(aiohttp.ClientError, TimeoutError):
                await self._post(url + call.abort_path, call.abort_body, ABORT_SECONDS)
            if isinstance(error, TimeoutError):
                raise ServerFaultError("no answer within engine.timeout_minutes") from None
            raise
        wait = response.headers.get("Retry-After", "")
        return _read_body(url + call.path, response.status, content, wait, self._credentials)

    async def close(self) -> None:
        await self._session.close()

    async def _post(self, url: str, body: dict[str, Any], seconds: float) -> tuple[aiohttp.ClientResponse, bytes]:
        timeout = aiohttp.ClientTimeout(total=seconds, connect=CONNECT_SECONDS)
        async with self._session.post(url, json=body, timeout=timeout, allow_redirects=False) as response:
            return response, await response.read()


def _socket_with_keepalive(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *_TCP_KEEPALIVE]:
        made.setsockopt(*option)
    return made


def parse_reply(response: httpx.Response, credentials: Credentials) -> dict[str, Any]:
    wait = response.headers.get("Retry-After", "")
    return _read_body(str(response.url), response.status_code, response.content, wait, credentials)


def _read_body(where: str, status: int, content: bytes, wait: str, credentials: Credentials) -> dict[str, Any]:
    try:
        body = json.loads(content)
    except ValueError:
        body = None
    if status == 200:
        if not isinstance(body, dict):
            raise ServerFaultError(f"{where} answered with something other than a JSON object")
        return body
    if status in (401, 403):
        raise EngineError(f"{where} refused the API key (HTTP {status}); put the right one in {credentials.variable}")

    detail = body.get("error", body) if isinstance(body, dict) else content.decode(errors="replace")
    detail = detail.get("message", detail) if isinstance(detail, dict) else detail
    message = f"HTTP {status}: {' '.join(credentials.redact(str(detail)).split())[:300]}"
    # The second is how SGLang itself says so, past --max-queued-requests.
    if status == 429 or (status == 503 and "queue is full" in message):
        raise BusyError(message, min(float(wait), 300) if wait.isdecimal() else 0)
    if status >= 500:
        raise ServerFaultError(message)
    if status in (400, 413, 422):
        raise RefusedError(message)
    raise EngineError(f"{where} answered {message}; is that the address of a server of engine.kind?")
