"""The client against a running server. tests/sglang/test_client.py has more of the faults that both engines share."""

import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from draftmill.engines import ExtractionRequest, GenerationRequest, Refusal, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.vllm.api import GENERATE
from draftmill.engines.vllm.engine import VllmEngine
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from tests.support.models import target_of
from tests.support.servers import HANG_UP, assert_equal_states
from tests.test_supervisor import wait_for
from tests.vllm.support import LAYERS

pytestmark = pytest.mark.vllm

RNG = np.random.default_rng(0)
REQUESTS = [GenerationRequest(str(i), RNG.integers(3, 300, 5 + 9 * i), 2 + i, seed=i) for i in range(3)]


@pytest.fixture
def connect(server, qwen, monkeypatch):
    monkeypatch.setattr("draftmill.engines.server.pool.FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr("draftmill.engines.server.pool.RECHECK_SECONDS", 0.05)
    with ExitStack() as stack:

        def connect(*servers, layers=None, target=None, **settings):
            fields = {"kind": "vllm", "urls": [each.url for each in servers], "spool": str(server.spool)} | settings
            engine = VllmEngine(target or target_of(qwen), EngineSettings(concurrency=8, **fields), layers)
            stack.callback(engine.release)
            return engine

        yield connect


@pytest.fixture(scope="module")
def expected(qwen):
    return answers(TransformersEngine(target_of(qwen), EngineSettings(), torch.device("cpu")))


def answers(engine, requests=REQUESTS, sampling=None):
    return {result.sample_id: result for result in engine.generate([requests], sampling or Sampling())}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for ours, theirs in ((found[key], expected[key]) for key in expected):
        assert (ours.output_ids, ours.finish_reason) == (theirs.output_ids, theirs.finish_reason)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_states_equal_transformers_in_both_modes_and_no_file_is_left(server, connect, qwen):
    engine = connect(server, layers=LAYERS)
    assert_equal_states(engine, target_of(qwen), LAYERS)
    engine.release()
    assert list(server.spool.iterdir()) == []


def test_answers_equal_transformers_and_the_states_that_nobody_asked_for_are_deleted(server, connect, expected):
    assert_same(answers(connect(server)), expected)
    wait_for(lambda: not any(server.spool.iterdir()))


def test_a_seed_decides_an_answer_and_a_stop_token_ends_it(server, connect, qwen, expected):
    twins = [
        GenerationRequest(name, REQUESTS[0].prompt_ids, 4, seed) for name, seed in zip("abc", (1, 1, 2), strict=True)
    ]
    drawn = answers(connect(server), twins, Sampling(1.0))
    assert drawn["a"].output_ids == drawn["b"].output_ids != drawn["c"].output_ids

    first = expected["2"].output_ids[0]
    (stopped,) = answers(
        connect(server, target=replace(target_of(qwen), stop_token_ids=(first,))), REQUESTS[2:]
    ).values()
    assert (stopped.output_ids, stopped.finish_reason) == ([first], "stop")


def test_a_sample_that_is_too_long_is_set_aside(server, connect):
    (refusal,) = answers(connect(server), [GenerationRequest("long", np.full(250, 7), 10)]).values()
    assert isinstance(refusal, Refusal)
    assert "room for 260 tokens, and the server has 256; see its --max-model-len" in refusal.reason


def aborted(reply):
    reply["choices"][0] |= {"finish_reason": "abort", "token_ids": reply["choices"][0]["token_ids"][:1]}
    return reply


@pytest.mark.parametrize("fault", [HANG_UP, (200, {"choices": []}), aborted], ids=["hang-up", "garbage", "aborted"])
def test_a_passing_fault_is_retried(proxy, connect, expected, fault):
    faults, victim = [fault], REQUESTS[1].prompt_ids.tolist()
    proxy.fault = lambda path, body: (
        faults.pop() if faults and path == GENERATE and body["token_ids"] == victim else None
    )
    assert_same(answers(connect(proxy)), expected)
    assert len(proxy.bodies(GENERATE)) == len(REQUESTS) + 1


def test_work_goes_on_when_one_of_two_servers_dies(server, proxy, connect, expected):
    engine = connect(proxy, server)
    engine.connect()
    proxy.fault = lambda *_: HANG_UP
    assert_same(answers(engine), expected)
    assert proxy.bodies(GENERATE)


def test_an_answer_that_is_given_up_is_aborted_and_leaves_no_file(server, connect):
    engine = connect(server, layers=LAYERS)
    endless = GenerationRequest("endless", np.full(8, 28), 240)
    results = engine.generate([[REQUESTS[0], endless]], Sampling(), layers=LAYERS)
    assert next(results).sample_id == "0"
    assert any(server.spool.iterdir())
    results.close()
    engine.release()
    time.sleep(1)  # Were it still running, or written late, its files would be there.
    assert list(server.spool.iterdir()) == []


def editing(path, change):
    return lambda seen, _: change if seen == path else None


def elsewhere(reply):
    return {"data": [reply["data"][0] | {"root": "/models/m", "id": "m"}]}


def with_other_logprobs(reply):
    for rank, rival in enumerate(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]):
        rival["logprob"] -= rank
    return reply


@pytest.mark.parametrize(
    ("fault", "keys", "message"),
    [
        (editing("/v1/models", elsewhere), {}, "serves /models/m, not "),
        (editing("/version", lambda _: {"version": "0.40.0"}), {"layers": LAYERS}, "runs vLLM 0.40.0"),
        (editing(GENERATE, (403, {"error": {"message": "use --enable-scale-out"}})), {}, "with --enable-scale-out"),
        (editing(GENERATE, with_other_logprobs), {"layers": LAYERS}, "does not give its own logprobs"),
        (None, {"layers": [2, 4, 6]}, r"not set up to capture layers \[2, 4, 6\].*\[2, 4, 6, 8\]"),
        (None, {"layers": [2, 4, 5, 6]}, r"have the shapes.*\[2, 4, 5, 6, 8\]"),
        (None, {"spool": None}, "engine.spool: .* saves the states of every request"),
        (None, {"api_key_variable": "NO_SUCH_KEY"}, "refused the API key"),
    ],
)
def test_the_wrong_server_gets_no_work(proxy, connect, fault, keys, message):
    proxy.fault = fault or proxy.fault
    with pytest.raises(EngineError, match=message):
        answers(connect(proxy, **keys))
    assert all(body["token_ids"] == list(range(1, 8)) for body in proxy.bodies(GENERATE))


def test_layers_that_can_be_neither_asked_for_nor_tested_are_not_taken_on_trust(server, connect, monkeypatch):
    monkeypatch.setattr("draftmill.engines.vllm.states.weight_bytes", lambda _: 554 << 30)
    with pytest.raises(EngineError, match=r"--middleware draftmill\.engines\.vllm\.guard\.Guard"):
        connect(server, layers=LAYERS).connect()


def test_a_spool_that_is_not_the_servers_is_explained(server, connect, tmp_path, monkeypatch):
    monkeypatch.setattr("draftmill.engines.server.spool.SILENCE_SECONDS", 0.5)
    with pytest.raises(EngineError, match=r"no states came to .*shared_storage_path"):
        list(
            connect(server, layers=LAYERS, spool=str(tmp_path)).extract(
                [[ExtractionRequest("", np.arange(9), 4)]], LAYERS
            )
        )
