"""The flow, on a real Prefect server."""

import time
from pathlib import Path

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter

from draftmill.engines.embedded import TransformersEngine
from draftmill.errors import DataError, StoreError
from draftmill.flows.build import build_drafter
from tests.support.project import write_jsonl, write_times

pytestmark = pytest.mark.usefixtures("prefect_url")

DATA_STAGES = ["tokenize", "generate", "extract", "validate"]
DRAFTER_STAGES = ["train", "export", "evaluate"]


def names(stages, datasets=("sums", "stories")):
    return [f"{stage} {dataset}" for dataset in datasets for stage in stages]


def built(result):
    return [f"{stage.stage} {stage.dataset or ''}".strip() for stage in result.stages if not stage.cached]


def task_states(flow_state, expected_count):
    """As the server has them. It learns of them a moment after the flow ends."""
    of_run = FlowRunFilter(id={"any_": [flow_state.state_details.flow_run_id]})
    deadline = time.monotonic() + 60
    with get_client(sync_client=True) as client:
        while True:
            runs = client.read_task_runs(flow_run_filter=of_run)
            if sum(bool(run.state and run.state.is_final()) for run in runs) == expected_count:
                return {run.name: run.state.name for run in runs}
            assert time.monotonic() < deadline, runs
            time.sleep(0.3)


def test_an_unchanged_rerun_is_all_cached_and_loads_no_model(project, monkeypatch):
    first = build_drafter(project.recipe())
    assert built(first) == [*names(DATA_STAGES), "ngram", *DRAFTER_STAGES]
    assert 1 <= first.acceptance["eagle3"] <= 4
    files = write_times(project.store)

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    monkeypatch.setattr("draftmill.target.weights._read", lambda *_: pytest.fail("read weights"))
    state = build_drafter(project.recipe(), return_state=True)

    assert task_states(state, 16) == dict.fromkeys([*built(first), "report"], "Cached") | dict.fromkeys(
        ["check room", "latest"], "Completed"
    )
    assert (state.result().drafter, state.result().acceptance) == (first.drafter, first.acceptance)
    assert write_times(project.store) == files


def test_each_change_reruns_only_what_follows_from_it(finished):
    project, first = finished, finished.result
    assert built(build_drafter(project.recipe("training.epochs=1"))) == DRAFTER_STAGES
    assert built(build_drafter(project.recipe("evaluation.draft_length=2"))) == ["ngram", "evaluate"]
    assert built(build_drafter(project.recipe("training.checkpoint_minutes=1"))) == []
    relayered = build_drafter(project.recipe("extraction.layers=[1, 3, 6]"))
    assert built(relayered) == names(["extract", "validate"]) + DRAFTER_STAGES

    project.write_prompts("poems", 8)
    entries = [f"{{name: {name}, source: {project.folder / name}.jsonl}}" for name in ("poems", "sums", "stories")]
    grown = build_drafter(project.recipe(f"datasets=[{', '.join(entries)}]"))
    assert built(grown) == [*names(DATA_STAGES, ["poems"]), "ngram", *DRAFTER_STAGES]

    for stage in [*first.stages[:4], *first.stages[-4:]]:
        victim = max((file for file in Path(stage.uri).iterdir() if file.name != "manifest.json"), key=str)
        victim.unlink()
        assert built(build_drafter(project.recipe())) == [f"{stage.stage} {stage.dataset or ''}".strip()]
        assert victim.exists()


@pytest.mark.parametrize(("until", "count"), [("tokenize", 2), ("extract", 6), ("train", 9), ("export", 10)])
def test_until_stops_after_a_stage(finished, until, count):
    result = build_drafter(finished.recipe(), until)
    assert (len(result.stages), result.stages[-1].stage) == (count, until)
    assert (result.drafter is not None, result.acceptance) == (until == "export", {})


def test_the_ngram_drafter_alone_needs_no_states_and_serves_from_its_own_folder(project):
    result = build_drafter(project.recipe("drafters=ngram"))
    assert built(result) == [*names(["tokenize", "generate"]), "ngram"]
    assert (list(result.acceptance), result.recommendation.drafter, result.drafter) == (
        ["ngram"],
        "ngram",
        result.stages[-1].uri,
    )
    assert "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4" in result.serve_command
    assert "The n-gram drafter&#39;s best settings" in Path(result.report).read_text()
    assert built(build_drafter(project.recipe(), "ngram")) == []


def test_an_online_run_gets_the_stored_runs_acceptance_and_passes_an_audit(finished, command):
    stored = set((finished.store / "extract").rglob("*.pt"))
    online = build_drafter(finished.recipe("extraction.mode=online", "drafters=eagle3"))
    assert set((finished.store / "extract").rglob("*.pt")) == stored
    assert "Waited for data" in Path(online.report).read_text()
    assert command("validate", finished.recipe_file, "--set", "extraction.mode=online")[0] == 0
    assert online.acceptance == {"eagle3": pytest.approx(finished.result.acceptance["eagle3"], rel=0.02)}


def test_a_budget_that_only_all_datasets_together_pass_stops_the_run_before_any_extraction(project):
    budget = "extraction.budget_gb=0.00065"
    with pytest.raises(StoreError, match=r"budget_gb allows 650.0 kB. These would fit:") as refusal:
        build_drafter(project.recipe(budget), "extract")
    assert not (project.store / "extract").exists()
    assert "codec=int8" in str(refusal.value)
    assert "mode=online" in str(refusal.value)
    assert built(build_drafter(project.recipe(budget, "extraction.codec=int8"), "extract")) == names(["extract"])
    assert sum(file.stat().st_size for file in project.store.rglob("*.pt")) <= 650_000


def test_a_failed_dataset_lets_the_other_finish_and_is_named(project):
    write_jsonl(project.folder / "sums.jsonl", ["fine", "refuse me"])
    with pytest.raises(DataError, match=r"^dataset sums: 1 of 2 rows"):
        build_drafter(project.recipe())
    assert project.stages().validate("stories").cached
    assert not (project.store / "train").exists()


@pytest.mark.parametrize(("fault", "attempts"), [(ConnectionResetError, 2), (DataError, 1)])
def test_only_a_transient_fault_is_retried(project, monkeypatch, fault, attempts):
    real, calls = TransformersEngine.generate, []

    def fail_once(*arguments):
        calls.append(1)
        if len(calls) == 1:
            raise fault("injected")
        return real(*arguments)

    monkeypatch.setattr(TransformersEngine, "generate", fail_once)
    recipe = project.recipe(f"datasets=[{{name: sums, source: {project.folder / 'sums.jsonl'}}}]")
    state = build_drafter(recipe, "generate", return_state=True)
    assert (len(calls), state.is_completed()) == (attempts, attempts == 2)


def test_when_two_datasets_fail_both_reasons_are_given(project):
    write_jsonl(project.folder / "sums.jsonl", ["fine", "refuse me"])
    write_jsonl(project.folder / "stories.jsonl", ["fine", "good", "refuse me"])
    with pytest.raises(DataError) as raised:
        build_drafter(project.recipe(), "tokenize")
    assert all(f"1 of {rows} rows can't be used" in str(raised.value) for rows in (2, 3))


def test_a_one_pass_run_that_stops_before_extraction_says_that_it_captures_nothing(project, caplog):
    build_drafter(project.recipe("extraction.mode=one_pass"), "generate")
    assert "captures no states" in caplog.text
    assert not list(project.store.rglob("*.pt"))
