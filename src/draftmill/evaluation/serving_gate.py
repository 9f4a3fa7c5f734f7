"""Proof that the export serves: the server's own acceptance with it, beside ours.

An engine skips a weight that it doesn't know and falls back on defaults without a word, so a drafter that loads proves
nothing. Our side of the comparison is the trained model and not the export, or a fault in the export would cancel out.
"""

import logging
import math
from collections.abc import Sequence

from draftmill.drafters import Acceptance
from draftmill.drafters.family import ReplayingDrafter
from draftmill.drafters.stored import family_and_config, load_trained
from draftmill.engines import Engine, Sampling
from draftmill.engines.serving import DraftShape
from draftmill.engines.timing import served_tau
from draftmill.errors import ServingGateError
from draftmill.evaluation.divergence import changes_output, compare_with_plain, count_unexplained, describe_outputs
from draftmill.evaluation.replay import HeldOutPrompt, replayed, sampler_of, states_of
from draftmill.evaluation.results import ServedCheck, ServedSampling, server_of
from draftmill.evaluation.servers import ServedDrafter, Servers
from draftmill.recipe import EvaluationSettings
from draftmill.runtime.devices import compute_dtype, default_device
from draftmill.store import Artifact
from draftmill.store.states import SampleStates
from draftmill.store.states.index import MIN_OUTPUT_TOKENS
from draftmill.target import Target
from draftmill.target.weights import read_head

logger = logging.getLogger(__name__)

_CHANCE = 4
"""The replay of sampled drafts draws its own coins, and may be off by this over the root of the steps."""


def measure_serving(
    settings: EvaluationSettings,
    servers: Servers,
    engine: Engine,
    prompts: Sequence[HeldOutPrompt],
    trained: Artifact,
    exported: Artifact,
) -> ServedCheck:
    """Serves the export, and the target alone. `prompts` are among those that the servers' workload checks.

    `engine` is released first, and starts again only for the states of outputs that are not the stored ones.
    """
    family, config = family_and_config(trained)
    target = servers.target
    length = settings.draft_length
    sampling = servers.workload.sampling
    way = ServedDrafter(exported, family.speculation(config, "", length))
    engine.release()
    served = servers.serve(way, family.title)
    plain = servers.serve(None, "the target alone")

    greedy = {prompt.request.sample_id: served.greedy[prompt.request.sample_id] for prompt in prompts}
    sampled = {key: served.sampled[key] for key in greedy if served.sampled}
    greedy_states, sampled_states = (
        states_of(prompts, {key: each.output_ids for key, each in answers.items()}, engine, config.layers)
        if answers
        else []
        for answers in (greedy, sampled)
    )
    drafter = family.drafter(load_trained(trained), target, default_device())
    tau = served_tau(list(greedy.values()))
    offline_tau = replayed(drafter, greedy_states, length).tau
    if tau is None or offline_tau is None:
        raise ServingGateError(
            f"{servers.backend.title} reported no verification steps, so nothing shows that {exported.uri} serves"
        )
    outputs = compare_with_plain(greedy, plain.greedy)
    results: ServedCheck = {
        "samples": outputs["samples"],
        "identical_outputs": outputs["identical_outputs"],
        "divergences": outputs["divergences"],
        "server": servers.backend.title,
        "tau": tau,
        "offline_tau": offline_tau,
        "tolerance": settings.max_served_gap,
        "concurrency": served.at(settings.served_concurrency).concurrency,
        "tokens_per_second": served.at(settings.served_concurrency).tokens_per_second,
        "tokens_per_second_without_drafter": plain.at(settings.served_concurrency).tokens_per_second,
    }
    if sampled:
        draws = servers.backend.samples_drafts(way.speculation, servers.launch_for(way))
        offline = replayed_sampling(drafter, sampled_states, length, sampling, target, draws=draws)
        results["sampled"] = {
            "temperature": sampling.temperature,
            "tau": served_tau(list(sampled.values())),
            "offline_tau": offline.tau,
            "steps": offline.steps,
            "was_greedy": served.ignores_temperature,
        }
    return results


def replayed_sampling(
    drafter: ReplayingDrafter,
    samples: Sequence[SampleStates],
    length: int,
    sampling: Sampling,
    target: Target,
    *,
    draws: bool,
) -> Acceptance:
    """Replays sampled answers. With `draws`, drafts are drawn from the drafter, if its family can be drawn from."""
    if not draws:
        return replayed(drafter, samples, length)
    device = default_device()
    total = Acceptance(length)
    head = read_head(target).to(device, compute_dtype(device))
    sampler = sampler_of(sampling, target.shape.logit_cap)
    for sample in samples:
        if len(sample.final) >= MIN_OUTPUT_TOKENS:
            counts = drafter.replay_shapes(sample, head, sampler).get((DraftShape(length, 1, length + 1), True))
            if counts is None:
                return replayed(drafter, samples, length)
            total.add(counts)
    return total


def enforce_gate(served: ServedCheck, tolerance: float, exported: Artifact) -> None:
    server = server_of(served)
    tau = served["tau"]
    offline = served["offline_tau"]
    gap = abs(tau / offline - 1)
    if gap > tolerance:
        raise ServingGateError(
            f"{server} serves the drafter at τ {tau:.2f}, and the trained model gives {offline:.2f} on the same "
            f"outputs: a gap of {gap:.1%}, past evaluation.max_served_gap. The export is {exported.uri}. "
            "Likely causes:\n"
            f"- the layers: {server} reads the export's layer ids otherwise for this model class or version\n"
            "- the vocabulary: d2t, or a block drafter's mask token, is not what it was trained with\n"
            "- a weight or an option (fc_norm, norm_output, rope) that this version skips without a word\n"
            "- engine.launch.args: another attention back end, a draft window or quantization for the drafter\n"
            "- the target: other weights or another precision than the states were extracted with"
        )
    if changes_output(served):
        raise ServingGateError(
            f"With the drafter, {server} changes the target's greedy output: {describe_outputs(served)}. The export is "
            f"{exported.uri}. Look in engine.launch.args for an acceptance threshold or another attention back end"
        )
    if sampled := served.get("sampled"):
        _enforce_when_sampling(server, sampled, tolerance)


def _enforce_when_sampling(server: str, sampled: ServedSampling, tolerance: float) -> None:
    temperature = sampled["temperature"]
    tau = sampled["tau"]
    offline = sampled["offline_tau"]
    if sampled["was_greedy"]:
        raise ServingGateError(
            f"With the drafter, {server} decodes greedily at temperature {temperature:g}, as SGLang does on a CPU "
            "and on AMD's GPUs. There, add --speculative-use-rejection-sampling to its launch.args, or serve greedily"
        )
    if tau and offline and abs(tau / offline - 1) > tolerance + _CHANCE / math.sqrt(sampled["steps"]):
        raise ServingGateError(
            f"At temperature {temperature:g}, {server} serves the drafter at τ {tau:.2f}, and the trained model gives "
            f"{offline:.2f} on the same outputs. Look in engine.launch.args for an acceptance threshold"
        )


def warn_of_doubts(served: ServedCheck, tolerance: float) -> None:
    if count_unexplained(served):
        logger.warning("Served by %s, %s", server_of(served), describe_outputs(served))
    if doubt := why_inconclusive({**served, "tolerance": tolerance}):
        logger.warning("%s", doubt)


def why_inconclusive(served: ServedCheck) -> str | None:
    """Says so if an export whose drafts are never accepted would have passed too."""
    offline = served["offline_tau"]
    if 1 - 1 / offline > served.get("tolerance", EvaluationSettings().max_served_gap):
        return None
    return (
        f"The serving gate has shown nothing about the export but that it loads: at an acceptance length of "
        f"{offline:.2f}, a broken one would pass too. Train on more data, or for longer."
    )
