"""For each recipe, a pointer to its newest data that passed validation, and to each of its newest drafters."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, TypeAdapter

from draftmill.errors import StoreError
from draftmill.registry import DEFAULT_FAMILY, NGRAM
from draftmill.store.files import Files
from draftmill.store.manifest import FORMAT_VERSION
from draftmill.store.sealing import seal, unseal

LATEST_FOLDER = "latest"
_PARTS = {DEFAULT_FAMILY: "drafter", NGRAM: "ngram"}


class _Part(BaseModel, extra="forbid"):
    model: str
    revision: str
    stages: dict[str, str] = {}
    datasets: dict[str, dict[str, str]] = {}


def pointer_part(drafter: str) -> str:
    return _PARTS.get(drafter, f"drafter:{drafter}")


def read_latest(files: Files, name: str) -> dict[str, Any]:
    path = f"{LATEST_FOLDER}/{name}.json"
    if (data := files.read(path)) is None:
        return {}
    try:
        fields = json.loads(data)
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise StoreError(f"{files.uri(path)} has a newer format than this draftmill reads: upgrade it")
        pointer = unseal(fields, is_required=version != 1)
        _parts(pointer)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise StoreError(f"{files.uri(path)} is damaged; delete it, and the next run writes it again") from None
    return pointer


def _parts(pointer: dict[str, Any]) -> list[_Part]:
    parts = [part for key, part in pointer.items() if key not in ("format_version", "moved")]
    return TypeAdapter(list[_Part]).validate_python(parts)


def move_latest(files: Files, name: str, part: str, value: dict[str, Any]) -> None:
    """Moves one part of the pointer. Each has a `revision`, since new data can come without a new drafter."""
    pointer = read_latest(files, name)
    if pointer.get(part) != value:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        pointer |= {"format_version": FORMAT_VERSION, "moved": now, part: value}
        files.write(f"{LATEST_FOLDER}/{name}.json", seal(pointer, indent=1))


def pointed_at(files: Files) -> Iterator[str]:
    for file in files.sizes(LATEST_FOLDER):
        if file.endswith(".json"):
            for part in _parts(read_latest(files, file.removesuffix(".json"))):
                for stages in (part.stages, *part.datasets.values()):
                    yield from stages.values()
