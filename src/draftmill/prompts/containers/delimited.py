"""CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from draftmill.errors import DataError
from draftmill.prompts.containers.json_rows import Cell
from draftmill.prompts.containers.streams import Lookahead, lines
from draftmill.prompts.rows import MAX_ROW_CHARACTERS, TOO_LONG, column_name

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20
_MAX_HEADER_CHARACTERS = 100_000
_BAD_QUOTE = 'a quote is not closed, or one within a quoted cell is not written ""'
_COLUMN_NAME = re.compile(r"[^\W_]*(_[^\W_]+){0,2}")
"""A name has up to three words and no punctuation, so that no question passes for one."""
_NULL = "\\N"
_NULL_WORDS = ("NULL", "NaN", "NA")
"""Databases, pandas and R write these for an absent value. In a question they are text: each can be an option."""


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    columns: list[str]
    padded: bool
    """A space follows each delimiter, and so is no part of a cell."""


def find_header(head: str, expected: Collection[str], delimiters: str = DELIMITERS) -> Header | None:
    """Gives the first line that names an expected column. The lines above it are a title."""
    top = [line[:_MAX_HEADER_CHARACTERS] for line in head.split("\n", MAX_TITLE_LINES + 2)[: MAX_TITLE_LINES + 2]]
    found = []
    for number, line in enumerate(top[: MAX_TITLE_LINES + 1], start=1):
        splits = (Header(number, d, _cells(line, d), f"{d} " in line) for d in delimiters)
        if named := [header for header in splits if any(column_name(cell) in expected for cell in header.columns)]:
            found.append(max(named, key=lambda header: len(header.columns)))

    def is_like_a_row(number: int, header: Header, *, full: bool = False) -> bool:
        cells = _cells(top[number - 1], header.delimiter) if 0 < number <= len(top) else []
        return len(cells) == len(header.columns) and (not full or _filled(cells) >= _filled(header.columns) > 1)

    # A title can be the one word "Prompt".
    if (
        found[1:]
        and _filled(found[0].columns) == 1 < _filled(found[1].columns)
        and is_like_a_row(found[1].line + 1, found[1])
    ):
        del found[0]
    # Right below a line of its own form, it is a row in which some cell happens to say "text".
    return found[0] if found and not is_like_a_row(found[0].line - 1, found[0], full=True) else None


def spreadsheet_header(head: str, expected: Collection[str]) -> Header | None:
    """Gives the header of a table that a spreadsheet saved as `.txt`, which has names and tabs from its first line."""
    rows = list(islice(filter(any, csv.reader(io.StringIO(head[:_MAX_HEADER_CHARACTERS]), delimiter="\t")), 3))
    is_table = len(rows) > 1 and all(len(row) == len(rows[0]) > 1 for row in rows)
    if not is_table or not all(_COLUMN_NAME.fullmatch(column_name(cell)) for cell in rows[0]):
        return None
    return find_header(head, expected, "\t") if any(column_name(cell) in expected for cell in rows[0]) else None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def read_delimited(text: Lookahead, header: Header, question_columns: Collection[str]) -> Iterator[Cell]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    feed = _Feed(islice(lines(text), header.line, None))
    names = [column_name(cell) for cell in header.columns]
    while feed.start_row():
        try:
            cells = _read_cells(feed, header)
        except (csv.Error, _TooLongError) as error:
            first, *others = feed.taken
            cells = first.rstrip("\n").split(header.delimiter) if names[1:] else [first.rstrip("\n")]
            # As in "Yes" or no, the quotes can be part of a cell that is not quoted.
            literal = not others and len(cells) == len(names) and not any(cell.count('"') % 2 for cell in cells)
            if isinstance(error, _TooLongError) or not literal:
                yield feed.first_number, None, _recover(feed, header, too_long=isinstance(error, _TooLongError))
                continue
        if any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != names:
            yield _row(feed.first_number, cells, names, question_columns)


def _recover(feed: "_Feed", header: Header, *, too_long: bool) -> str:
    """Moves to the next row, and gives this one's fault. No line of a broken cell may be taken for a row."""
    others = [line for line in feed.taken[1:] if line.strip()]
    if not too_long and not others:
        return _BAD_QUOTE
    if (
        not too_long
        and header.columns[1:]
        and all(len(_cells(line, header.delimiter)) == len(header.columns) for line in others)
    ):
        feed.give_back_all_but_the_first_line()  # A quote that never closes has swallowed the rows after it.
        return _BAD_QUOTE
    last = feed.skip_to_closing_quote()
    return f"{TOO_LONG if too_long else _BAD_QUOTE}{f', and runs to line {last}' if others else ''}"


def _read_cells(feed: "_Feed", header: Header) -> list[str]:
    # With one column, a comma is part of the text.
    delimiter = header.delimiter if header.columns[1:] else "\x1f"
    return next(csv.reader(feed, delimiter=delimiter, strict=True, skipinitialspace=header.padded), [])


def _row(number: int, cells: list[str], names: list[str], question_columns: Collection[str]) -> Cell:
    named = len(names) - next(index for index, name in enumerate(reversed(names)) if name)
    if any(cell.strip() for cell in cells[len(names) if named > 1 else 1 :]) or len(cells) < named:
        return number, None, f"the row has {len(cells)} cells, and the header {named}; a quote may be missing"
    row: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        is_absent = cell == _NULL or (cell in _NULL_WORDS and name not in question_columns)
        value = "" if is_absent else cell
        if name and row.setdefault(name, value) != value:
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
        self._taken = []
        self._size = 0
        return self._has_more()

    @property
    def taken(self) -> list[str]:
        return [line or "" for _, line in self._taken]

    def give_back_all_but_the_first_line(self) -> None:
        self._waiting.extendleft(reversed(self._taken[1:]))

    def skip_to_closing_quote(self) -> int:
        """Gives the number of the line where the row's quotes first pair up."""
        number = self._taken[-1][0]
        quotes = sum(line.count('"') for line in self.taken)
        while quotes % 2:
            if not self._has_more():
                raise DataError(f"a quote in the row at line {self.first_number} is never closed")
            number, line = self._waiting.popleft()
            quotes += (line or "").count('"')
        return number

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
