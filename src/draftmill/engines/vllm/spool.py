"""The files that vLLM's connector writes.

It saves every request's states, wanted or not, and replies before it does. It holds a lock on an empty file beside
them from the request's first step until the write has ended, well or badly.
"""

import fcntl
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from draftmill.engines.server import spool
from draftmill.engines.server.spool import CaptureError, Spool, copied
from draftmill.engines.vllm.api import SERVERS_PREFIX
from draftmill.errors import EngineError

_LOCK_SUFFIX = ".lock"
# vLLM adds a few random characters to the id. Files are found by listing, so no path from a reply is ever opened.
_FILE = re.compile(rf"(?P<states>{SERVERS_PREFIX}(?P<id>draftmill-[0-9a-f]{{48}})(-\w+)?\.safetensors)(\.lock)?")
_SWEEP_SECONDS = 0.5
_CLOSING_SECONDS = 5


class VllmSpool(Spool):
    def __init__(self, folder: Path, layers: Sequence[int]) -> None:
        super().__init__(folder, layers)
        self.final_norm: Callable[[Tensor], Tensor] | None = None
        """The check of a server sets it. Until then the final state is as vLLM gives it, before the norm."""
        self._own_prefix = f"draftmill-{uuid.uuid4().hex[:16]}"  # Other runs may share the folder.
        self._wanted: set[str] = set()
        self._unlocked_at: dict[str, float] = {}
        self._indexed: tuple[set[str], dict[str, str]] = set(), {}
        self._closed = threading.Event()
        threading.Thread(target=self._sweep_until_closed, name="vllm-spool", daemon=True).start()

    def new_request_id(self, *, is_wanted: bool) -> str:
        """The states of a request that is not wanted are deleted as they come."""
        request_id = self._own_prefix + uuid.uuid4().hex
        if is_wanted:
            self._wanted.add(request_id)
        return request_id

    def announce_rows(self, request_id: str, rows: int) -> None:
        """vLLM knows where a request ends."""

    def discard(self, request_id: str) -> None:
        """If the file is still to come, a later sweep deletes it."""
        self._wanted.discard(request_id)
        self._unlocked_at.pop(request_id, None)
        self._delete_if_written(request_id)

    def close(self) -> None:
        """Waits a little for the files of requests that have just been given up."""
        self._closed.set()
        self._wanted.clear()
        deadline = time.monotonic() + _CLOSING_SECONDS
        with suppress(EngineError):
            while self._sweep() and time.monotonic() < deadline:
                time.sleep(spool.POLL_SECONDS)

    def _is_finished(self, request_id: str) -> bool:
        """A lock that is free proves nothing by itself, since some network file systems keep locks to one host."""
        name = self._files().get(request_id)
        if name is None or self._is_locked(name):
            return False
        unlocked_at = self._unlocked_at.setdefault(request_id, time.monotonic())
        return name in self._names() or time.monotonic() - unlocked_at > spool.SILENCE_SECONDS / 2

    def _read(self, request_id: str, prompt_length: int) -> dict[str, Tensor]:
        name = self._files().get(request_id)
        if name is None or not (self.folder / name).exists():
            raise CaptureError(f"vLLM wrote no file to {self.folder}; its log says why")
        (self.folder / name).open("rb").close()  # Only its owner may read it, and the library would not say so.
        saved = safetensors.torch.load_file(self.folder / name)
        states = saved.get("hidden_states")
        if states is None or "token_ids" not in saved or states.dim() != 3:
            raise CaptureError(f"{name} is not as vLLM's connector writes it")
        final = copied(states[prompt_length - 1 :, -1])
        return {
            "token_ids": saved["token_ids"].clone(),
            "aux": copied(states[:, :-1]).flatten(1),
            "final": self.final_norm(final) if self.final_norm else final,
        }

    def _is_ours(self, name: str) -> bool:
        return bool(_FILE.fullmatch(name))

    def _files(self) -> dict[str, str]:
        """Gives the name that each of our requests' states have, or will have."""
        names = self._names()
        indexed, files = self._indexed
        if indexed is not names:
            found = filter(None, map(_FILE.fullmatch, names))
            files = {each["id"]: each["states"] for each in found if each["id"].startswith(self._own_prefix)}
            self._indexed = names, files
        return files

    def _is_locked(self, name: str) -> bool:
        try:
            with (self.folder / (name + _LOCK_SUFFIX)).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _delete_if_written(self, request_id: str) -> bool:
        name = self._files().get(request_id)
        if name and self._is_locked(name):
            return False
        self._delete([name, name + _LOCK_SUFFIX] if name else [])
        return True

    def _sweep(self) -> int:
        """Deletes the states that nobody wants. Gives the number of those that are still being written."""
        return sum(not self._delete_if_written(each) for each in self._files() if each not in self._wanted)

    def _sweep_until_closed(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            with suppress(EngineError):  # The next request that is read meets the same fault, and reports it.
                self._sweep()
