"""Generation, extraction and validation, and what each change makes them do again."""

import dataclasses
import shutil
from pathlib import Path

import polars as pl
import pytest
import torch

from draftmill.engines import Refusal
from draftmill.errors import DamagedShardError, EngineError
from draftmill.store.states import decode_states
from draftmill.store.tables import read_rows
from tests.support.models import save_tiny_model
from tests.support.project import with_fault, write_times

pytestmark = pytest.mark.slow


def test_generations_are_plain_parquet_with_honest_finish_reasons(project):
    stages = project.stages()
    table = pl.read_parquet(f"{stages.generate().uri}/*.parquet")

    assert table["sample_id"].to_list() == [row["sample_id"] for row in read_rows(stages.tokenize())]
    assert set(table["finish_reason"]) == {"stop", "length"}
    for output, reason in table.select("output_ids", "finish_reason").rows():
        stops = [token in stages.target.stop_token_ids for token in output]
        assert stops == [False] * (len(output) - 1) + [reason == "stop"]
        assert reason == "stop" or len(output) == 16


def test_an_answer_ends_at_the_context(project):
    (project.folder / "sums.jsonl").write_text("".join(f'"{n}{"~" * 475}"\n' for n in range(6)))
    rows = read_rows(project.stages("generation.max_new_tokens=500").generate())
    assert max(len(row["prompt_ids"]) + len(row["output_ids"]) for row in rows) == 512


def test_shards_of_states_are_bounded_and_say_what_they_hold(project):
    stages = project.stages()
    states = stages.extract()
    assert len(states.shards()) > len(stages.generate().shards())
    for shard in states.shards():
        header, samples = decode_states(states.read(shard))
        assert shard.size <= 80_000
        assert (header.layers, header.final_is_normed, header.revision) == ([2, 4, 5], True, stages.target.revision)
        assert {sample.aux.dtype for sample in samples} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("override", "generate_cached", "extract_cached"),
    [
        ("engine.batch_size=3", True, True),
        ("generation.seed=5", True, True),
        ("datasets.sums.limit=1000", True, True),
        ("extraction.layers=[2, 4, 5]", True, True),
        ("extraction.layers=[1, 4, 5]", True, False),
        ("generation.max_new_tokens=8", False, False),
        ("generation.temperature=0.7", False, False),
        ("datasets.sums.limit=20", False, False),
    ],
)
def test_only_what_a_setting_determines_is_made_again(project, override, generate_cached, extract_cached):
    project.stages().extract()
    changed = project.stages(override)
    assert (changed.generate().cached, changed.extract().cached) == (generate_cached, extract_cached)


def test_a_source_that_is_moved_or_saved_again_keeps_its_generations(project):
    project.stages().generate()
    source, moved = project.folder / "sums.jsonl", project.folder / "moved.jsonl"
    shutil.copy(source, moved)
    assert project.stages(f"datasets.sums.source={moved}").tokenize().cached

    source.write_bytes(source.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert project.stages().generate().cached
    source.write_bytes(moved.read_bytes().replace(b"Tell", b"Show", 1))
    assert not project.stages().generate().cached


def test_new_weights_keep_the_prompts_and_make_the_rest_again(project):
    project.stages().generate()
    retrained = project.stages(f"target.model={save_tiny_model(project.folder / 'retrained', seed=1)}")
    assert (retrained.tokenize().cached, retrained.generate().cached) == (True, False)


def test_a_generation_that_comes_out_otherwise_takes_only_its_own_states_with_it(project):
    first = project.stages()
    first.validate()
    before = write_times(first.extract().uri, "*.pt")
    Path(first.generate().shard_uri(first.generate().shards()[1])).unlink()

    def otherwise(completions):
        return (dataclasses.replace(done, output_ids=[5, *done.output_ids[1:]]) for done in completions)

    second = with_fault(project.stages(), "generate", otherwise)
    assert second.validate().manifest.rows == 24
    after = write_times(second.extract().uri, "*.pt")
    assert {path.name[:12] for path, _ in before.items() ^ after.items()} == {"states-00001"}


@pytest.mark.parametrize(
    ("change", "message"), [(lambda done: list(done)[1:], "unanswered"), (lambda done: list(done) * 2, "twice")]
)
def test_an_engine_that_loses_or_repeats_a_sample_is_caught(project, change, message):
    with pytest.raises(EngineError, match=message):
        with_fault(project.stages(), "generate", change).generate()


def refusing(sample_ids, asked):
    def change(results):
        for result in results:
            asked.append(result.sample_id)
            yield Refusal(result.sample_id, "no room") if result.sample_id in sample_ids else result

    return change


@pytest.mark.parametrize(("stage", "section"), [("generate", "generation"), ("extract", "extraction")])
def test_refused_samples_stay_aside_until_the_ceiling_is_lowered_and_then_only_they_are_asked(project, stage, section):
    clean = project.stages(f"store={project.folder / 'clean'}")
    ids = [row["sample_id"] for row in read_rows(clean.tokenize())]
    refused = {ids[1], ids[20]}
    lenient = (f"{section}.max_refused=0.1", "validation.max_quarantined=0.1")
    assert with_fault(project.stages(*lenient), stage, refusing(refused, [])).validate().manifest.rows == 22
    assert getattr(project.stages(*lenient), stage)().cached

    with pytest.raises(EngineError, match=f"no room. That is more than {section}.max_refused"):
        with_fault(project.stages(), stage, refusing(refused, [])).validate()
    repaired = with_fault(project.stages("validation.second_pass=0"), stage, refusing(set(), asked := []))
    assert repaired.validate().manifest.rows == 24
    assert set(asked) == refused
    assert repaired.generate().manifest.content == clean.generate().manifest.content


def test_flipped_bytes_are_found_and_the_next_run_rebuilds_those_shards_alone(project):
    states = project.stages().extract()
    victims = {Path(states.shard_uri(shard)) for shard in states.shards()[1:3]}
    for victim in victims:
        data = bytearray(victim.read_bytes())
        data[len(data) // 2] ^= 1
        victim.write_bytes(data)
    before = write_times(states.uri, "*.pt")

    with pytest.raises(DamagedShardError, match=r"fails its checksum.* and 1 more"):
        project.stages().validate()
    assert project.stages().validate().manifest.rows == 24
    assert {path for path, _ in write_times(states.uri, "*.pt").items() - before.items()} == victims
