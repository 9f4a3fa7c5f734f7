"""Building an artifact: shards commit one by one, and the manifest comes last."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from draftmill import __version__
from draftmill.runtime.hashing import checksum, digest
from draftmill.runtime.pieces import Pieces
from draftmill.store.artifact import Artifact, read_large_verified, read_manifest, read_verified, whole_among
from draftmill.store.files import Data, Files
from draftmill.store.manifest import (
    COMMITS_FOLDER,
    FORMAT_VERSION,
    MANIFEST_FILE,
    Hardware,
    Manifest,
    Shard,
    Spec,
    Work,
    commit_file,
    parse_commit,
)

_RECORD_READERS = 32
_MOST_INDENTED_BYTES = 100_000
"""Nobody reads a larger manifest by eye, and Python's encoder is slow when it indents."""
_OWN_FILE = re.compile(
    rf"{re.escape(COMMITS_FOLDER)}/[0-9a-f]+\.json|.+-[0-9a-f]{{12}}\.(parquet|pt)|damaged-[0-9a-f]{{20}}\.txt"
)
_UNFINISHED_FILE = re.compile(r"(.*/)?\.[0-9a-f]{32}\.partial")


def is_own_file(file: str) -> bool:
    """Tells by its name whether draftmill wrote a file of an artifact's folder."""
    return bool(_OWN_FILE.fullmatch(file) or _UNFINISHED_FILE.fullmatch(file))


class ArtifactWriter:
    def __init__(self, files: Files, path: str, spec: Spec) -> None:
        self.files = files
        self.path = path
        self.spec = spec
        self._started = self._last_commit = time.monotonic()
        self._own: set[str] = set()
        self.computed = 0
        """Samples, for a stage that counts them."""
        self.captured = 0
        self.hardware: Hardware | None = None

    def committed(self, name: str, inputs: str) -> Shard | None:
        """Gives the shard that an earlier or concurrent run made from the same inputs, if it is still there."""
        record = commit_file(name, inputs)
        shard = self._recorded(record)
        if shard or self._finished is None:
            return shard
        return self._listed_in_manifest(self.files.sizes(self.path)).get(record)

    def all_committed(self) -> list[Shard]:
        """Lists the shards that are there. It takes one listing, and reads the records side by side."""
        sizes = self.files.sizes(self.path)
        records = [file for file in sizes if file.startswith(f"{COMMITS_FOLDER}/") and file.endswith(".json")]
        with ThreadPoolExecutor(_RECORD_READERS) as readers:
            shards = list(readers.map(self._read_record, records))
        recorded = {shard.commit_file: shard for shard in shards if shard and sizes.get(shard.file) == shard.size}
        return list((self._listed_in_manifest(sizes) | recorded).values())

    @cached_property
    def _finished(self) -> Manifest | None:
        """Gives the manifest from an earlier time that this artifact was finished."""
        return read_manifest(self.files, self.path)

    def _listed_in_manifest(self, sizes: Mapping[str, int]) -> dict[str, Shard]:
        """Gives the shards that the manifest vouches for, by their commit records, which may have been lost."""
        return {shard.commit_file: shard for shard in whole_among(self._finished, sizes)} if self._finished else {}

    def read(self, shard: Shard) -> bytes:
        return read_verified(self.files, self.path, shard)

    def read_large(self, shard: Shard) -> Data:
        return read_large_verified(self.files, self.path, shard)

    def commit(
        self,
        name: str,
        inputs: str,
        data: Data | Pieces,
        *,
        suffix: str | None,
        rows: int,
        content: str | None = None,
        stats: Mapping[str, Any] | None = None,
        timed: bool = True,
        stats_while_writing: Callable[[str], Mapping[str, Any]] | None = None,
    ) -> Shard:
        """Stores a shard, and returns the one that counts: another run's, if that got there first.

        With a `suffix`, the file's name holds its checksum, so two runs never write different bytes to one path.
        Without, the file is called `name`. That suits only bytes that follow from the inputs alone.
        A shard is not `timed` if another stage did its work.
        `stats_while_writing` gets the checksum, and works out more stats while the file is being written.
        """
        data_checksum = checksum(data)
        before = self._last_commit
        self._last_commit = time.monotonic()
        self._own.add(name)
        shard = Shard(
            name=name,
            inputs=inputs,
            file=f"{name}-{data_checksum[:12]}{suffix}" if suffix else name,
            size=len(data),
            rows=rows,
            checksum=data_checksum,
            content=content or data_checksum,
            stats=dict(stats or {}),
            seconds=round(self._last_commit - before, 3) if timed else 0,
        )
        if stats_while_writing is None:
            self.files.write(f"{self.path}/{shard.file}", data)
        else:
            with ThreadPoolExecutor(1, thread_name_prefix="shard-writer") as thread:
                written = thread.submit(self.files.write, f"{self.path}/{shard.file}", data)
                shard.stats.update(stats_while_writing(data_checksum))
            written.result()
        return self._record(shard)

    def adopt(self, name: str, donor: Artifact, shard: Shard) -> Shard:
        """Take over another artifact's shard as it is."""
        adopted = shard.model_copy(update={"name": name, "file": name + shard.file.removeprefix(shard.name)})
        self.files.copy(f"{donor.path}/{shard.file}", f"{self.path}/{adopted.file}")
        return self._record(adopted)

    def _record(self, shard: Shard) -> Shard:
        record_path = f"{self.path}/{shard.commit_file}"
        record = shard.encode()
        if self.files.create(record_path, record):
            return shard
        earlier = self._recorded(shard.commit_file)
        if earlier and earlier.file != shard.file:
            self.files.remove(f"{self.path}/{shard.file}")
            return earlier
        self.files.write(record_path, record)
        return shard

    def discard(self, shard: Shard) -> None:
        self.files.remove(f"{self.path}/{shard.commit_file}")
        self.files.remove(f"{self.path}/{shard.file}")

    def finish(
        self, shards: Sequence[Shard], *, rows: int, content: str | None = None, stats: Mapping[str, Any] | None = None
    ) -> Artifact:
        earlier = sum(shard.seconds for shard in shards if shard.name not in self._own)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            spec=self.spec,
            rows=rows,
            content=content or digest([shard.content for shard in shards]),
            shards=tuple(shards),
            stats=dict(stats or {}),
            created=datetime.now(UTC).isoformat(timespec="milliseconds"),
            seconds=round(earlier + time.monotonic() - self._started, 3),
            work=Work(
                samples=self.computed,
                seconds=round(time.monotonic() - self._started, 3),
                captured=self.captured,
                hardware=self.hardware,
            ),
            draftmill_version=__version__,
        )
        compact = manifest.encode()
        is_readable = len(compact) <= _MOST_INDENTED_BYTES
        self.files.write(f"{self.path}/{MANIFEST_FILE}", manifest.encode(indent=1) if is_readable else compact)
        self._sweep(shards)
        return Artifact(self.files, self.path, manifest, cached=False)

    def _sweep(self, shards: Sequence[Shard]) -> None:
        """Delete checkpoints and superseded shards: someone who reads `*.parquet` must not get a row twice."""
        kept = {file for shard in shards for file in (shard.file, shard.commit_file)}
        for file in self.files.sizes(self.path):
            if file not in kept and _OWN_FILE.fullmatch(file):
                self.files.remove(f"{self.path}/{file}")

    def _recorded(self, record: str) -> Shard | None:
        shard = self._read_record(record)
        return shard if shard and self.files.size(f"{self.path}/{shard.file}") == shard.size else None

    def _read_record(self, record: str) -> Shard | None:
        data = self.files.read(f"{self.path}/{record}")
        return None if data is None else parse_commit(data)
