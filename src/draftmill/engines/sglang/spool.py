"""The worker's side of the spool folder."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from draftmill.engines.protocol import ExtractionRequest
from draftmill.engines.sglang.capture import ERROR_SUFFIX, REQUEST_ID, ROWS_SUFFIX, STATES_SUFFIX, share_with_folder
from draftmill.errors import EngineError
from draftmill.runtime.folders import free_bytes
from draftmill.store.states import SampleStates

# A network file system can take this long to show a new file.
SILENCE_SECONDS = 70.0
STALE_SECONDS = 24 * 3600
MAX_BYTES_PER_SERVER = 4_000_000_000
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


class Spool:
    def __init__(self, folder: Path, layer_count: int) -> None:
        self.folder, self._layer_count = folder, layer_count
        self._last_arrival = self._listed_at = 0.0
        self._listing: set[str] = set()

    def free_bytes(self) -> int:
        return free_bytes(self.folder)

    def has_answer(self, request_id: str) -> bool:
        """Looks in a listing that all requests share, since hundreds of them can be waiting."""
        if time.monotonic() - self._listed_at > POLL_SECONDS / 2:
            try:
                self._listing = set(os.listdir(self.folder))  # noqa: PTH208
            except FileNotFoundError:
                self._listing = set()
            except OSError as error:
                raise EngineError(f"engine.spool: can't read {self.folder}: {error.strerror}") from error
            self._listed_at = time.monotonic()
        if arrived := not self._listing.isdisjoint((request_id + STATES_SUFFIX, request_id + ERROR_SUFFIX)):
            self._last_arrival = time.monotonic()
        return arrived

    def announce_rows(self, request_id: str, rows: int) -> None:
        """Tells the plugin how many rows a request has generated. It then writes the states."""
        partial = self.folder / f"{request_id}{ROWS_SUFFIX}.partial"
        try:
            partial.write_text(str(rows))
            share_with_folder(partial)
            partial.replace(partial.with_suffix(""))
        except OSError as error:
            raise EngineError(f"engine.spool: can't write to {self.folder}: {error.strerror}") from error

    def is_silent_since(self, moment: float) -> bool:
        """While other files keep arriving, the plugin is only behind."""
        return time.monotonic() - max(moment, self._last_arrival) > SILENCE_SECONDS

    def take(self, request_id: str, request: ExtractionRequest, hidden_size: int) -> SampleStates:
        """Read a request's states, and delete them from the spool."""
        states_file, error_file = self._files(request_id)
        failed = f"SGLang could not capture sample {request.sample_id}"
        try:
            if not states_file.exists():
                raise EngineError(f"{failed}: {error_file.read_text(errors='replace')[:500]}")
            tensors = {name: _copied(mapped) for name, mapped in safetensors.torch.load_file(states_file).items()}
        except (OSError, SafetensorError) as error:
            raise EngineError(f"{failed}: {error}") from error
        finally:
            self.discard(request_id)

        rows = len(request.token_ids) - 1
        if not np.array_equal(tensors["token_ids"].numpy(), request.token_ids[:-1]):
            raise EngineError(f"{failed}: the states are of other tokens than were sent")
        expected = (rows, self._layer_count * hidden_size), (rows - request.prompt_length + 1, hidden_size)
        shapes = (tuple(tensors["aux"].shape), tuple(tensors["final"].shape))
        if shapes != expected:
            raise EngineError(f"{failed}: the states have the shapes {shapes}, not {expected}")
        token_ids = torch.tensor(request.token_ids, dtype=torch.long)
        return SampleStates(request.sample_id, request.prompt_length, token_ids, tensors["aux"], tensors["final"])

    def discard(self, request_id: str) -> None:
        try:
            for path in (*self._files(request_id), self.folder / (request_id + ROWS_SUFFIX)):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise EngineError(f"engine.spool: can't delete from {self.folder}, so it would fill up: {error}") from error

    def remove_stale(self) -> None:
        """Deletes what a killed run left. Another run may share the folder, so only old files go."""
        with suppress(OSError):
            for path in self.folder.iterdir():
                if REQUEST_ID.fullmatch(path.name.split(".")[0]) and time.time() - path.stat().st_mtime > STALE_SECONDS:
                    path.unlink()

    def _files(self, request_id: str) -> tuple[Path, Path]:
        return self.folder / (request_id + STATES_SUFFIX), self.folder / (request_id + ERROR_SUFFIX)


def _copied(mapped: torch.Tensor) -> torch.Tensor:
    """Copies a tensor out of its file. NumPy asks for huge pages, which take a fraction of the time to fill."""
    copy = mapped.view(torch.uint8).numpy().copy()
    return torch.from_numpy(copy).view(mapped.dtype) if mapped.numel() else mapped.clone()
