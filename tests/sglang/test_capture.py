"""States from SGLang against states from transformers."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch

from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.sglang import http as payloads
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from tests.sglang.support import API_KEY, PYTHON
from tests.support.models import SMOLLM, TINY_DEEPSEEK, save_tiny_model, target_of

pytestmark = pytest.mark.sglang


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


def test_rows_lost_to_the_prefix_cache_are_an_error_and_not_a_shorter_sample(attached, monkeypatch):
    attached.connect()
    unsalted = lambda request: payloads.capture_payload(request) | {"cache_salt": None}  # noqa: E731
    monkeypatch.setattr("draftmill.engines.sglang.engine.capture_payload", unsalted)
    request = ExtractionRequest("twice", np.arange(100, 160), 30)
    assert len(next(attached.extract([[request]], [2, 4, 5])).aux) == 59
    with pytest.raises(EngineError, match=r"sample twice: rows 0 to \d+ were never computed"):
        list(attached.extract([[request]], [2, 4, 5]))
