"""Shards from S3, kept on this machine for later epochs."""

import logging
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from draftmill.folders import closed_to_others, make_folder
from draftmill.hashing import checksum
from draftmill.store import Artifact, Shard
from draftmill.store.files import Data, read_large_file

logger = logging.getLogger(__name__)

_SUFFIX = ".shard"
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}{re.escape(_SUFFIX)}")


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
