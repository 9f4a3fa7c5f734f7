"""`draftmill validate`, on a store that was damaged after it was written."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from draftmill.runtime.hashing import checksum
from draftmill.store.manifest import seal, unseal
from draftmill.store.states import decode_states, encode_states
from tests.support.project import write_times

pytestmark = pytest.mark.slow


def run_all(project):
    stages = project.stages()
    return stages.export()


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_it_names_each_damaged_shard_and_the_next_run_rebuilds_only_those(project, command, monkeypatch):
    exported, stages = run_all(project), project.stages()
    code, output, _ = command("validate", project.recipe_file)
    assert (code, "sums: 24 samples checked" in output, "faults: none" in output) == (0, True, True)

    flipped, cut, gone = (Path(stages.extract().shard_uri(shard)) for shard in stages.extract().shards()[:3])
    tokens, weights = (
        next(Path(stages.generate("stories").uri).glob("*.parquet")),
        Path(exported.uri, "model.safetensors"),
    )
    for file in (flipped, tokens, weights):
        flip(file)
    cut.write_bytes(cut.read_bytes()[:-100])
    gone.unlink()
    before = write_times(project.store)

    with monkeypatch.context() as patch:
        patch.setattr("draftmill.engines.embedded.TransformersEngine._load", lambda _: pytest.fail("an engine started"))
        code, output, _ = command("validate", project.recipe_file, "--json")
    assert code == 1
    assert {fault["message"].split()[0]: fault["code"] for fault in json.loads(output)["faults"]} == {
        **dict.fromkeys(map(str, (flipped, tokens, weights)), "checksum_mismatch"),
        str(cut): "wrong_size",
        str(gone): "missing_shard",
    }

    run_all(project)
    written = {path for path, _ in write_times(project.store).items() - before.items()}
    assert {path for path in written if path.suffix in (".pt", ".parquet", ".safetensors")} == {
        flipped,
        cut,
        gone,
        tokens,
        weights,
    }
    assert command("validate", project.recipe_file)[0] == 0


def rewrite(artifact, change):
    """The first shard, with a checksum to match in its record and the manifest."""
    shard = artifact.shards()[0]
    Path(artifact.shard_uri(shard)).write_bytes(data := change(artifact.read(shard)))
    for file in (Path(artifact.uri, "manifest.json"), Path(artifact.uri, shard.commit_file)):
        record = unseal(json.loads(file.read_text()), is_required=True)
        entry = record.get("shards", [record])[0]
        entry.update(checksum=checksum(data), size=len(data))
        entry["stats"].pop("index", None)
        file.write_bytes(seal(record))


def shifted(data):
    header, (first, *others) = decode_states(data)
    return encode_states(header, [replace(first, final=first.final.roll(1, 0)), *others])


def relabelled(data):
    header, samples = decode_states(data)
    return encode_states(replace(header, layers=[1, 2, 3]), samples)


def one_less(data):
    header, samples = decode_states(data)
    return encode_states(header, samples[1:])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (shifted, "rows_shifted"),
        (relabelled, "wrong_header"),
        (one_less, "missing_states"),
        (lambda data: data[:999], "unreadable_shard"),
    ],
)
def test_it_checks_the_samples_again_and_not_only_the_checksums(kimi, command, change, code):
    passed = kimi.stages().validate().manifest.rows
    rewrite(kimi.stages().extract(), change)
    status, output, _ = command("validate", kimi.recipe_file, "--set", "validation.max_quarantined=1")
    assert (status, f"FAULT {code}: sums: " in output) == (1, True)
    # The next run extracts an unreadable shard again, and quarantines the others' samples.
    assert (kimi.stages("validation.max_quarantined=1").validate().manifest.rows == passed) == (
        code == "unreadable_shard"
    )


def test_a_damaged_manifest_and_an_empty_store_are_faults(project, command):
    code, _, errors = command("validate", project.recipe_file)
    assert (code, "holds nothing of this recipe" in errors, project.store.exists()) == (1, True, False)
    Path(project.stages().extract().uri, "manifest.json").write_text("{")
    code, output, _ = command("validate", project.recipe_file)
    assert (code, "FAULT damaged_manifest" in output) == (1, True)


def test_damaged_verdicts_stop_no_command_and_cost_no_drafter(project, command):
    run_all(project)
    flipped, gone = (next(Path(project.stages().validate(n).uri).glob("verdicts-*")) for n in ("sums", "stories"))
    flip(flipped)
    gone.unlink()
    before = write_times(project.store)
    assert command("plan", project.recipe_file)[0] == command("gc", project.recipe_file, "--delete")[0] == 0
    assert write_times(project.store) == before
    faults = json.loads(command("validate", project.recipe_file, "--json")[1])["faults"]
    assert [fault["code"] for fault in faults] == ["checksum_mismatch", "missing_shard"]
