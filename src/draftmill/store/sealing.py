"""JSON records that carry a checksum of their own, so that an edit or a flipped bit shows when they are read."""

import json
from collections.abc import Mapping
from typing import Any

from draftmill.hashing import checksum

_KEY = "record_checksum"


def seal(fields: Mapping[str, Any], indent: int | None = None) -> bytes:
    return json.dumps({**fields, _KEY: _checksum_of(fields)}, indent=indent).encode()


def unseal(fields: Mapping[str, Any], *, is_required: bool) -> dict[str, Any]:
    """Gives the record without its checksum. Raises a ValueError if that is wrong. Format 1 had none."""
    content = {key: value for key, value in fields.items() if key != _KEY}
    if (is_required or _KEY in fields) and fields.get(_KEY) != _checksum_of(content):
        raise ValueError("the record fails its checksum")
    return content


def _checksum_of(fields: Mapping[str, Any]) -> str:
    return checksum(json.dumps(fields, sort_keys=True).encode())
