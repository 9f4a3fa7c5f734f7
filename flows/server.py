"""Prefect's embedded server, for the length of one run or of `draftmill serve`.

Prefect would start the same app by itself, but its process outlives a killed run, and it gives up after 20 seconds,
which a first start on two cores can pass.
"""

import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from filelock import FileLock
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from draftmill.errors import DraftmillError, first_line
from draftmill.runtime.folders import make_folder, scratch_folder
from draftmill.runtime.supervisor import SupervisedProcess

logger = logging.getLogger(__name__)

STARTUP_SECONDS = 300
PASSWORD_FILE = "draftmill-password"


@contextmanager
def prefect_api() -> Iterator[None]:
    """Flows in this block report to the server that Prefect is set up for, or else to an embedded one."""
    if get_current_settings().api.url:
        _check_reachable()
        yield
    else:
        with embedded_server(get_current_settings().home):
            try:
                yield
            finally:
                flush_reports()


@contextmanager
def embedded_server(home: Path, ui_port: int | None = None) -> Iterator[str]:
    """Yields the API's address, and has this process's clients call it, with its password.

    Runs are kept in `home`, where `draftmill serve` shows them later. With a `ui_port` it is a whole server, with the
    UI and the scheduler.
    """
    logger.info("Starting Prefect's embedded server")
    make_folder(home)
    if home.stat().st_uid == os.geteuid():  # Prefect makes it, and its database, readable by everyone.
        home.chmod(home.stat().st_mode & ~0o077)
    password = given_password() or password_in(home)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = ui_port or probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, "-P", "-m", "uvicorn", "--factory", "draftmill.flows.guarded_app:create_guarded_app"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
    env = {
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        **os.environ,
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_API_AUTH_STRING": password,
        # In memory, a restart would forget who holds a GPU slot, and never free it.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        # No web page has business with this server.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url.removesuffix("/api"),
    }
    if ui_port:
        env["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
        env |= {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "draftmill-ui")}
    else:  # As when Prefect embeds it.
        env |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_UI_ENABLED": "0"}
    # Two servers that migrate one new database at once both fail.
    starting = FileLock(home / "draftmill-server.lock")
    with (
        scratch_folder() as logs,
        starting.acquire(),
        SupervisedProcess(command, logs / "prefect.log", env) as server,
    ):
        _wait_until_healthy(server, url)
        starting.release()
        with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}):
            yield url


def given_password() -> str | None:
    """Gives the `user:password` that Prefect's own settings name for a server."""
    given = get_current_settings().server.api.auth_string
    return given.get_secret_value() if given else None


def password_in(home: Path) -> str:
    """Reads the `user:password` of this home's servers, and makes one if there is none, or others could read it."""
    file = home / PASSWORD_FILE
    with FileLock(home / "draftmill-password.lock", mode=0o600):
        if not file.is_file() or file.stat().st_mode & 0o077 or not file.read_text().strip():
            file.unlink(missing_ok=True)
            file.touch(0o600)
            file.write_text(f"draftmill:{secrets.token_urlsafe(24)}\n")
        return file.read_text().strip()


def _wait_until_healthy(server: SupervisedProcess, url: str) -> None:
    deadline = time.monotonic() + STARTUP_SECONDS
    with httpx.Client(trust_env=False) as client:
        while server.exit_code is None and time.monotonic() < deadline:
            try:
                client.get(f"{url}/health").raise_for_status()
            except httpx.HTTPError:
                time.sleep(0.2)
            else:
                return
    raise DraftmillError(f"Prefect's embedded server did not start. Its log ends:\n{server.log_tail()}")


def _check_reachable() -> None:
    from prefect.client.orchestration import get_client

    client = get_client(sync_client=True)
    if error := client.api_healthcheck():
        address = client.api_url.copy_with(userinfo=b"")
        raise DraftmillError(
            f"can't reach the Prefect server at {address}: {first_line(error)}; "
            "start it, or unset PREFECT_API_URL to use an embedded one"
        )
    try:
        client.hello()
    except httpx.HTTPStatusError as error:
        if error.response.status_code == httpx.codes.UNAUTHORIZED:
            raise DraftmillError(
                "the Prefect server refused this client; set PREFECT_API_AUTH_STRING to its password, "
                "as `draftmill serve` prints"
            ) from None


def flush_reports() -> None:
    """Task states and logs travel in the background, and must arrive before the server goes."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
