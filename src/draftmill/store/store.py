"""Finding artifacts by what determines them, and marking those that a run is using, so that `gc` leaves them alone."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from draftmill.errors import StoreError, StoreUnreachableError, first_line
from draftmill.stage_names import DATASET_STAGES
from draftmill.store.artifact import Artifact, read_manifest
from draftmill.store.files import Files
from draftmill.store.manifest import MANIFEST_FILE, Manifest, Spec
from draftmill.store.writer import ArtifactWriter

logger = logging.getLogger(__name__)


RUNS_FOLDER = ".runs"
HEARTBEAT_SECONDS = 60
# Long enough for an outage of the store, and for clocks that disagree.
STALE_SECONDS = 3600


class LiveRun:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._file = f"{RUNS_FOLDER}/{uuid.uuid4().hex}.json"
        self._paths: set[str] = set()
        self._lock = threading.Lock()
        self._ended = threading.Event()

    def claim(self, *paths: str) -> None:
        with self._lock:
            if not self._paths.issuperset(paths):
                self._write(self._paths.union(paths))
                self._paths.update(paths)

    @contextmanager
    def beating(self) -> Iterator[None]:
        def beat() -> None:
            while not self._ended.wait(HEARTBEAT_SECONDS):
                with self._lock, suppress(StoreError):
                    self._write(self._paths)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            with self._lock, suppress(StoreError):
                self._ended.set()
                self._files.remove(self._file)

    def _write(self, paths: set[str]) -> None:
        if not self._ended.is_set():
            self._files.write(self._file, json.dumps({"time": time.time(), "paths": sorted(paths)}).encode())


def read_runs(files: Files) -> tuple[set[str], list[str]]:
    """Gives the paths that live runs have claimed, and the files of runs that were killed."""
    claimed: set[str] = set()
    stale = []
    for name in files.sizes(RUNS_FOLDER):
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(files.read(f"{RUNS_FOLDER}/{name}") or b"")
            if time.time() - record["time"] < STALE_SECONDS:
                claimed.update(record["paths"])
            else:
                stale.append(f"{RUNS_FOLDER}/{name}")
    return claimed, stale


class Store:
    def __init__(self, location: str) -> None:
        self.files = Files(location)
        self._live: LiveRun | None = None

    def check_writable(self) -> None:
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            self.files.write(probe, b"probe")
            try:
                self._check_conditional_write(probe)
            finally:
                self.files.remove(probe)
        except StoreError as error:
            if not isinstance(error, StoreUnreachableError) and self.files.lacks_bucket():
                raise StoreError(f"can't write to {self.files.uri()}: the bucket does not exist") from error
            raise StoreError(str(error).replace(f" {self.files.uri(probe)}", f" to {self.files.uri()}")) from error

    def _check_conditional_write(self, existing: str) -> None:
        try:
            if not self.files.create(existing, b"again"):
                return
            fault = "it ignores that"
        except StoreUnreachableError:
            raise
        except StoreError as error:
            fault = f"it answers: {first_line(error.__cause__ or error)}"
        raise StoreError(f"every commit to {self.files.uri()} needs a write with If-None-Match, and {fault}")

    def open(self, path: str) -> Artifact:
        manifest = self._manifest(path)
        if manifest is None:
            raise StoreError(f"{self.files.uri(path)} has no readable manifest; run again to rebuild it")
        return Artifact(self.files, path, manifest, cached=True)

    def recorded(self, spec: Spec) -> Artifact | None:
        """Gives the artifact, whole or not, if its upstream artifacts still hold what it was made from."""
        path = self.locate(spec)
        manifest = self._manifest(path)
        if manifest is None or manifest.spec.upstream_content != spec.upstream_content:
            return None
        return Artifact(self.files, path, manifest, cached=True)

    def find(self, spec: Spec) -> Artifact | None:
        """Finds the artifact as `recorded` does, but only if none of its shards is missing or marked as damaged."""
        artifact = self.recorded(spec)
        return artifact if artifact and artifact.is_whole() else None

    def of_dataset(self, stage: str, dataset: str) -> list[Artifact]:
        """Lists all finished artifacts under that name, the newest first."""
        return self._finished([f"{stage}/{dataset}"])

    def of_stage(self, stage: str) -> list[Artifact]:
        """Lists a stage's finished artifacts, the newest first."""
        return self._finished(self.folders_of(stage))

    def folders_of(self, stage: str) -> list[str]:
        """Lists the folders that hold a stage's artifacts: one for each dataset, or the stage's own."""
        return [f"{stage}/{name}" for name in self.files.children(stage)] if stage in DATASET_STAGES else [stage]

    def _finished(self, folders: list[str]) -> list[Artifact]:
        paths = [f"{folder}/{name}" for folder in folders for name in self.files.children(folder)]
        self.claim(*paths)  # At once, since each claim is a synced write.
        found = [
            Artifact(self.files, path, manifest, cached=True) for path in paths if (manifest := self._manifest(path))
        ]
        return sorted(found, key=lambda artifact: artifact.manifest.created, reverse=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Each artifact that is asked for in this block is safe from `gc` until its end."""
        self._live = LiveRun(self.files)
        with self._live.beating():
            yield

    def damaged_manifest(self, spec: Spec) -> str | None:
        """Gives the manifest's address, if there is one that can't be read."""
        return self.damaged_manifest_at(self.locate(spec))

    def damaged_manifest_at(self, path: str) -> str | None:
        file = f"{path}/{MANIFEST_FILE}"
        return self.files.uri(file) if self.files.size(file) is not None and not self._manifest(path) else None

    def writer(self, spec: Spec) -> ArtifactWriter:
        path = self.locate(spec)
        self.claim(path)
        return ArtifactWriter(self.files, path, spec)

    def obtain(self, spec: Spec, build: Callable[[ArtifactWriter], Artifact]) -> Artifact:
        return self.find(spec) or build(self.writer(spec))

    def obtain_verified(self, spec: Spec, build: Callable[[ArtifactWriter], Artifact]) -> Artifact:
        """Reads a cached artifact's bytes too. That is for files which go to a server, where nothing checks them."""
        found = self.find(spec)
        if found and found.is_intact():
            return found
        if found:
            logger.warning("%s is damaged, and is made again", found.uri)
        return build(self.writer(spec))

    def claim(self, *paths: str) -> None:
        """Keeps them from `gc` until the end of the block of `in_use`."""
        if self._live:
            self._live.claim(*paths)

    def _manifest(self, path: str) -> Manifest | None:
        self.claim(path)
        return read_manifest(self.files, path)

    def locate(self, spec: Spec) -> str:
        fingerprint = spec.fingerprint
        if spec.dataset is None:
            return f"{spec.stage}/{fingerprint}"
        # A renamed dataset finds its work under its earlier name.
        names = [spec.dataset, *self.files.children(spec.stage)]
        holder = next((n for n in names if fingerprint in self.files.children(f"{spec.stage}/{n}")), spec.dataset)
        return f"{spec.stage}/{holder}/{fingerprint}"
