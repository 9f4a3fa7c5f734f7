"""What a store knows of each recipe that has run on it: how to recognise it, and what its runs last worked on."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

from pydantic import BaseModel

from draftmill.errors import DamagedRecordError, NewerFormatError
from draftmill.store.files import Files
from draftmill.store.manifest import FORMAT_VERSION
from draftmill.store.sealing import seal, unseal

RECIPES_FOLDER = "recipes"


class _Record(BaseModel):
    @classmethod
    def read(cls, files: Files, path: str) -> Self | None:
        if (data := files.read(path)) is None:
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


class Identity(_Record):
    """A recipe as it was at its last run."""

    is_named: bool = False
    """Whether it gives a `name` of its own."""
    places: list[str] = []
    """Its file: first in full, and then from the store's folder, so that either can be moved."""
    digest: str | None = None
    """Of its keys, without any overrides."""
    model: str
    datasets: list[str]
    """Their names, and digests of their sources."""


class Work(_Record):
    """One stage of one dataset or drafter."""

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
    file, earlier = f"{_work_folder(name)}/{stage}/{label}.json", None
    with suppress(DamagedRecordError):
        earlier = Work.read(files, file)
    used = set(paths)
    superseded = {*earlier.paths, *earlier.superseded} - used if earlier else set()
    if (work := Work(paths=sorted(used), superseded=sorted(superseded))) != earlier:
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
