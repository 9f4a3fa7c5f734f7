"""JSON Lines, as people really save it."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftmill.errors import DataError
from draftmill.prompts.prompt import Reject, UnusableRowError

MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 64

_BYTE_ORDER_MARK = "\ufeff"
_OTHER_CONTAINERS = {b"PAR1": "Parquet", b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}


def read_jsonl(path: Path) -> Iterator[tuple[int, Any] | Reject]:
    """Each row with its line number. Blank lines are no rows."""
    with path.open(encoding=_encoding(path), errors="surrogateescape") as file:
        number = 0
        try:
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
                    while (rest := file.readline(MAX_ROW_CHARACTERS)) and not rest.endswith("\n"):
                        pass
                    yield Reject(number, f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")
                # Files that were joined with `cat` have a mark at the start of each part. DOS ends a file with Ctrl-Z.
                elif text := line.lstrip(_BYTE_ORDER_MARK).rstrip("\x1a").strip():
                    try:
                        yield number, parse_json(text)
                    except UnusableRowError as error:
                        yield Reject(number, str(error))
        except UnicodeError as error:
            raise DataError(f"{path} is not valid {file.encoding} after line {number}") from error


def parse_json(text: str) -> Any:
    too_deep = UnusableRowError(f"the row is nested more than {MAX_NESTING} deep")
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise UnusableRowError(f"not JSON: {error.msg} at column {error.colno}; JSONL has one object a line") from None
    except ValueError:
        raise UnusableRowError("the row holds a number of thousands of digits") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        if not (level := [child for container in containers for child in container]):
            return value
    raise too_deep


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    for magic, container in _OTHER_CONTAINERS.items():
        if start.startswith(magic):
            raise DataError(f"{path} is a {container} file, and only plain JSONL is read")
    # The json module tells UTF-8, -16 and -32 apart, with a byte-order mark or without.
    return codecs.lookup(json.detect_encoding(start)).name
