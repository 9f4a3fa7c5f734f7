"""Listing, comparing, pinning, evaluating and publishing the drafters of a store."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import ArtifactSort

from draftmill import api
from draftmill.drafters.warm_start import warm_start
from draftmill.errors import DataError
from draftmill.flows import deployed
from draftmill.flows.build import build_drafter
from draftmill.history.standing import promote
from draftmill.samples.lineage import seen_by
from draftmill.store import Store
from tests.support.models import target_of
from tests.support.project import Project, write_jsonl

pytestmark = pytest.mark.usefixtures("prefect_url")

WEAK = "training.epochs=1", "training.learning_rate=1e-6", "training.initialisation=random"


@pytest.fixture(scope="module")
def two_runs(prebuilt, tmp_path_factory, prefect_url):
    project = prebuilt.finished(tmp_path_factory.mktemp("two-runs"))
    weak = build_drafter(project.recipe(*WEAK))
    promote(
        project.recipe(), next(stage.path for stage in weak.stages if stage.stage == "train").removeprefix("train/")
    )
    return project


@pytest.fixture
def project(two_runs, tmp_path, tiny_model):
    """Its first drafter is good, and its latest has learnt nothing."""
    shutil.copytree(two_runs.store, tmp_path / "store")
    return Project(tmp_path, tiny_model)


@pytest.fixture
def ask(command, project):
    def ask(name, *arguments):
        code, output, errors = command(name, project.recipe_file, *arguments, "--json")
        assert code == 0, errors
        return json.loads(output)

    return ask


def ids(ask):
    weak, good = (row["id"] for row in ask("runs"))
    return good, weak


def test_runs_lists_each_drafter_with_what_sets_it_apart(ask, command, project, two_runs):
    weak, good = ask("runs")
    assert (good["drafter"], good["tau"]) == ("eagle3", two_runs.result.acceptance["eagle3"])
    assert good["tau_interval"][0] < good["tau"] < good["tau_interval"][1]
    assert (good["latest"], weak["latest"], good["pinned"]) == (False, True, False)
    assert (good["settings"]["training.epochs"], weak["settings"]["training.learning_rate"]) == (2, 1e-6)
    assert "training.seed" not in good["settings"]
    assert Path(good["uri"], "model.safetensors").is_file()
    table = command("runs", project.recipe_file)[1]
    assert (f"{good['id'][:8]}  eagle3" in table, max(map(len, table.splitlines())) <= 120) == (True, True)


def test_runs_lists_the_ngram_drafter_by_an_id_that_other_commands_know(ask, command, project, two_runs):
    *trained, ngram = api.runs(project.recipe(), ngram=True)
    assert json.loads(json.dumps(trained)) == ask("runs")
    assert (ngram["drafter"], ngram["tau"], ngram["latest"]) == ("ngram", two_runs.result.acceptance["ngram"], True)
    short = ngram["id"][:8]
    assert f"{short}  ngram" in command("runs", project.recipe_file)[1]
    assert ask("pin", short)["id"] == ngram["id"]
    assert api.runs(project.recipe(), ngram=True)[-1]["pinned"]
    assert "this command takes a trained drafter" in command("compare", project.recipe_file, "latest", short)[2]


def test_compare_tells_a_real_difference_also_for_an_evaluation_without_counts(ask, command, project, monkeypatch):
    good, weak = ids(ask)
    result = ask("compare", "latest", good[:6])
    first, second = result["drafters"]
    assert (first["id"], second["difference"]["verdict"]) == (weak, "better")
    assert second["difference"]["tau"] == pytest.approx(second["tau"] - first["tau"])
    assert f"{weak[:8]} against {good[:8]}: tau -" in command("compare", project.recipe_file, good, weak)[1]

    monkeypatch.setattr("draftmill.history.stored_runs.StoredRun.stored_counts", lambda run: None)
    assert ask("compare", weak, good) == result


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("compare", "latest", "latest"), "two or more different drafters"),
        (("pin", "nope\x1b"), "no drafter has this id"),
        (("pin", ""), "no drafter has this id"),
        (("pin", "latest:dspark"), "has finished no such drafter"),
        (("publish", "s3://bucket/x"), "is not a folder or hf://OWNER/NAME"),
        (("evaluate", "--prompts", "missing.jsonl"), "prompts: .*missing.jsonl"),
        (("scaling", "--shares", "2"), "shares between 0 and 1"),
    ],
)
def test_a_mistake_gets_one_line(command, project, arguments, cause):
    code, _, errors = command(arguments[0], project.recipe_file, *arguments[1:])
    assert code == 2
    assert re.search(cause, errors.splitlines()[-1])
    assert "\x1b" not in errors.splitlines()[-1]


def test_evaluate_says_what_it_took_and_leaves_latest_alone(ask, project, caplog):
    (good, weak), before = ids(ask), ask("runs")
    pointer = (project.store / "latest" / "recipe.json").read_bytes()
    with caplog.at_level(logging.INFO, "draftmill"):
        by_settings = deployed.evaluate(str(project.recipe_file))
    assert f"Took drafter {good[:8]}" in caplog.text
    assert f"The store has a newer drafter, {weak[:8]}" in caplog.text

    # Neither the settings of its training nor those of its data need be given.
    other = ["generation.max_new_tokens=5", "training.held_out=0.5"]
    by_id, latest = (deployed.evaluate(str(project.recipe_file), id=each, overrides=other) for each in (good, "latest"))
    assert by_id.acceptance == by_settings.acceptance
    assert latest.acceptance["eagle3"] == before[0]["tau"]
    assert (
        ask("evaluate", "--id", good, "--set", "evaluation.draft_length=1")["acceptance"]["eagle3"] < before[1]["tau"]
    )
    assert (ask("runs"), (project.store / "latest" / "recipe.json").read_bytes()) == (before, pointer)


def test_train_takes_the_latest_data_or_a_drafters_and_warns_of_newer(ask, project, caplog):
    good, _ = ids(ask)
    recipe = str(project.recipe_file)
    shorter = deployed.build_data(recipe, max_new_tokens=6)

    def data_of(result):
        return [stage.path for stage in result.stages if stage.stage == "validate"]

    assert data_of(deployed.train(recipe, epochs=1, id="latest")) == data_of(shorter)
    assert "validated later" not in caplog.text
    again = deployed.train(recipe, id=good, overrides=["generation.max_new_tokens=5"])
    assert [stage.path for stage in again.stages if stage.stage == "train"] == [f"train/{good}"]
    assert "samples that were validated later" in caplog.text

    shutil.rmtree(project.store / "extract")
    with pytest.raises(DataError, match="no longer has all the states"):
        deployed.train(recipe, id=good)


def test_an_id_outlives_a_renamed_dataset_and_a_second_validation(ask, project):
    good, _ = ids(ask)
    project.recipe_file.write_text(project.recipe_file.read_text().replace("name: sums", "name: maths"))
    again = "--set", "validation.positions=8"
    tau = ask("run", *again)["acceptance"]["eagle3"]
    ask("gc", "--delete", *again)
    assert ask("evaluate", "--id", good, "--set", "drafters=ngram")["acceptance"]["eagle3"] == tau


def test_a_benchmark_is_scored_row_by_row_and_by_category(ask, command, project, caplog):
    rows = [
        {"question_id": i, "category": ("math", "[b]writing")[i % 2], "turns": [f"Tell me about {i}", "Go on"]}
        for i in range(9)
    ]
    file, good = write_jsonl(project.folder / "bench.jsonl", [*rows, {"turns": ["refuse me"]}]), ids(ask)[0]
    (scores,) = ask("evaluate", "--id", good, "--prompts", file)["benchmarks"]
    own = scores["drafters"]["eagle3"]
    assert (scores["rows"], len(scores["set_aside"]), list(own["by_category"])) == (9, 1, ["[b]writing", "math"])
    assert own["steps"] == sum(each["steps"] for each in own["by_category"].values()) > 0
    assert (
        own["tau"] > ask("evaluate", "--id", "latest", "--prompts", file)["benchmarks"][0]["drafters"]["eagle3"]["tau"]
    )
    assert f"math {own['by_category']['math']['tau']:.2f}" in caplog.text  # The flow's log, for the UI.
    assert "[b]writing" in command("evaluate", project.recipe_file, "--prompts", file)[1]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_published_folder_loads_and_names_nothing_of_this_machine(ask, command, project, tiny_model, engine):
    ask("run", "--set", "export.engine=vllm")
    result = ask("run", "--set", f"export.engine={engine}")  # The pointer decides, and not the newest export.
    folder = Path(ask("publish", project.folder / "out", "--base-model", "someone/tiny")["uri"])
    assert sorted(file.name for file in folder.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    card = ModelCard.load(folder / "README.md")
    assert card.data.base_model == "someone/tiny"
    assert all(
        text in card.text for text in (f"is {result['acceptance']['eagle3']:.2f} (95%", "| sums | Not public | 24 |")
    )
    assert ("vllm serve someone/tiny" if engine == "vllm" else "--model-path someone/tiny") in card.text
    for name in ("README.md", "config.json"):
        assert all(str(path) not in (folder / name).read_text() for path in (tiny_model.parent, project.folder))
    assert warm_start(str(folder), target := target_of(tiny_model)).load(target)
    assert "is not empty" in command("publish", project.recipe_file, folder)[2]


def test_a_card_names_the_sources_of_the_training_and_not_those_of_todays_recipe(ask, project):
    folder = Path(ask("publish", project.folder / "out", "--set", "datasets.sums.source=hf://someone/other")["uri"])
    assert "| sums | Not public |" in (folder / "README.md").read_text()


def test_an_upload_is_private_and_can_be_started_from(ask, command, project, hub, tiny_model):
    assert ask("publish", "hf://someone/drafter")["uri"] == f"{hub.url}/someone/drafter"
    assert hub.private == {"someone/drafter": True}
    assert "--speculative-draft-model-path someone/drafter" in hub.files("someone/drafter")["README.md"].read_text()
    assert warm_start(str(hub.folder / "someone/drafter"), target := target_of(tiny_model)).load(target)

    hub.failure = 403, "Forbidden"
    code, _, errors = command("publish", project.recipe_file, "hf://someone/drafter")
    assert (code, "can't upload to someone/drafter" in errors) == (1, True)


def test_a_drafter_follows_its_traffic_and_is_promoted_only_if_better(ask, project):
    def latest():
        return next(row["id"] for row in ask("runs") if row["latest"])

    def trained(result):
        return [stage["path"].removeprefix("train/") for stage in result["stages"] if stage["stage"] == "train"]

    _, weak = ids(ask)
    seen = set()

    def new_card():
        with get_client(sync_client=True) as client:
            keyed = ArtifactFilter(key={"any_": ["draftmill-result-recipe"]})
            cards = client.read_artifacts(artifact_filter=keyed, sort=ArtifactSort.CREATED_DESC)
        new = [card for card in cards if card.id not in seen]
        is_first_look = not seen
        seen.update(card.id for card in cards)
        assert is_first_look or len(new) == 1
        return new[0].data

    unchanged = ask("follow")
    assert trained(unchanged) == []
    assert unchanged["acceptance"] == {"eagle3": next(row["tau"] for row in ask("runs") if row["latest"])}
    assert f"No new drafter was taken: the latest has seen all of this data. {weak[:8]} stands" in new_card()

    project.write_prompts("sums", 40)
    rejected = ask("follow", "--only-if-better", "--set", "training.learning_rate=1e-9")
    assert (latest(), rejected["no_better"], rejected["recommendation"]) == (weak, ["eagle3"], None)
    assert rejected["advice"] in Path(rejected["report"]).read_text()
    card = new_card()
    assert re.search(rf"No new drafter was taken: against the latest, its τ is .* {weak[:8]} stands", card)
    assert "generate sums: 16 new, 24 reused" in card
    result = ask("follow", "--only-if-better", "--set", "training.epochs=6")
    assert re.search(rf"The new drafter was taken: against the latest, its τ is .* {latest()[:8]} stands", new_card())
    assert trained(result) == [latest()]
    assert result["evaluation"]["eagle3"]["initial"]["tau"] < result["acceptance"]["eagle3"]


def test_scaling_trains_on_nested_shares_and_leaves_latest_alone(ask, project):
    good, weak = ids(ask)
    result = ask("scaling", "--shares", "0.25")["eagle3"]
    quarter, whole = result["shares"]
    assert (whole["id"], quarter["samples"]) == (good, -(-whole["samples"] // 4))
    assert result["advice"].startswith(f"From {quarter['samples']} to {whole['samples']} samples, τ changes by")
    page = Path(ask("evaluate")["report"]).read_text()
    assert result["advice"] in page.partition("τ against the data")[2]
    assert [row["id"] for row in ask("runs") if row["latest"]] == [weak]


def test_a_day_of_follow_trains_on_what_is_new_and_a_bounded_number_of_old_samples(ask, project, monkeypatch):
    monkeypatch.setattr("draftmill.history.following.FEWEST_OLD", 4)
    monkeypatch.setattr("draftmill.stages.train.FEWEST_REPLAYED", 4)
    monkeypatch.setattr("draftmill.stages.train._FEWEST_OF_A_DATASET", 1)
    store = Store(str(project.store))

    def trained_with(prompts):
        project.write_prompts("sums", prompts)
        result = ask("follow", "--set", "training.epochs=1")
        made = store.open(next(stage["path"] for stage in result["stages"] if stage["stage"] == "train"))
        ask("promote", made.manifest.spec.fingerprint)
        return made.manifest.rows, set(seen_by(made)["sample_id"]), result["evaluation"]["eagle3"]

    _, before, _ = trained_with(90)
    rows, after, measured = trained_with(98)
    everything, held_out = project.stages().sample_set().split(0.2)
    assert measured["samples"] == measured["initial"]["samples"] == rows < len(held_out)
    assert before < after <= {sample.sample_id for sample in everything}
    assert 8 <= rows == 2 * len(after - before) < len(before) / 2
