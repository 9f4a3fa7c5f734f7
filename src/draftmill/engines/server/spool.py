"""The worker's side of the spool: the folder in which a server leaves each request's states."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from draftmill.engines.protocol import ExtractionRequest
from draftmill.errors import EngineError
from draftmill.runtime.folders import free_bytes
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import decoded_form

# A network file system can take this long to show a new file.
SILENCE_SECONDS = 70.0
STALE_SECONDS = 24 * 3600
POLL_SECONDS = 0.01


class ByteBudget:
    """Bounds the states that have been asked for and not yet handed on, whether in the spool or read from it.

    All datasets share it, first come first served. A sample that is larger than all of it goes alone.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held: dict[str, int] = {}
        self._turn = asyncio.Lock()

    async def reserve(self, request_id: str, size: int) -> None:
        async with self._turn:
            while (held := sum(self._held.copy().values())) and held + size > self._max_bytes:
                await asyncio.sleep(POLL_SECONDS)
            self._held[request_id] = size

    def release(self, request_id: str) -> None:
        """Any thread may call this."""
        self._held.pop(request_id, None)


class CaptureError(Exception):
    """The server gave no states for a request, or not the right ones."""


class Spool(ABC):
    """Each engine names and lays out its files in its own way. `layers` are those that its servers capture."""

    def __init__(self, folder: Path, layers: Sequence[int]) -> None:
        self.folder = folder
        self.layers = layers
        self._last_arrival = 0.0
        self._listed_at = 0.0
        self._listing: set[str] = set()

    @abstractmethod
    def announce_rows(self, request_id: str, rows: int) -> None:
        """Called when a request that generates has its answer, and so its number of rows."""

    @abstractmethod
    def discard(self, request_id: str) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Called when no more requests will be sent."""

    @abstractmethod
    def _is_finished(self, request_id: str) -> bool:
        """Tells whether the server has written all that it will for this request."""

    @abstractmethod
    def _read(self, request_id: str, prompt_length: int) -> dict[str, Tensor]:
        """Gives `token_ids`, `aux`, and `final` after the norm from the prompt's last row on. Raises a CaptureError."""

    @abstractmethod
    def _is_ours(self, name: str) -> bool:
        """Tells whether a file is of any run's request."""

    def free_bytes(self) -> int:
        return free_bytes(self.folder)

    def has_answer(self, request_id: str) -> bool:
        is_finished = self._is_finished(request_id)
        if is_finished:
            self._last_arrival = time.monotonic()
        return is_finished

    def is_silent_since(self, moment: float) -> bool:
        """While other files keep arriving, the server is only behind."""
        return time.monotonic() - max(moment, self._last_arrival) > SILENCE_SECONDS

    def take(self, request_id: str, request: ExtractionRequest, hidden_size: int) -> SampleStates:
        """Reads a request's states, and deletes them from the spool."""
        failed = f"the server could not capture sample {request.sample_id}"
        try:
            tensors = self._read(request_id, request.prompt_length)
        except (CaptureError, OSError, SafetensorError) as error:
            raise EngineError(f"{failed}: {error}") from error
        finally:
            self.discard(request_id)

        rows = len(request.token_ids) - 1
        if not np.array_equal(tensors["token_ids"].numpy(), request.token_ids[:-1]):
            raise EngineError(f"{failed}: the states are of other tokens than were sent")
        expected = (rows, len(self.layers) * hidden_size), (rows - request.prompt_length + 1, hidden_size)
        shapes = decoded_form(tensors["aux"])[1], decoded_form(tensors["final"])[1]
        if shapes != expected:
            raise EngineError(f"{failed}: the states have the shapes {shapes}, not {expected}")
        token_ids = torch.tensor(request.token_ids, dtype=torch.long)
        return SampleStates(request.sample_id, request.prompt_length, token_ids, tensors["aux"], tensors["final"])

    def remove_stale(self) -> None:
        """Deletes what a killed run left. Another run may share the folder, so only old files go."""
        with suppress(OSError):
            for path in self.folder.iterdir():
                if self._is_ours(path.name) and time.time() - path.stat().st_mtime > STALE_SECONDS:
                    path.unlink()

    def _names(self) -> set[str]:
        """Gives a listing that all requests share, since hundreds of them can be waiting."""
        if time.monotonic() - self._listed_at > POLL_SECONDS / 2:
            try:
                self._listing = set(os.listdir(self.folder))  # noqa: PTH208
            except FileNotFoundError:
                self._listing = set()
            except OSError as error:
                raise EngineError(f"engine.spool: can't read {self.folder}: {error.strerror}") from error
            self._listed_at = time.monotonic()
        return self._listing

    def _delete(self, names: Iterable[str]) -> None:
        try:
            for name in names:
                (self.folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise EngineError(f"engine.spool: can't delete from {self.folder}, so it would fill up: {error}") from error


def copied(mapped: Tensor) -> Tensor:
    """Copies a tensor out of its file. NumPy asks for huge pages, which take a fraction of the time to fill."""
    copy = mapped.view(torch.uint8).numpy().copy()
    return torch.from_numpy(copy).view(mapped.dtype) if mapped.numel() else mapped.clone()
