"""JSON Lines, and JSON that runs over lines: an array, or objects one after another.

The json module parses each row. A streaming parser for the whole array would know no line numbers, take a string of
any size, and give up at the first bad row.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from draftmill.errors import DataError
from draftmill.prompts.containers.streams import Lookahead, lines
from draftmill.prompts.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    UnusableRowError,
    json_fault,
    parse_json,
    within_nesting,
)

Cell = tuple[int, Any, str | None]
"""A row's line, its value, and its fault."""

_CHUNK = 1 << 18
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|items|examples|prompts|questions|samples|train)"\s*:\s*(?=\[)', re.I)
_GAP = re.compile(r"[\s\ufeff\x1a]*")
_REMARKS = re.compile(r"(\s*(//|#|```).*)*\s*")  # Comment lines, or the fence of a Markdown block.
_STRUCTURE, _STRING_END = re.compile(r'[][{}",]'), re.compile(r'["\n]|\\.?', re.DOTALL)


def without_remarks(head: str) -> str:
    return _REMARKS.sub("", head, count=1)


def runs_over_lines(head: str) -> bool:
    """Tells whether JSON that starts like this is something other than one row a line."""
    first, _, rest = head.partition("\n")
    # Inside an array or an object, two rows would have a comma between them.
    if re.match(r"\s*^\{.*\}[ \t]*\n\s*^\{.*\}[ \t]*$", rest, re.MULTILINE):
        return False
    try:
        parse_json(first.strip().removesuffix(","))
    except UnusableRowError:
        # Not a row, but it could be a bad one: the start of a value must leave a bracket open for the next line.
        opens = first.rstrip().endswith(("{", "[")) or _is_whole_value(head)
        return head.startswith("[") or bool(_WRAPPER.match(head)) or opens
    return not rest.strip() and bool(head.startswith("[") or _WRAPPER.match(head))


def _is_whole_value(head: str) -> bool:
    try:
        return "\n" in head[: json.JSONDecoder().raw_decode(head)[1]]
    except (ValueError, RecursionError):
        return False


def read_json_lines(text: Lookahead) -> Iterator[Cell]:
    for number, line in lines(text):
        if line is None:
            yield number, None, TOO_LONG
        elif row := without_remarks(line).strip().removesuffix(","):
            try:
                yield number, parse_json(row), None
            except UnusableRowError as error:
                yield number, None, str(error)


def read_json_values(text: Lookahead) -> Iterator[Cell]:
    cursor = _Cursor(text)
    while cursor.next_character() and cursor.take(_REMARKS) and cursor.next_character():
        wrapped = cursor.take(_WRAPPER)
        if cursor.next_character() == "[":
            yield from _array(cursor)
        elif cursor.next_character() == "{":
            yield cursor.row()
        else:
            raise cursor.broken("expected { or [")
        if wrapped and not cursor.take_character("}"):
            raise cursor.broken("more follows the list of rows; save the list alone")
        cursor.take_character(",")


def _array(cursor: "_Cursor") -> Iterator[Cell]:
    cursor.take_character("[")
    while not cursor.take_character("]"):
        cell = cursor.row()
        # Before the row counts: it may be a piece of a row whose quotes or brackets don't pair up.
        if not cursor.take_character(",") and cursor.next_character() != "]":
            raise cursor.broken(f"expected a comma after the row at line {cell[0]}")
        yield cell


class _Cursor:
    """A window on the text that holds at least the row being read."""

    def __init__(self, text: Lookahead) -> None:
        self._text = text
        self._window = ""
        self._at = 0
        self._line = 1
        self._decoder = json.JSONDecoder(strict=False)

    def next_character(self) -> str:
        """Skips any white space, and gives the next character, or nothing at the end."""
        while self.take(_GAP) and self._at == len(self._window) and self._extend():
            pass
        return self._window[self._at : self._at + 1]

    def take_character(self, character: str) -> bool:
        if found := self.next_character() == character:
            self._move(self._at + 1)
        return found

    def take(self, pattern: re.Pattern[str]) -> bool:
        if found := pattern.match(self._window, self._at):
            self._move(found.end())
        return found is not None

    def broken(self, cause: str) -> DataError:
        if not self.next_character():
            return DataError(f"the JSON stops unfinished at line {self._line}; the file may have been cut short")
        return DataError(f"the JSON can't be read past line {self._line}: {cause}")

    def row(self) -> Cell:
        self.next_character()
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._at)
            except (ValueError, RecursionError) as error:
                fault = json_fault(error)
                if not self._may_be_unfinished(error):
                    break
                if len(self._window) - self._at > MAX_ROW_CHARACTERS:
                    fault = TOO_LONG
                    break
                if not self._extend():
                    break
            else:
                if end == len(self._window) and self._extend():  # A number may go on.
                    continue
                too_long = end - self._at > MAX_ROW_CHARACTERS
                self._move(end)
                try:
                    return (line, None, TOO_LONG) if too_long else (line, within_nesting(value), None)
                except UnusableRowError as error:
                    return line, None, str(error)
        if not self._skip_row():
            raise DataError(f"the row at line {line} never ends; the file may have been cut short")
        return line, None, fault

    def _may_be_unfinished(self, error: Exception) -> bool:
        longest_token = 16
        return isinstance(error, json.JSONDecodeError) and (
            error.msg.startswith("Unterminated") or error.pos > len(self._window) - longest_token
        )

    def _skip_row(self) -> bool:
        """Skips by brackets alone. A line's end also ends a string, so that a stray quote spoils only its own line."""
        depth = 0
        in_string = False
        while True:
            found = (_STRING_END if in_string else _STRUCTURE).search(self._window, self._at)
            if found is None or found[0] == "\\":  # What it escapes is in the next chunk.
                self._move(found.start() if found else len(self._window))
                if not self._extend():
                    return False
                continue
            mark = found[0]
            if depth == 0 and mark in ",]}":
                self._move(found.start())
                return True
            self._move(found.end())
            if mark in '"\n':
                in_string = not in_string
            elif mark in "[{":
                depth += 1
            elif mark in "]}" and not (depth := depth - 1):
                return True

    def _move(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        if more := self._text.read(max(_CHUNK, len(self._window) - self._at)):
            self._window = self._window[self._at :] + more
            self._at = 0
        return bool(more)
