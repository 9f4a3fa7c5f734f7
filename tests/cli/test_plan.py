import json

import pytest

from draftmill.errors import StoreError
from draftmill.flows.build import build_drafter
from tests.support.project import write_times
from tests.support.training import trained

pytestmark = pytest.mark.slow


@pytest.fixture
def plan(project, command):
    def plan(*overrides):
        code, out, err = command("plan", project.recipe_file, "--json", *(f"--set={each}" for each in overrides))
        planned = json.loads(out)
        assert code == bool(planned["shortage"]), err
        return planned | {f"{s['stage']} {s['dataset'] or ''}".strip(): s for s in planned["stages"]}

    return plan


def test_with_no_store_it_labels_its_assumptions_and_neither_loads_nor_writes(project, plan, command, monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    monkeypatch.setattr("draftmill.target.weights._read", lambda *_: pytest.fail("read weights"))
    planned = plan()
    assert len(planned["stages"]) == 12
    assert all(stage["assumptions"] and stage["hours"] and not stage["cached"] for stage in planned["stages"])
    assert (planned["generate sums"]["samples"], planned["generate sums"]["tokens"]) == (24, 24 * 16)
    assert plan("datasets.sums.weight=3")["train"]["tokens"] > 2 * planned["train"]["tokens"]
    assert plan("training.held_out=0.5")["evaluate"]["hours"] > planned["evaluate"]["hours"]
    assert plan("extraction.mode=online")["extract sums"]["bytes"] == 0
    assert plan("extraction.mode=one_pass")["extract sums"]["hours"] == 0
    assert [stage["stage"] for stage in plan("drafters=ngram")["stages"]] == ["tokenize", "generate"] * 2 + ["ngram"]

    _, text, _ = command("plan", project.recipe_file, "--set=extraction.budget_gb=0.0001")
    assert "Assumed: answers average 16 tokens" in text
    assert "would stop before extraction" in text
    assert not project.store.exists()


@pytest.mark.parametrize("codec", ["bf16", "int8"])
def test_once_the_generations_exist_it_knows_the_states_bytes(project, plan, codec):
    stages = project.stages(key := f"extraction.codec={codec}")
    stages.generate()
    planned = plan(key)
    assert planned["generate sums"]["cached"]
    assert not any("Assumed" in note and "generate" in note for note in planned["generate stories"]["assumptions"])
    assert "like other datasets'" in " ".join(planned["generate stories"]["assumptions"])
    actual = sum(shard.size for shard in stages.extract().shards())
    assert planned["extract sums"]["bytes"] == pytest.approx(actual, rel=0.03)


def test_added_rows_cost_only_themselves(project, plan):
    stages = project.stages()
    stages.extract(), stages.extract("stories")
    project.write_prompts("sums", 26)
    for make in (lambda: None, project.stages().tokenize, project.stages().generate):
        make()
        planned = plan()
        reused = sum(stage["bytes"] for stage in planned["stages"] if not stage["cached"]) - planned["new_bytes"]
        assert 0.85 < reused / planned["extract sums"]["bytes"] < 1


@pytest.mark.usefixtures("prefect_url")
def test_after_a_run_all_is_cached_and_a_change_is_costed_by_measured_rates(project, plan):
    build_drafter(project.recipe())
    files, done = write_times(project.store), plan()
    assert (done["hours"], done["new_bytes"], {stage["cached"] for stage in done["stages"]}) == (0, 0, {True})

    changed = plan("extraction.layers=[1, 3, 6]")
    for name in ("extract sums", "validate sums", "train"):
        assert not changed[name]["cached"]
        assert [note for note in changed[name]["assumptions"] if not note.startswith("At most")] == []
        assert changed[name]["hours"] > 0
    assert changed["bytes"] == pytest.approx(done["bytes"], rel=0.05)
    assert "differs in optimizer" in " ".join(plan("training.optimizer=adamw")["train"]["assumptions"])
    assert write_times(project.store) == files


def test_a_stored_training_is_shown_with_what_it_took(project, plan):
    stats = trained(project.stages(key := "training.validation=0.25")).manifest.stats
    planned = plan(key)["train"]
    assert (planned["samples"], planned["tokens"]) == (stats["training_samples"], stats["timing"]["tokens"])


@pytest.mark.usefixtures("prefect_url")
def test_checkpoints_need_room_too(project, plan, monkeypatch):
    planned = plan()
    free = planned["extract sums"]["bytes"] + planned["extract stories"]["bytes"] + planned["train"]["bytes"]
    monkeypatch.setattr("draftmill.store.files.Files.free_bytes", lambda _: free)
    assert "for training's checkpoints" in plan()["shortage"]
    with pytest.raises(StoreError, match="for training's checkpoints"):
        build_drafter(project.recipe("drafters=eagle3"))
    assert build_drafter(project.recipe("drafters=eagle3"), "extract").stages[-1].stage == "extract"
