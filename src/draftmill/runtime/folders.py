"""Folders and files on this machine. They hold users' text or states, so none is open to other users."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_SCRATCH_PREFIX = "draftmill-scratch-"
_IN_USE = "in-use"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftmill", name)


def make_folder(folder: Path) -> None:
    """Makes the folder and its missing parents, closed to others. The umask decides what the group may do."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o770, exist_ok=True)


def closed_to_others(path: str, flags: int) -> int:
    """This is an `opener` for `open`, with which a new file gets the same access as those folders."""
    return os.open(path, flags, 0o660)


def write_file(path: Path, data: bytes | memoryview) -> None:
    with open(path, "wb", opener=closed_to_others) as file:
        file.write(data)


def free_bytes(folder: Path) -> int:
    """Gives the free space of the disk that the folder is on, or will be on once it is made."""
    return shutil.disk_usage(next(each for each in (folder, *folder.absolute().parents) if each.exists())).free


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Makes a temporary folder. If its process is killed, the next call on this machine deletes it."""
    for content in Path(parent or tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*/content"):
        # A lock that is held times out, and that is an OSError too.
        with suppress(OSError), FileLock(content.with_name(_IN_USE), timeout=0):
            shutil.rmtree(content.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, _IN_USE), thread_local=False),
    ):
        content = Path(folder, "content")
        content.mkdir()  # After the lock, so that nobody takes a new folder for an abandoned one.
        yield content
