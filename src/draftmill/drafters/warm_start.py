"""The saved drafter that `training.init` names: a folder, or a hub id with an optional @revision."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from torch import Tensor

from draftmill.drafters.registry import family_named, family_of_saved
from draftmill.drafters.stored import CONFIG_FILE
from draftmill.errors import DrafterFormatError, first_line
from draftmill.registry import DEFAULT_FAMILY
from draftmill.runtime.hashing import file_checksum
from draftmill.store.artifact import Artifact, open_artifact
from draftmill.store.files import Files
from draftmill.store.manifest import MANIFEST_FILE
from draftmill.target import Target
from draftmill.target.files import fetch, folder_revision
from draftmill.target.weight_files import INDEX_FILE, SINGLE_FILE

MAX_JSON_BYTES = 10_000_000


@dataclass(frozen=True)
class WarmStart:
    model: str
    revision: str
    """The hub's commit, or a digest of the folder's config and weights."""
    config: Any
    doubt: str | None = None
    """A warning, if its config can be read in two ways."""
    family: str = DEFAULT_FAMILY
    key: str = "training.init"
    """The recipe's key, or the flag, by which the user named it."""

    def load(self, target: Target) -> Any:
        with _naming(self.key, self.model):
            family = family_named(self.family)
            if Path(self.model).is_absolute():
                _verify(Path(self.model))
            for name in family.refused_files:
                if fetch(self.model, self.revision, name):
                    raise DrafterFormatError(f"it has a {name}, which an engine would use and draftmill can't read")
            files = {SINGLE_FILE: fetch(self.model, self.revision, SINGLE_FILE)}
            if not files[SINGLE_FILE] and (index := fetch(self.model, self.revision, INDEX_FILE)):
                files = {name: fetch(self.model, self.revision, name) for name in _shard_names(index)}
            tensors: dict[str, Tensor] = {}
            for name, file in files.items():
                if file is None:
                    raise DrafterFormatError(
                        f"it has no {name}, and pickled weights are never loaded. If you trust its pytorch_model.bin, "
                        "convert that with safetensors.torch.save_file; or name a revision that has safetensors"
                    )
                try:
                    tensors |= safetensors.torch.load_file(file)
                except (SafetensorError, OSError) as error:
                    raise DrafterFormatError(f"{name} is damaged: {first_line(error)}") from None
            return family.read_weights(self.config, tensors, target)


def warm_start(init: str, target: Target, family: str | None = None, *, key: str = "training.init") -> WarmStart:
    """Reads the saved drafter's config, and downloads no weights. Without a `family`, the config decides."""
    with _naming(key, init):
        model, revision, file = _locate(init)
        saved = _json_object(file)
        family = family or family_of_saved(saved)
        return WarmStart(model, revision, *family_named(family).read_config(saved, target), family, key)


def load_start(init: str, revision: str, target: Target, family: str | None = None) -> Any:
    """Loads the saved drafter, if it is still the one that the fingerprint names."""
    start = warm_start(init, target, family)
    if start.revision != revision:
        raise DrafterFormatError(f"training.init: {init} has changed since the run began; run again")
    return start.load(target)


def export_in_folder(folder: Path) -> Artifact | None:
    """Opens the folder as an export, if it is one of a store's, or a whole copy of one."""
    found = open_artifact(Files(str(folder.parent.parent)), f"{folder.parent.name}/{folder.name}")
    return found if found and found.manifest.spec.stage == "export" else None


def _verify(folder: Path) -> None:
    exported = export_in_folder(folder)
    for shard in (exported.shard(CONFIG_FILE), exported.shard(SINGLE_FILE)) if exported else ():
        file = folder / shard.file
        if not file.is_file() or file_checksum(file) != shard.checksum:
            raise DrafterFormatError(
                f"{shard.file} is damaged: it fails the checksum in {MANIFEST_FILE}. `draftmill evaluate --id` writes "
                f"a store's export again. If you changed a copy on purpose, delete its {MANIFEST_FILE}"
            )


@contextmanager
def _naming(key: str, init: str) -> Iterator[None]:
    try:
        yield
    except DrafterFormatError as error:
        raise DrafterFormatError(f"{key}: {init}: {error}") from None


def _locate(init: str) -> tuple[str, str, Path]:
    """Finds the model, its revision, and its config file."""
    if "://" in init:
        raise DrafterFormatError("it takes a folder or a hub id, and no URL; copy the drafter to a folder first")
    folder = Path(init).absolute()
    try:
        if folder.is_dir() or init.startswith(("/", ".")):
            if not (folder / "config.json").is_file():
                raise DrafterFormatError("it is no folder with a config.json")
            return str(folder), folder_revision(folder), folder / "config.json"
        model, _, revision = init.partition("@")
        file = Path(hf_hub_download(model, "config.json", revision=revision or None))
    except (OSError, HFValidationError) as error:
        raise DrafterFormatError(f"it can't be read as a folder, or from the hub: {first_line(error)}") from None
    return model, file.parent.name, file


def _json_object(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it has more than {MAX_JSON_BYTES:,} bytes")
        fields = json.loads(file.read_bytes())
        if not isinstance(fields, dict):
            raise ValueError("it is no object")
    except (OSError, ValueError, RecursionError) as error:
        raise DrafterFormatError(f"{file.name} can't be read as JSON: {first_line(error)}") from None
    return fields


def _shard_names(index: Path) -> set[str]:
    files = _json_object(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(n, str) and Path(n).name == n for n in files.values()):
        raise DrafterFormatError(f"{INDEX_FILE} does not map tensors to files beside it")
    return set(files.values())
