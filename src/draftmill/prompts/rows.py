"""A row of a file, where it stands, and the limits that it must keep."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 64
_LONGEST_CACHED_KEY = 64
_DECODER = json.JSONDecoder(strict=False)
TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} deep"

RejectKind = Literal["unusable", "duplicate", "filtered"]


class UnusableRowError(ValueError):
    """This row, or this turn of it, gives no prompt. The message is the reason."""

    kind: RejectKind = "unusable"


class FilteredError(UnusableRowError):
    """Nothing is wrong with it: the recipe asks to leave it out, or no prompt has a place for it."""

    kind = "filtered"


class DuplicateError(UnusableRowError):
    kind = "duplicate"


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    """This is its path within the source, and is empty if the source is one file."""
    row: int
    """Counted from 1 in each file."""
    line: int | None
    """Where the row starts. Parquet and Arrow have no lines."""

    def __str__(self) -> str:
        line = f"line {self.line}" if self.line else ""
        row = f"row {self.row}" if self.row > (self.line or 0) else ""  # An array can have all its rows on one line.
        return ", ".join(part for part in (self.file, line, row) if part)


@dataclass(frozen=True, slots=True)
class Row:
    place: Place
    value: Any
    fault: str | None = None
    """Why it could not be read, if so."""


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
        # Counting brackets is far quicker than walking a list of token ids.
        return within_nesting(value) if text.count("[") + text.count("{") > MAX_NESTING else value
    except (ValueError, RecursionError) as error:
        raise UnusableRowError(json_fault(error)) from None


def json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON: {error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}"
    if isinstance(error, RecursionError | UnusableRowError):
        return TOO_DEEP
    return "the row holds a number of thousands of digits"


def within_nesting(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        level = [child for container in containers for child in container]
        if not level:
            return value
    raise UnusableRowError(TOO_DEEP)


def column_name(key: object) -> str:
    """Letter case and spacing make no difference: `System Prompt` is `system_prompt`."""
    text = str(key)
    return _cached_name(text) if len(text) <= _LONGEST_CACHED_KEY else _cached_name.__wrapped__(text)


@lru_cache(4096)
def _cached_name(key: str) -> str:
    return "_".join(key.replace("\ufeff", "").replace("-", " ").casefold().split())
