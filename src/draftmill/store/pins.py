"""The drafters that `gc` must keep. Each pin is a file of its own, so two commands never overwrite each other."""

from datetime import UTC, datetime

from draftmill.store.files import Files
from draftmill.store.manifest import FORMAT_VERSION
from draftmill.store.sealing import seal

PINS_FOLDER = "pins"


def pinned_ids(files: Files) -> set[str]:
    """Goes by the files' names alone, so a damaged pin still holds."""
    return {name.removesuffix(".json") for name in files.sizes(PINS_FOLDER) if name.endswith(".json")}


def pin(files: Files, drafter_id: str) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    files.write(f"{PINS_FOLDER}/{drafter_id}.json", seal({"format_version": FORMAT_VERSION, "pinned": now}, indent=1))


def unpin(files: Files, drafter_id: str) -> None:
    files.remove(f"{PINS_FOLDER}/{drafter_id}.json")
