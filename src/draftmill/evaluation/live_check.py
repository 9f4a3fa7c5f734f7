"""A real draft-and-verify loop on the embedded engine, beside plain decoding and the replay."""

import logging
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from draftmill.drafters import Acceptance, speculate
from draftmill.drafters.family import ReplayingDrafter
from draftmill.drafters.live_loop import Drafter, Sampler, Verifier
from draftmill.engines import Engine, Sampling
from draftmill.evaluation.divergence import count_unexplained, describe_outputs, find_divergences
from draftmill.evaluation.replay import HeldOutPrompt, answer_all, replayed, sampler_of, states_of
from draftmill.evaluation.results import LiveCheck, LiveSampling
from draftmill.runtime.progress import track
from draftmill.target import Target

logger = logging.getLogger(__name__)

TOLERANCE = 0.05


@runtime_checkable
class VerifyingEngine(Engine, Protocol):
    """An engine that can verify our drafts, because it runs the target in this process."""

    def verifier(self, layers: Sequence[int]) -> Verifier: ...


def live_check(
    drafter: ReplayingDrafter, engine: VerifyingEngine, target: Target, prompts: list[HeldOutPrompt], draft_length: int
) -> LiveCheck:
    outputs, live = _speculate_on(prompts, drafter, engine, target, draft_length)
    plain = {prompt.request.sample_id: prompt.stored_output for prompt in prompts}
    sampled = [prompt.request for prompt in prompts if not prompt.was_greedy]
    plain |= answer_all(engine, sampled, Sampling())
    states = states_of(prompts, plain, engine, drafter.layers)
    return {
        **live.summary(),  # type: ignore[typeddict-item]  # mypy expects the optional keys to come from here.
        "identical_outputs": sum(output == plain[sample_id] for sample_id, output in outputs.items()),
        "divergences": find_divergences(states, outputs, target),
        "replay_tau": replayed(drafter, states, draft_length).tau,
    }


def live_sampling(
    drafter: ReplayingDrafter,
    engine: VerifyingEngine,
    target: Target,
    prompts: list[HeldOutPrompt],
    draft_length: int,
    sampling: Sampling,
) -> LiveSampling:
    """Measures chains that are drawn from the drafter, and verified by rejection sampling."""
    sampler = sampler_of(sampling)
    _, live = _speculate_on(prompts, drafter.drafting(sampler), engine, target, draft_length, sampler)
    return {"temperature": sampling.temperature, "tau": live.tau, "steps": live.steps}


def _speculate_on(
    prompts: list[HeldOutPrompt],
    drafter: Drafter,
    engine: VerifyingEngine,
    target: Target,
    draft_length: int,
    sampler: Sampler | None = None,
) -> tuple[dict[str, list[int]], Acceptance]:
    live = Acceptance(draft_length)
    outputs = {}
    with track("evaluate live, sampling" if sampler else "evaluate live", "samples", len(prompts)) as meter:
        for prompt in prompts:
            outputs[prompt.request.sample_id], acceptance = speculate(
                engine.verifier(drafter.layers),
                drafter,
                prompt.request.prompt_ids.tolist(),
                max_new_tokens=prompt.request.max_new_tokens,
                stop_token_ids=target.stop_token_ids,
                draft_length=draft_length,
                sampler=sampler,
            )
            live.add(acceptance)
            meter.advance()
    return outputs, live


def warn_of_disagreement(live: LiveCheck) -> None:
    """Only warns, since this loop is not the one that will serve."""
    if count_unexplained(live) != 0:
        logger.warning("In the draft-and-verify loop, %s", describe_outputs(live))
    if live["tau"] and live["replay_tau"] and abs(live["tau"] / live["replay_tau"] - 1) > TOLERANCE:
        logger.warning("Live τ is %.2f, but the replay of the same prompts gives %.2f", live["tau"], live["replay_tau"])
