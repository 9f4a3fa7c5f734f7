"""Where a drafter is published: a folder, or a repository on the hub. It arrives whole or not at all."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo
from huggingface_hub.errors import RepositoryNotFoundError

from draftmill.errors import DraftmillError, RecipeError, first_line
from draftmill.recipe.datasets import HUB_SCHEME
from draftmill.runtime.folders import make_folder, write_file

HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_STAGING_PREFIX = ".draftmill-partial-"


@dataclass(frozen=True)
class Destination:
    folder: Path | None
    repository: str | None
    public: bool = False
    replace: bool = False

    @classmethod
    def of(cls, place: str, *, public: bool = False, replace: bool = False) -> Self:
        if "://" not in place:
            return cls(Path(place).absolute(), None, public, replace)
        repository = place.removeprefix(HUB_SCHEME)
        if not HUB_ID.fullmatch(repository):
            raise RecipeError(f"DESTINATION: {repository!r:.100} is not a folder or {HUB_SCHEME}OWNER/NAME")
        return cls(None, repository, public, replace)

    def receive(self, files: Mapping[str, bytes]) -> str:
        """Gives the address at which the files now are."""
        if self.repository:
            return self._upload(self.repository, files)
        assert self.folder
        try:
            self._write(self.folder, files)
        except OSError as error:
            raise DraftmillError(f"can't write to {self.folder}: {error.strerror}") from None
        return str(self.folder)

    def _write(self, folder: Path, files: Mapping[str, bytes]) -> None:
        """A folder that exists may be a mount, or a shell's own, so it is filled and not swapped for another."""
        exists = folder.exists()
        if exists and not self.replace and any(not each.name.startswith(_STAGING_PREFIX) for each in folder.iterdir()):
            raise RecipeError(f"DESTINATION: {folder} is not empty; --replace overwrites the drafter's files in it")
        make_folder(folder.parent)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder if exists else folder.parent) as scratch:
            staged = Path(scratch, "drafter")
            make_folder(staged)
            for name, data in files.items():
                write_file(staged / name, data)
            if exists:
                for name in files:
                    (staged / name).replace(folder / name)
            else:
                staged.rename(folder)

    def _upload(self, repository: str, files: Mapping[str, bytes]) -> str:
        hub = HfApi()
        try:
            if existing := _existing(hub, repository):
                self._check_may_write(existing)
            else:
                hub.create_repo(repository, private=not self.public)
            additions = [CommitOperationAdd(name, data) for name, data in files.items()]
            # One commit, which fails if someone else has committed since the look.
            parent = existing.sha if existing else None
            hub.create_commit(repository, additions, commit_message="Add the drafter", parent_commit=parent)
        except RecipeError:
            raise
        except Exception as error:  # Those of the hub's HTTP client share no base class with its own.
            raise DraftmillError(
                f"can't upload to {repository}: {first_line(error)}. HF_TOKEN must allow writing"
            ) from None
        return f"{hub.endpoint}/{repository}"

    def _check_may_write(self, existing: ModelInfo) -> None:
        if not self.replace and any(file.rfilename != ".gitattributes" for file in existing.siblings or ()):
            raise RecipeError(f"DESTINATION: {self.repository} has files already; --replace overwrites the drafter's")
        if not (self.public or existing.private):
            raise RecipeError(f"DESTINATION: {self.repository} is public; give --public, or name another")


def _existing(hub: HfApi, repository: str) -> ModelInfo | None:
    try:
        return hub.model_info(repository)
    except RepositoryNotFoundError:
        return None
