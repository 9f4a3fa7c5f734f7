"""The folder through which an online training gets its states: one file for each micro-batch, deleted once read.

Files are put in the order of their steps, and a rank reads its own without waiting for another's. So space for a single
file is enough for the training to go on.
"""

import time
from collections.abc import Generator, Sequence

from draftmill.errors import WorkerLostError
from draftmill.runtime.hashing import checksum
from draftmill.runtime.pieces import Pieces
from draftmill.runtime.progress import raise_if_stopped
from draftmill.store.files import Data, Files
from draftmill.store.states import SampleStates, decode_states
from draftmill.store.states.index import fill_batches
from draftmill.training.batching import PlannedStep

POLL_SECONDS = 0.02
_OPEN = "open"
_START = "start"
_READY = ".ready"
_SMALL_FILES_BYTES = 64


class StateBuffer:
    def __init__(self, location: str) -> None:
        self.files = Files(location)
        self._unread: dict[str, int] = {}

    def open(self) -> None:
        self.files.write(_OPEN, b"")

    def close(self) -> None:
        """Makes both sides give up at their next wait."""
        self.files.remove(_OPEN)

    def ask_from(self, step: int) -> None:
        self.files.write(_START, str(step).encode())

    def first_step(self) -> int:
        """Waits to hear where training starts, since only the trainer knows which checkpoint could be read."""
        return int(self._await(_START))

    def put(self, step: int, index: int, data: Data | Pieces, max_bytes: int) -> None:
        size = len(data) + _SMALL_FILES_BYTES
        while self._unread and sum(self._unread.values()) + size > max_bytes:
            self._pause()
            self._unread = {name: n for name, n in self._unread.items() if self.files.size(name) is not None}
        name = _name(step, index)
        self.files.write(name, data)
        self.files.write(name + _READY, checksum(data).encode())
        self._unread[name] = size

    def stream(
        self, plan: Sequence[PlannedStep], start: int, batch_tokens: int, rank: int, ranks: int
    ) -> Generator[list[SampleStates], None, None]:
        """Yields the rank's batches, less the samples that failed their checks."""
        for step in range(start, len(plan)):
            for index, samples in list(enumerate(plan[step].micro_batches))[rank::ranks]:
                arrived = self._take(_name(step, index)) if samples else {}
                for batch in fill_batches(samples, batch_tokens):
                    yield [arrived[sample.sample_id] for sample in batch if sample.sample_id in arrived]

    def _take(self, name: str) -> dict[str, SampleStates]:
        expected = self._await(name + _READY).decode()
        data = self.files.read_large(name)
        if data is None or checksum(data) != expected:
            raise WorkerLostError(f"{self.files.uri(name)} was damaged on its way to the trainer")
        self.files.remove(name + _READY)
        self.files.remove(name)
        return {sample.sample_id: sample for sample in decode_states(data, quantized=True)[1]}

    def _await(self, name: str) -> bytes:
        while not (data := self.files.read(name)):
            self._pause()
        return data

    def _pause(self) -> None:
        raise_if_stopped()
        if self.files.size(_OPEN) is None:
            raise WorkerLostError(
                f"the buffer {self.files.uri()} is gone; does every host see it, and is no other run training this?"
            )
        time.sleep(POLL_SECONDS)


def _name(step: int, index: int) -> str:
    return f"{step}-{index}.pt"
