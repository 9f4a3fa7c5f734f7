"""CSV and TSV, as spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from draftmill.prompts.containers.json_rows import Cell
from draftmill.prompts.containers.streams import lines
from draftmill.prompts.rows import MAX_ROW_CHARACTERS, TOO_LONG, column_name

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20
_MAX_HEADER_CHARACTERS = 100_000
# What databases, pandas and R write for an absent value.
_NULLS = ("\\N", "NULL", "NaN", "NA")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    columns: list[str]
    padded: bool
    """A space follows each delimiter, and so is no part of a cell."""


def find_header(head: str, expected: Collection[str], delimiters: str = DELIMITERS) -> Header | None:
    """The first line that names an expected column. The lines above it are a title."""
    found = []
    for number, line in enumerate(head.split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1], start=1):
        splits = (Header(number, d, _cells(line[:_MAX_HEADER_CHARACTERS], d), f"{d} " in line) for d in delimiters)
        if named := [header for header in splits if any(column_name(cell) in expected for cell in header.columns)]:
            found.append(max(named, key=lambda header: len(header.columns)))
    # A title can be the one word "Prompt".
    if len(found) > 1 and _names(found[0]) == 1 < _names(found[1]) and _has_only_a_title_above(found[1], head):
        return found[1]
    return found[0] if found else None


def _names(header: Header) -> int:
    return sum(bool(cell.strip()) for cell in header.columns)


def _has_only_a_title_above(header: Header, head: str) -> bool:
    return sum(bool(line.strip(DELIMITERS + " ")) for line in head.split("\n", header.line)[: header.line - 1]) == 1


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def read_delimited(text: IO[str], header: Header) -> Iterator[Cell]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    feed = _Feed(islice(lines(text), header.line, None))
    names = [column_name(cell) for cell in header.columns]
    while feed.start_row():
        try:
            cells = _read_cells(feed, header)
        except _TooLongError:
            yield feed.keep_first_line_only()[0], None, TOO_LONG
            continue
        except csv.Error:
            # A quote that never closes has swallowed the rows after it, and they are read again.
            number, line = feed.keep_first_line_only()
            cells = line.rstrip("\n").split(header.delimiter) if names[1:] else [line.rstrip("\n")]
            if len(cells) != len(names) or any(cell.count('"') % 2 for cell in cells):
                yield number, None, 'a quote is not closed; a quote within a quoted cell is written ""'
                continue
        if any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != names:
            yield _row(feed.first_number, cells, names)


def _read_cells(feed: "_Feed", header: Header) -> list[str]:
    # With one column, a comma is part of the text.
    delimiter = header.delimiter if header.columns[1:] else "\x1f"
    return next(csv.reader(feed, delimiter=delimiter, strict=True, skipinitialspace=header.padded), [])


def _row(number: int, cells: list[str], names: list[str]) -> Cell:
    named = len(names) - next(index for index, name in enumerate(reversed(names)) if name)
    if any(cell.strip() for cell in cells[len(names) :]) or len(cells) < named:
        return number, None, f"the row has {len(cells)} cells, and the header {named}; a quote may be missing"
    row: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        if name and row.setdefault(name, value := "" if cell in _NULLS else cell) != value:
            return number, None, f"the header names {name!r} twice"
    return number, row, None


class _TooLongError(Exception):
    pass


class _Feed:
    """Lines for the csv module, remembering those of the row being read."""

    def __init__(self, numbered: Iterator[tuple[int, str | None]]) -> None:
        self._numbered = numbered
        self._waiting: deque[tuple[int, str | None]] = deque()
        self._taken: list[tuple[int, str | None]] = []
        self._size = 0

    @property
    def first_number(self) -> int:
        return self._taken[0][0]

    def start_row(self) -> bool:
        self._taken, self._size = [], 0
        return self._has_more()

    def keep_first_line_only(self) -> tuple[int, str]:
        self._waiting.extendleft(reversed(self._taken[1:]))
        return self._taken[0][0], self._taken[0][1] or ""

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if not self._has_more():
            raise StopIteration
        self._taken.append(self._waiting.popleft())
        line = self._taken[-1][1]
        self._size += len(line or "")
        if line is None or self._size > MAX_ROW_CHARACTERS:
            raise _TooLongError
        return line

    def _has_more(self) -> bool:
        if not self._waiting:
            self._waiting.extend(islice(self._numbered, 1))
        return bool(self._waiting)
