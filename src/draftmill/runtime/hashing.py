"""Digests name things; checksums guard bytes. Both are part of the stored format."""

import hashlib
import json
from pathlib import Path

import xxhash

from draftmill.runtime.pieces import Pieces

DIGEST_LENGTH = 20


def digest(*values: object) -> str:
    """Identify JSON values, whatever the order of their keys."""
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def checksum(data: bytes | memoryview | Pieces) -> str:
    """XXH3-128, because a trainer verifies gigabytes a second and SHA-256 would hold it back."""
    hasher = xxhash.xxh3_128()
    for part in data.parts if isinstance(data, Pieces) else [data]:
        hasher.update(part)
    return hasher.hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
