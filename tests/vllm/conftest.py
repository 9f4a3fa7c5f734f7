"""Real vLLM 0.36.0 on the CPU. `make test-vllm` installs it and runs these tests."""

from types import SimpleNamespace

import pytest
from transformers import Qwen3Config

from draftmill.engines.vllm.command import capture_flags
from tests.support.models import TINY, save_tiny_model, target_of
from tests.support.servers import API_KEY, FaultyProxy
from tests.vllm.support import LAYERS, running_server


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """vLLM implements this class itself, and runs a Llama through transformers."""
    return save_tiny_model(tmp_path_factory.mktemp("qwen"), Qwen3Config(**TINY, head_dim=16))


@pytest.fixture(scope="module")
def server(tmp_path_factory, qwen):
    """One that someone else started, with nothing of draftmill in it, and with prompts prefilled in pieces."""
    folder = tmp_path_factory.mktemp("server")
    flags = [*capture_flags(target_of(qwen), LAYERS, str(folder / "spool")), "--enable-scale-out"]
    flags += ["--max-num-batched-tokens", "48", "--max-model-len", "256"]
    with running_server(qwen, flags, folder / "log") as url:
        yield SimpleNamespace(url=url, spool=folder / "spool")


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)


@pytest.fixture
def proxy(server):
    """Passes everything on to the real server, apart from the faults that it is told of."""
    stand_in = FaultyProxy(server.url, lambda path, body: None)
    yield stand_in
    stand_in.stop()
