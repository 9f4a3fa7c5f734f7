"""The store is the cache: artifacts of checksummed shards, found by fingerprint. See docs/reference/store.md."""

from draftmill.store.artifact import Artifact
from draftmill.store.manifest import FORMAT_VERSION, Link, Manifest, Shard, Spec
from draftmill.store.store import Store
from draftmill.store.writer import ArtifactWriter

__all__ = ["FORMAT_VERSION", "Artifact", "ArtifactWriter", "Link", "Manifest", "Shard", "Spec", "Store"]
