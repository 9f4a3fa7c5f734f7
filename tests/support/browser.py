"""A page as headless Chromium has it after loading."""

import os
import subprocess
import tempfile
from html.parser import HTMLParser

from tests.support.tools import find_program

_OFF = ("gpu", "quic", "background-networking", "component-update", "sync")
_QUIET = ["--no-first-run", *(f"--disable-{feature}" for feature in _OFF)]


class Page(HTMLParser):
    def __init__(self, url):
        super().__init__()
        self.elements, self.text = [], ""
        chromium = find_program("chromium", "chromium-browser", "google-chrome", install="install Chromium")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
            command = [chromium, "--headless", *_QUIET, f"--user-data-dir={profile}", "--dump-dom", url]
            command += ["--host-resolver-rules=MAP * ~NOTFOUND", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
            self.feed(subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
