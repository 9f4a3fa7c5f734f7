"""The training loop, as one rank runs it. The first rank writes checkpoints, metrics and the result."""

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import islice

import torch
from torch import distributed

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.loader import packed_ahead, stream
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.plan import PlannedStep, plan_epoch
from draftmill.drafters.eagle3.trainer import Schedule, Trainer
from draftmill.errors import TrainingError, WorkerLostError
from draftmill.progress import track
from draftmill.store import ArtifactWriter, Store
from draftmill.store.tensors import PT, encode_tensors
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
    plan = [
        step
        for epoch in range(settings["epochs"])
        for step in plan_epoch(job.samples, batch_tokens, settings["accumulation"], settings["seed"], epoch)
    ]
    trainer = _new_trainer(job, len(plan), device)
    checkpoints = Checkpoints(writer, trainer)
    checkpoints.resume()
    _check_ranks_agree(trainer.steps_done, device)

    with ExitStack() as stack:
        remaining = plan[trainer.steps_done :]
        samples = stack.enter_context(closing(stream(remaining, batch_tokens, rank, ranks)))
        batches = stack.enter_context(closing(packed_ahead(samples, job.embedding, device)))
        meter = stack.enter_context(track("train", "steps", len(plan), resumed=trainer.steps_done))
        metrics = None if rank else stack.enter_context(closing(Metrics(job, store.files, trainer.steps_done)))
        last_end = time.monotonic()
        for step in remaining:
            trainer.step(islice(batches, len(step.batches(batch_tokens, rank, ranks))), step.supervised_rows)
            latest = {name: series[-1] for name, series in trainer.history.items()}
            if metrics:
                if math.isnan(latest["loss"]):
                    logger.warning("Skipped step %d: its loss or gradient is not finite", trainer.steps_done)
                last_end, started = time.monotonic(), last_end
                metrics.add(trainer.steps_done, latest | {"tokens_per_second": step.tokens / (last_end - started)})
                if _checkpoint_is_due(plan, trainer.steps_done, checkpoints, job.settings.checkpoint_minutes):
                    checkpoints.save()
            meter.advance(note=f"epoch {step.epoch + 1}/{settings['epochs']}, loss {latest['loss']:.2f}")

    if rank == 0:
        model = trainer.model
        data = encode_tensors({"config": asdict(model.config), "model": model.state_dict(), "history": trainer.history})
        stats = {"steps": len(plan), "skipped_steps": trainer.steps_skipped}
        writer.commit(WEIGHTS, job.spec.upstream_content, data, suffix=PT, rows=len(job.samples), stats=stats)


def _new_trainer(job: TrainingJob, total_steps: int, device: torch.device) -> Trainer:
    settings = job.spec.settings
    model = Eagle3Model(Eagle3Config(**settings["drafter"]))
    model.initialise(job.vocabulary, job.teacher_head, settings["seed"])
    schedule = Schedule(settings["learning_rate"], settings["warmup"], total_steps)
    return Trainer(model, job.teacher_head, schedule, settings["unroll_steps"], device, fp8=job.settings.fp8)


def _check_ranks_agree(steps_done: int, device: torch.device) -> None:
    if distributed.is_initialized():
        extremes = torch.tensor([steps_done, -steps_done], device=device)
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
        if extremes.sum():
            raise WorkerLostError("the ranks found different checkpoints; is another run training the same drafter?")


def _checkpoint_is_due(plan: list[PlannedStep], done: int, checkpoints: Checkpoints, minutes: float) -> bool:
    return done < len(plan) and (plan[done].epoch > plan[done - 1].epoch or checkpoints.minutes_since_save >= minutes)
