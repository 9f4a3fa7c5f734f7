import pytest

from draftmill.store import Artifact, Spec, Store
from draftmill.store.files import Files
from draftmill.training.shard_cache import ShardCache
from tests.support.training import trained


@pytest.fixture
def artifact(tmp_path):
    writer = Store(str(tmp_path / "store")).writer(Spec(stage="extract", stage_version=0, settings={}))
    return writer.finish([writer.commit(str(n), "", bytes([n]) * 100, suffix=".pt", rows=1) for n in range(8)], rows=8)


def misses(cache, artifact, shards, monkeypatch):
    fetched, read = [], Artifact.read_large
    with monkeypatch.context() as patch:
        patch.setattr(Artifact, "read_large", lambda self, shard: fetched.append(int(shard.name)) or read(self, shard))
        assert [bytes(cache.read(artifact, shard)) for shard in shards] == [bytes([int(s.name)]) * 100 for s in shards]
    return fetched


def test_it_keeps_what_fits_across_epochs_and_evicts_only_other_trainings_shards(artifact, tmp_path, monkeypatch):
    folder, ours, others = tmp_path / "cache", artifact.shards()[:5], artifact.shards()[5:]
    folder.mkdir()
    (folder / "notes.shard").write_text("someone's")
    cache = ShardCache(folder, 350, ours)
    assert misses(cache, artifact, ours, monkeypatch) == [0, 1, 2, 3, 4]
    assert misses(cache, artifact, ours[::-1], monkeypatch) == [4, 3]

    (folder / f"{ours[1].checksum}.shard").write_bytes(b"damaged" * 20)
    assert misses(cache, artifact, ours[:3] * 2, monkeypatch) == [1]

    assert misses(ShardCache(folder, 350, others), artifact, others * 2, monkeypatch) == [5, 6, 7]
    assert {file.stem for file in folder.glob("*.shard")} == {"notes", *(shard.checksum for shard in others)}


def test_a_folder_that_cant_be_written_costs_only_a_warning(artifact, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    assert misses(ShardCache(tmp_path / "file" / "cache", 350, []), artifact, artifact.shards()[:2], monkeypatch) == [
        0,
        1,
    ]
    assert caplog.text.count("training.cache: can't write") == 1


@pytest.mark.operations
def test_a_second_training_downloads_no_states_from_s3(project, bucket, monkeypatch):
    keys = f"store={bucket}", f"training.cache={project.folder / 'cache'}", "training.epochs=1", "extraction.codec=zstd"
    trained(project.stages(*keys))
    paths, read = [], Files.read
    monkeypatch.setattr(Files, "read", lambda files, path: paths.append(path) or read(files, path))
    assert not trained(project.stages(*keys, "training.seed=1")).cached
    assert [path for path in paths if "/states-" in path] == []
