"""What is fitted to some training samples before the first step.

Here and not in the ranks, since online only this process can get states.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from draftmill.devices import default_device, release_memory
from draftmill.drafters.eagle3.lookup_heads import start_lookup_heads
from draftmill.drafters.eagle3.samples import SampleRef
from draftmill.drafters.eagle3.state_fit import aux_spread, final_scale, start_fusion, state_metric
from draftmill.errors import DamagedShardError, IntegrityError, RecipeError
from draftmill.grouping import group_within
from draftmill.store import ArtifactWriter
from draftmill.store.states import SampleStates
from draftmill.store.tensors import PT, decode_tensors, encode_tensors
from draftmill.training.job import TrainingJob

logger = logging.getLogger(__name__)

FITS = "fits"
"""A shard that, like a checkpoint, the finished artifact leaves out."""
TOKENS_PER_DIMENSION = 128
MAX_BYTES = 13_000_000_000
"""Of states in memory. At Kimi-K2.5's shape that is 32 tokens for each dimension."""
MAX_HEAD_DRIFT = 0.5
"""As a share of the head's norm. One that was trained from random is at about 1."""


def tokens_within(memory_bytes: int, hidden_size: int) -> int:
    """A token has four states, in bf16."""
    return memory_bytes // (8 * hidden_size)


def prepared(
    job: TrainingJob,
    validation: Sequence[SampleRef],
    writer: ArtifactWriter,
    read: Callable[[Sequence[SampleRef]], list[SampleStates]],
) -> TrainingJob:
    """With its fits and its validation states. Their samples share shards, so one pass reads both."""
    fits = _stored(writer) if _needs_fits(job) else {}
    drawn = _draw(job) if fits is None else []
    if wanted := [*drawn, *validation]:
        logger.info("Fetching the states of %d samples, for the first weights and for validation", len(wanted))
    states = {sample.sample_id: sample for sample in read(wanted)}

    def passed(samples: Sequence[SampleRef]) -> list[SampleStates]:
        return [states[sample.sample_id] for sample in samples if sample.sample_id in states]

    if fits is None:
        if not passed(drawn):
            raise IntegrityError(
                f"the states of all {len(drawn)} samples that training starts from failed their checks"
            )
        fits = _fitted(job, passed(drawn))
        writer.commit(FITS, writer.spec.upstream_content, encode_tensors(fits), suffix=PT, rows=0)
        release_memory()
    return replace(job, validation=passed(validation), **fits)


def _has_lookup(job: TrainingJob) -> bool:
    return job.spec.settings.get("initialisation") == "lookup"


def _needs_scale(job: TrainingJob) -> bool:
    """A head that learns by the logits alone finds its own scale."""
    return "state_loss" in job.spec.settings or not job.spec.settings.get("train_head", True)


def _needs_fits(job: TrainingJob) -> bool:
    return _has_lookup(job) or _needs_scale(job) or "state_noise" in job.spec.settings


def _stored(writer: ArtifactWriter) -> dict[str, Any] | None:
    if shard := writer.committed(FITS, writer.spec.upstream_content):
        try:
            fits: dict[str, Any] = decode_tensors(writer.read(shard))
            return fits
        except DamagedShardError:
            logger.warning("Fitting again, since %s is damaged", shard.file)
            writer.discard(shard)
    return None


def _draw(job: TrainingJob) -> list[SampleRef]:
    """Ids are hashes, so the lowest are a fair draw."""
    hidden_size = job.spec.settings["drafter"]["hidden_size"]
    tokens = min(TOKENS_PER_DIMENSION * hidden_size, tokens_within(MAX_BYTES, hidden_size))
    return group_within(sorted(job.samples, key=lambda s: s.sample_id), tokens, lambda s: s.tokens)[0]


def _saved_scale(head: Tensor, teacher_head: Tensor) -> Tensor:
    """[hidden]: how much larger each of the head's columns is than the target's, and so its input smaller."""
    teacher_head = teacher_head.float()
    scale = (head * teacher_head).sum(0) / teacher_head.square().sum(0).clamp(min=1e-12)
    if (head - teacher_head * scale).norm() > MAX_HEAD_DRIFT * head.norm():
        raise RecipeError("training.state_loss: it needs a head like the target's, and that of training.init is not")
    return scale


def _fitted(job: TrainingJob, states: Sequence[SampleStates]) -> dict[str, Any]:
    """Fields of the job."""
    settings, device = job.spec.settings, default_device()
    fits: dict[str, Any] = {}
    metric, scale = state_metric(states, device), final_scale(states, device)
    if "state_loss" in settings:
        scale = _saved_scale(job.initial["lm_head.weight"], job.teacher_head) if job.initial else scale
        fits["state_loss"] = [settings["state_loss"] * metric, scale]
    if "state_noise" in settings:
        fits["aux_noise"] = settings["state_noise"] * aux_spread(states, device)
    if not job.initial and settings.get("initialisation") != "random":
        model = job.first_model()
        if _has_lookup(job):
            start_fusion(model, states, metric, device)
            start_lookup_heads(model, states, job.embedding, settings["seed"], device)
        fits["initial"] = model.cpu().state_dict()
        if _needs_scale(job):
            fits["initial"]["lm_head.weight"] *= scale
    return fits
