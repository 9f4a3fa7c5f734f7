"""The records that describe an artifact."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from draftmill.errors import StoreError
from draftmill.hashing import digest

FORMAT_VERSION = 2
"""Format 2 added `int4` and the index of samples. Format 1 is read as it is."""
MANIFEST_FILE = "manifest.json"
COMMITS_FOLDER = ".commits"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Link(_Record):
    """An upstream artifact, as it was when it was read."""

    path: str
    identity: str
    """Enters the reader's fingerprint."""
    content: str
    """If the upstream is made again and comes out otherwise, the reader is stale."""


class Spec(_Record):
    """All that determines an artifact's content."""

    stage: str
    stage_version: int
    dataset: str | None = None
    """Only a label: renaming a dataset keeps its artifacts."""
    settings: dict[str, Any]
    upstream: tuple[Link, ...] = ()

    @property
    def fingerprint(self) -> str:
        return digest(self.stage, self.stage_version, self.settings, [link.identity for link in self.upstream])

    @property
    def upstream_content(self) -> str:
        return digest([link.content for link in self.upstream])


class Shard(_Record):
    name: str
    inputs: str
    """A digest of what this one shard was made from."""
    file: str
    size: int
    rows: int
    checksum: str
    content: str
    """A digest of what the shard means. Unlike the checksum, it can survive a change of Parquet writer."""
    stats: dict[str, Any] = Field(default_factory=dict)
    seconds: float = 0
    """Since its writer began, or committed the shard before."""

    @field_validator("file")
    @classmethod
    def _stays_in_the_artifact(cls, file: str) -> str:
        if file.startswith("/") or ".." in file.split("/"):
            raise ValueError("a shard must lie in its artifact's folder")
        return file

    @property
    def commit_file(self) -> str:
        return commit_file(self.name, self.inputs)


class Work(_Record):
    """What the run that finished an artifact computed itself, as against resumed or reused. It gives a rate."""

    samples: int
    seconds: float


class Manifest(_Record):
    format_version: int
    spec: Spec
    rows: int
    content: str
    shards: tuple[Shard, ...]
    stats: dict[str, Any]
    created: str
    seconds: float = 0
    """On the clock, with the time that earlier runs spent on the shards that were kept."""
    work: Work | None = None
    draftmill_version: str


def commit_file(name: str, inputs: str) -> str:
    return f"{COMMITS_FOLDER}/{digest(name, inputs)}.json"


def parse_manifest(data: bytes, uri: str) -> Manifest | None:
    """None for a damaged manifest, which the commit records can rebuild. A newer format is never overwritten."""
    try:
        fields = json.loads(data)
        version = fields["format_version"]
    except (ValueError, KeyError, TypeError):
        return None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise StoreError(f"{uri} has format version {version}, and this draftmill reads {FORMAT_VERSION}: upgrade it")
    try:
        return Manifest.model_validate(fields)
    except ValidationError:
        return None
