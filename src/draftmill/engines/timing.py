"""Starting a server once, and timing it at several loads."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, cycle

import numpy as np
from pydantic import BaseModel

from draftmill.engines.protocol import Completion, GenerationRequest, Refusal, Sampling
from draftmill.engines.serving import ServerEngine
from draftmill.errors import EngineError
from draftmill.runtime.progress import track

logger = logging.getLogger(__name__)

RIVALS = 8
"""The likeliest tokens that the plain server reports at each position, to tell a near tie from a changed output."""
TURNS = 4
"""A load is timed on this many prompts for each request in flight, where there are enough."""
_WARM_UP_TOKENS = 8
_PROBES = 4
_PROBE_TOKENS = 6
_PROBE_TEMPERATURE = 100.0


@dataclass(frozen=True)
class Workload:
    """What every server of a comparison is sent."""

    prompts: Sequence[GenerationRequest]
    """Held out. Only these are timed."""
    others: Sequence[GenerationRequest]
    """They keep the load up while the last timed answers finish."""
    sampling: Sampling
    loads: Sequence[int]
    """Requests in flight, rising."""
    served_load: int
    """This is the one among them that the recommendation is for."""
    least_samples: int
    """So many prompts are timed at any load, and have their greedy outputs checked."""

    @property
    def checked(self) -> Sequence[GenerationRequest]:
        return self.prompts[: self.least_samples]


class Timing(BaseModel):
    concurrency: int
    samples: int
    tau: float | None
    """This is None for plain decoding."""
    tokens_per_second: float


@dataclass(frozen=True)
class Served:
    timings: list[Timing]
    greedy: dict[str, Completion]
    """The answers to the workload's checked prompts, by their ids."""
    sampled: dict[str, Completion]
    """These are the timings at the workload's temperature. There are none if that is 0."""
    ignores_temperature: bool

    def at(self, load: int) -> Timing:
        """Gives the timing whose load is nearest."""
        return min(self.timings, key=lambda timing: abs(timing.concurrency - load))


class _OutOfTimeError(Exception):
    """Ends a timing that has passed its deadline."""


def time_server(
    engine: ServerEngine, workload: Workload, label: str, *, is_plain: bool, deadline: float = math.inf
) -> Served:
    """Always checks the outputs and times the served load. It leaves out the other loads that pass the deadline."""
    checked = workload.checked
    greedy = _answer(engine, checked, (), Sampling(), len(checked), f"check {label}", RIVALS if is_plain else 0)
    timing, answers = _time_load(engine, workload, workload.served_load, label, math.inf)
    timings = [timing]
    sampled = {each.sample_id: answers[each.sample_id] for each in checked} if workload.sampling.temperature else {}
    can_probe = bool(sampled) and engine.program.highest_temperature >= _PROBE_TEMPERATURE
    ignores_temperature = can_probe and _ignores_temperature(engine, checked[:_PROBES], label)
    # The answers that end first are the short ones, so a timing that is cut short gives no figure.
    with suppress(_OutOfTimeError):
        for load in workload.loads:
            if load != workload.served_load:
                timings.append(_time_load(engine, workload, load, label, deadline)[0])
    return Served(sorted(timings, key=lambda each: each.concurrency), greedy, sampled, ignores_temperature)


def _time_load(
    engine: ServerEngine, workload: Workload, load: int, label: str, deadline: float
) -> tuple[Timing, dict[str, Completion]]:
    counted = workload.prompts[: max(workload.least_samples, TURNS * load)]
    # Kernels are compiled for a batch's size when they first meet it.
    short = [replace(request, max_new_tokens=min(_WARM_UP_TOKENS, request.max_new_tokens)) for request in counted]
    _answer(engine, short[: 2 * load], (), workload.sampling, load, f"warm up {label}", deadline=deadline)
    engine.forget()  # Or the prefix cache, and the n-gram drafter, would know these prompts.
    fillers = [*workload.prompts[len(counted) :], *workload.others] or counted
    title = f"time {label}, {load} at a time"
    answers = _answer(engine, counted, fillers, workload.sampling, load, title, deadline=deadline)
    # The load is constant, so by Little's law the server's rate is that many times a request's.
    rate = load * sum(len(a.output_ids) for a in answers.values()) / sum(a.seconds for a in answers.values())
    logger.info("Served %s, %d at a time: %s tokens/s", label, load, f"{rate:,.0f}")
    tau = served_tau(list(answers.values()))
    return Timing(concurrency=load, samples=len(answers), tau=tau, tokens_per_second=rate), answers


def _ignores_temperature(engine: ServerEngine, requests: Sequence[GenerationRequest], label: str) -> bool:
    """On a CPU, and on AMD's GPUs, SGLang samples an answer's first token and then verifies EAGLE's drafts greedily.

    At a very high temperature, a sampled answer never goes on as a greedy one would from the same first token.
    """
    short = [replace(request, max_new_tokens=min(_PROBE_TOKENS, request.max_new_tokens)) for request in requests]
    drawn = _answer(engine, short, (), Sampling(_PROBE_TEMPERATURE), _PROBES, f"probe {label}")
    outputs = {key: answer.output_ids for key, answer in drawn.items() if len(answer.output_ids) == _PROBE_TOKENS}
    continued = [
        GenerationRequest(r.sample_id, np.append(r.prompt_ids, np.int32(outputs[r.sample_id][0])), _PROBE_TOKENS - 1)
        for r in short
        if r.sample_id in outputs
    ]
    greedy = _answer(engine, continued, (), Sampling(), _PROBES, f"probe {label}")
    return any(answer.output_ids == outputs[key][1:] for key, answer in greedy.items())


def served_tau(answers: Sequence[Completion]) -> float | None:
    """SGLang's own figure counts the prefill's token too. Ours doesn't, on either side."""
    tokens = sum(len(answer.output_ids) - 1 for answer in answers)
    steps = sum(answer.verification_steps or 0 for answer in answers)
    return tokens / steps if steps else None


def _answer(
    engine: ServerEngine,
    requests: Sequence[GenerationRequest],
    fillers: Sequence[GenerationRequest],
    sampling: Sampling,
    load: int,
    label: str,
    rivals: int = 0,
    deadline: float = math.inf,
) -> dict[str, Completion]:
    """Keeps `load` requests in flight, with `fillers` if need be, until all of `requests` are answered."""
    wanted = {request.sample_id for request in requests}
    answers = {}
    endless = ([replace(filler, sample_id=f"filler-{filler.sample_id}")] for filler in cycle(fillers))
    results = engine.generate(chain([requests], endless), sampling, logprobs=False, rivals=rivals, in_flight=load)
    with closing(results), track(label, "samples", len(requests)) as meter:
        for result in results:
            if time.monotonic() > deadline:
                raise _OutOfTimeError
            if result.sample_id not in wanted:
                continue
            if isinstance(result, Refusal):
                raise EngineError(f"the server can't answer held-out sample {result.sample_id}: {result.reason}")
            answers[result.sample_id] = result
            meter.advance()
            if len(answers) == len(wanted):
                break
    return answers
