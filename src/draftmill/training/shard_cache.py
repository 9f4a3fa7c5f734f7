"""Reading each shard from the store once a host: for all of its ranks, and for later epochs.

For Kimi-K2.5, a job and a checkpoint have 27 GB, which eight copies would make more than most hosts' memory. So the
first rank to ask writes a file, and all of them map it. It is a copy, since the store's own may go while it is mapped.
"""

import logging
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from draftmill.runtime.devices import rank_and_ranks
from draftmill.runtime.folders import cache_folder, closed_to_others, make_folder, write_file
from draftmill.runtime.hashing import checksum
from draftmill.store import Artifact, Shard
from draftmill.store.artifact import read_large_verified
from draftmill.store.files import Data, Files, read_large_file

logger = logging.getLogger(__name__)


_SUFFIX = ".shard"
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}{re.escape(_SUFFIX)}")

_LEFT_BEHIND_SECONDS = 3600
_mapped: set[Path] = set()


class ShardCache:
    """Processes can share a folder. Every read is verified, so a file that is half written is only a miss.

    An epoch reads each shard once, so evicting the least recently used would lose each just before its next use. What
    this training `needs` therefore stays once it is in, and only other trainings' shards make way.
    """

    def __init__(self, folder: Path, max_bytes: int, needs: Iterable[Shard]) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._needed = {shard.checksum + _SUFFIX for shard in needs}
        self._warned = False

    def read(self, artifact: Artifact, shard: Shard) -> Data:
        path = self._folder / (shard.checksum + _SUFFIX)
        with suppress(OSError):
            if _OWN_FILE.fullmatch(path.name) and checksum(data := read_large_file(path)) == shard.checksum:
                return data
        fetched = artifact.read_large(shard)
        try:
            if self._reserve(path, len(fetched)):
                with path.open("r+b") as file:
                    file.write(fetched)
        except OSError as error:
            if not self._warned:
                logger.warning("training.cache: can't write to %s: %s", self._folder, error.strerror)
            self._warned = True
        return fetched

    def _reserve(self, path: Path, size: int) -> bool:
        make_folder(self._folder)
        with FileLock(self._folder / ".lock"):
            held = {f: f.stat() for f in self._folder.iterdir() if _OWN_FILE.fullmatch(f.name) and f != path}
            used = sum(status.st_size for status in held.values())
            limit = min(self._max_bytes, (used + shutil.disk_usage(self._folder).free) // 2)
            for file in sorted(held, key=lambda file: held[file].st_mtime):
                if used + size > limit and file.name not in self._needed:
                    file.unlink()
                    used -= held[file].st_size
            if used + size > limit:
                return False
            with open(path, "ab", opener=closed_to_others) as reserved:
                reserved.truncate(size)
            return True


def read_shared(files: Files, artifact: str, shard: Shard) -> Data:
    if rank_and_ranks()[1] == 1:
        return read_large_verified(files, artifact, shard)
    folder = cache_folder("shared")
    path = folder / f"{shard.checksum}.shard"
    partial = folder / "partial.shard"
    try:
        make_folder(folder)
        with FileLock(folder / "lock"):
            for other in folder.glob("*.shard"):
                with suppress(FileNotFoundError):
                    if other == partial or time.time() - other.stat().st_mtime > _LEFT_BEHIND_SECONDS:
                        other.unlink()
            if not path.exists():
                _mapped.add(partial)
                write_file(partial, read_large_verified(files, artifact, shard))
                partial.rename(path)
            _mapped.add(path)
            return np.memmap(path, np.uint8, mode="c").data
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise
        logger.warning("Each process reads a copy of its own, since %s can't hold one: %s", folder, error.strerror)
        return read_large_verified(files, artifact, shard)


def delete_shared() -> None:
    """Deletes the files, once every rank has mapped them. What is mapped stays readable."""
    while _mapped:
        with suppress(OSError):
            _mapped.pop().unlink()
