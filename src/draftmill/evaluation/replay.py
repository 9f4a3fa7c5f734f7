"""Replaying a drafter over held-out answers, in chains and trees of many shapes, at the temperature to be served."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from draftmill.drafters import Acceptance
from draftmill.drafters.family import ReplayingDrafter
from draftmill.drafters.live_loop import Sampler
from draftmill.engines import Engine, ExtractionRequest, GenerationRequest, Refusal, Sampling
from draftmill.engines.sampling import distribution
from draftmill.engines.serving import DraftShape
from draftmill.errors import EngineError
from draftmill.evaluation.results import Sweep, SweptShape
from draftmill.recipe import EvaluationSettings
from draftmill.runtime.devices import compute_dtype, default_device
from draftmill.runtime.hashing import digest
from draftmill.runtime.progress import track
from draftmill.samples.dataset import answered_by
from draftmill.samples.sources import StateSource, read_copies
from draftmill.samples.split import SampleSet
from draftmill.store.states import SampleStates
from draftmill.store.states.index import MIN_OUTPUT_TOKENS, SampleRef
from draftmill.target import Target
from draftmill.target.weights import capped, read_head


@dataclass(frozen=True)
class HeldOutPrompt:
    request: GenerationRequest
    stored: SampleStates
    was_greedy: bool
    """Whether these weights gave the stored output greedily, so that plain decoding would give it again."""

    @property
    def stored_output(self) -> list[int]:
        return self.stored.token_ids[self.stored.prompt_length :].tolist()


def choose_prompts(
    sample_set: SampleSet, held_out: Sequence[SampleRef], target: Target, count: int, source: StateSource
) -> list[HeldOutPrompt]:
    """Draws `count` held-out prompts. Ids are hashes, so the lowest are a fair draw from all datasets."""
    by_id = {sample.sample_id: sample for sample in held_out}
    generation = sample_set.typical.generated_with
    was_greedy = not generation.temperature and all(answered_by(d.generations, target) for d in sample_set.datasets)
    prompts = []
    for states in read_copies(source, [by_id[sample_id] for sample_id in sorted(by_id)[:count]]):
        longest = min(generation.max_new_tokens, target.shape.context_length - states.prompt_length)
        seed = int(digest(states.sample_id), 16) % 2**31
        request = GenerationRequest(states.sample_id, states.token_ids[: states.prompt_length].numpy(), longest, seed)
        prompts.append(HeldOutPrompt(request, states, was_greedy))
    return prompts


def answer_all(engine: Engine, requests: Sequence[GenerationRequest], sampling: Sampling) -> dict[str, list[int]]:
    """Generates each request's output, by its sample's id."""
    outputs = {}
    for result in engine.generate([requests], sampling):
        if isinstance(result, Refusal):
            raise EngineError(f"can't answer held-out sample {result.sample_id}: {result.reason}")
        outputs[result.sample_id] = result.output_ids
    return outputs


def states_of(
    prompts: Sequence[HeldOutPrompt], outputs: Mapping[str, list[int]], engine: Engine, layers: Sequence[int]
) -> list[SampleStates]:
    """Gets the outputs' states. Where an output starts the stored one, those in the store are used."""
    states = []
    requests = []
    for prompt in prompts:
        sample_id, prompt_ids = prompt.request.sample_id, prompt.request.prompt_ids
        if outputs[sample_id] == prompt.stored_output[: len(outputs[sample_id])]:
            states.append(_cut_to(prompt.stored, len(outputs[sample_id])))
        else:
            tokens = np.concatenate([prompt_ids, outputs[sample_id]], dtype=np.int32)
            requests.append(ExtractionRequest(sample_id, tokens, len(prompt_ids)))
    for result in engine.extract([requests], layers) if requests else ():
        if isinstance(result, Refusal):
            raise EngineError(f"can't extract held-out sample {result.sample_id}: {result.reason}")
        states.append(result)
    return states


def _cut_to(sample: SampleStates, output_tokens: int) -> SampleStates:
    end = sample.prompt_length + output_tokens
    return replace(
        sample, token_ids=sample.token_ids[:end], aux=sample.aux[: end - 1], final=sample.final[:output_tokens]
    )


def replayed(drafter: ReplayingDrafter, samples: Iterable[SampleStates], draft_length: int) -> Acceptance:
    total = Acceptance(draft_length)
    for sample in samples:
        if len(sample.final) >= MIN_OUTPUT_TOKENS:
            total.add(drafter.replay([sample], draft_length)[0])
    return total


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
    sampling: Sampling, prompts: Sequence[HeldOutPrompt], sample_set: SampleSet, target: Target, engine: Engine
) -> list[SampleStates]:
    """Gets answers that were drawn with `sampling`: the stored ones, if these weights drew them in that way."""
    if sampling == sample_set.typical.generated_with.sampling and all(
        answered_by(d.generations, target) for d in sample_set.datasets
    ):
        return [prompt.stored for prompt in prompts]
    outputs = answer_all(engine, [prompt.request for prompt in prompts], sampling)
    states = states_of(prompts, outputs, engine, sample_set.layers)
    return sorted((s for s in states if len(s.final) >= MIN_OUTPUT_TOKENS), key=lambda sample: sample.sample_id)


def sweep_shapes(
    drafter: ReplayingDrafter, samples: Sequence[SampleStates], sampling: Sampling, target: Target
) -> Sweep:
    device = default_device()
    sampler = sampler_of(sampling, target.shape.logit_cap)
    head = read_head(target).to(device, compute_dtype(device)) if sampling.temperature else None
    totals: dict[tuple[DraftShape, bool], Acceptance] = {}
    with track("evaluate draft shapes", "samples", len(samples)) as meter:
        for sample in samples:
            for (shape, is_drawn), counts in drafter.replay_shapes(sample, head, sampler).items():
                totals.setdefault((shape, is_drawn), Acceptance(shape.steps)).add(counts)
            meter.advance()
    shapes = [
        SweptShape(
            steps=shape.steps,
            topk=shape.topk,
            draft_tokens=shape.draft_tokens,
            sampled=is_drawn,
            tau=counts.tokens / counts.steps,
        )
        for (shape, is_drawn), counts in totals.items()
        if counts.steps
    ]
    return Sweep(samples=len(samples), temperature=sampling.temperature, top_p=sampling.top_p, shapes=shapes)
