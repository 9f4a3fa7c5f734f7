"""The one wrapper over fsspec. A reader sees a whole file or none."""

import base64
import errno
import hashlib
import logging
import os
import posixpath
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from draftmill.errors import StoreError, StoreUnreachableError, first_line
from draftmill.runtime import hashing
from draftmill.runtime.folders import closed_to_others, free_bytes, make_folder
from draftmill.runtime.pieces import Pieces

logger = logging.getLogger(__name__)

S3_SCHEME = "s3://"
PART_BYTES = 16 << 20
"""A file of twice this or more goes to S3 in parts, several at a time."""
S3_CONNECTIONS = 64
"""Several shards move at once, each in ten parts at a time. botocore would allow ten connections in all."""
_REREAD_SECONDS = (0, 0.5, 2, 8)
"""The waits before each new try of a download that was cut."""
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = (
    "ConditionalRequestConflict",
    "OperationAborted",
    "RequestTimeout",
    "ExpiredToken",
    "TokenRefreshRequired",
)
"""Keys that come from a profile or a role are renewed, so an expired token may pass too."""
_RANGES_AT_ONCE = 10

Data = bytes | memoryview


def read_large_file(path: str | Path) -> memoryview:
    """NumPy asks for huge pages, which take a fraction of the time to fill and to free."""
    return np.fromfile(path, np.uint8).data


def s3_filesystem() -> Any:
    # A cached listing would hide what other processes write. Some servers refuse a checksum beside our Content-MD5.
    config = {"request_checksum_calculation": "when_required", "max_pool_connections": S3_CONNECTIONS}
    return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=config)


def is_transient(error: Exception, *, on_s3: bool = True) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if not on_s3:
        return False
    import aiohttp  # These come with s3fs, which a GPU host may lack.
    from botocore import exceptions

    reply = error.__cause__ or error
    if isinstance(reply, exceptions.ClientError):
        status = reply.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = reply.response.get("Error", {})
        if status in _PASSING_STATUSES or code.get("Code") in _PASSING_CODES:
            return True
    # s3fs gives S3's "slow down" and "internal error" these numbers.
    overloaded = getattr(error, "errno", None) in (errno.EBUSY, errno.EREMOTEIO)
    was_cut = isinstance(
        error, aiohttp.ClientPayloadError | aiohttp.ClientConnectionError | exceptions.IncompleteReadError
    )
    return overloaded or was_cut or isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)


def download(fs: Any, path: str, start: int | None = None, end: int | None = None) -> bytes:
    """Reads from S3. Above 50 MiB, s3fs reads the body outside its own retries, so a cut one is read again here."""
    from botocore import exceptions

    waits = iter(_REREAD_SECONDS)
    while True:
        try:
            data: bytes = fs.cat_file(path, start=start, end=end)
            return data
        except Exception as error:
            # botocore has already tried again to connect, and a longer outage is for the task's retries.
            if not is_transient(error) or isinstance(error, exceptions.ConnectionError):
                raise
            seconds = next(waits, None)
            if seconds is None:
                raise
            logger.warning("Reading %s%s again, after: %s", S3_SCHEME, path, first_line(error))
            time.sleep(seconds)


class Files:
    """A folder or an S3 prefix. Paths are relative to it."""

    def __init__(self, location: str) -> None:
        self._local = not location.startswith(S3_SCHEME)
        if self._local:
            self._root = str(Path(location).absolute())
            self._fs = fsspec.filesystem("file")
        else:
            self._root = location.removeprefix(S3_SCHEME).rstrip("/")
            self._fs = s3_filesystem()

    def uri(self, path: str = "") -> str:
        return ("" if self._local else S3_SCHEME) + self._full(path)

    def read(self, path: str) -> bytes | None:
        with self._explained("read", path), suppress(FileNotFoundError):
            return Path(self._full(path)).read_bytes() if self._local else download(self._fs, self._full(path))
        return None

    def read_large(self, path: str) -> memoryview | None:
        """Writable, so that tensors can be views of it."""
        with self._explained("read", path), suppress(FileNotFoundError):
            return read_large_file(self._full(path)) if self._local else self._download_large(self._full(path))
        return None

    def checksum(self, path: str) -> str | None:
        with self._explained("read", path), suppress(FileNotFoundError):
            if self._local:
                return hashing.file_checksum(Path(self._full(path)))
            return hashing.checksum(self._download_large(self._full(path)))
        return None

    def read_range(self, path: str, start: int, end: int) -> memoryview | None:
        """Reads the bytes from `start` up to `end`, or fewer if the file is too short. They are writable too."""
        with self._explained("read", path), suppress(FileNotFoundError):
            if self._local:
                return np.fromfile(self._full(path), np.uint8, end - start, offset=start).data
            return memoryview(bytearray(download(self._fs, self._full(path), start, end)))
        return None

    def drop_from_memory(self, path: str) -> None:
        """Has the next read of a file come from the disk, and not from the page cache."""
        if self._local:
            with self._explained("read", path), Path(self._full(path)).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def size(self, path: str) -> int | None:
        with self._explained("read", path), suppress(FileNotFoundError):
            return int(self._fs.size(self._full(path)))
        return None

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below `folder`, by its path from there."""
        prefix = self._full(folder).rstrip("/") + "/"
        with self._explained("list", folder):
            found = self._fs.find(prefix, detail=True)
        return {path.removeprefix(prefix): info["size"] for path, info in found.items()}

    def children(self, folder: str) -> list[str]:
        with self._explained("list", folder), suppress(FileNotFoundError):
            entries = self._fs.ls(self._full(folder), detail=True)
            return sorted(posixpath.basename(e["name"].rstrip("/")) for e in entries if e["type"] == "directory")
        return []

    def write(self, path: str, data: Data | Pieces) -> None:
        with self._explained("write", path):
            if self._local:
                with self._staged(path, data) as staged:
                    self._fs.mv(staged, self._full(path))
            else:
                self._upload(path, data, "overwrite")

    def create(self, path: str, data: bytes) -> bool:
        """Write a small file unless it exists. Of several writers, exactly one gets True."""
        with self._explained("write", path):
            try:
                if self._local:
                    with self._staged(path, data) as staged:
                        self._link(staged, self._full(path))
                else:
                    self._upload(path, data, "create")
            except OSError as error:
                if isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__):
                    return False
                raise
        return True

    def copy(self, source: str, path: str) -> None:
        """Copies without the bytes passing through this machine: a hard link, or a copy within S3."""
        with self._explained("write", path):
            if not self._local:
                self._fs.cp_file(self._full(source), self._full(path))
                return
            make_folder(Path(self._full(path)).parent)
            try:
                self._fs.link(self._full(source), self._full(path))
            except OSError:  # The mount has no hard links, or a killed run has left the file.
                self.write(path, self._fs.cat_file(self._full(source)))

    def are_one(self, path: str, other: str) -> bool:
        """Tells whether two paths are links to one file. S3 has no links."""
        with suppress(OSError):
            return self._local and Path(self._full(path)).samefile(self._full(other))
        return False

    def lacks_bucket(self) -> bool:
        """Some servers answer a write to a missing bucket with "access denied"."""
        if self._local:
            return False
        try:
            self._fs.call_s3("head_bucket", Bucket=self._root.partition("/")[0])
        except Exception as error:  # Any other answer says nothing about the bucket.
            return isinstance(error, FileNotFoundError)
        return False

    def free_bytes(self) -> int | None:
        if not self._local:
            return None
        return free_bytes(Path(self._root))

    def remove_empty_folders(self, folder: str) -> None:
        """S3 has none."""
        for inner, _, _ in os.walk(self._full(folder), topdown=False) if self._local else ():
            with suppress(OSError):
                Path(inner).rmdir()

    def remove(self, path: str) -> None:
        with self._explained("delete", path), suppress(FileNotFoundError):
            self._fs.rm_file(self._full(path))

    def _full(self, path: str) -> str:
        return posixpath.join(self._root, path) if path else self._root

    def _download_large(self, key: str) -> memoryview:
        """Reads ranges into one buffer. s3fs would join its own, which takes nearly three times the memory."""
        buffer = np.empty(self._fs.size(key), np.uint8)

        def fill(start: int) -> None:
            part = np.frombuffer(download(self._fs, key, start, min(start + PART_BYTES, len(buffer))), np.uint8)
            buffer[start : start + len(part)] = part

        with ThreadPoolExecutor(_RANGES_AT_ONCE) as threads:
            list(threads.map(fill, range(0, len(buffer), PART_BYTES)))
        return buffer.data

    def _upload(self, path: str, data: Data | Pieces, mode: str) -> None:
        # Without the digest, SeaweedFS stores an empty object when a connection ends between the headers and the body.
        proof = {}
        body: bytes | Pieces = Pieces.of(data)  # s3fs then gets each part as bytes, with no copy of the whole.
        if len(data) < 2 * PART_BYTES:
            body = bytes(data)
            proof["ContentMD5"] = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        # Not `open`: s3fs publishes what was buffered when an exception closes the file.
        self._fs.pipe_file(self._full(path), body, chunksize=PART_BYTES, mode=mode, **proof)

    def _link(self, staged: str, final: str) -> None:
        try:
            self._fs.link(staged, final)
        except OSError as error:
            # Some mounts have no hard links. There, two writers in the same instant can both win.
            if self._fs.exists(final):
                raise FileExistsError(final) from error
            self._fs.mv(staged, final)

    @contextmanager
    def _staged(self, path: str, data: Data | Pieces) -> Iterator[str]:
        staged = posixpath.join(posixpath.dirname(self._full(path)), f".{uuid.uuid4().hex}.partial")
        try:
            make_folder(Path(staged).parent)
            with open(staged, "wb", opener=closed_to_others) as file:
                Pieces.of(data).write_to(file.fileno())
                os.fsync(file.fileno())
            yield staged
        finally:
            with suppress(OSError):
                self._fs.rm_file(staged)

    @contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # botocore's errors share no base class with the file system's.
            if self._local and not isinstance(error, OSError):
                raise
            kind = StoreUnreachableError if is_transient(error, on_s3=not self._local) else StoreError
            reason = getattr(error, "strerror", None) or first_line(error)
            raise kind(f"can't {action} {self.uri(path)}: {reason}") from error
