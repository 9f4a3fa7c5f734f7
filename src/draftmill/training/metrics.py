"""Each step's figures, for TensorBoard and, on request, Weights & Biases. A failed upload never stops a training."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from draftmill.errors import StoreError, first_line
from draftmill.folders import scratch_folder
from draftmill.store.files import S3_SCHEME, Files
from draftmill.training.inputs import TrainingInputs

logger = logging.getLogger(__name__)

FOLDER = "tensorboard"
FLUSH_SECONDS = 30


class Metrics:
    def __init__(self, job: TrainingInputs, files: Files, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._files, self._folder = files, f"{FOLDER}/{job.spec.fingerprint}"
        self._resources = ExitStack()
        # S3 can't append, so there the file grows on this machine, and is uploaded again and again.
        self._staging = self._resources.enter_context(scratch_folder()) if files.uri().startswith(S3_SCHEME) else None
        # A killed run has written steps past its checkpoint. `purge_step` hides them.
        self._board = SummaryWriter(
            self._staging or Path(files.uri(self._folder)), purge_step=steps_done + 1, flush_secs=FLUSH_SECONDS
        )
        self._uploaded = time.monotonic()
        self._wandb = _start_wandb(job) if job.settings.wandb_project else None

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log({"step": step, **values})
        if time.monotonic() - self._uploaded > FLUSH_SECONDS:
            self._upload()

    def close(self) -> None:
        with self._resources:
            self._board.close()
            self._upload()
            if self._wandb:
                self._wandb.finish()

    def _upload(self) -> None:
        try:
            for file in self._staging.iterdir() if self._staging else ():
                self._files.write(f"{self._folder}/{file.name}", file.read_bytes())
        except StoreError as error:
            logger.warning("TensorBoard's file is behind: %s", error)
        self._uploaded = time.monotonic()


def _start_wandb(job: TrainingInputs) -> Any:
    import wandb

    try:
        run = wandb.init(
            project=job.settings.wandb_project,
            id=job.spec.fingerprint,
            resume="allow",
            config=job.spec.settings,
            settings=wandb.Settings(console="off", silent=True),
        )
    except wandb.Error as error:
        logger.warning("Training without Weights & Biases: %s", first_line(error))
        return None
    # Its own step can't go back to a checkpoint's.
    run.define_metric("*", step_metric="step")
    return run
