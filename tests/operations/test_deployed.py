"""The deployed flows, called directly."""

import json

import pytest
import torch

from draftmill.engines.embedded import TransformersEngine
from draftmill.errors import DataError, IntegrityError, RecipeError, TrainingError
from draftmill.flows import deployed
from draftmill.store.files import Files
from tests.support.models import save_tiny_model

pytestmark = [pytest.mark.operations, pytest.mark.usefixtures("prefect_url")]


def built(result):
    return sorted({stage.stage for stage in result.stages if not stage.cached})


def test_each_flow_does_its_own_part_and_no_more(project):
    recipe = str(project.recipe_file)
    with pytest.raises(DataError, match="run build-data first"):
        deployed.train(recipe)
    assert built(deployed.build_data(recipe)) == ["extract", "generate", "tokenize", "validate"]
    with pytest.raises(TrainingError, match="no drafter for these settings"):
        deployed.evaluate(recipe)
    assert built(deployed.train(recipe, epochs=1)) == ["evaluate", "export", "train"]
    evaluated = deployed.evaluate(recipe, draft_length=2, overrides=["training.epochs=1"])
    assert (built(evaluated), evaluated.evaluation["eagle3"]["draft_length"]) == (["evaluate", "ngram"], 2)


def test_re_extraction_follows_the_weights_and_moves_latest_only_after_validation(project, monkeypatch):
    def latest():
        return json.loads((project.store / "latest/recipe.json").read_text())

    model = save_tiny_model(project.folder / "model")
    run = {"recipe": str(project.recipe_file), "overrides": [f"target.model={model}"]}
    deployed.build(**run)
    first = latest()
    with monkeypatch.context() as patch:
        patch.setattr(TransformersEngine, "_load", lambda _: pytest.fail("an engine started"))
        assert (built(deployed.re_extract(**run, retrain=True)), latest()) == ([], first)

    save_tiny_model(model, seed=1)
    with monkeypatch.context() as patch:
        patch.setattr("draftmill.store.states.STORED_DTYPE", torch.float16)
        with pytest.raises(IntegrityError):
            deployed.re_extract(**run)
    assert latest() == first

    save_tiny_model(model, seed=2)
    assert built(deployed.re_extract(**run)) == ["extract", "validate"]
    assert latest()["data"]["revision"] != latest()["drafter"]["revision"] == first["data"]["revision"]
    retrained = deployed.re_extract(**run, retrain=True)
    assert (built(retrained), retrained.evaluation["eagle3"]["live"]["identical_outputs"]) == (
        ["evaluate", "export", "ngram", "train"],
        3,
    )
    assert retrained.drafter.endswith(latest()["drafter"]["stages"]["export"])


def test_a_recipe_can_be_text_or_on_s3_and_needs_a_lasting_store(project, tiny_model, bucket, monkeypatch):
    text = f"target: {{model: {tiny_model}}}\ndatasets: [{{name: a, source: {project.folder / 'sums.jsonl'}}}]"
    with pytest.raises(RecipeError, match="DRAFTMILL_STORE"):
        deployed.build_data(text)
    monkeypatch.setenv("DRAFTMILL_STORE", bucket)
    Files(bucket).write("nightly.yaml", text.encode())
    assert deployed.build_data(f"{bucket}/nightly.yaml", max_new_tokens=4).report.startswith(bucket)
    assert Files(bucket).read("latest/nightly.json")
    assert built(deployed.build_data(text, max_new_tokens=4)) == []


def test_the_form_has_descriptions_defaults_and_bounds():
    for flow in (
        deployed.build,
        deployed.build_data,
        deployed.re_extract,
        deployed.train,
        deployed.evaluate,
        deployed.follow,
    ):
        schema = flow.parameters.model_dump_for_openapi()
        assert schema["required"] == ["recipe"]
        assert all(field.get("description") for field in schema["properties"].values())
    assert deployed.build.parameters.properties["epochs"]["anyOf"][0]["minimum"] == 1
