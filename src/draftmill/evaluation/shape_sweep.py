"""How chains and trees of many shapes do on held-out prompts, at the temperature that will be served."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from draftmill.data.corpus import Corpus
from draftmill.data.settings import answered_by
from draftmill.devices import compute_dtype, default_device
from draftmill.drafters import Acceptance
from draftmill.drafters.family import ReplayingDrafter
from draftmill.drafters.protocol import DraftShape, Sampler
from draftmill.engines import Engine, Sampling
from draftmill.engines.sampling import distribution
from draftmill.evaluation.held_out import HeldOutPrompt, answer_all, states_of
from draftmill.progress import track
from draftmill.recipe import EvaluationSettings
from draftmill.store.sample_refs import MIN_OUTPUT_TOKENS
from draftmill.store.states import SampleStates
from draftmill.target import Target
from draftmill.target.logits import capped
from draftmill.target.weights import read_head


def served_sampling(settings: EvaluationSettings, stored: Sampling) -> Sampling:
    """Gives how requests will be sampled: as the `stored` answers were, unless the recipe names a temperature."""
    temperature = stored.temperature if settings.temperature is None else settings.temperature
    return Sampling(temperature, stored.top_p) if temperature else Sampling()


def sampler_of(sampling: Sampling, logit_cap: float | None = None) -> Sampler:
    """Give the `logit_cap` if the logits will come from a stored state, and not from the target itself."""

    def sampled_from(logits: Tensor) -> Tensor:
        return distribution(capped(logits, logit_cap), sampling)

    return Sampler(sampling.temperature, sampled_from, torch.Generator().manual_seed(0))


def answers_at(
    sampling: Sampling, prompts: Sequence[HeldOutPrompt], corpus: Corpus, target: Target, engine: Engine
) -> list[SampleStates]:
    """Gets answers that were drawn with `sampling`: the stored ones, if these weights drew them in that way."""
    if sampling == corpus.typical.generated_with.sampling and all(
        answered_by(d.generations, target) for d in corpus.datasets
    ):
        return [prompt.stored for prompt in prompts]
    outputs = answer_all(engine, [prompt.request for prompt in prompts], sampling)
    states = states_of(prompts, outputs, engine, corpus.layers)
    return sorted((s for s in states if len(s.final) >= MIN_OUTPUT_TOKENS), key=lambda sample: sample.sample_id)


def sweep_shapes(
    drafter: ReplayingDrafter, samples: Sequence[SampleStates], sampling: Sampling, target: Target
) -> dict[str, Any]:
    device, sampler = default_device(), sampler_of(sampling, target.shape.logit_cap)
    head = read_head(target).to(device, compute_dtype(device)) if sampling.temperature else None
    totals: dict[tuple[DraftShape, bool], Acceptance] = {}
    with track("evaluate draft shapes", "samples", len(samples)) as meter:
        for sample in samples:
            for (shape, is_drawn), counts in drafter.replay_shapes(sample, head, sampler).items():
                totals.setdefault((shape, is_drawn), Acceptance(shape.steps)).add(counts)
            meter.advance()
    shapes = [{**asdict(shape), "sampled": is_drawn, "tau": counts.tau} for (shape, is_drawn), counts in totals.items()]
    return {"samples": len(samples), **asdict(sampling), "shapes": shapes}
