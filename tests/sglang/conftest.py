"""Real SGLang 1.0.1 on the CPU. `make test-sglang` installs it and runs these tests."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from draftmill.engines.sglang.command import capture_flags
from tests.sglang.support import running_server
from tests.support.servers import API_KEY, FaultyProxy
from tests.test_packaging import copy_source


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_model):
    """One that someone else started, as the manual says to, with every scheduling feature that could lose a row."""
    folder = tmp_path_factory.mktemp("server")
    copy_source(folder / "source")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", folder / "source"]
    subprocess.run(install, check=True, capture_output=True)
    shutil.rmtree(folder / "source")
    flags = ["--model-path", str(tiny_model), *capture_flags([1, 3, 4]), "--chunked-prefill-size", "16"]
    env = {"PYTHONPATH": str(folder / "site"), "DRAFTMILL_SPOOL": str(folder / "spool"), "SGLANG_TEST_RETRACT": "1"}
    with running_server([*flags, "--context-length", "256"], folder / "log", env) as url:
        yield SimpleNamespace(url=url, spool=folder / "spool", log=folder / "log")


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
