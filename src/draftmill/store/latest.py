"""For each recipe, a pointer to its newest data that passed validation, and to each of its newest drafters."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from draftmill.errors import StoreError
from draftmill.store.files import Files
from draftmill.store.manifest import FORMAT_VERSION

LATEST_FOLDER = "latest"


def read_latest(files: Files, name: str) -> dict[str, Any]:
    path = f"{LATEST_FOLDER}/{name}.json"
    try:
        pointer = dict(json.loads(files.read(path) or b"{}"))
    except (ValueError, TypeError):
        raise StoreError(f"{files.uri(path)} is damaged; delete it, and the next run writes it again") from None
    if pointer.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise StoreError(f"{files.uri(path)} has a newer format than this draftmill reads: upgrade it")
    return pointer


def move_latest(files: Files, name: str, part: str, value: dict[str, Any]) -> None:
    """Moves one part of the pointer. Each has a `revision`, since new data can come without a new drafter."""
    pointer = read_latest(files, name)
    if pointer.get(part) != value:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        pointer |= {"format_version": FORMAT_VERSION, "moved": now, part: value}
        files.write(f"{LATEST_FOLDER}/{name}.json", json.dumps(pointer, indent=1).encode())


def pointed_at(files: Files) -> Iterator[str]:
    for file in files.sizes(LATEST_FOLDER):
        if file.endswith(".json"):
            pointer = read_latest(files, file.removesuffix(".json"))
            for stages in (
                *pointer.get("data", {}).get("datasets", {}).values(),
                *(part.get("stages", {}) for part in pointer.values() if isinstance(part, dict)),
            ):
                yield from stages.values()
