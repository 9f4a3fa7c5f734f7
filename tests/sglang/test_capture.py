"""States from SGLang against states from transformers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import numpy as np
import pytest

from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.sglang import api as payloads
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.errors import EngineError
from draftmill.integrity.tensors import row_errors
from draftmill.recipe import EngineSettings
from draftmill.store.states.codecs import dequantized, is_quantized
from tests.sglang.support import PYTHON
from tests.support.models import SMOLLM, TINY_DEEPSEEK, save_tiny_model, target_of
from tests.support.servers import API_KEY, assert_equal_states

pytestmark = pytest.mark.sglang


@pytest.mark.parametrize(("family", "layers", "tp"), [("smollm2", [2, 8, 15, 21, 27], 1), ("deepseek", [2, 4, 6], 2)])
def test_a_launched_server_gives_transformers_states_under_chunked_prefill(tmp_path, family, layers, tp):
    target = target_of(SMOLLM if family == "smollm2" else save_tiny_model(tmp_path, TINY_DEEPSEEK))
    launch = {"python": PYTHON, "tp": tp, "args": "--chunked-prefill-size 32"}
    engine = SGLangEngine(target, EngineSettings(kind="sglang", launch=launch, concurrency=8), layers)
    try:
        assert_equal_states(engine, target, layers)
    finally:
        engine.release()


@pytest.fixture
def attached(server, tiny_model):
    settings = EngineSettings(kind="sglang", urls=[server.url], spool=str(server.spool), concurrency=16)
    engine = SGLangEngine(target_of(tiny_model), settings, [2, 4, 5])
    yield engine
    engine.release()


def test_so_does_a_server_that_overlaps_and_retracts_other_work_meanwhile(server, attached, tiny_model):
    info = httpx.get(f"{server.url}/server_info", headers={"Authorization": f"Bearer {API_KEY}"}, trust_env=False)
    assert info.json()["disable_overlap_schedule"] is False

    others = [GenerationRequest(str(i), np.arange(10 + i, 40 + i), 60) for i in range(8)]
    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(list, attached.generate([others], Sampling()))
        assert_equal_states(attached, target_of(tiny_model), [2, 4, 5])
        assert len(busy.result()) == 8
    assert list(server.spool.iterdir()) == []
    assert "Failed to apply hooks" not in server.log.read_text()


def test_the_server_encodes_int8_in_both_modes_beside_requests_that_want_exact_states(server, attached):
    layers = [2, 4, 5]
    asked = [GenerationRequest(str(n), np.arange(10 + n, 30 + 3 * n), 3 + n, takes_int8=n % 2 == 0) for n in range(8)]
    in_one_pass = [answer.states for answer in attached.generate([asked], Sampling(), layers=layers)]
    again = [ExtractionRequest(s.sample_id, s.token_ids.numpy(), s.prompt_length) for s in in_one_pass]
    exact = {states.sample_id: states for states in attached.extract([again], layers)}
    mixed = [replace(each, takes_int8=int(each.sample_id) % 2 == 0) for each in again]
    for states in (*in_one_pass, *attached.extract([mixed], layers)):
        for name in ("aux", "final"):
            rows = getattr(states, name)
            assert is_quantized(rows) == (int(states.sample_id) % 2 == 0)
            assert row_errors(dequantized(rows), getattr(exact[states.sample_id], name)).max() < 0.015
    assert list(server.spool.iterdir()) == []


def test_rows_lost_to_the_prefix_cache_are_an_error_and_not_a_shorter_sample(attached, monkeypatch):
    attached.connect()
    unsalted = lambda request: payloads.capture_payload(request) | {"cache_salt": None}  # noqa: E731
    monkeypatch.setattr("draftmill.engines.sglang.engine.capture_payload", unsalted)
    request = ExtractionRequest("twice", np.arange(100, 160), 30)
    assert len(next(attached.extract([[request]], [2, 4, 5])).aux) == 59
    with pytest.raises(EngineError, match=r"sample twice: rows 0 to \d+ were never computed"):
        list(attached.extract([[request]], [2, 4, 5]))
