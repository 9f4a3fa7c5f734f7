"""What keeps artifacts in use: the store's record of each recipe, its pointer to the latest drafters, and pins."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self

from pydantic import BaseModel, TypeAdapter

from draftmill.errors import DamagedRecordError, NewerFormatError
from draftmill.registry import DEFAULT_FAMILY, NGRAM
from draftmill.store.files import Files
from draftmill.store.manifest import FORMAT_VERSION, seal, unseal

RECIPES_FOLDER = "recipes"

LATEST_FOLDER = "latest"
DATA = "data"
_PARTS = {DEFAULT_FAMILY: "drafter", NGRAM: "ngram"}

PINS_FOLDER = "pins"


class Record(BaseModel):
    @classmethod
    def read(cls, files: Files, path: str) -> Self | None:
        data = files.read(path)
        if data is None:
            return None
        try:
            fields = json.loads(data)
            if fields["format_version"] > FORMAT_VERSION:
                raise NewerFormatError(f"{files.uri(path)} has a newer format than this draftmill reads: upgrade it")
            return cls.model_validate(unseal(fields, is_required=True))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DamagedRecordError(f"{files.uri(path)} is damaged; its recipe's next run writes it again") from None

    def write(self, files: Files, path: str) -> None:
        files.write(path, seal({"format_version": FORMAT_VERSION, **self.model_dump()}, indent=1))


class Identity(Record):
    """A recipe as it was at its last run."""

    is_named: bool = False
    """Whether it gives a `name` of its own."""
    places: list[str] = []
    """These are its file's paths: first in full, and then from the store's folder, so that either can be moved."""
    digest: str | None = None
    """This is the digest of its keys, without any overrides."""
    model: str
    datasets: list[str]
    """These are the datasets' names, and digests of their sources."""


class Work(Record):
    """Names one stage of one dataset or drafter."""

    paths: list[str]
    """What the newest run read and wrote for it, whether or not that run finished."""
    superseded: list[str] = []


def read_identity(files: Files, name: str) -> Identity | None:
    """Gives None for a damaged record too, since the recipe's pointer still says enough."""
    with suppress(DamagedRecordError):
        return Identity.read(files, _identity_file(name))
    return None


def write_identity(files: Files, name: str, identity: Identity) -> None:
    if read_identity(files, name) != identity:
        identity.write(files, _identity_file(name))


def note_work(files: Files, name: str, stage: str, label: str, paths: Iterable[str]) -> None:
    """`label` is the name of the dataset or the drafter."""
    file = f"{_work_folder(name)}/{stage}/{label}.json"
    earlier = None
    with suppress(DamagedRecordError):
        earlier = Work.read(files, file)
    used = set(paths)
    superseded = {*earlier.paths, *earlier.superseded} - used if earlier else set()
    work = Work(paths=sorted(used), superseded=sorted(superseded))
    if work != earlier:
        work.write(files, file)


def read_work(files: Files, name: str) -> dict[tuple[str, str], Work]:
    """Gives it by stage and label."""
    found = {node: Work.read(files, f"{_work_folder(name)}/{node[0]}/{node[1]}.json") for node in _nodes(files, name)}
    return {node: work for node, work in found.items() if work}


def retire_work(files: Files, name: str, is_obsolete: Callable[[str, str], bool]) -> None:
    """Marks as superseded the work of each stage and label that the recipe no longer has."""
    for stage, label in _nodes(files, name):
        if is_obsolete(stage, label):
            note_work(files, name, stage, label, ())


def _nodes(files: Files, name: str) -> list[tuple[str, str]]:
    records = (file.removesuffix(".json") for file in files.sizes(_work_folder(name)) if file.endswith(".json"))
    return [(stage, label) for stage, _, label in (record.partition("/") for record in records)]


def _identity_file(name: str) -> str:
    return f"{RECIPES_FOLDER}/{name}/identity.json"


def _work_folder(name: str) -> str:
    return f"{RECIPES_FOLDER}/{name}/work"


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
    data = files.read(path)
    if data is not None:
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
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise NewerFormatError(f"{uri} has a newer format than this draftmill reads: upgrade it")
        parts = unseal(fields, is_required=version != 1)
        del parts["format_version"]
        parts.pop("moved", None)
        return TypeAdapter(dict[str, Part]).validate_python(parts)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DamagedRecordError(f"{uri} is damaged; delete it, and {remedy}") from None


def pinned_ids(files: Files) -> set[str]:
    """Goes by the files' names alone, so a damaged pin still holds."""
    return {name.removesuffix(".json") for name in files.sizes(PINS_FOLDER) if name.endswith(".json")}


def pin(files: Files, drafter_id: str) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    files.write(f"{PINS_FOLDER}/{drafter_id}.json", seal({"format_version": FORMAT_VERSION, "pinned": now}, indent=1))


def unpin(files: Files, drafter_id: str) -> None:
    files.remove(f"{PINS_FOLDER}/{drafter_id}.json")
