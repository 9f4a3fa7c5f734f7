"""Which files hold the target's weights, how large they are, and getting them onto this machine."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from draftmill.errors import EngineError, RecipeError, first_line
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.folders import free_bytes
from draftmill.runtime.hashing import digest
from draftmill.runtime.progress import track
from draftmill.target.description import Target
from draftmill.target.files import fetch, hub_failure, is_at_hand

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class _HubFile:
    content_hash: str
    size: int


def find_index(model: str, commit: str | None) -> Path | None:
    if is_at_hand(model, commit, SINGLE_FILE):  # transformers prefers it too.
        return None
    return fetch(model, commit, INDEX_FILE)


def weights_digest(model: str, commit: str) -> str | None:
    """Identifies a commit's config and weights by the hub's own hashes. Gives None if the hub can't tell."""
    try:
        files = _hub_files(model, commit, ("config.json", *_weight_names(model, commit)))
    except (EngineError, RecipeError):
        return None
    return digest({name: file.content_hash for name, file in files.items()})


def weight_sizes(target: Target) -> dict[str, int]:
    """Gives the bytes of each file of weights. It downloads none."""
    if target.hub_revision is None:
        return {file.name: file.stat().st_size for file in Path(target.model).glob("*.safetensors")}
    files = _hub_files(target.model, target.hub_revision, _weight_names(target.model, target.hub_revision))
    return {name: file.size for name, file in files.items()}


def still_to_download(target: Target) -> dict[str, int]:
    sizes = weight_sizes(target)
    return {name: size for name, size in sizes.items() if not is_at_hand(target.model, target.hub_revision, name)}


def check_room_to_download(missing: dict[str, int]) -> None:
    needed = sum(missing.values())
    folder = Path(constants.HF_HUB_CACHE)
    if needed and needed > (free := free_bytes(folder)):
        raise EngineError(
            f"the target's weights need {in_bytes(needed)} more, and {folder} has {in_bytes(free)} free; "
            "point HF_HOME at a larger disk"
        )


def download_weights(target: Target) -> None:
    missing = still_to_download(target)
    if not missing:
        return
    check_room_to_download(missing)
    threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        with track(f"download {in_bytes(sum(missing.values()))} of weights", "files", len(missing)) as meter:
            for _ in threads.map(lambda name: fetch(target.model, target.hub_revision, name), missing):
                meter.advance()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _weight_names(model: str, commit: str) -> tuple[str, ...]:
    index = find_index(model, commit)
    try:
        return tuple(sorted(set(json.loads(index.read_bytes())["weight_map"].values()))) if index else (SINGLE_FILE,)
    except (ValueError, KeyError) as error:
        raise RecipeError(f"target.model: the weights of {model} are damaged: {first_line(error)}") from None


@cache
def _hub_files(model: str, commit: str, names: tuple[str, ...]) -> dict[str, _HubFile]:
    def describe(name: str) -> _HubFile:
        cached = try_to_load_from_cache(model, name, revision=commit)
        if isinstance(cached, str) and Path(cached).is_symlink():  # The cache names a file by the hub's hash of it.
            return _HubFile(Path(cached).readlink().name, Path(cached).stat().st_size)
        try:
            metadata = get_hf_file_metadata(hf_hub_url(model, name, revision=commit))
        except Exception as error:  # Those of the hub's HTTP client share no base class with its own.
            raise hub_failure(f"can't ask the hub about {name} of {model}", error) from error
        if not metadata.etag:
            raise EngineError(f"the hub gives no hash for {name} of {model}")
        return _HubFile(metadata.etag, metadata.size or 0)

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return dict(zip(names, threads.map(describe, names), strict=True))
