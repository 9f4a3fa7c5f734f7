"""For each recipe, a pointer to its newest data that passed validation, and to each drafter that it should serve."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from pydantic import BaseModel, TypeAdapter

from draftmill.errors import DamagedRecordError, NewerFormatError
from draftmill.registry import DEFAULT_FAMILY, NGRAM
from draftmill.store.files import Files
from draftmill.store.manifest import FORMAT_VERSION
from draftmill.store.recipes import RECIPES_FOLDER
from draftmill.store.sealing import seal, unseal

LATEST_FOLDER = "latest"
DATA = "data"
_PARTS = {DEFAULT_FAMILY: "drafter", NGRAM: "ngram"}


class Part(BaseModel, extra="forbid"):
    """The data, or one drafter. Each has a `revision`, since new data can come without a new drafter."""

    model: str
    revision: str
    stages: dict[str, str] = {}
    datasets: dict[str, dict[str, str]] = {}

    @property
    def paths(self) -> set[str]:
        return {path for stages in (self.stages, *self.datasets.values()) for path in stages.values()}


def pointer_part(drafter: str) -> str:
    return _PARTS.get(drafter, f"drafter:{drafter}")


def drafter_of(part: str) -> str | None:
    """Undoes `pointer_part`. The data's part has no drafter."""
    known = {own: drafter for drafter, own in _PARTS.items()}
    return None if part == DATA else known.get(part, part.removeprefix("drafter:"))


def read_latest(files: Files, name: str) -> dict[str, Part]:
    """Reads the recipe's pointer, or the copy of it if that has been deleted."""
    path, copy = _files_of(name)
    if (data := files.read(path)) is not None:
        has_copy = files.size(copy) is not None
        return _parse(data, files.uri(path), "its copy takes over" if has_copy else "run `draftmill promote`")
    data = files.read(copy)
    return {} if data is None else _parse(data, files.uri(copy), "run `draftmill promote`")


def move_latest(files: Files, name: str, moved: Mapping[str, Part | None]) -> None:
    """Moves these parts of the pointer, or removes those that are None, and leaves the others."""
    earlier = read_latest(files, name)
    pointer = {key: part for key, part in {**earlier, **moved}.items() if part}
    if pointer != earlier or (pointer and any(files.size(path) is None for path in _files_of(name))):
        fields = {key: part.model_dump(exclude_defaults=True) for key, part in pointer.items()}
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for path in _files_of(name):
            files.write(path, seal({"format_version": FORMAT_VERSION, "moved": now, **fields}, indent=1))


def recipe_names(files: Files) -> list[str]:
    """Lists the recipes that have run on the store."""
    pointers = (file.removesuffix(".json") for file in files.sizes(LATEST_FOLDER) if file.endswith(".json"))
    return sorted({*pointers, *files.children(RECIPES_FOLDER)})


def forget_recipe(files: Files, name: str) -> None:
    folder = f"{RECIPES_FOLDER}/{name}"
    for file in files.sizes(folder):
        files.remove(f"{folder}/{file}")
    files.remove_empty_folders(folder)
    files.remove(_files_of(name)[0])


def _files_of(name: str) -> tuple[str, str]:
    return f"{LATEST_FOLDER}/{name}.json", f"{RECIPES_FOLDER}/{name}/latest.json"


def _parse(data: bytes, uri: str, remedy: str) -> dict[str, Part]:
    try:
        fields = json.loads(data)
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise NewerFormatError(f"{uri} has a newer format than this draftmill reads: upgrade it")
        parts = unseal(fields, is_required=version != 1)
        del parts["format_version"]
        parts.pop("moved", None)
        return TypeAdapter(dict[str, Part]).validate_python(parts)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DamagedRecordError(f"{uri} is damaged; delete it, and {remedy}") from None
