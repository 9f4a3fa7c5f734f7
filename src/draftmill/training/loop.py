"""The training loop, as one rank runs it. The first rank writes checkpoints, metrics and the result."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

import torch
from torch import distributed

from draftmill.drafters.eagle3.batch import Batch
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.loader import packed_ahead, stream
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.plan import PlannedStep
from draftmill.drafters.eagle3.samples import by_shard
from draftmill.drafters.eagle3.shard_cache import ShardCache
from draftmill.drafters.eagle3.trainer import Schedule, Trainer
from draftmill.errors import TrainingError, WorkerLostError
from draftmill.folders import cache_folder
from draftmill.progress import track
from draftmill.store import ArtifactWriter, Store
from draftmill.store.files import S3_SCHEME
from draftmill.store.states import SampleStates
from draftmill.store.tensors import PT, encode_tensors
from draftmill.training.buffer import StateBuffer
from draftmill.training.checkpoints import Checkpoints
from draftmill.training.job import TrainingJob
from draftmill.training.metrics import Metrics

logger = logging.getLogger(__name__)

WEIGHTS = "weights"


def run_training(job: TrainingJob, store: Store, device: torch.device) -> None:
    """Commits the shard `WEIGHTS`."""
    try:
        _train(job, store, store.writer(job.spec), device)
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "training ran out of GPU memory; lower training.batch_tokens and raise training.accumulation"
        ) from error


def _train(job: TrainingJob, store: Store, writer: ArtifactWriter, device: torch.device) -> None:
    settings, batch_tokens = job.spec.settings, job.spec.settings["batch_tokens"]
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    plan = job.plan
    trainer = _new_trainer(job, len(plan), device)
    checkpoints = Checkpoints(writer, trainer)
    checkpoints.resume()
    _check_ranks_agree(trainer.steps_done, device)

    resumed = trainer.steps_done
    with ExitStack() as stack:
        samples = stack.enter_context(closing(_samples(job, store, resumed, rank, ranks)))
        batches = _Timed(stack.enter_context(closing(packed_ahead(samples, job.embedding, device))))
        meter = stack.enter_context(track("train", "steps", len(plan), resumed=resumed))
        metrics = None if rank else stack.enter_context(closing(Metrics(job, store.files, resumed)))
        began = last_end = time.monotonic()
        for step in plan[resumed:]:
            waited = batches.seconds
            trainer.step(batches.take(len(step.batches(batch_tokens, rank, ranks))), step.supervised_rows)
            latest = {name: series[-1] for name, series in trainer.history.items()}
            if metrics:
                if math.isnan(latest["loss"]):
                    logger.warning(
                        "Skipped step %d: it has no samples, or its loss or gradient is not finite", trainer.steps_done
                    )
                last_end, started = time.monotonic(), last_end
                speed = {"tokens_per_second": step.tokens / (last_end - started)}
                metrics.add(trainer.steps_done, latest | speed | {"data_wait_seconds": batches.seconds - waited})
                if _checkpoint_is_due(plan, trainer.steps_done, checkpoints, job.settings.checkpoint_minutes):
                    checkpoints.save()
            meter.advance(note=f"epoch {step.epoch + 1}/{settings['epochs']}, loss {latest['loss']:.2f}")

    timing = {
        "tokens": sum(step.tokens for step in plan[resumed:]),
        "seconds": time.monotonic() - began,
        "waited_seconds": _most(batches.seconds, device),
        "ranks": ranks,
    }
    if rank == 0:
        model = trainer.model
        data = encode_tensors({"config": asdict(model.config), "model": model.state_dict(), "history": trainer.history})
        stats = {"steps": len(plan), "skipped_steps": trainer.steps_skipped, "timing": timing}
        writer.commit(WEIGHTS, job.spec.upstream_content, data, suffix=PT, rows=len(job.samples), stats=stats)


def _samples(
    job: TrainingJob, store: Store, start: int, rank: int, ranks: int
) -> Generator[list[SampleStates], None, None]:
    batch_tokens, settings = job.spec.settings["batch_tokens"], job.settings
    if job.buffer:
        buffer = StateBuffer(job.buffer)
        if rank == 0:
            buffer.ask_from(start)
        return buffer.stream(job.plan, start, batch_tokens, rank, ranks)
    if not (settings.cache_gb and store.files.uri().startswith(S3_SCHEME)):
        return stream(job.plan[start:], batch_tokens, rank, ranks)
    folder = Path(settings.cache) if settings.cache else cache_folder("shards")
    cache = ShardCache(folder, round(1e9 * settings.cache_gb), (source.shard for source in by_shard(job.samples)))
    return stream(job.plan[start:], batch_tokens, rank, ranks, cache.read)


class _Timed:
    """Counts the time in which a batch was asked for and not ready."""

    def __init__(self, batches: Iterator[Batch | None]) -> None:
        self._batches = batches
        self.seconds = 0.0

    def take(self, count: int) -> Iterator[Batch]:
        for _ in range(count):
            asked = time.monotonic()
            batch = next(self._batches)
            self.seconds += time.monotonic() - asked
            if batch:
                yield batch


def _most(value: float, device: torch.device) -> float:
    """Over all ranks."""
    most = torch.tensor(value, dtype=torch.float64, device=device)
    if distributed.is_initialized():
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
    return most.item()


def _new_trainer(job: TrainingJob, total_steps: int, device: torch.device) -> Trainer:
    settings = job.spec.settings
    model = Eagle3Model(Eagle3Config(**settings["drafter"]))
    model.initialise(job.vocabulary, job.teacher_head, settings["seed"])
    schedule = Schedule(settings["learning_rate"], settings["warmup"], total_steps)
    return Trainer(model, job.teacher_head, schedule, settings["unroll_steps"], device, fp8=job.settings.fp8)


def _check_ranks_agree(steps_done: int, device: torch.device) -> None:
    if _most(steps_done, device) != -_most(-steps_done, device):
        raise WorkerLostError("the ranks found different checkpoints; is another run training the same drafter?")


def _checkpoint_is_due(plan: list[PlannedStep], done: int, checkpoints: Checkpoints, minutes: float) -> bool:
    return done < len(plan) and (plan[done].epoch > plan[done - 1].epoch or checkpoints.minutes_since_save >= minutes)
