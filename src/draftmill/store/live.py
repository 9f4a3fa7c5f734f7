"""Which artifacts a run is using right now, so that `gc` leaves them alone."""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from draftmill.errors import StoreError
from draftmill.store.files import Files

RUNS_FOLDER = ".runs"
HEARTBEAT_SECONDS = 60
# Long enough for an outage of the store, and for clocks that disagree.
STALE_SECONDS = 3600


class LiveRun:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._file = f"{RUNS_FOLDER}/{uuid.uuid4().hex}.json"
        self._paths: set[str] = set()
        self._lock = threading.Lock()
        self._ended = threading.Event()

    def claim(self, path: str) -> None:
        with self._lock:
            if path not in self._paths:
                self._write(self._paths | {path})
                self._paths.add(path)

    @contextmanager
    def beating(self) -> Iterator[None]:
        def beat() -> None:
            while not self._ended.wait(HEARTBEAT_SECONDS):
                with self._lock, suppress(StoreError):
                    self._write(self._paths)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            with self._lock, suppress(StoreError):
                self._ended.set()
                self._files.remove(self._file)

    def _write(self, paths: set[str]) -> None:
        if not self._ended.is_set():
            self._files.write(self._file, json.dumps({"time": time.time(), "paths": sorted(paths)}).encode())


def read_runs(files: Files) -> tuple[set[str], list[str]]:
    """The paths that live runs have claimed, and the files of runs that were killed."""
    claimed: set[str] = set()
    stale = []
    for name in files.sizes(RUNS_FOLDER):
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(files.read(f"{RUNS_FOLDER}/{name}") or b"")
            if time.time() - record["time"] < STALE_SECONDS:
                claimed.update(record["paths"])
            else:
                stale.append(f"{RUNS_FOLDER}/{name}")
    return claimed, stale
