"""An EAGLE-3 drafter from the stored states."""

import logging
import math
import time
from dataclasses import asdict
from itertools import islice

import torch

from draftmill.devices import claim_device, default_device
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.loader import PlannedBatch, SampleRef, plan_epoch, stream
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.trainer import Schedule, Trainer
from draftmill.drafters.eagle3.vocabulary import most_frequent_tokens
from draftmill.errors import DamagedShardError, TrainingError
from draftmill.progress import track
from draftmill.recipe import TrainingSettings
from draftmill.stages.corpus import Corpus
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.tensors import PT, decode_tensors, encode_tensors
from draftmill.target import Target, defaults
from draftmill.target.weights import read_embedding, read_head

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
WEIGHTS, HISTORY = "weights", "history"
CHECKPOINT = "checkpoint-"


def train_spec(settings: TrainingSettings, target: Target, corpus: Corpus) -> Spec:
    config = Eagle3Config.for_target(
        target.shape,
        corpus.layers,
        defaults.draft_vocab_size(settings, target.shape),
        fc_norm=settings.fc_norm,
        norm_output=settings.norm_output,
    )
    return Spec(
        stage="train",
        stage_version=STAGE_VERSION,
        settings={
            "revision": target.revision,
            "drafter": asdict(config),
            "epochs": settings.epochs,
            "learning_rate": defaults.learning_rate(settings, target.shape),
            "warmup": settings.warmup,
            "batch_tokens": defaults.batch_tokens(settings, target.shape),
            "accumulation": settings.accumulation,
            "unroll_steps": settings.unroll_steps,
            "held_out": defaults.held_out(settings, target.shape),
            "seed": settings.seed,
            **corpus.selection,
        },
        upstream=corpus.links(),
    )


def train(store: Store, settings: TrainingSettings, target: Target, corpus: Corpus) -> Artifact:
    spec = train_spec(settings, target, corpus)
    config = Eagle3Config(**spec.settings["drafter"])
    try:
        return store.obtain(spec, lambda writer: _build(writer, settings, target, corpus, config))
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "training ran out of GPU memory; lower training.batch_tokens and raise training.accumulation"
        ) from error


def load_trained(trained: Artifact) -> Eagle3Model:
    stored = decode_tensors(trained.read(trained.shard(WEIGHTS)))
    model = Eagle3Model(Eagle3Config(**stored["config"]))
    model.load_state_dict(stored["model"])
    return model


def _build(
    writer: ArtifactWriter, settings: TrainingSettings, target: Target, corpus: Corpus, config: Eagle3Config
) -> Artifact:
    resolved, inputs = writer.spec.settings, writer.spec.upstream_content
    samples, held_out = corpus.split(resolved["held_out"])
    for name, counts in corpus.left_out.items():
        if counts:
            logger.info("%s: left out of training: %s", name, ", ".join(f"{n} {why}" for why, n in counts.items()))
    weights, history = writer.committed(WEIGHTS, inputs), writer.committed(HISTORY, inputs)
    if weights is None:
        claim_device()
        epochs = [plan_epoch(samples, resolved["batch_tokens"], settings.seed, n) for n in range(settings.epochs)]
        total_steps = sum(math.ceil(len(epoch) / settings.accumulation) for epoch in epochs)
        schedule = Schedule(resolved["learning_rate"], settings.warmup, total_steps)

        model, head = Eagle3Model(config), read_head(target)
        model.initialise(_vocabulary(corpus, samples, config), head, settings.seed)
        trainer = Trainer(model, read_embedding(target), head, schedule, settings.unroll_steps, default_device())
        del head
        _run(trainer, epochs, total_steps, settings, _Checkpoints(writer, trainer))

        data = encode_tensors({"config": asdict(config), "model": model.state_dict(), "history": trainer.history})
        weights = writer.commit(WEIGHTS, inputs, data, suffix=PT, rows=len(samples), stats={"steps": total_steps})
    if history is None:  # A copy, so that a report need not fetch gigabytes for its curves.
        curves = encode_tensors(decode_tensors(writer.read(weights))["history"])
        history = writer.commit(HISTORY, inputs, curves, suffix=PT, rows=0)
    stats = {**weights.stats, "training_samples": len(samples), "held_out_samples": len(held_out)}
    return writer.finish([weights, history], rows=len(samples), stats=stats)


def _vocabulary(corpus: Corpus, samples: list[SampleRef], config: Eagle3Config) -> torch.Tensor:
    """From the training side alone: held-out tokens in the vocabulary would flatter τ."""
    outputs = (row["output_ids"] for row in corpus.generated(samples))
    return most_frequent_tokens(outputs, config.vocab_size, config.draft_vocab_size)


class _Checkpoints:
    """The newest checkpoint, as a shard that the finished artifact leaves out."""

    def __init__(self, writer: ArtifactWriter, trainer: Trainer) -> None:
        self._writer = writer
        self._trainer = trainer
        self._inputs = writer.spec.upstream_content
        self._last_saved = time.monotonic()

    @property
    def minutes_since_save(self) -> float:
        return (time.monotonic() - self._last_saved) / 60

    def resume(self) -> None:
        for shard in reversed(self._stored()):
            try:
                self._trainer.load_state_dict(decode_tensors(self._writer.read(shard)))
            except DamagedShardError:
                logger.warning("Skipping %s, which is damaged", shard.file)
            else:
                logger.info("Resuming training after step %d", self._trainer.steps_done)
                return

    def save(self) -> None:
        name, data = f"{CHECKPOINT}{self._trainer.steps_done:09d}", encode_tensors(self._trainer.state_dict())
        self._writer.commit(name, self._inputs, data, suffix=PT, rows=0)
        for shard in self._stored()[:-1]:
            self._writer.discard(shard)
        self._last_saved = time.monotonic()

    def _stored(self) -> list[Shard]:
        ours = (s for s in self._writer.all_committed() if s.name.startswith(CHECKPOINT) and s.inputs == self._inputs)
        return sorted(ours, key=lambda shard: shard.name)


def _run(
    trainer: Trainer,
    epochs: list[list[PlannedBatch]],
    total_steps: int,
    settings: TrainingSettings,
    checkpoints: _Checkpoints,
) -> None:
    checkpoints.resume()
    with track("train", "steps", total_steps, resumed=trainer.steps_done) as meter:
        epoch_end = 0
        for number, epoch in enumerate(epochs, start=1):
            epoch_start, epoch_end = epoch_end, epoch_end + math.ceil(len(epoch) / settings.accumulation)
            batches = stream(epoch[(trainer.steps_done - epoch_start) * settings.accumulation :])
            while group := list(islice(batches, settings.accumulation)):
                trainer.step(group)
                due = trainer.steps_done == epoch_end or checkpoints.minutes_since_save >= settings.checkpoint_minutes
                if due and trainer.steps_done < total_steps:
                    checkpoints.save()
                meter.advance(note=f"epoch {number}/{len(epochs)}, loss {trainer.history['loss'][-1]:.2f}")
