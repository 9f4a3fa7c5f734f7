"""Telling what kind of file it is, and opening it as blocks of rows."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

from draftmill.errors import DataError, first_line
from draftmill.prompts.containers import streams
from draftmill.prompts.containers.delimited import DELIMITERS, find_header, read_delimited, spreadsheet_header
from draftmill.prompts.containers.json_rows import (
    Cell,
    read_json_lines,
    read_json_values,
    runs_over_lines,
    without_remarks,
)
from draftmill.prompts.containers.server_logs import is_server_log, read_server_log
from draftmill.prompts.formats.answers import row_format_of
from draftmill.prompts.formats.logs.envelopes import ROWS_WITHIN
from draftmill.prompts.formats.paths import value_at
from draftmill.prompts.formats.shapes import RowFormat
from draftmill.prompts.rows import TOO_LONG, Place, Row
from draftmill.prompts.sources.files import SourceFile
from draftmill.recipe import DatasetSettings

Block = Callable[[], Iterator[Row]]
"""The least that can be read on its own: a row group of Parquet, or all of any other file."""

_HEAD_SIZE = 1 << 18
_READ_BYTES = 1 << 22
"""From a remote file, each read is a request."""
_MOST_GROWTH = 200
_ALWAYS_UNPACKED_BYTES = 64 << 20
_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
}
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[\[\]{"]')
_PARQUET = b"PAR1"
# An Arrow file is these bytes, and then a stream.
_ARROW_FILE = b"ARROW1\0\0"
_ARROW_STREAM = b"\xff\xff\xff\xff"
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
            is_parquet = stored.read(len(_PARQUET)) == _PARQUET
            stored.seek(0)
            if not is_parquet:
                content, suffix = stack.enter_context(streams.decompressed(_buffered(stored, _READ_BYTES), file.uri))
                stream = _buffered(content, _HEAD_SIZE)
                magic = stream.peek()[: len(_ARROW_FILE)]
                is_parquet = magic.startswith(_PARQUET) or dataset.container == "parquet"
                if is_parquet:  # Parquet is read from its end, so a compressed one is unpacked first.
                    stored = _unpack(stream, stored, stack.enter_context(tempfile.TemporaryFile()))
            if is_parquet:
                # pyarrow takes half a second to import.
                from draftmill.prompts.containers.arrow import ParquetRows

                table = ParquetRows(stored, row_format.columns_to_read)

        def of_group(group: int) -> Iterator[Row]:
            with _explained(file):
                for number, value, fault in table.read(group):
                    yield Row(Place(file.name, number, None), value, fault)

        def of_arrow() -> Iterator[Row]:
            from draftmill.prompts.containers.arrow import read_arrow

            with _explained(file):
                stream.read(len(_ARROW_FILE) if magic == _ARROW_FILE else 0)
                for number, value, fault in read_arrow(stream, row_format.columns_to_read):
                    yield Row(Place(file.name, number, None), value, fault)

        def of_text() -> Iterator[Row]:
            with _explained(file):
                cells = _text_cells(stream, suffix, dataset, row_format)
                for number, (line, value, fault) in enumerate(_one_by_one(cells), start=1):
                    yield Row(Place(file.name, number, line), value, fault)

        if is_parquet:
            yield [partial(of_group, group) for group in range(table.groups)]
        else:
            yield [of_arrow if magic.startswith((_ARROW_FILE, _ARROW_STREAM)) else of_text]


def _one_by_one(cells: Iterator[Cell]) -> Iterator[Cell]:
    """Splits a row that holds many, as an OpenTelemetry collector writes them."""
    for line, value, fault in cells:
        path = next((ROWS_WITHIN[key] for key in ROWS_WITHIN if key in value), None) if type(value) is dict else None
        for each in (value_at(value, path) or [value]) if path else [value]:
            yield line, each, fault


def _buffered(file: Any, size: int) -> io.BufferedReader:
    return io.BufferedReader(file, size)


def _unpack(content: IO[bytes], packed: IO[bytes], copy: IO[bytes]) -> IO[bytes]:
    while block := content.read(1 << 20):
        copy.write(block)
        if copy.tell() > max(_ALWAYS_UNPACKED_BYTES, _MOST_GROWTH * packed.tell()):
            raise DataError(f"it unpacks to over {_MOST_GROWTH} times its size; if it is sound, unpack it yourself")
    return copy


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
        if type(error) is OSError and error.errno is None:  # As bz2 and pyarrow report data that they can't unpack.
            raise DataError(f"{file.uri} is damaged, or was cut short: {first_line(error)}") from error
        raise DataError(f"can't read {file.uri}: {error.strerror or first_line(error)}") from error


def _text_cells(
    stream: io.BufferedReader, suffix: str, dataset: DatasetSettings, row_format: RowFormat
) -> Iterator[Cell]:
    """The recipe's `container` says what the text is, or else the suffix. Only a file with neither goes by content."""
    start = stream.peek()
    for magic, what in _NOT_DATA.items():
        if start.startswith(magic):
            raise DataError(f"it is {what}")
    if start[257:262] == b"ustar":
        raise DataError("it is a tar archive; unpack it, and name the folder")
    text = streams.Lookahead(streams.decoded(stream, dataset.encoding), _HEAD_SIZE)
    opening = text.head.lstrip("\ufeff \t\n")
    container = dataset.container or _BY_SUFFIX.get(suffix)
    if container == "jsonl" or (not opening and container != "text"):
        return read_json_lines(text)
    unremarked = without_remarks(opening)
    if container == "json" or (container is None and _JSON_START.match(unremarked)):
        return read_json_values(text) if runs_over_lines(unremarked) else read_json_lines(text)
    if "\0" in opening[:16] or opening.count("\0") > len(opening) / 100 + 8:
        raise DataError("it is not text, and not Parquet")
    if container == "text":
        header = None if dataset.container else spreadsheet_header(text.head, row_format.main_columns)
        return read_delimited(text, header, row_format.question_columns) if header else _plain_lines(text)
    if container == "server_log" or (container is None and (suffix == ".log" or is_server_log(text.head))):
        return read_server_log(text)
    header = find_header(text.head, row_format.main_columns, "\t" if dataset.container == "tsv" else DELIMITERS)
    if header:
        return read_delimited(text, header, row_format.question_columns)
    if container is None:
        raise DataError("it is not JSON, Parquet or a table of prompts; for one prompt a line, set container: text")
    raise DataError(
        f"no header names a column of prompts, and the first line is {opening.splitlines()[0][:200]!r}; "
        "name the column with columns.prompt, or use container: text for one prompt a line with no header"
    )


def _plain_lines(text: streams.Lookahead) -> Iterator[Cell]:
    for number, line in streams.lines(text):
        if line is None:
            yield number, None, TOO_LONG
        elif line.strip():
            yield number, line.strip(), None
