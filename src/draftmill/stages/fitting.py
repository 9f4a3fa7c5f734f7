"""What is fitted to some training samples before the first step.

Here and not in the ranks, since online only this process can get states.
"""

from dataclasses import replace

from draftmill.devices import default_device, release_memory
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.lookup_heads import start_lookup_heads
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.state_fit import aux_spread, final_scale, start_fusion, state_metric
from draftmill.errors import IntegrityError
from draftmill.grouping import group_within
from draftmill.stages.online import OnlineStates, read_into_memory
from draftmill.store.states import Fetch, SampleStates
from draftmill.training.job import TrainingJob

TOKENS_PER_DIMENSION = 128
MAX_BYTES = 13_000_000_000
"""Of states in memory. At Kimi-K2.5's shape that is 32 tokens for each dimension."""


def with_fits(job: TrainingJob, online: OnlineStates | None, fetch: Fetch) -> TrainingJob:
    settings, device = job.spec.settings, default_device()
    has_lookup = settings.get("initialisation") == "lookup"
    # A head that learns by the logits alone finds its own scale.
    needs_scale = "state_loss" in settings or not settings.get("train_head", True)
    if not (has_lookup or needs_scale or "state_noise" in settings):
        return job
    config = Eagle3Config(**settings["drafter"])
    states = _draw(job, config.hidden_size, online, fetch)
    metric, scale = state_metric(states, device), final_scale(states, device)
    if "state_loss" in settings:
        job = replace(job, state_loss=[settings["state_loss"] * metric, scale])
    if "state_noise" in settings:
        job = replace(job, aux_noise=settings["state_noise"] * aux_spread(states, device))
    if not job.initial and settings.get("initialisation") != "random":
        model = Eagle3Model(config)
        model.initialise(job.vocabulary, job.teacher_head, settings["seed"])
        if has_lookup:
            start_fusion(model, states, metric, device)
            start_lookup_heads(model, states, job.embedding, settings["seed"], device)
        weights = model.cpu().state_dict()
        if needs_scale:
            weights["lm_head.weight"] *= scale
        job = replace(job, initial=weights)
    release_memory()
    return job


def _draw(job: TrainingJob, hidden_size: int, online: OnlineStates | None, fetch: Fetch) -> list[SampleStates]:
    """Ids are hashes, so the lowest are a fair draw."""
    tokens = min(TOKENS_PER_DIMENSION * hidden_size, MAX_BYTES // (8 * hidden_size))  # Four bf16 states a token.
    drawn = group_within(sorted(job.samples, key=lambda s: s.sample_id), tokens, lambda s: s.tokens)[0]
    if not (states := read_into_memory(drawn, online, fetch)):
        raise IntegrityError(f"the states of all {len(drawn)} samples that training starts from failed their checks")
    return sorted(states, key=lambda s: s.sample_id)
