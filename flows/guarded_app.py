"""Prefect's server, closed to other sites. Whoever reaches its API can run code as its owner.

Prefect checks the password. A browser would also send it requests on behalf of any page, and of any name that an
attacker resolves to loopback, so those are refused here.
"""

from urllib.parse import urlsplit

from prefect.server.api.server import create_app
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from draftmill.flows.report_pages import REPORTS_PATH, report_page

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


def create_guarded_app() -> ASGIApp:
    prefect = create_app()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = prefect
        if scope["type"] != "lifespan" and not _is_own(Headers(scope=scope)):
            refusal = PlainTextResponse("Only pages at a loopback address may call this server", 403)
            app = refusal if scope["type"] == "http" else WebSocketClose()
        elif scope["type"] == "http" and scope["path"].startswith(REPORTS_PATH):
            app = await run_in_threadpool(report_page, scope["path"].removeprefix(REPORTS_PATH), Headers(scope=scope))
        await app(scope, receive, send)

    return guarded


def _is_own(headers: Headers) -> bool:
    """Any port will do, since a tunnel may have another."""
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        return urlsplit(f"//{host}").hostname in _LOOPBACK_NAMES and origin in (None, f"http://{host}")
    except ValueError:
        return False
