"""Talking to a server over HTTP, and what each kind of failure means."""

import functools
import os
import socket
import ssl
from dataclasses import dataclass
from typing import Any

import httpx

from draftmill.errors import EngineError

CONNECT_SECONDS = 10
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


def _client_options(url: str, credentials: Credentials, timeout: float) -> dict[str, Any]:
    # No proxy from the environment: it would cut long answers short, and see the key.
    limits = httpx.Timeout(timeout, connect=CONNECT_SECONDS)
    return {"base_url": url, "headers": credentials.headers(), "timeout": limits, "trust_env": False}


def blocking_client(url: str, credentials: Credentials, timeout: float) -> httpx.Client:
    return httpx.Client(verify=_tls(), **_client_options(url, credentials, timeout))


def async_client(url: str, credentials: Credentials, timeout: float) -> httpx.AsyncClient:
    transport = httpx.AsyncHTTPTransport(
        verify=_tls(),
        limits=httpx.Limits(keepalive_expiry=2),  # Both engines close an idle connection after 5 seconds.
        socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *_TCP_KEEPALIVE],
    )
    return httpx.AsyncClient(transport=transport, **_client_options(url, credentials, timeout))


def parse_reply(response: httpx.Response, credentials: Credentials) -> dict[str, Any]:
    status = response.status_code
    where = str(response.url)
    try:
        body = response.json()
    except ValueError:
        body = None
    if status == 200:
        if not isinstance(body, dict):
            raise ServerFaultError(f"{where} answered with something other than a JSON object")
        return body
    if status in (401, 403):
        raise EngineError(f"{where} refused the API key (HTTP {status}); put the right one in {credentials.variable}")

    detail = body.get("error", body) if isinstance(body, dict) else response.text
    detail = detail.get("message", detail) if isinstance(detail, dict) else detail
    message = f"HTTP {status}: {' '.join(credentials.redact(str(detail)).split())[:300]}"
    # The second is how SGLang itself says so, past --max-queued-requests.
    if status == 429 or (status == 503 and "queue is full" in message):
        wait = response.headers.get("Retry-After", "")
        raise BusyError(message, min(float(wait), 300) if wait.isdecimal() else 0)
    if status >= 500:
        raise ServerFaultError(message)
    if status in (400, 413, 422):
        raise RefusedError(message)
    raise EngineError(f"{where} answered {message}; is that the address of a server of engine.kind?")
