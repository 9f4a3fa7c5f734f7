"""Reports behind the embedded server's password, so that a card can link to one, also through a tunnel."""

import base64
import re
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from prefect.settings import get_current_settings
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from draftmill.errors import StoreError
from draftmill.flows.server import PASSWORD_FILE, given_password
from draftmill.runtime.folders import make_folder, write_file
from draftmill.runtime.hashing import DIGEST_LENGTH, digest

REPORTS_PATH = "/draftmill/reports/"
_PAGE_FILE = "report.html"


def _offers() -> Path:
    return get_current_settings().home / "draftmill-reports"


def offer_report(folder_uri: str) -> str | None:
    """Lets this machine's embedded server show the report, and gives its address there. Another server can't."""
    settings = get_current_settings()
    if urlsplit(settings.api.url or "").hostname != "127.0.0.1" or not (settings.home / PASSWORD_FILE).is_file():
        return None
    try:
        make_folder(_offers())
        write_file(_offers() / digest(folder_uri), folder_uri.encode())
    except OSError:  # The home is another user's, and the card still has the report's path.
        return None
    return REPORTS_PATH + digest(folder_uri)


def report_page(name: str, headers: Headers) -> Response:
    """Serves only what a run has offered, so that no request can name a file."""
    from draftmill.store.files import Files  # A run's own server is never asked, and should start quickly.

    password = given_password()
    expected = b"Basic " + base64.b64encode((password or "").encode())
    if not password or not secrets.compare_digest(headers.get("authorization", "").encode(), expected):
        return PlainTextResponse("Give the user and the password", 401, {"WWW-Authenticate": 'Basic realm="draftmill"'})
    offer = _offers() / name
    try:
        is_offered = re.fullmatch(f"[0-9a-f]{{{DIGEST_LENGTH}}}", name) and offer.is_file()
        page = Files(offer.read_text()).read(_PAGE_FILE) if is_offered else None
    except StoreError as error:
        return PlainTextResponse(str(error), 502)
    if page is None:
        return PlainTextResponse("The store no longer has this report", 404)
    # Whoever can write to the store must not get a script run at the server's origin.
    return HTMLResponse(page, headers={"Content-Security-Policy": "sandbox"})
