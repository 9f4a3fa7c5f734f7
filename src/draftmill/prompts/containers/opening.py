"""Telling what kind of file it is, and opening it as blocks of rows."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO

from draftmill.errors import DataError, first_line
from draftmill.prompts.containers import streams
from draftmill.prompts.containers.delimited import DELIMITERS, find_header, read_delimited
from draftmill.prompts.containers.json_rows import (
    Cell,
    read_json_lines,
    read_json_values,
    runs_over_lines,
    without_remarks,
)
from draftmill.prompts.formats.answers import row_format_of
from draftmill.prompts.formats.shapes import RowFormat
from draftmill.prompts.rows import TOO_LONG, Place, Row
from draftmill.prompts.sources.files import SourceFile
from draftmill.recipe import DatasetSettings

Block = Callable[[], Iterator[Row]]
"""The least that can be read on its own: a row group of Parquet, or all of any other file."""

_HEAD_BYTES = 1 << 18
_MOST_GROWTH, _ALWAYS_UNPACKED_BYTES = 200, 64 << 20
_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".txt": "text"}
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[\[\]{"]')
# An Arrow file is these bytes, and then a stream.
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_NOT_DATA = {
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV UTF-8",
    b"%PDF-": "a PDF",
    b"<!DOCTYPE html": "a web page; download the raw file",
}


@contextmanager
def open_blocks(file: SourceFile, dataset: DatasetSettings) -> Iterator[list[Block]]:
    row_format = row_format_of(dataset)
    with ExitStack() as stack:
        with _explained(file):
            stored = stack.enter_context(file.open())
            stream, suffix = stack.enter_context(streams.decompressed(stored, file.uri))
            magic = stream.read(len(_ARROW_FILE))
            if is_parquet := magic.startswith(b"PAR1") or dataset.container == "parquet":
                # pyarrow takes half a second to import.
                from draftmill.prompts.containers.parquet import ParquetRows

                if stream is not stored:  # Parquet is read from its end.
                    packed, stored = stored, stack.enter_context(tempfile.TemporaryFile())
                    _unpack(streams.Rewound(magic, stream), packed, stored)
                table = ParquetRows(stored, row_format.main_columns, row_format.all_columns)

        def of_group(group: int) -> Iterator[Row]:
            with _explained(file):
                for number, value, fault in table.read(group):
                    yield Row(Place(file.name, number, None), value, fault)

        def of_arrow() -> Iterator[Row]:
            from draftmill.prompts.containers.arrow import read_arrow

            with _explained(file):
                whole = io.BufferedReader(streams.Rewound(magic.removeprefix(_ARROW_FILE), stream))
                for number, value, fault in read_arrow(whole, row_format.main_columns, row_format.all_columns):
                    yield Row(Place(file.name, number, None), value, fault)

        def of_text() -> Iterator[Row]:
            with _explained(file):
                cells = _text_cells(magic + stream.read(_HEAD_BYTES), stream, suffix, dataset, row_format)
                for number, (line, value, fault) in enumerate(cells, start=1):
                    yield Row(Place(file.name, number, line), value, fault)

        if is_parquet:
            yield [partial(of_group, group) for group in range(table.groups)]
        else:
            yield [of_arrow if magic.startswith((_ARROW_FILE, _ARROW_STREAM)) else of_text]


def _unpack(content: io.RawIOBase, packed: IO[bytes], copy: IO[bytes]) -> None:
    while block := content.read(1 << 20):
        copy.write(block)
        if copy.tell() > max(_ALWAYS_UNPACKED_BYTES, _MOST_GROWTH * packed.tell()):
            raise DataError(f"it unpacks to over {_MOST_GROWTH} times its size; if it is sound, unpack it yourself")


@contextmanager
def _explained(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise type(error)(f"{file.uri}: {error}") from error
    except streams.DAMAGE as error:
        raise DataError(f"{file.uri} is damaged, or was cut short: {first_line(error)}") from error
    except UnicodeError as error:
        raise DataError(f"{file.uri} is not valid text: {first_line(error)}") from error
    except OSError as error:
        raise DataError(f"can't read {file.uri}: {error.strerror or first_line(error)}") from error


def _text_cells(
    start: bytes, rest: IO[bytes], suffix: str, dataset: DatasetSettings, row_format: RowFormat
) -> Iterator[Cell]:
    for magic, what in _NOT_DATA.items():
        if start.startswith(magic):
            raise DataError(f"it is {what}")
    if start[257:262] == b"ustar":
        raise DataError("it is a tar archive; unpack it, and name the folder")
    encoding = streams.encoding_of(start, dataset.encoding)
    sample = io.TextIOWrapper(io.BytesIO(start), encoding, "replace").read()
    # Bytes that the encoding lacks become lone surrogates, so that only their rows are set aside.
    text = io.TextIOWrapper(io.BufferedReader(streams.Rewound(start, rest), 1 << 20), encoding, "surrogateescape")
    if not (opening := sample.lstrip("\ufeff \t\n")):
        return read_json_lines(text)

    container: str | None = dataset.container
    unremarked = without_remarks(opening)
    looks_like_json = _JSON_START.match(unremarked) and suffix not in (".csv", ".tsv")
    if container == "jsonl":
        return read_json_lines(text)
    if container == "json" or (container is None and (looks_like_json or suffix in (".json", ".jsonl", ".ndjson"))):
        return read_json_values(text) if runs_over_lines(unremarked) else read_json_lines(text)
    if "\0" in opening[:16] or opening.count("\0") > len(opening) / 100 + 8:
        raise DataError("it is not text, and not Parquet")
    if container != "text":
        container = container or _BY_SUFFIX.get(suffix)
        # Excel's "Unicode text" is a table in a .txt file. Otherwise, there a comma is just a comma.
        delimiters = "\t" if container == "text" or dataset.container == "tsv" else DELIMITERS
        header = find_header(sample, row_format.main_columns, delimiters)
        if header and (container != "text" or header.columns[1:] or header.line == 1):
            return read_delimited(text, header)
        if container in ("csv", "tsv"):
            raise DataError(
                f"no header names a column of prompts, and the first line is {opening.splitlines()[0][:200]!r}; "
                "name the column with columns.prompt, or use container: text for one prompt a line with no header"
            )
        if container is None:
            raise DataError("it is not JSON, Parquet or a table of prompts; for one prompt a line, set container: text")
    return _plain_lines(text)


def _plain_lines(text: IO[str]) -> Iterator[Cell]:
    for number, line in streams.lines(text):
        if line is None:
            yield number, None, TOO_LONG
        elif line.strip():
            yield number, line.strip(), None
