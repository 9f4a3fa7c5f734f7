"""The JSON records that describe an artifact. Each carries a checksum, so that an edit or a flipped bit shows."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import lru_cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from draftmill.errors import NewerFormatError
from draftmill.runtime.hashing import checksum, digest

_KEY = "record_checksum"

FORMAT_VERSION = 2
"""Format 2 added `int4`, the index of samples, and the records' own checksums. Format 1 is read as it is."""
MANIFEST_FILE = "manifest.json"
COMMITS_FOLDER = ".commits"
_STATS_OF_FORMAT_1 = {
    "tokenize": {"rows_read", "prompts", "rows_set_aside", "turns_set_aside", "first_reject", "adaptations"},
    "generate": {"prompt_tokens", "output_tokens", "stopped", "cut_off", "refused"},
    "validate": {"samples", "quarantined", "damaged", "findings", "warnings"},
    "train": {"steps", "skipped_steps", "tokens", "training_samples", "held_out_samples"},
    "ngram": {"ngram"},
    "evaluate": {"eagle3"},
}
"""With no checksum to tell, a manifest of format 1 counts as damaged if it lacks one of these."""


def seal(fields: Mapping[str, Any], indent: int | None = None) -> bytes:
    return json.dumps({**fields, _KEY: _checksum_of(fields)}, indent=indent).encode()


def unseal(fields: Mapping[str, Any], *, is_required: bool) -> dict[str, Any]:
    """Gives the record without its checksum. Raises a ValueError if that is wrong. Format 1 had none."""
    content = {key: value for key, value in fields.items() if key != _KEY}
    if (is_required or _KEY in fields) and fields.get(_KEY) != _checksum_of(content):
        raise ValueError("the record fails its checksum")
    return content


def _checksum_of(fields: Mapping[str, Any]) -> str:
    return checksum(json.dumps(fields, sort_keys=True).encode())


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def encode(self, indent: int | None = None) -> bytes:
        return seal(json.loads(self.model_dump_json()), indent)


class Link(_Record):
    """An upstream artifact, as it was when it was read."""

    path: str
    identity: str
    """Enters the reader's fingerprint."""
    content: str
    """If the upstream is made again and comes out otherwise, the reader is stale."""


class Spec(_Record):
    """A spec is all that determines an artifact's content."""

    stage: str
    stage_version: int
    dataset: str | None = None
    """This is only a label: renaming a dataset keeps its artifacts."""
    settings: dict[str, Any]
    upstream: tuple[Link, ...] = ()

    @property
    def fingerprint(self) -> str:
        return digest(self.stage, self.stage_version, self.settings, [link.identity for link in self.upstream])

    def links_to(self, stage: str) -> list[Link]:
        """Lists the links to that stage's artifacts. Those of datasets come in the same order for every stage."""
        return [link for link in self.upstream if link.path.startswith(f"{stage}/")]

    def link_to(self, stage: str) -> Link:
        (link,) = self.links_to(stage)
        return link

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
    """This is the time since its writer began, or committed the shard before."""

    @field_validator("file")
    @classmethod
    def _stays_in_the_artifact(cls, file: str) -> str:
        if file.startswith("/") or ".." in file.split("/"):
            raise ValueError("a shard must lie in its artifact's folder")
        return file

    @property
    def commit_file(self) -> str:
        return commit_file(self.name, self.inputs)

    @property
    def damage_note(self) -> str:
        """Gives the file that says that this shard must be made again. It is not hidden, so every copy of a store
        has it."""
        return f"damaged-{digest(self.name, self.inputs)}.txt"


class Hardware(_Record):
    """What an engine runs on."""

    gpus: int
    card: str | None
    """This is the card's name or `CPU`. That of a server which someone else runs is not known."""

    def __str__(self) -> str:
        if self.card is None:
            return f"{self.gpus} server{'s' * (self.gpus > 1)}"
        return f"{self.gpus} x {self.card}"


class Work(_Record):
    """What the run that finished an artifact computed itself, as against resumed or reused. It gives a rate."""

    samples: int
    seconds: float
    captured: int = 0
    """It also made so many in one pass, outside these seconds."""
    hardware: Hardware | None = None


class Manifest(_Record):
    format_version: int
    spec: Spec
    rows: int
    content: str
    shards: tuple[Shard, ...]
    stats: dict[str, Any]
    created: str
    seconds: float = 0
    """This is the time on the clock, with the time that earlier runs spent on the shards that were kept."""
    work: Work | None = None
    draftmill_version: str

    @property
    def new_and_reused(self) -> tuple[int, int] | None:
        """Splits the rows by whether the run that finished it computed them. Only the engine's stages count that."""
        if not self.work or self.spec.stage not in ("generate", "extract") or self.spec.settings.get("online"):
            return None
        new = min(self.work.samples + self.work.captured, self.rows)
        return new, self.rows - new - self.stats.get("source_texts", 0)


def commit_file(name: str, inputs: str) -> str:
    return f"{COMMITS_FOLDER}/{digest(name, inputs)}.json"


@lru_cache(32)  # Each task opens its inputs anew, and a manifest of states has an entry for every sample.
def parse_manifest(data: bytes, uri: str) -> Manifest | None:
    """Gives None for a damaged manifest, which the commit records can rebuild. A newer format is never overwritten."""
    try:
        fields = json.loads(data)
        version = fields["format_version"]
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{uri} has format version {version}, and this draftmill reads {FORMAT_VERSION}: upgrade it"
            )
        manifest = Manifest.model_validate(unseal(fields, is_required=version != 1))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    expected = _STATS_OF_FORMAT_1.get(manifest.spec.stage, set()) if version == 1 else set()
    return manifest if expected <= manifest.stats.keys() else None


def parse_commit(data: bytes) -> Shard | None:
    """Reads a commit record, or gives None for a damaged one."""
    try:
        return Shard.model_validate(unseal(json.loads(data), is_required=False))
    except (ValueError, AttributeError, RecursionError):
        return None


@dataclass(frozen=True)
class StageSettings:
    """A field at its default is left out. So a new field whose default gives the old result moves no fingerprint."""

    def as_settings(self) -> dict[str, Any]:
        values = asdict(self)
        changed = (each for each in fields(self) if each.default is MISSING or getattr(self, each.name) != each.default)
        return {each.name: values[each.name] for each in changed}

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls.from_settings(spec.settings)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Undoes `as_settings`. Keys that are not fields are ignored."""
        values = {each.name: settings[each.name] for each in fields(cls) if each.name in settings}
        for each in fields(cls):
            if each.name in values and isinstance(each.type, type) and is_dataclass(each.type):
                values[each.name] = each.type(**values[each.name])
        return cls(**values)
