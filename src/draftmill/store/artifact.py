"""Reading a finished artifact."""

from contextlib import suppress
from dataclasses import dataclass

from draftmill.errors import DamagedShardError, StoreError
from draftmill.hashing import checksum
from draftmill.store.files import Files
from draftmill.store.manifest import Link, Manifest, Shard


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

    def link(self) -> Link:
        return Link(path=self.path, identity=self.manifest.spec.fingerprint, content=self.manifest.content)

    def link_by_content(self) -> Link:
        """For a reader that depends on what this artifact holds, and not on how it came about."""
        return Link(path=self.path, identity=self.manifest.content, content=self.manifest.content)


def read_verified(files: Files, folder: str, shard: Shard) -> bytes:
    """Read a shard. A damaged one loses its commit record, so that the next run makes it again."""
    path = f"{folder}/{shard.file}"
    data = files.read(path)
    if data is not None and checksum(data) == shard.checksum:
        return data
    with suppress(StoreError):
        files.remove(f"{folder}/{shard.commit_file}")
    fault = "is missing" if data is None else "fails its checksum"
    raise DamagedShardError(f"{files.uri(path)} {fault}; run again to rebuild that shard")
