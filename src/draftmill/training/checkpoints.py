"""The newest checkpoint, as a shard that the finished artifact leaves out. It says nothing of ranks."""

import logging
import time

from draftmill.errors import DamagedShardError
from draftmill.store import ArtifactWriter, Shard
from draftmill.store.tensors import PT, decode_tensors, encode_tensors
from draftmill.training.selection import BestEpoch
from draftmill.training.shard_cache import read_shared
from draftmill.training.trainer import Trainer

logger = logging.getLogger(__name__)

CHECKPOINT = "checkpoint-"
_SECONDS_PER_PARAMETER = 1e-6
"""After an epoch, a checkpoint is due only if it keeps this much work. Writing it then adds about a thirtieth."""
_LEAST_SECONDS = 5
"""A drafter so small that its wait would be shorter gets a checkpoint after every epoch."""


class Checkpoints:
    def __init__(self, writer: ArtifactWriter, trainer: Trainer, selection: BestEpoch, order: str) -> None:
        """`order` tells apart the orders of samples that one fingerprint can have. A resume needs the same one."""
        self._writer = writer
        self._trainer, self._selection = trainer, selection
        self._inputs = writer.spec.upstream_content + order
        self._last_saved = time.monotonic()

    def is_due(self, minutes: float, *, ends_epoch: bool) -> bool:
        seconds = time.monotonic() - self._last_saved
        if seconds >= 60 * minutes:
            return True
        if not ends_epoch:
            return False
        wait = _SECONDS_PER_PARAMETER * sum(parameter.numel() for parameter in self._trainer.model.parameters())
        return wait < _LEAST_SECONDS or seconds >= wait

    def resume(self) -> None:
        for shard in reversed(self._stored()):
            try:
                state = decode_tensors(read_shared(self._writer.files, self._writer.path, shard))
            except DamagedShardError:
                logger.warning("Skipping %s, which is damaged", shard.file)
            else:
                self._trainer.load_state_dict(state)
                self._selection.load_state_dict(state)
                logger.info("Resuming training after step %d", self._trainer.steps_done)
                return

    def save(self) -> None:
        name = f"{CHECKPOINT}{self._trainer.steps_done:09d}"
        data = encode_tensors(self._trainer.state_dict() | self._selection.state_dict())
        self._writer.commit(name, self._inputs, data, suffix=PT, rows=0)
        for shard in self._stored()[:-1]:
            self._writer.discard(shard)
        self._last_saved = time.monotonic()

    def _stored(self) -> list[Shard]:
        ours = (s for s in self._writer.all_committed() if s.name.startswith(CHECKPOINT) and s.inputs == self._inputs)
        return sorted(ours, key=lambda shard: shard.name)
