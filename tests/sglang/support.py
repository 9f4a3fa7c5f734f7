import json
import os
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil

from draftmill.runtime.supervisor import SupervisedProcess

PYTHON = str(Path(__file__).parent / "rig" / "python")
API_KEY = "dummy-key-for-tests"
HANG_UP = object()


def sglang_processes(owner=None):
    """Those that descend from `owner`, by default this process. Each server's first process comes first."""
    found = []
    for child in psutil.Process(owner).children(recursive=True):
        with suppress(psutil.Error):
            words = " ".join(child.cmdline())
            if "supervisor.py" not in words and ("serve_cpu.py" in words or "sglang::" in words):
                found.append(child)
    return found


class FaultyProxy(ThreadingHTTPServer):
    """`fault(path, body)` gives None, HANG_UP, (status, reply), or a function that edits the real reply."""

    request_queue_size = 128

    def __init__(self, upstream, fault):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = httpx.Client(base_url=upstream, trust_env=False, timeout=120)
        self.fault, self.seen = fault, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def bodies(self, path="/generate"):
        """Without the client's trial requests."""
        return [body for seen, body in self.seen if seen == path and body.get("input_ids") != list(range(1, 9))]

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.seen.append((self.path, body))
        fault = self.server.fault(self.path, body)
        if fault is HANG_UP:
            return
        if isinstance(fault, tuple):
            status, content = fault[0], json.dumps(fault[1]).encode()
        else:
            headers = {"Authorization": self.headers.get("Authorization", "")}
            reply = self.server.upstream.request(self.command, self.path, json=body, headers=headers)
            status, content = reply.status_code, json.dumps(fault(reply.json())).encode() if fault else reply.content
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def running_server(flags, log, env=None):
    """Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [PYTHON, "-m", "sglang.launch_server", *flags, "--host", "127.0.0.1", "--port", str(port)]
    url = f"http://127.0.0.1:{port}"
    with SupervisedProcess([*command, "--api-key", API_KEY], log, os.environ | (env or {})) as process:
        deadline = time.monotonic() + 400
        while not _healthy(url):
            assert process.exit_code is None, process.log_tail(40)
            assert time.monotonic() < deadline
            time.sleep(0.5)
        yield url


def _healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.RequestError:
        return False
