import json
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftmill.errors import DamagedShardError, NewerFormatError, StoreError
from draftmill.store import FORMAT_VERSION, Link, Spec, Store
from draftmill.store.manifest import seal, unseal
from draftmill.store.tensors import decode_tensors

NAMES = ["a", "b", "c", "d"]


def spec(dataset="math", content="one", **settings):
    upstream = (Link(path="up", identity="up", content=content),)
    return Spec(stage="stage", stage_version=1, dataset=dataset, settings=settings, upstream=upstream)


class Killed(Exception):
    pass


def obtain(store, made, wanted=None, kill_after=None, salt=b""):
    def build(writer):
        shards = []
        for name in NAMES:
            if not (shard := writer.committed(name, "inputs")):
                if len(made) == kill_after:
                    raise Killed
                made.append(name)
                shard = writer.commit(name, "inputs", name.encode() * 10 + salt, suffix=".pt", rows=1)
            shards.append(shard)
        return writer.finish(shards, rows=len(shards))

    return store.obtain(wanted or spec(), build)


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "a store [1]::*"))


FAULTS = st.lists(
    st.tuples(
        st.sampled_from(["delete", "truncate", "flip", "lose manifest", "tear manifest"]),
        st.sampled_from(NAMES),
        st.integers(0, 2),
    ),
    max_size=5,
)


@given(FAULTS, st.integers(0, 3))
def test_after_any_faults_and_kills_exactly_the_lost_shards_are_made_again(faults, first_kill):
    with tempfile.TemporaryDirectory() as folder:
        store, made = Store(folder), []
        with pytest.raises(Killed):
            obtain(store, made, kill_after=first_kill)
        assert store.find(spec()) is None
        artifact = obtain(store, made)
        assert made == NAMES

        lost = set()
        for fault, name, size in faults:
            file, manifest = Path(artifact.shard_uri(artifact.shard(name))), Path(artifact.uri, "manifest.json")
            if fault == "lose manifest":
                manifest.unlink(missing_ok=True)
            elif fault == "tear manifest":
                manifest.write_text('{"format_version": 1, "spec"'[: size * 12])
            else:
                lost.add(name)
                file.unlink(missing_ok=True)
                if fault != "delete":
                    file.write_bytes(b"x" * (size if fault == "truncate" else 10))
                if fault == "flip":
                    with pytest.raises(DamagedShardError, match=file.name):
                        artifact.read(artifact.shard(name))

        again = obtain(store, made := [])
        assert made == sorted(lost)
        assert again.cached == (not faults)
        assert [again.read(shard) for shard in again.shards()] == [name.encode() * 10 for name in NAMES]


@given(st.dictionaries(st.text(max_size=5), st.integers() | st.text(max_size=5), min_size=1, max_size=4))
def test_a_fingerprint_ignores_key_order_and_sees_every_setting(settings):
    def fingerprint(settings):
        return Spec(stage="s", stage_version=1, settings=settings).fingerprint

    assert fingerprint(dict(reversed(settings.items()))) == fingerprint(settings)
    assert all(fingerprint(settings | {key: None}) != fingerprint(settings) for key in settings)


def test_racing_runs_agree_on_one_set_of_shards(store):
    with ThreadPoolExecutor(6) as pool:
        artifacts = list(pool.map(lambda n: obtain(store, [], salt=bytes([n])), range(6)))
    assert len({artifact.manifest.content for artifact in artifacts}) == 1
    found = store.find(spec())
    assert [found.read(shard)[:1].decode() for shard in found.shards()] == NAMES
    assert len(list(Path(found.uri).glob("*.pt"))) == len(NAMES)


def test_other_upstream_content_makes_an_artifact_stale(store):
    obtain(store, [])
    assert store.find(spec()) is not None
    assert store.find(spec(content="two")) is None


def test_a_renamed_dataset_keeps_its_artifacts(store):
    first = obtain(store, [])
    assert store.find(spec(dataset="arithmetic")).uri == first.uri
    assert store.find(spec(dataset="arithmetic", limit=1)) is None


def test_finishing_removes_stray_shards_and_leaves_other_files(store):
    stray = store.writer(spec()).commit("a", "other inputs", b"old", suffix=".pt", rows=1)
    folder = Path(store.files.uri(f"stage/math/{spec().fingerprint}"))
    (folder / "notes.pt").write_text("mine")
    assert (folder / stray.file).exists()
    obtain(store, [])
    assert not (folder / stray.file).exists()
    assert (folder / "notes.pt").exists()


def edit_manifest(artifact, change):
    path = Path(artifact.uri, "manifest.json")
    fields = unseal(json.loads(path.read_text()), is_required=True)
    change(fields)
    path.write_bytes(seal(fields))


@given(st.integers(0, 10**6), st.integers(0, 7))
def test_no_flipped_bit_changes_what_a_manifest_says(place, bit):
    with tempfile.TemporaryDirectory() as folder:
        artifact = obtain(store := Store(folder), [])
        data = bytearray((path := Path(artifact.uri, "manifest.json")).read_bytes())
        data[place % len(data)] ^= 1 << bit
        path.write_bytes(data)
        with suppress(NewerFormatError):
            found = store.find(spec())
            assert found is None or found.manifest == artifact.manifest


def test_a_newer_format_is_refused_and_not_overwritten(store):
    edit_manifest(obtain(store, []), lambda fields: fields.update(format_version=FORMAT_VERSION + 1))
    with pytest.raises(StoreError, match="upgrade"):
        obtain(store, [])


def test_a_manifest_cannot_point_outside_its_folder(store):
    artifact = obtain(store, [])
    edit_manifest(artifact, lambda fields: fields["shards"][0].update(file="../../secret"))
    with pytest.raises(StoreError, match="no readable manifest"):
        store.open(artifact.path)


def test_a_store_on_a_mount_without_hard_links_works(store, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr("os.link", refuse)
    assert store.files.create("record", b"first")
    assert not store.files.create("record", b"second")
    assert store.files.read("record") == b"first"


def test_a_full_disk_is_named_and_leaves_no_file(store, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(StoreError, match="No space left"):
        obtain(store, [])
    assert store.files.sizes("stage") == {}


def test_a_pickle_with_code_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(DamagedShardError):
        decode_tensors(pickle.dumps(Trap(), protocol=2))
    assert not (tmp_path / "ran").exists()


def test_without_its_commit_records_only_a_damaged_shard_is_made_again(store):
    artifact = obtain(store, [])
    shutil.rmtree(Path(artifact.uri, ".commits"))
    assert obtain(store, []).cached
    Path(artifact.shard_uri(artifact.shard("b"))).write_bytes(b"x" * 10)
    assert not artifact.is_intact()
    again = obtain(store, made := [])
    assert (made, again.is_intact(), obtain(store, []).cached) == (["b"], True, True)
