"""A family that is defined wholly in the tests, beside EAGLE-3 in one recipe, through the Python API."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import draftmill
from draftmill.errors import RecipeError, TrainingError
from draftmill.evaluation.recommendation import Advisor
from draftmill.flows.build import build_drafter
from draftmill.recipe import parse_recipe
from draftmill.registry import DRAFTER_FAMILIES, register_family
from draftmill.store.pointers import read_latest
from draftmill.store.states import read_states
from tests.families.toy import LAYERS, ToyFamily
from tests.support.project import with_fault
from tests.support.training import STEADY, assert_same_training, contents

pytestmark = pytest.mark.usefixtures("prefect_url")

TOY = "{name: toy, training: {epochs: 12, learning_rate: 0.01}}"
BOTH = f"drafters=[eagle3, {TOY}, ngram]"
ALL_LAYERS = [1, 2, 3, 4, 5, 6]


@pytest.fixture(scope="module", autouse=True)
def registered():
    register_family("toy", "tests.families.toy:ToyFamily")
    yield
    del DRAFTER_FAMILIES["toy"]


@pytest.fixture(scope="module")
def both(registered, prebuilt, tmp_path_factory):
    """The toy joins a recipe whose EAGLE-3 drafter is finished."""
    project = prebuilt.finished(tmp_path_factory.mktemp("both"))
    project.planned = draftmill.plan(project.recipe(BOTH))
    project.result = draftmill.run(project.recipe(BOTH))
    return project


def built(result):
    return [(stage.stage, stage.dataset or stage.drafter) for stage in result.stages if not stage.cached]


def test_it_is_trained_exported_and_evaluated(both):
    assert list(both.result.acceptance) == list(both.result.drafters) == ["eagle3", "toy", "ngram"]
    toy = both.result.evaluation["toy"]
    assert toy["tau"] > 1.2
    assert toy["samples"] == both.result.evaluation["eagle3"]["samples"]
    assert toy["live"]["identical_outputs"] >= (1 if torch.cuda.is_available() else 3)
    assert toy["live"]["tau"] == pytest.approx(toy["live"]["replay_tau"], rel=0.1)

    folder = Path(both.result.drafters["toy"])
    assert json.loads((folder / "config.json").read_text())["layer_ids"] == [layer - 1 for layer in LAYERS]
    assert all(text in (folder / "README.md").read_text() for text in ("# Toy drafter", "| Epochs | 12 |"))
    assert f"--speculative-algorithm TOY --speculative-draft-model-path {folder}" in both.result.serve_commands["toy"]
    assert both.result.drafter == both.result.drafters["eagle3"]


def test_one_extraction_serves_both_and_eagle3_is_not_trained_again(both):
    states = [(stage, name) for name in ("sums", "stories") for stage in ("extract", "validate")]
    assert built(both.result) == [*states, ("train", "toy"), ("export", "toy"), ("evaluate", "toy")]
    artifact = draftmill.Store(str(both.store)).open(both.result.stages[2].path)
    header, samples = read_states(artifact, artifact.shards()[0])
    assert (header.layers, samples[0].aux.shape[1]) == (ALL_LAYERS, 6 * 64)


def test_plan_had_said_so_and_counted_all_layers(both):
    # That EAGLE-3 is cached shows only once the same samples have passed validation.
    assert [node for node in built(both.planned) if node[1] != "eagle3"] == built(both.result)
    stored = sum(file.stat().st_size for file in Path(both.result.stages[2].uri).glob("*.pt"))
    assert both.planned.stages[2].bytes == pytest.approx(stored, rel=0.02)
    assert built(draftmill.plan(both.recipe(BOTH))) == []


def test_the_report_and_the_summary_show_both_and_charge_each_its_own_passes(both, command):
    page = Path(both.result.report).read_text()
    for title in ("EAGLE-3", "Toy"):
        assert all(text in page for text in (f"τ, {title}", f"Training curves: {title}", f"Serve the {title} drafter"))
    advisor = Advisor(
        both.result.evaluation, both.recipe("evaluation={draft_cost: 0.03, verify_cost: 0.01}").evaluation
    )
    for name, passes in (("eagle3", lambda steps: steps), ("toy", lambda steps: 1)):
        best = advisor.best_option(name)
        assert best.speed_up == pytest.approx(
            best.tau / (1 + 0.03 * passes(best.steps) + 0.01 * (best.draft_tokens - 1))
        )
    assert both.result.recommendation.drafter == next(iter(both.result.recommendation.commands))

    summary = command("run", both.recipe_file, "--set", BOTH)[1]
    assert all(text in summary for text in ("Toy: tau", "Toy: With the drafter", both.result.recommended_folder))


def test_validate_and_gc_reach_both_and_each_has_a_latest(both, command, tmp_path):
    store = shutil.copytree(both.store, tmp_path / "store")
    flags = "--set", f"store={store}", "--json"

    def garbage(*more):
        code, output, errors = command("gc", both.recipe_file, *flags, *more)
        return (
            {each["uri"].removeprefix(f"{store}/") for each in json.loads(output)["artifacts"]} if not code else errors
        )

    toys = {stage.stage: stage.path for stage in both.result.stages if stage.drafter == "toy"}
    pointer = read_latest(draftmill.Store(str(store)).files, "recipe")
    assert (pointer["drafter:toy"].stages, pointer["drafter"].stages["export"]) == (
        toys,
        both.result.stages[10].path,
    )
    for records in ("latest", "recipes"):
        shutil.rmtree(store / records)
    assert set(toys.values()) <= garbage()
    assert {path.split("/")[0] for path in garbage("--set", BOTH, "--delete")} == {"extract", "validate", "report"}
    assert built(draftmill.run(both.recipe(BOTH, f"store={store}"))) == []

    (store / toys["export"] / "model.safetensors").write_bytes(b"damaged")
    code, output, _ = command("validate", both.recipe_file, *flags, "--set", BOTH)
    assert (code, [fault["code"] for fault in json.loads(output)["faults"]]) == (1, ["wrong_size"])
    next((store / both.result.stages[3].path).glob("verdicts-*")).write_bytes(b"damaged")
    assert "gc can't tell which drafters" in garbage("--set", BOTH, "--delete")


def test_its_export_is_recognised_as_a_saved_drafter(both):
    result = draftmill.evaluate(both.recipe("drafters=eagle3"), Path(both.result.drafters["toy"]))
    assert result.acceptance == {"toy": pytest.approx(both.result.acceptance["toy"], rel=0.02)}


@pytest.mark.skipif(torch.cuda.is_available(), reason="FlashAttention's backward pass is not repeatable to the bit")
@pytest.mark.parametrize("keys", [["extraction.codec=int8"], ["extraction.mode=online"]], ids=lambda keys: keys[0])
def test_eagle3_learns_from_shared_states_what_it_learns_from_its_own(generated, keys):
    keys = [
        *keys,
        "extraction.shard_mb=10",
        "training.epochs=1",
        f"datasets=[{{name: sums, source: {generated.folder}/sums.jsonl}}]",
    ]
    shared = generated.stages(BOTH, *keys).train()
    weights = contents(shared)["model"]
    shutil.rmtree(shared.uri)
    alone = generated.stages(*keys).train()
    assert (alone.path, alone.cached) == (shared.path, False)
    torch.testing.assert_close(weights, contents(alone)["model"], atol=0, rtol=0)


def test_the_last_of_five_layers_is_checked_too(generated):
    def repeat_the_fourth(results):
        for states in results:
            states.aux[:, 4 * 64 :] = states.aux[:, 3 * 64 : 4 * 64]
            yield states

    stages = with_fault(generated.stages("drafters=toy", "validation.max_quarantined=1"), "extract", repeat_the_fourth)
    assert stages.validate().manifest.stats["findings"] == {"repeated_layer": 24}


@pytest.mark.operations
def test_ranks_find_the_family_and_its_layers(generated, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    keys = "drafters=[toy, eagle3]", STEADY, "training.accumulation=2"
    alone = generated.stages(*keys).train()
    expected = contents(alone)
    shutil.rmtree(alone.uri)
    assert_same_training(contents(generated.stages(*keys, "training.processes=2").train()), expected)


def test_a_drafter_that_fails_lets_the_others_finish(both, tmp_path, monkeypatch):
    def fail(*_):
        raise TrainingError("injected")

    monkeypatch.setattr(ToyFamily, "trainable", fail)
    store = shutil.copytree(both.store, tmp_path / "store")
    drafters = "drafters=[{name: bad, family: toy}, {name: short, family: eagle3, training: {epochs: 1}}]"
    with pytest.raises(TrainingError, match=r"^drafter bad: injected"):
        build_drafter(both.recipe(drafters, f"store={store}"), "export")
    planned = draftmill.plan(both.recipe(drafters, f"store={store}"))
    assert built(planned) == [("train", "bad"), ("export", "bad"), ("evaluate", "bad"), ("evaluate", "short")]


def test_overrides_reach_one_drafter_and_survive_the_way_to_a_worker(project):
    recipe = project.recipe("drafters=[eagle3, toy]", "drafters.toy.training.epochs=7", "drafters.toy.layers=[2, 3]")
    eagle3, toy = recipe.trained_drafters
    assert (eagle3.training.epochs, toy.training.epochs, toy.training.batch_tokens, toy.layers) == (2, 7, 200, (2, 3))
    assert parse_recipe(recipe.model_dump(mode="json", exclude_unset=True)) == recipe
    assert project.recipe("drafters.eagle3.training.seed=3").drafters[1] == "ngram"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "drafters=[medusa]",
            "drafters: medusa is no drafter family; those known are eagle3, dspark, dflash, dflash2, toy",
        ),
        ("drafters=[]", "drafters: list at least one"),
        ("drafters=[toy, {name: toy, layers: [1]}]", "drafters: two drafters are named toy"),
        ("drafters=[{name: ngram, layers: [1]}]", "drafters: ngram is not trained"),
        ("drafters=[{name: toy, layer: [1]}]", "drafters.toy.layer: unknown key; did you mean layers?"),
        ("drafters=[{family: toy}]", "drafters.0.name: this key is required"),
        ("drafters=[3]", "drafters.0: expected a mapping"),
        ("drafters.eagle3.training.epoch=3", "drafters.eagle3.training.epoch: unknown key; did you mean epochs?"),
        ("drafters.eagle3.training.epochs=0", "drafters.eagle3.training.epochs: without training.init"),
        ("drafters.eagle3.training.held_out=0.5", "drafters.eagle3.training: set held_out under the recipe's own"),
        ("drafters.eagle3.layers=[1, 2, 4, 5]", "drafters.eagle3.layers: EAGLE-3 reads 3 layers, not 4"),
        ("drafters.eagle3.layers=[1, 2, 8]", "drafters.eagle3.layers: 8 is out of range"),
        ("extraction.layers=[1, 2]", "extraction.layers: EAGLE-3 reads 3 layers, by default [2, 4, 5]"),
    ],
)
def test_a_mistake_names_its_key(project, override, message):
    with pytest.raises(RecipeError) as caught:
        draftmill.run(project.recipe(override))
    assert str(caught.value).startswith(message)


def test_more_layers_can_be_captured_than_any_drafter_reads(project):
    stages = project.stages("extraction.layers=[1, 2, 4, 5, 7]")
    assert (stages.extraction.layers, stages.drafter.layers) == ((1, 2, 4, 5, 7), (2, 4, 5))


def test_its_own_keys_reach_it_and_its_fingerprint(validated):
    def trained(options):
        return validated.stages(f"drafters=[{{name: toy, options: {options}}}]").train().manifest.spec

    usual, narrow = trained({}), trained({"width": 16})
    assert (usual.settings["drafter"]["width"], narrow.settings["drafter"]["width"]) == (64, 16)
    assert usual.fingerprint != narrow.fingerprint


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{name: toy, options: {wide: 3}}", "drafters.toy.options: Toy has no option wide; it has width"),
        ("{name: toy, options: {width: 0}}", "drafters.toy.options.width: .* greater than 0"),
        ("{name: eagle3, options: {width: 8}}", "has no option width; it has none"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(project, entry, message):
    with pytest.raises(RecipeError, match=message):
        draftmill.plan(project.recipe(f"drafters=[{entry}]"))


def test_the_command_line_finds_an_installed_family_by_its_entry_point(project, tmp_path):
    metadata = tmp_path / "site" / "toy-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[draftmill.families]\ninstalled = tests.families.toy:ToyFamily\n")
    path = os.pathsep.join([str(metadata.parent), *sys.path])
    command = [sys.executable, "-m", "draftmill", "plan", project.recipe_file, "--set", "drafters=installed", "--json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["stages"][-1]["drafter"] == "installed"
