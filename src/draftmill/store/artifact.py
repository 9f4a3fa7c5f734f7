"""Reading a finished artifact."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from draftmill.errors import DamagedShardError, StoreError
from draftmill.runtime.folders import make_folder, write_file
from draftmill.runtime.hashing import checksum
from draftmill.store.files import Data, Files
from draftmill.store.manifest import MANIFEST_FILE, Link, Manifest, Shard, parse_manifest

RESULTS_FILE = "acceptance.json"

_Data = TypeVar("_Data", bound=Data)


@dataclass(frozen=True)
class Artifact:
    """A manifest, and the place where its shards lie."""

    files: Files
    path: str
    manifest: Manifest
    cached: bool
    """Whether it was whole before it was asked for."""

    @property
    def uri(self) -> str:
        return self.files.uri(self.path)

    def shard_uri(self, shard: Shard) -> str:
        return f"{self.uri}/{shard.file}"

    def shards(self, prefix: str = "") -> list[Shard]:
        return [shard for shard in self.manifest.shards if shard.name.startswith(prefix)]

    def shard(self, name: str) -> Shard:
        return {shard.name: shard for shard in self.manifest.shards}[name]

    def read(self, shard: Shard) -> bytes:
        return read_verified(self.files, self.path, shard)

    def read_large(self, shard: Shard) -> Data:
        return read_large_verified(self.files, self.path, shard)

    def copy_to(self, folder: Path) -> None:
        """Writes each shard, verified, for a reader that needs local files."""
        make_folder(folder)
        for shard in self.shards():
            write_file(folder / shard.file, self.read(shard))

    def whole_shards(self) -> list[Shard]:
        """Lists the shards whose files have the right size. It doesn't read them, so their checksums go unchecked."""
        return whole_among(self.manifest, self.files.sizes(self.path))

    def is_whole(self) -> bool:
        return len(self.whole_shards()) == len(self.manifest.shards)

    def verify(self, shard: Shard) -> None:
        """Checks a shard's bytes without keeping them."""
        if self.files.checksum(f"{self.path}/{shard.file}") != shard.checksum:
            self.read_large(shard)  # It names the fault, and has the shard made again.

    def is_intact(self) -> bool:
        """Verifies every shard. Those that fail are marked to be made again."""
        intact = True
        for shard in self.shards():
            try:
                self.verify(shard)
            except DamagedShardError:
                intact = False
        return intact

    def withdraw(self) -> None:
        """Has the next run make all of it again."""
        for shard in self.shards():
            _mark_damaged(self.files, self.path, shard, "was withdrawn")

    def link(self) -> Link:
        return Link(path=self.path, identity=self.manifest.spec.fingerprint, content=self.manifest.content)

    def link_by_content(self) -> Link:
        """Gives the link for a reader that depends on what this artifact holds, and not on how it came about."""
        return Link(path=self.path, identity=self.manifest.content, content=self.manifest.content)


def open_artifact(files: Files, path: str) -> Artifact | None:
    """Gives None if its manifest is missing or damaged."""
    manifest = read_manifest(files, path)
    return Artifact(files, path, manifest, cached=True) if manifest else None


def read_manifest(files: Files, folder: str) -> Manifest | None:
    """Gives None if the manifest is missing or damaged."""
    data = files.read(f"{folder}/{MANIFEST_FILE}")
    manifest = None if data is None else parse_manifest(data, files.uri(f"{folder}/{MANIFEST_FILE}"))
    if manifest is None or manifest.format_version > 1:
        return manifest
    # Format 1 has no checksum, but the folder's name covers the settings, and a shard repeats the results.
    if manifest.spec.fingerprint != folder.rpartition("/")[2]:
        return None
    for shard in (shard for shard in manifest.shards if shard.name == RESULTS_FILE):
        copy = files.read(f"{folder}/{shard.file}")
        if copy and checksum(copy) == shard.checksum:
            return manifest if json.loads(copy) in (manifest.stats, manifest.stats.get("ngram")) else None
    return manifest


def whole_among(manifest: Manifest, sizes: Mapping[str, int]) -> list[Shard]:
    """Picks the manifest's shards that a listing of its folder shows to be there, and not marked as damaged.

    Commit records are hidden files, which a copy of the store may lack, so a finished artifact does not need them.
    Format 1 marked a damaged shard by removing its record, and that still counts where the others have theirs.
    """
    needs_record = manifest.format_version == 1 and any(shard.commit_file in sizes for shard in manifest.shards)
    return [
        shard
        for shard in manifest.shards
        if sizes.get(shard.file) == shard.size
        and shard.damage_note not in sizes
        and (shard.commit_file in sizes or not needs_record)
    ]


def read_verified(files: Files, folder: str, shard: Shard) -> bytes:
    return _verified(files.read(f"{folder}/{shard.file}"), files, folder, shard)


def read_large_verified(files: Files, folder: str, shard: Shard) -> Data:
    return _verified(files.read_large(f"{folder}/{shard.file}"), files, folder, shard)


def _verified(data: _Data | None, files: Files, folder: str, shard: Shard) -> _Data:
    if data is not None and checksum(data) == shard.checksum:
        return data
    if data is None:
        raise mark_damaged(files, folder, shard, "missing_shard", "is missing")
    if len(data) != shard.size:
        raise mark_damaged(files, folder, shard, "wrong_size", f"has {len(data):,} bytes, not {shard.size:,}")
    raise mark_damaged(files, folder, shard, "checksum_mismatch", "fails its checksum")


def mark_damaged(files: Files, folder: str, shard: Shard, code: str, fault: str) -> DamagedShardError:
    """Marks the shard, so that the next run makes it again."""
    with suppress(StoreError):
        _mark_damaged(files, folder, shard, fault)
    return DamagedShardError(f"{files.uri(folder)}/{shard.file} {fault}; run again to rebuild that shard", code)


def _mark_damaged(files: Files, folder: str, shard: Shard, fault: str) -> None:
    files.remove(f"{folder}/{shard.commit_file}")
    files.write(f"{folder}/{shard.damage_note}", f"{shard.file} {fault}. The next run makes it again.\n".encode())
