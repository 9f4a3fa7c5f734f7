"""Proof that the export serves: SGLang's own acceptance with it, beside ours.

SGLang skips a weight that it doesn't know and falls back on defaults without a word, so a drafter that loads proves
nothing. Our side of the comparison is the trained model and not the export, or a fault in the export would cancel out.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from draftmill.devices import default_device
from draftmill.drafters.stored import engine_of, family_and_config, load_trained
from draftmill.engines import Completion, Refusal, Sampling
from draftmill.engines.registry import SERVING_BACKENDS, make_engine
from draftmill.engines.serving import ServerEngine, Speculation
from draftmill.errors import EngineError, ServingGateError, first_line
from draftmill.evaluation.divergence import count_unexplained, describe_outputs, find_divergences
from draftmill.evaluation.held_out import HeldOutPrompt, replayed, states_of
from draftmill.folders import scratch_folder
from draftmill.progress import track
from draftmill.recipe import EngineSettings, EvaluationSettings
from draftmill.store import Artifact
from draftmill.target import Target

logger = logging.getLogger(__name__)

MAX_UNEXPLAINED_SHARE = 0.1
"""Of the outputs. In a mixture of experts, a token that is routed otherwise can move the logits past a near tie."""


def measure_serving(
    settings: EvaluationSettings,
    engine_settings: EngineSettings,
    target: Target,
    prompts: Sequence[HeldOutPrompt],
    trained: Artifact,
    exported: Artifact,
) -> dict[str, Any]:
    """Launches the server twice, one after the other: with the drafter, and without."""
    engine_settings = engine_settings.model_copy(update={"concurrency": settings.served_concurrency})
    family, config = family_and_config(trained)
    speculation = family.speculation(config, "", settings.draft_length)
    served, served_speed = _serve(engine_settings, target, prompts, exported, speculation)

    plain_engine = make_engine(target, engine_settings, config.layers)
    assert isinstance(plain_engine, ServerEngine)
    try:
        plain, plain_speed = _timed(plain_engine, prompts, "serve without it")
        outputs = {sample_id: completion.output_ids for sample_id, completion in served.items()}
        states = states_of(prompts, outputs, plain_engine, config.layers)
    finally:
        plain_engine.release()

    offline = replayed(family.drafter(load_trained(trained), target, default_device()), states, settings.draft_length)
    return {
        "samples": len(prompts),
        "tau": served_tau(served),
        "offline_tau": offline.tau,
        "identical_outputs": sum(output == plain[sample_id].output_ids for sample_id, output in outputs.items()),
        "divergences": find_divergences(states, {key: each.output_ids for key, each in plain.items()}, target),
        "tolerance": settings.max_served_gap,
        "concurrency": settings.served_concurrency,
        "tokens_per_second": served_speed,
        "tokens_per_second_without_drafter": plain_speed,
    }


def measure_shapes(
    settings: EvaluationSettings,
    engine_settings: EngineSettings,
    target: Target,
    prompts: Sequence[HeldOutPrompt],
    exported: Artifact,
    speculations: Sequence[Speculation],
) -> list[dict[str, Any]]:
    """Launches the server once for each. One that it can't serve is left out, with a warning."""
    engine_settings, measured = engine_settings.model_copy(update={"concurrency": settings.served_concurrency}), []
    for speculation in speculations:
        shape = dict(zip(("steps", "topk", "draft_tokens"), speculation.shape, strict=True))
        try:
            served, speed = _serve(engine_settings, target, prompts, exported, speculation)
        except EngineError as error:
            logger.warning("The draft shape %s could not be served: %s", shape, first_line(error))
        else:
            measured.append({**shape, "tau": served_tau(served), "tokens_per_second": speed})
    return measured


def _serve(
    settings: EngineSettings,
    target: Target,
    prompts: Sequence[HeldOutPrompt],
    exported: Artifact,
    speculation: Speculation,
) -> tuple[dict[str, Completion], float]:
    with scratch_folder() as folder:
        exported.copy_to(folder)  # The store may be on S3.
        engine = SERVING_BACKENDS[engine_of(exported)].serve(target, settings, replace(speculation, path=str(folder)))
        try:
            return _timed(engine, prompts, "serve with the drafter")
        finally:
            engine.release()


def served_tau(served: Mapping[str, Completion]) -> float | None:
    """SGLang's own figure counts the prefill's token too. Ours doesn't, on either side."""
    tokens = sum(len(completion.output_ids) - 1 for completion in served.values())
    steps = sum(completion.verification_steps or 0 for completion in served.values())
    return tokens / steps if steps else None


def _timed(engine: ServerEngine, prompts: Sequence[HeldOutPrompt], label: str) -> tuple[dict[str, Completion], float]:
    engine.connect()
    completions, started = {}, time.perf_counter()
    with track(label, "samples", len(prompts)) as meter:
        for result in engine.generate([[prompt.request for prompt in prompts]], Sampling(), logprobs=False):
            if isinstance(result, Refusal):
                raise EngineError(f"SGLang can't serve held-out sample {result.sample_id}: {result.reason}")
            completions[result.sample_id] = result
            meter.advance()
    tokens = sum(len(completion.output_ids) for completion in completions.values())
    return completions, tokens / (time.perf_counter() - started)


def enforce_gate(served: dict[str, Any], tolerance: float, exported: Artifact) -> None:
    tau, offline = served["tau"], served["offline_tau"]
    if tau is None or offline is None:
        raise ServingGateError(f"SGLang reported no verification steps, so nothing shows that {exported.uri} serves")
    if (gap := abs(tau / offline - 1)) > tolerance:
        raise ServingGateError(
            f"SGLang serves the drafter at τ {tau:.2f}, and the trained model gives {offline:.2f} on the same outputs: "
            f"a gap of {gap:.1%}, past evaluation.max_served_gap. The export is {exported.uri}. Likely causes:\n"
            "- the layers: SGLang reads the export's layer ids otherwise for this model class or version\n"
            "- the vocabulary: d2t, or a block drafter's mask token, is not what it was trained with\n"
            "- a weight or an option (fc_norm, norm_output, rope) that this SGLang skips without a word\n"
            "- engine.launch.args: another attention back end, a draft window or quantization for the drafter\n"
            "- the target: other weights or another precision than the states were extracted with"
        )
    if (count_unexplained(served) or 0) > max(1, MAX_UNEXPLAINED_SHARE * served["samples"]):
        raise ServingGateError(
            f"With the drafter, SGLang changes the target's greedy output: {describe_outputs(served)}. The export is "
            f"{exported.uri}. Look in engine.launch.args for an acceptance threshold or another attention back end"
        )


def warn_of_doubts(served: Mapping[str, Any], tolerance: float) -> None:
    if count_unexplained(served):
        logger.warning("Served by SGLang, %s", describe_outputs(served))
    if doubt := why_inconclusive({**served, "tolerance": tolerance}):
        logger.warning("%s", doubt)


def why_inconclusive(served: Mapping[str, Any]) -> str | None:
    """Says so if an export whose drafts are never accepted would have passed too."""
    offline = served["offline_tau"]
    if 1 - 1 / offline > served.get("tolerance", EvaluationSettings().max_served_gap):
        return None
    return (
        f"The serving gate has shown nothing about the export but that it loads: at an acceptance length of "
        f"{offline:.2f}, a broken one would pass too. Train on more data, or for longer."
    )
