"""The training loop, as one rank runs it. The first rank writes checkpoints, metrics and the result."""

import logging
import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed

from draftmill.drafters.stored import WEIGHTS, TrainedWith
from draftmill.errors import TrainingError, WorkerLostError
from draftmill.runtime.devices import rank_and_ranks
from draftmill.runtime.gpus import card_name
from draftmill.runtime.progress import track
from draftmill.store import ArtifactWriter, Store
from draftmill.store.states import SampleStates
from draftmill.store.tensors import PT, encode_tensors
from draftmill.training.batching import PlannedStep
from draftmill.training.checkpoints import Checkpoints
from draftmill.training.inputs import TrainingInputs
from draftmill.training.loader import pack_ahead, stream
from draftmill.training.metrics import Metrics
from draftmill.training.selection import BestEpoch
from draftmill.training.shard_cache import delete_shared
from draftmill.training.state_buffer import StateBuffer
from draftmill.training.trainer import Schedule, Trainer

logger = logging.getLogger(__name__)


def run_training(job: TrainingInputs, store: Store, device: torch.device) -> None:
    """Trains, or resumes from the newest checkpoint, and commits the shard `WEIGHTS`."""
    try:
        _train(job, store, store.writer(job.spec), device)
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "training ran out of GPU memory; lower training.batch_tokens and raise training.accumulation"
        ) from error


def _train(job: TrainingInputs, store: Store, writer: ArtifactWriter, device: torch.device) -> None:
    settings = job.setup.hyperparameters
    rank, ranks = rank_and_ranks()
    plan = job.plan
    trainable = job.family.trainable(job.setup, device)
    schedule = Schedule(settings.learning_rate, settings.warmup, len(plan))
    trainer = Trainer(trainable, schedule, settings.optimizer, settings.weight_decay)
    selection = BestEpoch(job.validation, job.settings.patience, job.family.draft_length(job.setup.config))
    checkpoints = Checkpoints(writer, trainer, selection, _order_of(job))
    checkpoints.resume()
    _check_ranks_agree(trainer.steps_done, device)
    delete_shared()

    resumed = trainer.steps_done
    last_step = _settle_the_end(trainer, selection, plan)
    if settings.init and not resumed:
        selection.measure(0, trainable)
    with ExitStack() as stack:
        samples = stack.enter_context(closing(_samples(job, store, resumed, rank, ranks)))
        batches = _Timed(stack.enter_context(closing(pack_ahead(samples, trainable.pack, device))))
        meter = stack.enter_context(track("train", "steps", len(plan), resumed=resumed))
        metrics = None if rank else stack.enter_context(closing(Metrics(job, store.files, resumed)))
        began = last_end = time.monotonic()
        for step in plan[resumed:]:
            waited = batches.seconds
            trainer.step(batches.take(len(step.batches(settings.batch_tokens, rank, ranks))), step.supervised_rows)
            latest = {name: series[-1] for name, series in trainer.history.items()}
            done = trainer.steps_done
            latest["tokens_per_second"] = step.tokens / (time.monotonic() - last_end)
            ends_epoch = done == len(plan) or plan[done].epoch > step.epoch
            if ends_epoch and (tau := selection.measure(step.epoch + 1, trainable)):
                latest["validation_tau"] = tau
                logger.info("Epoch %d: τ is %.3f on %d validation samples", step.epoch + 1, tau, len(job.validation))
                last_step = _settle_the_end(trainer, selection, plan)
            last_end = time.monotonic()
            goes_on = done < last_step
            if metrics:
                if math.isnan(latest["loss"]):
                    logger.warning("Skipped step %d: it has no samples, or its loss or gradient is not finite", done)
                metrics.add(done, latest | {"data_wait_seconds": batches.seconds - waited})
                if goes_on and checkpoints.is_due(job.settings.checkpoint_minutes, ends_epoch=ends_epoch):
                    checkpoints.save()
            meter.advance(note=f"epoch {step.epoch + 1}/{plan[-1].epoch + 1}, loss {latest['loss']:.2f}")
            if not goes_on:
                break
        if trainer.steps_done < len(plan):
            logger.info("Stopping early, since τ no longer rises")
            if job.buffer:  # Or a rank would wait for states that it has asked for ahead, and that don't fit.
                StateBuffer(job.buffer).close()

    trainer.check_has_not_diverged()
    timing: dict[str, Any] = {
        "tokens": sum(step.tokens for step in plan[resumed : trainer.steps_done]),
        "seconds": time.monotonic() - began,
        "waited_seconds": _max_over_ranks(batches.seconds, device),
        "ranks": ranks,
    }
    if rank == 0:
        timing["card"] = card_name()
        stats = {"steps": trainer.steps_done, "skipped_steps": trainer.steps_skipped, "timing": timing}
        stats["tokens"] = sum(step.tokens for step in plan[: trainer.steps_done])
        stats |= {"validation": selection.summary()} if selection.taus else {}
        kept = selection.best_weights or trainer.model.state_dict()
        commit_weights(writer, kept, trainer.history, len(job.samples), stats)


def _settle_the_end(trainer: Trainer, selection: BestEpoch, plan: Sequence[PlannedStep]) -> int:
    """Gives the number of steps to take. Once validation stalls, the next epoch cools down and is the last.

    At a high rate, τ can stall well below what the same weights reach once the rate has fallen.
    """
    epoch = selection.stalled_after
    steps = [index for index, step in enumerate(plan) if step.epoch == epoch]
    if not steps:
        return len(plan)
    trainer.schedule = replace(trainer.schedule, cool_down=range(steps[0], steps[-1] + 1))
    return steps[-1] + 1


def commit_weights(
    writer: ArtifactWriter,
    weights: dict[str, Tensor],
    history: dict[str, list[float]],
    rows: int,
    stats: dict[str, Any],
) -> None:
    data = encode_tensors({"config": TrainedWith.of(writer.spec).drafter, "model": weights, "history": history})
    writer.commit(WEIGHTS, writer.spec.upstream_content, data, suffix=PT, rows=rows, stats=stats)


def _samples(
    job: TrainingInputs, store: Store, start: int, rank: int, ranks: int
) -> Generator[list[SampleStates], None, None]:
    batch_tokens = job.setup.hyperparameters.batch_tokens
    if job.buffer:
        buffer = StateBuffer(job.buffer)
        if rank == 0:
            buffer.ask_from(start)
        return buffer.stream(job.plan, start, batch_tokens, rank, ranks)
    return stream(job.plan[start:], batch_tokens, rank, ranks, job.fetcher(store))


class _Timed:
    """Counts the time in which a batch was asked for and not ready."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self.seconds = 0.0

    def take(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            asked = time.monotonic()
            batch = next(self._batches)
            self.seconds += time.monotonic() - asked
            if batch is not None:
                yield batch


def _max_over_ranks(value: float, device: torch.device) -> float:
    """Takes the maximum over all ranks."""
    most = torch.tensor(value, dtype=torch.float64, device=device)
    if distributed.is_initialized():
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
    return most.item()


def _order_of(job: TrainingInputs) -> str:
    """Identifies the shards, if they also hold other drafters' layers.

    Those leave the fingerprint alone, but change how many samples a shard has, and so the order of the samples.
    """
    shared = {sample.shard.artifact.manifest.spec.fingerprint for sample in job.samples if sample.shard.layers}
    return "".join(sorted(shared))


def _check_ranks_agree(steps_done: int, device: torch.device) -> None:
    if _max_over_ranks(steps_done, device) != -_max_over_ranks(-steps_done, device):
        raise WorkerLostError("the ranks found different checkpoints; is another run training the same drafter?")
