"""States are checked once, in memory, and read back only as far as they are needed."""

import shutil
from dataclasses import replace

import pytest
import torch

from draftmill.errors import DamagedShardError
from draftmill.integrity.checker import Checker
from draftmill.samples.tables import VERDICTS, read_frame
from draftmill.store import Artifact
from draftmill.store.files import Files
from draftmill.store.states.index import INDEX, StatesShard
from draftmill.store.tables import read_rows
from tests.support.project import with_fault

pytestmark = pytest.mark.slow


@pytest.fixture
def checked(monkeypatch):
    """Lists the samples whose states are checked from now on."""
    ids, real = [], Checker.check_states

    def counting(checker, samples, *rest):
        ids.extend(sample.sample_id for sample in samples)
        return real(checker, samples, *rest)

    monkeypatch.setattr(Checker, "check_states", counting)
    return ids


def flip_byte(states, shard, position):
    with open(states.shard_uri(shard), "r+b") as file:  # noqa: PTH123
        file.seek(position)
        flipped = bytes([file.read(1)[0] ^ 1])
        file.seek(position)
        file.write(flipped)


@pytest.mark.parametrize("mode", ["stored", "one_pass"])
def test_each_sample_is_checked_once_and_again_if_the_checks_change(project, checked, mode):
    key = f"extraction.mode={mode}"
    project.stages(key).validate()
    assert len(checked) == len(set(checked)) == 24
    project.stages(key, "validation.positions=3").validate()
    assert len(checked) == 48


def test_the_verdicts_are_those_that_reading_everything_again_gives(generated):
    def verdicts(store, *, in_memory):
        stages = generated.stages(f"store={generated.folder / store}", "validation.max_quarantined=1")
        victim = next(read_rows(stages.generate()))["sample_id"]
        with_fault(stages, "extract", lambda made: (replace(s, aux=s.aux / (s.sample_id != victim)) for s in made))
        if not in_memory:
            stages.extract_unchecked()
        return read_frame(stages.validate(), prefix=VERDICTS).to_dicts()

    recalled = verdicts("store", in_memory=True)
    assert sum(row["quarantined"] for row in recalled) == 1
    assert recalled == verdicts("other", in_memory=False)


def test_bytes_that_changed_after_the_check_fail_validation(generated):
    states = generated.stages().extract()
    flip_byte(states, shard := states.shards()[0], shard.size // 2)
    with pytest.raises(DamagedShardError, match="checksum"):
        generated.stages().validate()


@pytest.mark.parametrize("codec", ["bf16", "zstd", "int8", "int4"])
def test_one_sample_is_read_alone_and_has_its_own_checksum(generated, monkeypatch, codec):
    states = generated.stages(f"extraction.codec={codec}").extract()
    shard = max(states.shards(), key=lambda shard: shard.rows)
    whole, (first, second, *_) = StatesShard(states, shard).read(), shard.stats["sample_ids"]
    flip_byte(states, shard, shard.stats[INDEX][second]["end"] - 1)
    monkeypatch.setattr(Files, "read_large", lambda *_: pytest.fail("the whole shard was read"))

    alone = StatesShard(states, shard).read_some([first])[first]
    assert alone.prompt_length == whole[first].prompt_length
    assert all(torch.equal(getattr(alone, name), getattr(whole[first], name)) for name in ("token_ids", "aux", "final"))
    with pytest.raises(DamagedShardError, match=f"fails the checksum of sample {second}"):
        StatesShard(states, shard).read_some([second])


def test_a_sample_is_read_from_s3_by_its_range(project, bucket):
    states = project.stages(f"store={bucket}").extract()
    stored = StatesShard(states, max(states.shards(), key=lambda shard: shard.rows))
    *_, (name, last) = stored.read().items()
    assert list(alone := stored.read_some([name])) == [name]
    assert torch.equal(alone[name].aux, last.aux)


def test_new_rows_cost_only_their_own_checks_and_give_the_verdicts_of_a_whole_check(project, monkeypatch):
    project.stages().validate()
    project.write_prompts("sums", 26)
    verified, verify = [], Artifact.verify
    checked, check = [], Checker.check_tokens
    with monkeypatch.context() as patch:
        patch.setattr(Artifact, "verify", lambda made, shard: verified.append(shard) or verify(made, shard))
        patch.setattr(Checker, "check_tokens", lambda checker, sample: checked.append(sample) or check(checker, sample))
        verdicts = project.stages().validate()
    assert (sum(shard.rows for shard in verified if shard.file.endswith(".pt")), len(checked)) == (2, 2)
    rows = list(read_rows(verdicts, ["sample_id", "states_shard", "findings", "explained"], VERDICTS))
    assert (len(rows), any(row["findings"] for row in rows)) == (26, True)

    shutil.rmtree(project.store / "validate")
    assert project.stages().validate().manifest.shards[0].checksum == verdicts.manifest.shards[0].checksum
