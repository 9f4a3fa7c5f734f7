"""A drafter of any family, trained on the target's states."""

import logging
import math
from collections import Counter
from collections.abc import Container
from dataclasses import replace
from functools import partial

import polars as pl

from draftmill.drafters.family import INITIAL_WEIGHTS, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters, describe_chosen
from draftmill.drafters.planned import PlannedDrafter
from draftmill.drafters.stored import HISTORY, WEIGHTS, TrainedWith
from draftmill.errors import WorkerLostError
from draftmill.runtime.devices import claim_device, default_device
from draftmill.runtime.hashing import digest
from draftmill.samples.lineage import SEEN, keys_of, seen_by_start
from draftmill.samples.sources import StateSource, read_copies
from draftmill.samples.split import SampleSet
from draftmill.samples.tables import encode_frame
from draftmill.stages.step import Stage, Step
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.states import StatesLayout
from draftmill.store.states.index import SampleRef
from draftmill.store.tables import PARQUET
from draftmill.store.tensors import PT, decode_tensors, encode_tensors
from draftmill.training.fits import add_fits_and_validation
from draftmill.training.inputs import TrainingInputs
from draftmill.training.launch import launch_training
from draftmill.training.loop import commit_weights, run_training

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
MAX_VALIDATION_BYTES = 4_000_000_000
"""Every rank holds these states in memory, since finding them again would mean reading most shards."""
MIN_VALIDATION_SAMPLES = 16
"""With fewer samples, chance would choose the epoch. Only the default share is held to this."""
FEWEST_REPLAYED = 512
_FEWEST_OF_A_DATASET = 32
"""A fair draw from a long log could miss a new dataset, which would then have no τ."""

Sides = tuple[list[SampleRef], list[SampleRef], list[SampleRef]]


def training_spec(drafter: PlannedDrafter, sample_set: SampleSet) -> Spec:
    drafter = drafter.for_data(sample_set.output_tokens)
    trained_with = TrainedWith(
        drafter.config.as_settings(), drafter.target.revision, drafter.family_name, sample_set.is_online
    )
    settings = trained_with.as_settings() | drafter.hyperparameters.as_settings() | sample_set.selection
    return Spec(stage="train", stage_version=STAGE_VERSION, settings=settings, upstream=sample_set.links())


def train_drafter(store: Store, drafter: PlannedDrafter, sample_set: SampleSet, source: StateSource) -> Artifact:
    drafter = drafter.for_data(sample_set.output_tokens)

    def build(writer: ArtifactWriter) -> Artifact:
        inputs = writer.spec.upstream_content
        settings = drafter.hyperparameters
        samples, validation, held_out = sides_for(drafter, sample_set)
        seen_before = seen_by_start(store, drafter.start)
        old = set(seen_before["sample_id"])
        samples = nested_share(samples, settings.share, old, settings.init) if settings.epochs else []
        validation = to_replay(validation, settings, len(samples))
        for name, counts in sample_set.left_out.items():
            if counts:
                listed = ", ".join(f"{count} {why}" for why, count in counts.items())
                logger.info("%s: left out of training: %s", name, listed)
        if writer.committed(WEIGHTS, inputs) is None:
            _train(store, writer, drafter, sample_set, source, samples, validation)
        weights = writer.committed(WEIGHTS, inputs)
        if weights is None:
            raise WorkerLostError("training ended, but its weights are not in the store")
        history = writer.committed(HISTORY, inputs)
        if history is None:
            # A copy, so that a report need not fetch gigabytes for its curves.
            curves = encode_tensors(decode_tensors(writer.read(weights))["history"])
            history = writer.commit(HISTORY, inputs, curves, suffix=PT, rows=0)
        seen = pl.concat([keys_of(samples, sample_set.datasets), seen_before]).unique().sort(pl.all())
        lineage = writer.commit(SEEN, inputs, encode_frame(seen), suffix=PARQUET, rows=0)
        stats = {**weights.stats, "training_samples": len(samples), "held_out_samples": len(held_out)}
        stats["chosen"] = {"output_tokens": drafter.tokens, "settings": drafter.chosen}
        stats |= {"online": source.stats} if source.stats else {}
        content = digest([weights.content, history.content])
        return writer.finish([weights, history, lineage], rows=len(samples), content=content, stats=stats)

    return store.obtain(training_spec(drafter, sample_set), build)


def sides_for(drafter: PlannedDrafter, sample_set: SampleSet) -> Sides:
    settings = drafter.hyperparameters
    layout = StatesLayout(drafter.config.hidden_size, len(drafter.layers))
    return split_samples(sample_set, layout, settings.held_out, settings.validation)


def split_samples(
    sample_set: SampleSet, layout: StatesLayout, held_out_share: float, validation_share: float | None
) -> Sides:
    """Gives the samples to train on, those that choose the best epoch, and the held-out ones."""
    training, held_out = sample_set.split(held_out_share)
    share = held_out_share / 2 if validation_share is None else validation_share
    max_tokens = layout.tokens_within(MAX_VALIDATION_BYTES)
    validation = sample_set.validation(held_out_share, share, max_tokens, max_tokens // MIN_VALIDATION_SAMPLES)
    if validation_share is None and len(validation) < MIN_VALIDATION_SAMPLES:
        validation = []
    withheld = set(validation)
    return [sample for sample in training if sample not in withheld], validation, held_out


def nested_share(
    samples: list[SampleRef], share: float, seen: Container[str] = (), start: str | None = None
) -> list[SampleRef]:
    """Takes those with the lowest ids, in their own order. Ids are hashes, so that is a fair draw.

    What the drafter `start` has `seen` comes last. It is drawn by whole shards, so that few need to be read, and each
    start draws others.
    """

    def rank(sample: SampleRef) -> tuple[str, str]:
        is_old = sample.sample_id in seen
        return digest(start, sample.shard.shard.inputs) if is_old else "", sample.sample_id

    if share == 1:
        return samples
    highest = sorted(map(rank, samples))[math.ceil(share * len(samples)) - 1]
    return [sample for sample in samples if rank(sample) <= highest]


def to_replay(samples: list[SampleRef], settings: Hyperparameters, trained_on: int) -> list[SampleRef]:
    """Bounds the samples that measure a warm start on a share, so that a day of `follow` doesn't grow with the log."""
    most = max(FEWEST_REPLAYED, trained_on)
    if not settings.init or settings.share == 1 or len(samples) <= most:
        return samples
    kept: set[SampleRef] = set()
    counts: Counter[str] = Counter()
    for number, sample in enumerate(sorted(samples, key=lambda sample: sample.sample_id)):
        counts[sample.dataset] += 1
        if number < most or counts[sample.dataset] <= _FEWEST_OF_A_DATASET:
            kept.add(sample)
    return [sample for sample in samples if sample in kept]


def _train(
    store: Store,
    writer: ArtifactWriter,
    drafter: PlannedDrafter,
    sample_set: SampleSet,
    source: StateSource,
    samples: list[SampleRef],
    validation: list[SampleRef],
) -> None:
    start = drafter.load_start()
    if start is not None and not samples:
        commit_weights(writer, start.state_dict(), {}, 0, {"steps": 0, "skipped_steps": 0, "tokens": 0})
        return
    if not validation and drafter.settings.may_choose_epoch:
        logger.info("Too few samples can be spared to choose the best epoch, so the last will be exported")
    chosen = describe_chosen(drafter.chosen)
    logger.info("For %s output tokens, training takes %s", f"{drafter.tokens:,}", chosen or "the recipe's settings")
    if drafter.settled.ranks < drafter.settings.ranks:
        logger.info("With this much data, steps are small, and keep only %d processes busy", drafter.settled.ranks)
    claim_device()
    # Only the training side's outputs: held-out tokens in a draft vocabulary would flatter τ.
    tensors = drafter.family.frozen_tensors(drafter.config, drafter.target, sample_set.outputs(samples), start)
    tensors |= {} if start is None else {INITIAL_WEIGHTS: start.state_dict()}
    setup = TrainingSetup(drafter.config, drafter.hyperparameters, tensors, sample_set.source_texts)
    job = TrainingInputs(writer.spec, drafter.settled, drafter.family_name, setup, samples, sample_set.weights)
    job = add_fits_and_validation(job, validation, writer, partial(read_copies, source, fetch=job.fetcher(store)))
    with source.feeding(job, writer) as buffer:
        job = replace(job, buffer=buffer)
        if drafter.settled.ranks > 1:
            launch_training(job, store)
        else:
            run_training(job, store, default_device())


def _build_step(step: Step) -> Artifact:
    workspace = step.workspace
    if not step.sample_set.is_online:  # Training needs the GPUs and the memory.
        workspace.engine.release()
        workspace.checker.release()
    return train_drafter(step.store, step.drafter, step.sample_set, workspace.state_source(step.sample_set))


STAGE = Stage(
    "train",
    per="drafter",
    after="validate",
    spec=lambda step: training_spec(step.drafter, step.sample_set),
    build=_build_step,
)
