"""Reading a large shard once for all the ranks of a host.

For Kimi-K2.5, a job and a checkpoint have 27 GB, which eight copies would make more than most hosts' memory. So the
first rank to ask writes a file, and all of them map it. It is a copy, since the store's own may go while it is mapped.
"""

import logging
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from draftmill.devices import rank_and_ranks
from draftmill.folders import cache_folder, make_folder, write_file
from draftmill.store import Shard
from draftmill.store.artifact import read_large_verified
from draftmill.store.files import Data, Files

logger = logging.getLogger(__name__)

_LEFT_BEHIND_SECONDS = 3600
_mapped: set[Path] = set()


def read_shared(files: Files, artifact: str, shard: Shard) -> Data:
    if rank_and_ranks()[1] == 1:
        return read_large_verified(files, artifact, shard)
    folder = cache_folder("shared")
    path, partial = folder / f"{shard.checksum}.shard", folder / "partial.shard"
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
