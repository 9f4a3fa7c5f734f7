"""Finding artifacts by what determines them."""

import uuid
from collections.abc import Callable

from draftmill.errors import StoreError
from draftmill.store.artifact import Artifact
from draftmill.store.files import Files
from draftmill.store.manifest import MANIFEST_FILE, Manifest, Spec, parse_manifest
from draftmill.store.writer import ArtifactWriter


class Store:
    def __init__(self, location: str) -> None:
        self.files = Files(location)

    def check_writable(self) -> None:
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            self.files.write(probe, b"probe")
            self.files.remove(probe)
        except StoreError as error:
            raise StoreError(str(error).replace(f" {self.files.uri(probe)}", f" to {self.files.uri()}")) from error

    def open(self, path: str) -> Artifact:
        manifest = self._manifest(path)
        if manifest is None:
            raise StoreError(f"{self.files.uri(path)} has no readable manifest; run again to rebuild it")
        return Artifact(self.files, path, manifest, cached=True)

    def recorded(self, spec: Spec) -> Artifact | None:
        """The artifact, whole or not, if its upstream artifacts still hold what it was made from."""
        path = self._locate(spec)
        manifest = self._manifest(path)
        if manifest is None or manifest.spec.upstream_content != spec.upstream_content:
            return None
        return Artifact(self.files, path, manifest, cached=True)

    def find(self, spec: Spec) -> Artifact | None:
        """The same, but only if it is whole."""
        if artifact := self.recorded(spec):
            sizes = self.files.sizes(artifact.path)
            if all(sizes.get(shard.file) == shard.size and shard.commit_file in sizes for shard in artifact.shards()):
                return artifact
        return None

    def damaged_manifest(self, spec: Spec) -> str | None:
        """Its address, if there is one that can't be read."""
        path = self._locate(spec)
        file = f"{path}/{MANIFEST_FILE}"
        return self.files.uri(file) if self.files.size(file) is not None and not self._manifest(path) else None

    def writer(self, spec: Spec) -> ArtifactWriter:
        return ArtifactWriter(self.files, self._locate(spec), spec)

    def obtain(self, spec: Spec, build: Callable[[ArtifactWriter], Artifact]) -> Artifact:
        return self.find(spec) or build(self.writer(spec))

    def _manifest(self, path: str) -> Manifest | None:
        file = f"{path}/{MANIFEST_FILE}"
        data = self.files.read(file)
        return None if data is None else parse_manifest(data, self.files.uri(file))

    def _locate(self, spec: Spec) -> str:
        fingerprint = spec.fingerprint
        if spec.dataset is None:
            return f"{spec.stage}/{fingerprint}"
        # A renamed dataset finds its work under its earlier name.
        names = [spec.dataset, *self.files.children(spec.stage)]
        holder = next((n for n in names if fingerprint in self.files.children(f"{spec.stage}/{n}")), spec.dataset)
        return f"{spec.stage}/{holder}/{fingerprint}"
