"""A dataset's files, wherever they lie."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any, Protocol


@dataclass(frozen=True)
class SourceFile:
    name: str
    """Within the source; empty if the source is one file."""
    uri: str
    open: Callable[[], IO[bytes]]


class Source(Protocol):
    @property
    def is_remote(self) -> bool: ...

    @property
    def passed_over(self) -> list[str]:
        """The files of a folder that are not read, though nothing in the recipe leaves them out."""

    def files(self) -> list[SourceFile]: ...

    def identity(self) -> Any:
        """JSON that changes whenever the content does."""


class RemoteFile(io.RawIOBase):
    """Fetches only what is read, and a little more when it is read in order."""

    _MAX_READ_AHEAD = 1 << 24

    def __init__(
        self, size: int, fetch: Callable[[int, int], bytes], explained: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._size, self._fetch, self._explained = size, fetch, explained
        self._position = self._held_from = self._in_order = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = max(0, offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence])
        if position != self._position:
            self._position, self._in_order = position, 0
        return position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        if start >= end:
            return 0
        held_to = self._held_from + len(self._held)
        if not self._held_from <= start <= end <= held_to:
            kept = self._held[start - self._held_from :] if self._held_from <= start else b""
            first, last = start + len(kept), min(end + min(self._in_order, self._MAX_READ_AHEAD), self._size)
            with self._explained():
                if len(fetched := self._fetch(first, last)) != last - first:
                    raise ConnectionError(f"asked for {last - first} bytes, and got {len(fetched)}")
            self._held_from, self._held = start, kept + fetched
        buffer[: end - start] = memoryview(self._held)[start - self._held_from : end - self._held_from]
        self._position, self._in_order = end, self._in_order + end - start
        return end - start
