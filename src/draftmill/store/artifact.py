"""Reading a finished artifact."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from draftmill.errors import DamagedShardError, StoreError
from draftmill.hashing import checksum
from draftmill.store.files import Data, Files
from draftmill.store.manifest import Link, Manifest, Shard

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

    def whole_shards(self) -> list[Shard]:
        """By a listing, so without their checksums."""
        sizes = self.files.sizes(self.path)
        return [shard for shard in self.shards() if sizes.get(shard.file) == shard.size and shard.commit_file in sizes]

    def is_whole(self) -> bool:
        return len(self.whole_shards()) == len(self.manifest.shards)

    def verify(self, shard: Shard) -> None:
        """Checks a shard's bytes without keeping them."""
        if self.files.checksum(f"{self.path}/{shard.file}") != shard.checksum:
            self.read_large(shard)  # It names the fault, and has the shard made again.

    def withdraw(self) -> None:
        """The next run makes all of it again."""
        for shard in self.shards():
            self.files.remove(f"{self.path}/{shard.commit_file}")

    def link(self) -> Link:
        return Link(path=self.path, identity=self.manifest.spec.fingerprint, content=self.manifest.content)

    def link_by_content(self) -> Link:
        """For a reader that depends on what this artifact holds, and not on how it came about."""
        return Link(path=self.path, identity=self.manifest.content, content=self.manifest.content)


def read_verified(files: Files, folder: str, shard: Shard) -> bytes:
    return _verified(files.read(f"{folder}/{shard.file}"), files, folder, shard)


def read_large_verified(files: Files, folder: str, shard: Shard) -> Data:
    return _verified(files.read_large(f"{folder}/{shard.file}"), files, folder, shard)


def _verified(data: _Data | None, files: Files, folder: str, shard: Shard) -> _Data:
    if data is not None and checksum(data) == shard.checksum:
        return data
    if data is None:
        raise condemn(files, folder, shard, "missing_shard", "is missing")
    if len(data) != shard.size:
        raise condemn(files, folder, shard, "wrong_size", f"has {len(data):,} bytes, not {shard.size:,}")
    raise condemn(files, folder, shard, "checksum_mismatch", "fails its checksum")


def condemn(files: Files, folder: str, shard: Shard, code: str, fault: str) -> DamagedShardError:
    """The shard loses its commit record, so that the next run makes it again."""
    with suppress(StoreError):
        files.remove(f"{folder}/{shard.commit_file}")
    return DamagedShardError(f"{files.uri(folder)}/{shard.file} {fault}; run again to rebuild that shard", code)
