"""A middleware that runs inside vLLM's API server. It imports nothing of draftmill, since a launch copies this file.

vLLM's key guards only some paths: /invocations generates without it. And it tells which layers it captures only in a
mode for developers, which opens many more.
"""

import json
import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

DESCRIPTION_PATH = "/v1/draftmill"
_OPEN_PATHS = ("/health",)

Send = Callable[[dict[str, Any]], Awaitable[None]]


class Guard:
    """Asks for the server's key on every path, and describes the server at `DESCRIPTION_PATH`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: object, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS:
            await self._app(scope, receive, send)
        elif not _has_key(scope):
            await _reply(send, 401, {"error": "Unauthorized"})
        elif scope["path"] == DESCRIPTION_PATH:
            await _reply(send, 200, _describe(scope["app"].state.vllm_config))
        else:
            await self._app(scope, receive, send)


def _has_key(scope: dict[str, Any]) -> bool:
    """A server that was given no key stays open, as it is without this."""
    keys = [key for key in scope["app"].state.args.api_key or [os.environ.get("VLLM_API_KEY")] if key]
    given = dict(scope["headers"]).get(b"authorization", b"")
    return not keys or any(secrets.compare_digest(given, f"Bearer {key}".encode()) for key in keys)


def _describe(config: Any) -> dict[str, Any]:
    model = config.model_config
    speculation = config.speculative_config
    is_capturing = speculation is not None and speculation.method == "extract_hidden_states"
    return {
        "architectures": model.architectures,
        "revision": model.revision,
        "load_format": str(config.load_config.load_format),
        "has_overrides": bool(model.hf_overrides),
        "layer_ids": speculation.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids if is_capturing else [],
    }


async def _reply(send: Send, status: int, body: dict[str, Any]) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps(body).encode()})
