import json
import shutil

import pytest
import torch

from draftmill.errors import StoreError
from draftmill.flows.build import build_drafter
from draftmill.recipe import EngineSettings
from tests.support.gpus import H200, RTX_PRO_6000, pretend_gpus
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


def test_new_rows_in_any_place_leave_the_others_reused(project, plan):
    project.stages().extract()
    rows = (project.folder / "sums.jsonl").read_text().splitlines()
    (project.folder / "sums.jsonl").write_text("\n".join(['{"prompt": "A new one 1"}', *reversed(rows)]))
    planned = plan()
    assert (planned["generate sums"]["samples"], planned["generate sums"]["reused"]) == (25, 24)
    assert 22 <= planned["extract sums"]["reused"] <= 24
    assert planned["generate stories"]["reused"] == 0


def test_a_config_alone_is_enough_to_plan_but_not_to_run(project, plan, command, tiny_model):
    (folder := project.folder / "config").mkdir()
    shutil.copy(tiny_model / "config.json", folder)
    sketch, real = plan(key := f"target.model={folder}"), plan()
    assert "no weights, which a run needs, and no tokenizer" in sketch["warnings"][0]
    assert sketch["train"]["bytes"] == real["train"]["bytes"]
    assert sketch["generate sums"]["tokens"] == real["generate sums"]["tokens"]
    assert 0.2 < sketch["extract sums"]["bytes"] / real["extract sums"]["bytes"] < 2
    code, _, error = command("run", project.recipe_file, f"--set={key}")
    assert (code, "has no .safetensors weights" in error) == (2, True)


def test_a_limit_beyond_the_source_and_a_cheaper_way_are_set_beside_the_plan(project, plan):
    def generation(totals):
        return next(each["hours"] for each in totals if each["stage"] == "generate")

    source = project.folder / "sums.jsonl"
    planned = plan(f"datasets=[{{name: B3_magicoder, source: {source}, limit: 24000, columns: {{prompt: prompt}}}}]")
    whole, cheaper = planned["what_ifs"]
    assert planned["generate B3_magicoder"]["samples"] == 24
    assert whole["condition"] == "the sources had all 24,000 prompts that their limits allow"
    assert generation(whole["totals"]) == pytest.approx(1000 * generation(planned["totals"]))
    assert generation(cheaper["totals"]) == pytest.approx(0.3 * generation(whole["totals"]))
    assert plan()["what_ifs"] == []


def test_rates_follow_the_card_and_the_number_of_gpus(project, command):
    def hours(card, tp):
        keys = f"--set=engine={{kind: sglang, launch: {{tp: {tp}}}}}", "--gpu", card, "--json"
        code, out, _ = command("plan", project.recipe_file, *keys)
        assert code == 0
        return next(each["hours"] for each in json.loads(out)["totals"] if each["stage"] == "generate")

    assert hours("h200", 1) == pytest.approx(8 * hours("NVIDIA H200", 8)) == pytest.approx(hours("rtx-pro-6000", 1) / 3)
    code, _, error = command("plan", project.recipe_file, "--gpu", "abacus")
    assert (code, "abacus is none of H200, H100" in error) == (2, True)


@pytest.mark.usefixtures("prefect_url")
def test_a_measured_rate_is_scaled_to_other_gpus_and_a_cpus_is_not_taken_for_theirs(project, plan, monkeypatch):
    def generation(card, count):
        with monkeypatch.context() as patch:
            pretend_gpus(patch, project.folder, card, count)
            patch.setattr("draftmill.planning.rates.default_device", lambda: torch.device("cuda"))
            patch.setattr(EngineSettings, "gpus", count)
            planned = plan("generation.temperature=1")["generate sums"]
        return planned["hours"], " ".join(note for note in planned["assumptions"] if "tokens/s" in note)

    build_drafter(project.recipe(), "generate")
    assert generation(H200, 1)[1].startswith("Assumed")

    with monkeypatch.context() as patch:
        pretend_gpus(patch, project.folder, H200, 1)
        build_drafter(project.recipe("generation.temperature=0.5"), "generate")
    hours, note = generation(H200, 1)
    assert note == ""
    assert generation(H200, 4)[0] == pytest.approx(hours / 4)
    slower, note = generation(RTX_PRO_6000, 1)
    assert slower == pytest.approx(3 * hours)
    assert note.endswith("on 1 x NVIDIA H200")


def test_a_trainings_rate_is_scaled_to_another_card_and_a_cpus_is_not_taken_for_a_gpus(project, plan, monkeypatch):
    def training(card):
        with monkeypatch.context() as patch:
            pretend_gpus(patch, project.folder, card, 1)
            patch.setattr("draftmill.planning.rates.default_device", lambda: torch.device("cuda"))
            planned = plan("training.seed=2")["train"]
        return planned["hours"], " ".join(note for note in planned["assumptions"] if " train " in note)

    trained(project.stages())
    assert training(H200)[1].startswith("Assumed")

    stages = project.stages("training.seed=1")  # The preflight would refuse a card that torch can't see.
    with monkeypatch.context() as patch:
        pretend_gpus(patch, project.folder, H200, 1)
        trained(stages)
    hours, note = training(H200)
    assert note == ""
    slower, note = training(RTX_PRO_6000)
    assert slower == pytest.approx(hours * 989 / 500)
    assert note.endswith("differs in card")
