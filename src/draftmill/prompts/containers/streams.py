"""From stored bytes to lines of text: compression, encodings and line endings."""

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

import zstandard

from draftmill.errors import DataError, first_line
from draftmill.prompts.rows import MAX_ROW_CHARACTERS

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zstandard.ZstdError)

_BYTE_ORDER_MARK = "\ufeff"


class _ZstdFile(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._frame: Any = None
        self._decoded = memoryview(b"")
        self._unused = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._decoded:
            # A little at a time, since one byte can stand for thirty thousand.
            data, self._unused = self._unused or self._file.read(4096), b""
            if not data:
                if self._frame:
                    raise EOFError("it ends in the middle of its data")
                return 0
            self._frame = self._frame or zstandard.ZstdDecompressor().decompressobj()
            self._decoded = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        size = min(len(buffer), len(self._decoded))
        buffer[:size], self._decoded = self._decoded[:size], self._decoded[size:]
        return size


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): lambda file: io.BufferedReader(_ZstdFile(file)),
}


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[tuple[IO[bytes], str]]:
    """The content, and its suffix. Compression goes by the first bytes, since downloads often keep a wrong name."""
    start = file.read(10)
    file.seek(0)
    path = PurePosixPath(name.lower())
    suffix = path.with_suffix("").suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix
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


class Rewound(io.RawIOBase):
    """A stream whose start was read already, to see what it is."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def encoding_of(start: bytes, named: str | None) -> str:
    # The json module tells UTF-8, -16 and -32 apart, with a byte-order mark or without.
    detected = json.detect_encoding(start[:4])
    return named if named and detected == "utf-8" else detected


def lines(text: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Each line with its number and its line end. None stands for one that is too long."""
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
