from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftmill.errors import EngineError
from draftmill.flows.build import build_drafter
from draftmill.history.garbage import Collector, GivenUp
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node
from draftmill.store.states import read_states
from tests.support.project import with_fault

ONE_PASS = "extraction.mode=one_pass"


def by_id(states):
    return {sample.sample_id: sample for shard in states.shards() for sample in read_states(states, shard)[1]}


def extracted_ids(stages):
    asked = []
    with_fault(stages, "extract", lambda results: (asked.append(r.sample_id) or r for r in results))
    return stages.extract_unchecked(), asked


def test_it_fills_the_artifact_that_a_second_pass_would_and_runs_none(project):
    stages = project.stages(ONE_PASS)
    states, asked = extracted_ids(stages)
    assert (states.manifest.rows, asked) == (24, [])
    assert max(shard.size for shard in states.shards()) <= 80_000
    assert stages.validate().manifest.stats["damaged"] == 0
    assert project.stages().extract().cached

    twice = by_id(project.stages(f"store={project.folder / 'other'}").extract())
    for sample_id, ours in by_id(states).items():
        assert torch.equal(ours.token_ids, twice[sample_id].token_ids)
        torch.testing.assert_close((ours.aux, ours.final), (twice[sample_id].aux, twice[sample_id].final))
    assert len(extracted_ids(project.stages(ONE_PASS, "extraction.layers=[1, 3, 6]"))[1]) == 24


def test_a_second_pass_makes_only_what_was_lost_or_never_captured(project):
    def drop_the_third(results):
        return (replace(r, states=None) if n == 2 else r for n, r in enumerate(results))

    with_fault(project.stages(ONE_PASS), "generate", drop_the_third).generate()
    states, asked = extracted_ids(project.stages(ONE_PASS))
    assert (states.manifest.rows, len(asked)) == (24, 1)

    lost, passed = states.shards()[1], project.stages(ONE_PASS).validate().manifest.content
    Path(states.shard_uri(lost)).unlink()
    assert sorted(extracted_ids(project.stages(ONE_PASS))[1]) == sorted(lost.stats["sample_ids"])
    assert project.stages(ONE_PASS).validate().manifest.content == passed

    project.write_prompts("sums", 32)
    grown, asked = extracted_ids(project.stages(ONE_PASS))
    assert (len(by_id(grown)), asked) == (32, [])


def test_states_of_answers_that_a_failed_run_never_committed_are_not_used(project):
    def other_answers_and_then_a_crash(results):
        for _, result in zip(range(7), results, strict=False):
            yield replace(result, states=replace(result.states, token_ids=result.states.token_ids.flip(0)))
        raise EngineError("injected")

    with pytest.raises(EngineError):
        with_fault(project.stages(ONE_PASS), "generate", other_answers_and_then_a_crash).generate()
    assert list(project.store.rglob("captured-*"))

    stages = project.stages(ONE_PASS)
    assert Collector(stages.store, [Lookup(stages.workspace)]).garbage(GivenUp()) == []
    states, asked = extracted_ids(stages)
    assert asked == []
    assert stages.validate().manifest.stats["damaged"] == 0
    assert len(list(project.store.rglob("captured-*"))) == len(states.shards())


def test_capture_stops_at_the_budget_and_generation_goes_on(project):
    assert project.stages(ONE_PASS, "extraction.budget_gb=0.0002").generate().manifest.rows == 24
    assert 0 < sum(file.stat().st_size for file in project.store.rglob("*.pt")) <= 200_000


@pytest.mark.usefixtures("prefect_url")
def test_states_that_this_run_captured_count_as_new(project):
    def new_states():
        return next(
            stage.new for stage in build_drafter(project.recipe(ONE_PASS), "extract").stages if stage.node == sums
        )

    sums = Node("extract", "sums")
    assert new_states() == 24
    project.write_prompts("sums", 26)
    assert new_states() == 2
