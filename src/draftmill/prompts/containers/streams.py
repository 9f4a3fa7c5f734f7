"""From stored bytes to lines of text: decompression, decoding and line endings."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from draftmill.errors import DataError, first_line
from draftmill.prompts.rows import MAX_ROW_CHARACTERS

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile)

_BYTE_ORDER_MARK = "\ufeff"


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow as pa  # It takes half a second. zstandard's reader would take a file that was cut for a whole one.

    return pa.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): _open_zstd,
}


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[tuple[IO[bytes], str]]:
    """Gives the content, and its suffix. Compression goes by the first bytes, since downloads often keep a wrong
    name."""
    start = file.read(10)
    file.seek(0)
    path = PurePosixPath(name.lower())
    suffix = path.with_suffix("").suffix if path.suffix in _COMPRESSED_SUFFIXES else path.suffix
    with ExitStack() as stack:
        if start.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            member = _only_member(archive)
            try:
                content = stack.enter_context(archive.open(member))
            except RuntimeError as error:  # A password, or a rare method.
                raise DataError(f"can't unpack it: {first_line(error)}") from error
            yield content, PurePosixPath(member.lower()).suffix
        elif opener := next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None):
            yield stack.enter_context(opener(file)), suffix
        else:
            yield file, suffix


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and not PurePosixPath(n).name.startswith(".")]
    if "[Content_Types].xml" in names:
        raise DataError("it is an Office document; save it as CSV UTF-8")
    if len(names) != 1:
        raise DataError(f"it is a zip of {len(names)} files; unpack it, and name the folder")
    return names[0]


def decoded(stream: io.BufferedReader, encoding: str | None) -> IO[str]:
    """Decodes with `encoding`, or else in the form of Unicode that the json module would take."""
    # Bytes that the encoding lacks become lone surrogates, so that only their rows are set aside.
    return io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek()[:4]), "surrogateescape")


class Lookahead:
    """Text whose first characters can be looked at before it is read."""

    def __init__(self, text: IO[str], size: int) -> None:
        self.head = text.read(size)
        self._unread = io.StringIO(self.head)
        self._rest = text

    def read(self, size: int) -> str:
        return self._unread.read(size) or self._rest.read(size)

    def readline(self, size: int) -> str:
        line = self._unread.readline(size)
        return line if line.endswith("\n") else line + self._rest.readline(size - len(line))


def lines(text: Lookahead) -> Iterator[tuple[int, str | None]]:
    """Yields each line with its number and its line end. None stands for one that is too long."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield number, None
            while (rest := text.readline(MAX_ROW_CHARACTERS)) and not rest.endswith("\n"):
                pass
        else:
            # Files that were joined with `cat` have a mark at the start of each part. DOS ends a file with Ctrl-Z.
            yield number, line.lstrip(_BYTE_ORDER_MARK).rstrip("\x1a")
