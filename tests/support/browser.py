"""A page as headless Chromium has it after loading."""

import os
import subprocess
import tempfile
from html.parser import HTMLParser

from tests.support.tools import find_program

_OFF = ("gpu", "quic", "background-networking", "component-update", "sync")
# No name resolves, so it reaches nothing but loopback.
QUIET_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(f"--disable-{feature}" for feature in _OFF),
]


def find_chromium():
    return find_program("chromium", "chromium-browser", "google-chrome", install="install Chromium")


class Page(HTMLParser):
    def __init__(self, url):
        super().__init__()
        self.elements, self.text = [], ""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
            command = [find_chromium(), "--headless", "--no-first-run", *QUIET_FLAGS, f"--user-data-dir={profile}"]
            command += [*(["--no-sandbox"] if os.geteuid() == 0 else []), "--dump-dom", url]
            self.feed(subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
