"""`draftmill evaluate`, and what a run says of a warm start and of the shape to serve."""

import json
from pathlib import Path

import pytest

from draftmill.flows.build import build_drafter
from draftmill.planning.saved_drafter import recipe_for_saved_drafter
from tests.support.eagle3 import AS_SPECULATORS
from tests.support.models import target_of
from tests.support.project import Project, write_times
from tests.support.saved import drafter_of, save_drafter

pytestmark = pytest.mark.usefixtures("prefect_url")

KEYS = ("drafters=eagle3", "training.epochs=4")
FLAGS = [word for key in KEYS for word in ("--set", key)]


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_model, prefect_url):
    project = Project(tmp_path_factory.mktemp("built"), tiny_model)
    project.write_prompts("sums", 60)
    project.result = build_drafter(project.recipe(*KEYS))
    return project


@pytest.fixture
def evaluate(built, command):
    def evaluate(*arguments):
        code, output, errors = command("evaluate", built.recipe_file, *FLAGS, *arguments, "--json")
        assert code == 0, errors
        return json.loads(output)

    return evaluate


def test_the_shape_to_serve_follows_the_stated_costs_and_they_measure_nothing_again(evaluate):
    def best(draft_cost, verify_cost):
        result = evaluate(
            "--set", f"evaluation.draft_cost={draft_cost}", "--set", f"evaluation.verify_cost={verify_cost}"
        )
        assert all(stage["cached"] for stage in result["stages"])
        shape = result["shapes"][0]
        time = 1 + draft_cost * shape["steps"] + verify_cost * (shape["draft_tokens"] - 1)
        assert shape["speed_up"] == pytest.approx(shape["tau"] / time)
        assert f"--speculative-eagle-topk {shape['topk']} " in result["shape_advice"]
        assert "Estimated speed-up" in Path(result["report"]).read_text()
        return shape["steps"], shape["topk"], shape["draft_tokens"]

    assert best(1, 1) == (1, 1, 2)
    assert best(0, 0)[1] == 4


def test_at_a_temperature_sampled_drafts_are_measured_too(built, evaluate):
    results = evaluate("--set", "evaluation.temperature=0.3")["evaluation"]["eagle3"]
    assert results["tau"] == built.result.acceptance["eagle3"]
    assert results["sweep"]["temperature"] == results["live"]["sampled"]["temperature"] == 0.3
    assert [shape["steps"] for shape in results["sweep"]["shapes"] if shape["sampled"]] == [1, 2, 3, 4, 5, 6]
    assert results["sweep"]["shapes"][2]["tau"] != built.result.evaluation["eagle3"]["sweep"]["shapes"][2]["tau"]


def test_a_saved_drafter_gets_its_tau_and_leaves_the_pointer_alone(built, evaluate):
    before = write_times(built.store / "latest")
    assert evaluate("--drafter", built.result.drafter)["acceptance"] == built.result.acceptance
    assert before == write_times(built.store / "latest") != {}


def test_one_with_other_layers_stores_no_states_and_one_for_vllm_is_exported_for_it(built, evaluate, tiny_model):
    folder = save_drafter(built.folder / "theirs", drafter_of(**AS_SPECULATORS), target_of(tiny_model), "vllm")
    before = write_times(built.store / "extract", "*.pt")
    result = evaluate("--drafter", folder, "--set", "evaluation.draft_cost=0.03")
    assert write_times(built.store / "extract", "*.pt") == before
    assert result["evaluation"]["eagle3"]["samples"] == built.result.evaluation["eagle3"]["samples"]
    assert result["serve_command"].startswith("vllm serve")
    assert "num_speculative_tokens" in result["shape_advice"]


def test_one_that_reads_a_layer_which_sglang_cannot_give_is_for_vllm_too(built, tiny_model):
    folder = save_drafter(built.folder / "low", drafter_of(layers=[0, 2, 4]), target_of(tiny_model), "vllm")
    assert recipe_for_saved_drafter(built.recipe(), str(folder)).export.engine == "vllm"


def test_a_warm_start_is_reported_beside_the_drafter_that_it_started_from(built, command):
    keys = "--set", f"training.init={built.result.drafter}", "--set", "training.validation=0.1"
    code, output, errors = command("run", built.recipe_file, *FLAGS, *keys)
    assert code == 0, errors
    assert f"It started from a drafter with tau {built.result.acceptance['eagle3']:.2f}." in output
    page = Path(output.split("Report:")[1].split()[0]).read_text()
    assert "beside the drafter it started from" in page
    assert "after each epoch" in page


def test_mistakes_name_their_cause(built, command):
    code, _, errors = command("evaluate", built.recipe_file, "--drafter", "./nowhere")
    assert (code, errors.splitlines()[-1]) == (2, "draftmill: --drafter: ./nowhere: it is no folder with a config.json")
    code, _, errors = command("evaluate", built.recipe_file, *FLAGS, "--set", "training.seed=9")
    assert (code, "the store has no drafter for these settings" in errors) == (1, True)
