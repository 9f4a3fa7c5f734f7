"""Real SGLang 1.0.1 on the CPU. `make test-sglang` installs it and runs these tests."""

import os
import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import pytest

from draftmill.engines.sglang.command import capture_flags
from draftmill.supervisor import SupervisedProcess
from tests.sglang.support import API_KEY, PYTHON, FaultyProxy
from tests.test_packaging import copy_source


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_model):
    """One that someone else started, as the manual says to, with every scheduling feature that could lose a row."""
    folder = tmp_path_factory.mktemp("server")
    copy_source(folder / "source")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", folder / "source"]
    subprocess.run(install, check=True, capture_output=True)
    shutil.rmtree(folder / "source")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    command = [PYTHON, "-m", "sglang.launch_server", "--model-path", str(tiny_model), *capture_flags([1, 3, 4])]
    command += ["--host", "127.0.0.1", "--port", str(port), "--api-key", API_KEY]
    command += ["--chunked-prefill-size", "16", "--context-length", "256"]
    env = {"PYTHONPATH": str(folder / "site"), "DRAFTMILL_SPOOL": str(folder / "spool"), "SGLANG_TEST_RETRACT": "1"}
    url = f"http://127.0.0.1:{port}"
    with SupervisedProcess(command, folder / "log", os.environ | env) as process:
        deadline = time.monotonic() + 400
        while not _healthy(url):
            assert process.exit_code is None, process.log_tail(40)
            assert time.monotonic() < deadline
            time.sleep(0.5)
        yield SimpleNamespace(url=url, spool=folder / "spool", log=folder / "log")


def _healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.RequestError:
        return False


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", API_KEY)


@pytest.fixture
def proxy(server):
    """Makes stand-ins that pass everything on to the real server, apart from the faults that they are told of."""
    made = []

    def make(fault=lambda path, body: None):
        made.append(FaultyProxy(server.url, fault))
        return made[-1]

    yield make
    for one in made:
        one.stop()
