"""Fetching the states that a family fits its first weights to, and those that choose the best epoch.

This runs before the ranks start, since online only the run's own process can get states.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from draftmill.errors import DamagedShardError, IntegrityError, TrainingError
from draftmill.runtime.devices import release_memory
from draftmill.runtime.grouping import group_within
from draftmill.store import ArtifactWriter
from draftmill.store.states import SampleStates, StatesLayout
from draftmill.store.states.index import SampleRef
from draftmill.store.tensors import PT, decode_tensors, encode_tensors
from draftmill.training.inputs import TrainingInputs

logger = logging.getLogger(__name__)

FITS = "fits"
"""A shard that, like a checkpoint, the finished artifact leaves out."""
TOKENS_PER_DIMENSION = 128
MAX_BYTES = 13_000_000_000
"""This bounds the states in memory. For EAGLE-3 at Kimi-K2.5's shape that is 32 tokens for each dimension."""


def add_fits_and_validation(
    job: TrainingInputs,
    validation: Sequence[SampleRef],
    writer: ArtifactWriter,
    read: Callable[[Sequence[SampleRef]], list[SampleStates]],
) -> TrainingInputs:
    """Completes the inputs. The two sets of samples share shards, so one pass reads both."""
    fits = _read_stored(writer) if job.family.needs_fits(job.setup.hyperparameters) else {}
    drawn = _draw(job) if fits is None else []
    if wanted := [*drawn, *validation]:
        logger.info("Fetching the states of %d samples, which training needs from its start", len(wanted))
    states = {sample.sample_id: sample for sample in read(wanted)}

    def passed(samples: Sequence[SampleRef]) -> list[SampleStates]:
        return [states[sample.sample_id] for sample in samples if sample.sample_id in states]

    if fits is None:
        if not passed(drawn):
            raise IntegrityError(
                f"the states of all {len(drawn)} samples that training starts from failed their checks"
            )
        logger.info("Fitting the first weights to %d samples", len(passed(drawn)))
        try:
            fits = job.family.fit(job.setup, passed(drawn))
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                "fitting the first weights ran out of GPU memory; free the GPU, or set training.initialisation to head"
            ) from error
        writer.commit(FITS, writer.spec.upstream_content, encode_tensors(fits), suffix=PT, rows=0)
        release_memory()
    setup = replace(job.setup, tensors={**job.setup.tensors, **fits})
    return replace(job, setup=setup, validation=passed(validation))


def _read_stored(writer: ArtifactWriter) -> dict[str, Any] | None:
    if shard := writer.committed(FITS, writer.spec.upstream_content):
        try:
            fits: dict[str, Any] = decode_tensors(writer.read(shard))
            return fits
        except DamagedShardError:
            logger.warning("Fitting again, since %s is damaged", shard.file)
            writer.discard(shard)
    return None


def _draw(job: TrainingInputs) -> list[SampleRef]:
    """Draws the samples to fit to. Ids are hashes, so the lowest are a fair draw."""
    config = job.setup.config
    in_memory = StatesLayout(config.hidden_size, len(config.layers)).tokens_within(MAX_BYTES)
    tokens = min(TOKENS_PER_DIMENSION * config.hidden_size, in_memory)
    return group_within(sorted(job.samples, key=lambda s: s.sample_id), tokens, lambda s: s.tokens)[0]
