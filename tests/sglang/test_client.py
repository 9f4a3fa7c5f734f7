"""The client against a real server, and through stand-ins that add faults."""

import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftmill.engines import ExtractionRequest, GenerationRequest, Refusal, Sampling, timing
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.serving import MTP_ALGORITHM, Speculation
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.errors import EngineError, StoppedError
from draftmill.evaluation.servers import Servers, TimeLimit
from draftmill.evaluation.speeds import Speeds
from draftmill.recipe import EngineSettings
from draftmill.stages.bench import Contender, bench
from draftmill.store import Store
from tests.support.models import target_of
from tests.support.servers import API_KEY, HANG_UP

pytestmark = pytest.mark.sglang

RNG = np.random.default_rng(0)
REQUESTS = [GenerationRequest(str(i), RNG.integers(3, 300, 5 + 3 * i), 6 + i, seed=i) for i in range(12)]
VICTIM = REQUESTS[4]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("draftmill.engines.server.pool.FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr("draftmill.engines.server.pool.RECHECK_SECONDS", 0.05)


@pytest.fixture
def connect(tiny_model):
    with ExitStack() as stack:

        def connect(*servers, layers=None, **settings):
            fields = {"kind": "sglang", "urls": [server.url for server in servers], "concurrency": 4} | settings
            engine = SGLangEngine(target_of(tiny_model), EngineSettings(**fields), layers)
            stack.callback(engine.release)
            return engine

        yield connect


@pytest.fixture(scope="module")
def expected(tiny_model):
    return answers(TransformersEngine(target_of(tiny_model), EngineSettings(), torch.device("cpu")))


def answers(engine, requests=REQUESTS, sampling=None):
    results = list(engine.generate([requests], sampling or Sampling()))
    assert sorted(result.sample_id for result in results) == sorted(request.sample_id for request in requests)
    return {r.sample_id: r if isinstance(r, Refusal) else (r.output_ids, r.finish_reason) for r in results}


@pytest.mark.parametrize(
    ("deadline", "loads", "lengths"), [(math.inf, [1, 2, 4], [3, 1, 2]), (90, [1, 2, 4], [3]), (45, [2], [3, 1])]
)
def test_a_time_limit_gives_up_loads_and_shapes_and_keeps_the_rest_comparable(
    server, connect, tiny_model, tmp_path, monkeypatch, deadline, loads, lengths
):
    """One real server stands for all. On the clock, a timing takes 10 s, or 20 s with a draft of one token."""
    clock, time_load = SimpleNamespace(now=0, step=0), timing._time_load

    def start(_, drafter, stack):
        clock.step = 20 if drafter and drafter.speculation.draft_length == 1 else 10
        return connect(server)

    def timed(*arguments):
        result = time_load(*arguments)
        clock.now += clock.step
        return result

    for module in ("draftmill.engines.timing", "draftmill.evaluation.servers"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(timing, "_time_load", timed)
    monkeypatch.setattr(Servers, "start", start)
    short = [replace(request, max_new_tokens=2) for request in REQUESTS]
    workload = timing.Workload(short[:4], short[4:], Sampling(), loads=[1, 2, 4], served_load=2, least_samples=2)
    settings = EngineSettings(kind="sglang", launch={})
    servers = Servers(target_of(tiny_model), settings, workload, TimeLimit(deadline, servers=4))
    contender = Contender("mtp", "mtp", None, [Speculation(MTP_ALGORITHM, "", length) for length in (3, 1, 2)])
    speeds = Speeds.of(bench(Store(str(tmp_path)), servers, [contender]))
    assert (speeds.loads, [each.speculation.draft_length for each in speeds.served]) == (loads, lengths)
    assert all([each.concurrency for each in shape.timings] == loads for shape in speeds.served)


def is_victim(path, body):
    return path == "/generate" and body["input_ids"] == VICTIM.prompt_ids.tolist()


def attempts(stand_in):
    return sum(is_victim(*request) for request in stand_in.seen)


def test_greedy_answers_and_their_logprobs_equal_the_embedded_engines(server, connect, expected, tiny_model):
    engine = connect(server, concurrency=12)
    assert answers(engine) == expected
    assert "#retracted_reqs: 1" in server.log.read_text()

    (ours,) = engine.generate([[VICTIM]], Sampling())
    (theirs,) = TransformersEngine(target_of(tiny_model), EngineSettings()).generate([[VICTIM]], Sampling())
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_a_samples_seed_decides_its_answer_alone_or_in_a_batch(server, connect):
    twins = [GenerationRequest(str(seed), VICTIM.prompt_ids, 8, seed) for seed in range(6)]
    together = answers(connect(server, concurrency=6), twins, Sampling(1.0))
    assert together == answers(connect(server, concurrency=1), twins, Sampling(1.0))
    assert len({tuple(output) for output, _ in together.values()}) == 6


@pytest.mark.parametrize(
    ("deterministic", "temperature", "seeded"), [(False, 1, False), (True, 1, True), (True, 0, False)]
)
def test_a_gpu_server_gets_a_seed_only_where_that_repeats_an_answer(proxy, connect, deterministic, temperature, seeded):
    on_gpu = {"device": "cuda", "enable_deterministic_inference": deterministic}
    stand_in = proxy(lambda path, body: (lambda info: info | on_gpu) if path == "/server_info" else None)
    answers(connect(stand_in), REQUESTS[:1], Sampling(temperature))
    assert ["sampling_seed" in body["sampling_params"] for body in stand_in.bodies()] == [seeded]


def test_a_spool_without_room_stops_extraction_before_the_server_fills_it(server, proxy, connect, monkeypatch):
    engine = connect(stand_in := proxy(), layers=[2, 4, 5], spool=str(server.spool))
    engine.connect()
    sent = len(stand_in.bodies())
    monkeypatch.setattr("draftmill.engines.server.spool.Spool.free_bytes", lambda _: 1000)
    with pytest.raises(EngineError, match=r"engine.spool: .* free, and the states of sample big take"):
        list(engine.extract([[ExtractionRequest("big", np.arange(3, 60), 20)]], [2, 4, 5]))
    assert len(stand_in.bodies()) == sent


def test_bad_samples_are_set_aside_unsent_and_stop_nothing(proxy, connect, expected):
    bad = {
        "vocabulary": GenerationRequest("vocabulary", np.array([5, 320]), 4),
        "outside": GenerationRequest("outside", np.array([-1]), 4),
        "no tokens": GenerationRequest("no tokens", np.array([], np.int32), 4),
        "--context-length": GenerationRequest("--context-length", np.full(200, 7), 100),
    }
    results = answers(connect(stand_in := proxy()), [*bad.values(), *REQUESTS])
    assert all(words in results.pop(words).reason for words in bad)
    assert results == expected
    assert len(stand_in.bodies()) == len(REQUESTS)


def aborted(reply):
    reply["meta_info"]["finish_reason"] = {"type": "abort", "message": "Aborted"}
    return reply | {"output_ids": reply["output_ids"][:2]}


@pytest.mark.parametrize(
    "fault",
    [HANG_UP, (429, {"error": "busy"}), (500, {}), (503, "down"), (200, "not an object"), aborted],
    ids=["hang-up", "429", "500", "503", "garbage", "aborted"],
)
@pytest.mark.failover
def test_a_passing_fault_is_retried(proxy, connect, expected, fault):
    faults = [fault] * 2
    stand_in = proxy(lambda *request: faults.pop() if faults and is_victim(*request) else None)
    assert answers(connect(stand_in)) == expected
    assert attempts(stand_in) == 3


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (422, 1), (500, 6)])
@pytest.mark.failover
def test_a_sample_that_the_server_cannot_take_is_set_aside(proxy, connect, expected, status, tries):
    stand_in = proxy(
        lambda *request: (status, {"error": {"message": f"no {API_KEY}"}}) if is_victim(*request) else None
    )
    results = answers(connect(stand_in))
    assert results.pop(VICTIM.sample_id).reason.endswith(f"HTTP {status}: no <key>")
    assert results.items() < expected.items()
    assert attempts(stand_in) == tries


def once_connected(proxy, connect, status, *others, **settings):
    """An engine with a server that passes its checks, and from then on is healthy but fails every request."""
    sick = threading.Event()
    stand_in = proxy(lambda path, _: (status, {}) if path == "/generate" and sick.is_set() else None)
    engine = connect(stand_in, *others, **settings)
    engine.connect()
    sick.set()
    return engine


@pytest.mark.parametrize(("status", "message"), [(404, "HTTP 404"), (429, "stayed busy"), (500, "no server answered")])
@pytest.mark.failover
def test_a_server_that_takes_nothing_fails_the_work_and_blames_no_sample(proxy, connect, status, message):
    with pytest.raises(EngineError, match=message):
        answers(once_connected(proxy, connect, status, outage_minutes=0.01), [VICTIM])


@pytest.mark.parametrize("status", [429, 500])
@pytest.mark.failover
def test_a_sick_server_beside_a_sound_one_costs_no_sample(server, proxy, connect, expected, status):
    assert answers(once_connected(proxy, connect, status, server, concurrency=1)) == expected


def test_sglangs_full_queue_is_waited_for(proxy, connect, expected, monkeypatch):
    monkeypatch.setattr("draftmill.engines.server.pool.MAX_BACKOFF_SECONDS", 0.02)
    faults = [(503, {"error": {"message": "The request queue is full."}})] * 20
    stand_in = proxy(lambda *request: faults.pop() if faults and is_victim(*request) else None)
    assert answers(connect(stand_in)) == expected
    assert not faults


def test_a_sample_that_crashes_the_server_takes_no_other_with_it(proxy, connect, expected):
    crashes, poison_is_gone = [], threading.Event()

    def crash(path, body):
        if is_victim(path, body):
            time.sleep(0.1)
            crashes.append(1)
            if len(crashes) == 6:
                poison_is_gone.set()
            return HANG_UP
        if path == "/generate" and body["sampling_params"]["max_new_tokens"] > 1:
            # Each other answer is long enough to be in flight at any crash that could come.
            before = len(crashes)
            poison_is_gone.wait(0.3)
            return HANG_UP if len(crashes) > before else None
        return None

    results = answers(connect(proxy(crash), concurrency=12))
    assert "failed 6 times" in results.pop(VICTIM.sample_id).reason
    assert results.items() < expected.items()


@pytest.mark.failover
def test_work_is_spread_and_goes_on_when_a_server_dies(proxy, connect, expected):
    count, dead = itertools.count(), threading.Event()

    def dies(path, _):
        if path == "/generate" and next(count) == 3:
            dead.set()
        return HANG_UP if dead.is_set() else None

    steady, dying, never_up = proxy(), proxy(dies), proxy(lambda *_: HANG_UP)
    assert answers(connect(steady, dying, never_up, concurrency=2)) == expected
    assert dead.is_set()
    assert len(steady.bodies()) >= 9


@pytest.mark.failover
def test_an_outage_of_every_server_has_an_end(proxy, connect):
    dead = threading.Event()
    engine = connect(proxy(lambda *_: HANG_UP if dead.is_set() else None), outage_minutes=0.005)
    engine.connect()
    dead.set()
    with pytest.raises(EngineError, match="outage_minutes"):
        answers(engine)


def test_a_slow_answer_holds_up_no_later_shard_and_concurrency_stays_bounded(proxy, connect, expected):
    others_done, lock, inside, peak = threading.Event(), threading.Lock(), [0], [0]

    def count(path, body):
        if path != "/generate":
            return None
        with lock:
            inside[0] += 1
            peak[0] = max(peak[0], inside[0])
        if is_victim(path, body):
            assert others_done.wait(120)
        return leave

    def leave(reply):
        with lock:
            inside[0] -= 1
        return reply

    order = []
    for completion in connect(proxy(count), concurrency=3).generate([[r] for r in REQUESTS], Sampling()):
        order.append(completion.sample_id)
        if len(order) == len(REQUESTS) - 1:
            others_done.set()
    assert (order[-1], peak[0]) == (VICTIM.sample_id, 3)


def test_releasing_aborts_what_is_in_flight(proxy, connect):
    end = threading.Event()
    engine = connect(stand_in := proxy())
    engine.connect()
    stand_in.fault = lambda path, _: end.wait(120) and HANG_UP if path == "/generate" else None
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(answers, engine)
        while len(stand_in.bodies()) < 4:
            assert not work.done()
            time.sleep(0.01)
        engine.release()
        assert isinstance(work.exception(), StoppedError)
    end.set()
    assert {body["rid"] for body in stand_in.bodies("/abort_request")} == {body["rid"] for body in stand_in.bodies()}


def test_an_answer_that_takes_too_long_is_aborted_and_asked_again(proxy, connect, expected):
    end, hangs = threading.Event(), [1]
    stand_in = proxy(
        lambda *request: end.wait(120) and HANG_UP if is_victim(*request) and hangs and hangs.pop() else None
    )
    assert answers(connect(stand_in, timeout_minutes=0.05), [VICTIM]).items() < expected.items()
    end.set()
    assert stand_in.bodies("/abort_request")[0] == {"rid": stand_in.bodies()[0]["rid"]}


def test_a_wrong_key_names_its_variable(server, connect, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "not-the-key")
    with pytest.raises(EngineError, match=r"refused the API key .* OTHER_KEY$"):
        connect(server, api_key_variable="OTHER_KEY").connect()


def editing(path, **fields):
    return lambda seen, _: (lambda reply: reply | fields) if seen == path else None


ELSEWHERE = editing("/model_info", model_path="/models/m", served_model_name="m")


@pytest.mark.parametrize(
    ("fault", "layers", "message"),
    [
        (ELSEWHERE, None, "serves /models/m, not "),
        (editing("/model_info", architectures=["Qwen3ForCausalLM"]), None, "serves a Qwen3ForCausalLM"),
        (editing("/server_info", load_format="dummy"), None, "random weights"),
        (editing("/server_info", json_model_override_args='{"num_hidden_layers": 2}'), None, "override-args"),
        (editing("/server_info", version="1.1.0"), [2, 4, 5], "runs SGLang 1.1.0"),
        (editing("/server_info", aux_hidden_state_capture=None), [2, 4, 5], "--enable-return-aux-hidden-states"),
        (lambda *_: None, [2, 4, 6], "--return-aux-hidden-state-layer-ids 1 3 5"),
        (lambda *_: HANG_UP, None, "engine.urls: can't reach"),
    ],
)
def test_the_wrong_server_gets_no_work(server, proxy, connect, fault, layers, message):
    with pytest.raises(EngineError, match=message):
        answers(connect(stand_in := proxy(fault), layers=layers, spool=str(server.spool)))
    assert stand_in.bodies() == []


def test_a_recipe_can_vouch_for_a_server(server, proxy, connect, expected):
    assert answers(connect(proxy(ELSEWHERE), served_model="/models/m")) == expected
    newer = proxy(editing("/server_info", version="1.1.0"))
    assert answers(connect(newer, layers=[2, 4, 5], spool=str(server.spool), allow_untested_version=True)) == expected


def test_a_spool_that_is_not_the_servers_is_explained(server, connect, tmp_path, monkeypatch):
    monkeypatch.setattr("draftmill.engines.server.spool.SILENCE_SECONDS", 1)
    with pytest.raises(EngineError, match=r"engine\.spool: .* no states came to .*DRAFTMILL_SPOOL"):
        connect(server, layers=[2, 4, 5], spool=str(tmp_path)).connect()
    for stray in server.spool.iterdir():
        stray.unlink()
