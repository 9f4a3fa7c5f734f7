"""How chains and trees of many shapes do on held-out prompts, at the temperature that will be served."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from draftmill.devices import compute_dtype, default_device
from draftmill.drafters import Acceptance
from draftmill.drafters.eagle3.batch import MIN_OUTPUT_TOKENS
from draftmill.drafters.eagle3.drafter import Eagle3Drafter
from draftmill.drafters.eagle3.sweep import CHAINS, TREES, replay_rejection, replay_shapes
from draftmill.drafters.protocol import DraftShape, Sampler
from draftmill.engines import Engine, Refusal, Sampling
from draftmill.engines.sampling import distribution
from draftmill.errors import EngineError
from draftmill.progress import track
from draftmill.recipe import EvaluationSettings
from draftmill.stages.corpus import Corpus
from draftmill.stages.generate import answered_by
from draftmill.stages.held_out import HeldOutPrompt, states_of
from draftmill.store.states import SampleStates
from draftmill.target import Target
from draftmill.target.weights import read_head


def served_sampling(settings: EvaluationSettings, corpus: Corpus) -> Sampling:
    stored = _stored_sampling(corpus)
    temperature = stored.temperature if settings.temperature is None else settings.temperature
    return Sampling(temperature, stored.top_p) if temperature else Sampling()


def sampler_of(sampling: Sampling) -> Sampler:
    return Sampler(sampling.temperature, partial(distribution, sampling=sampling), torch.Generator().manual_seed(0))


def answers_at(
    sampling: Sampling, prompts: Sequence[HeldOutPrompt], corpus: Corpus, target: Target, engine: Engine
) -> list[SampleStates]:
    """The stored ones, if these weights drew them in that way."""
    if sampling == _stored_sampling(corpus) and all(answered_by(d.generations, target) for d in corpus.datasets):
        return [prompt.stored for prompt in prompts]
    outputs = {}
    for result in engine.generate([[prompt.request for prompt in prompts]], sampling):
        if isinstance(result, Refusal):
            raise EngineError(f"can't answer held-out sample {result.sample_id}: {result.reason}")
        outputs[result.sample_id] = result.output_ids
    states = states_of(prompts, outputs, engine, corpus.layers)
    return sorted((s for s in states if len(s.final) >= MIN_OUTPUT_TOKENS), key=lambda sample: sample.sample_id)


def sweep_shapes(
    drafter: Eagle3Drafter, samples: Sequence[SampleStates], sampling: Sampling, target: Target
) -> dict[str, Any]:
    device, sampler = default_device(), sampler_of(sampling)
    head = read_head(target).to(device, compute_dtype(device)) if sampling.temperature else None
    totals: dict[tuple[DraftShape, bool], Acceptance] = {}
    with track("evaluate draft shapes", "samples", len(samples)) as meter:
        for sample in samples:
            fixed = replay_shapes(drafter, sample, CHAINS + TREES)
            drawn = {} if head is None else replay_rejection(drafter, sample, head, sampler)
            for is_drawn, by_shape in ((False, fixed), (True, drawn)):
                for shape, counts in by_shape.items():
                    totals.setdefault((shape, is_drawn), Acceptance(shape.steps)).add(counts)
            meter.advance()
    shapes = [{**asdict(shape), "sampled": is_drawn, "tau": counts.tau} for (shape, is_drawn), counts in totals.items()]
    return {"samples": len(samples), **asdict(sampling), "shapes": shapes}


def _stored_sampling(corpus: Corpus) -> Sampling:
    settings = corpus.datasets[0].generations.manifest.spec.settings
    return Sampling(settings["temperature"], settings["top_p"])
