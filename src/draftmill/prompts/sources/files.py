"""A dataset's files, wherever they lie."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any, Protocol

from fsspec.spec import AbstractBufferedFile


@dataclass(frozen=True)
class SourceFile:
    name: str
    """This is its path within the source, and is empty if the source is one file."""
    uri: str
    open: Callable[[], IO[bytes]]


class Source(Protocol):
    @property
    def is_remote(self) -> bool: ...

    @property
    def passed_over(self) -> list[str]:
        """Gives the files of a folder that are not read, though nothing in the recipe leaves them out."""

    def files(self) -> list[SourceFile]: ...

    def identity(self) -> Any:
        """JSON that changes whenever the content does."""


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file of which only what is read is fetched. `explained` turns a failure into an error that names the source."""

    def __init__(
        self, size: int, fetch: Callable[[int, int], bytes], explained: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__(fs=None, path="", size=size, cache_type="none")
        self._fetch = fetch
        self._explained = explained

    def _fetch_range(self, start: int, end: int) -> bytes:
        wanted = min(end, self.size) - start
        with self._explained():
            fetched = self._fetch(start, start + wanted)
            if len(fetched) != wanted:  # It would pass for the end of the file.
                raise ConnectionError(f"asked for {wanted} bytes, and got {len(fetched)}")
        return fetched
