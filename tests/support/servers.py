"""Real servers of either engine, a proxy that adds faults, and the comparison of their states with transformers'."""

import json
import os
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import torch

from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.recipe import EngineSettings
from draftmill.runtime.supervisor import SupervisedProcess

API_KEY = "dummy-key-for-tests"
HANG_UP = object()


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
        trial = list(range(1, 9))
        return [
            body for seen, body in self.seen if seen == path and trial not in map(body.get, ("input_ids", "token_ids"))
        ]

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
def running(command, log, env=None):
    """Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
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


def requests_with_twins():
    rng = np.random.default_rng(0)
    sequences = [(rng.integers(3, 300, length), prompt) for length, prompt in [(75, 40), (2, 1), (17, 16), (33, 5)]]
    return [ExtractionRequest(str(i), tokens, prompt) for i, (tokens, prompt) in enumerate(sequences * 2)]


def assert_equal_states(engine, target, layers):
    requests = requests_with_twins()
    reference = TransformersEngine(target, EngineSettings(), torch.device("cpu"))
    expected = {states.sample_id: states for states in reference.extract([requests], layers)}
    # Generation leaves the prompts in the prefix cache, and the second round sends everything again.
    list(engine.generate([[GenerationRequest(r.sample_id, r.token_ids, 2) for r in requests]], Sampling()))
    for _ in range(2):
        assert_close(list(engine.extract([requests], layers)), expected)

    asked = [GenerationRequest(r.sample_id, r.token_ids, 1 + 4 * n) for n, r in enumerate(requests)]
    in_one_pass = [completion.states for completion in engine.generate([asked], Sampling(), layers=layers)]
    again = [ExtractionRequest(s.sample_id, s.token_ids.numpy(), s.prompt_length) for s in in_one_pass]
    assert len(again) == len(asked)
    assert_close(in_one_pass, {states.sample_id: states for states in reference.extract([again], layers)})


def assert_close(captured, expected):
    assert sorted(states.sample_id for states in captured) == sorted(expected)
    for ours in captured:
        theirs, hidden = expected[ours.sample_id], ours.final.shape[1]
        assert torch.equal(ours.token_ids, theirs.token_ids)
        for a, b in zip(
            [*ours.aux.split(hidden, -1), ours.final], [*theirs.aux.split(hidden, -1), theirs.final], strict=True
        ):
            assert (a.dtype, a.shape) == (torch.float32, b.shape)
            assert ((a - b).norm(dim=-1) / b.norm(dim=-1)).max() < 1e-4
