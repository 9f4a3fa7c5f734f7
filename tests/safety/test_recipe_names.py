"""Which of a store's recipes a file is taken for."""

import shutil

import pytest
import yaml

from draftmill.errors import RecipeError
from draftmill.recipe import load_recipe
from draftmill.recipe.loading import recipe_from_text
from draftmill.stages.recipe_names import name_in, register
from draftmill.store import Store
from draftmill.store.pointers import Part, move_latest


def text(model="owner/model", dataset="logs", epochs=2, **more):
    datasets = [{"name": dataset, "source": f"/data/{dataset}.jsonl"}]
    return yaml.safe_dump({"target": {"model": model}, "datasets": datasets, "training": {"epochs": epochs}, **more})


@pytest.fixture
def run(tmp_path):
    """Gives the name that a run takes for a file with that text, or for pasted text."""

    def run(file, content=None, *overrides, store=tmp_path / "store"):
        if file and content:
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(content)
        recipe = load_recipe(tmp_path / file, overrides) if file else recipe_from_text(content.encode())
        name = name_in(Store(str(store)), recipe)
        register(Store(str(store)), name, recipe)
        return name

    return run


def test_two_files_of_one_name_are_two_recipes_through_their_edits(run):
    first, second = run("a/recipe.yaml", text()), run("b/recipe.yaml", text(epochs=3))
    assert first == "recipe" != second
    assert run("b/recipe.yaml", text(model="owner/retrained")) == second
    assert run("a/recipe.yaml", text(dataset="newer"), "training.epochs=9") == first


def test_a_recipe_is_known_after_it_is_renamed_pasted_or_moved_with_its_store(run, tmp_path):
    assert run("a/support.yaml", text(), store=tmp_path / "a/store") == "support"
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert run("b/support.yaml", text(epochs=5), store=tmp_path / "b/store") == "support"
    assert run(None, text(), store=tmp_path / "a/store") == "support"
    (tmp_path / "a/support.yaml").rename(tmp_path / "a/helpdesk.yaml")
    assert run("a/helpdesk.yaml", store=tmp_path / "a/store") == "support"
    assert run("a/helpdesk.yaml", text(epochs=7), store=tmp_path / "a/store") == "support"


def test_pasted_recipes_are_told_apart_by_their_data_or_else_asked_for_a_name(run):
    first, second = run(None, text()), run(None, text(dataset="other"))
    assert first != second
    assert (run(None, text()), run(None, text(dataset="other"))) == (first, second)
    for dataset, name in (("logs", first), ("other", second)):
        with pytest.raises(RecipeError, match=f"^name: .* `name: {name}`"):
            run(None, text(dataset=dataset, epochs=3))
    assert run(None, text(epochs=3, name=first)) == first


def test_a_file_that_holds_a_wholly_other_recipe_is_asked_for_a_name(run):
    run("a/recipe.yaml", text())
    with pytest.raises(RecipeError, match=r"^name: "):
        run("a/recipe.yaml", text(model="owner/other", dataset="other"))
    assert (run("a/recipe.yaml", text(), "name=trial"), run("a/recipe.yaml")) == ("trial", "recipe")


def test_a_recipe_that_was_renamed_and_edited_is_asked_for_a_name(run, tmp_path):
    run("a/support.yaml", text())
    assert run("a/trial.yaml", text(epochs=3)) == "trial"
    (tmp_path / "a/support.yaml").unlink()
    with pytest.raises(RecipeError, match="`name: support`"):
        run("a/helpdesk.yaml", text(epochs=4))


def test_one_text_for_two_targets_is_two_recipes_and_a_bundled_one_takes_no_files_name(run, tmp_path):
    assert run("a/demo.yaml", text()) == run("b/demo.yaml", text()) == "demo"
    assert run("b/demo.yaml", None, "target.model=owner/other") != "demo"
    assert name_in(Store(str(tmp_path / "store")), load_recipe("demo")) != "demo"


def test_an_earlier_releases_pointer_goes_to_the_recipe_with_its_datasets(run, tmp_path):
    data = Part(model="owner/model", revision="1", datasets={"logs": {}})
    move_latest(Store(str(tmp_path / "store")).files, "recipe", {"data": data})
    shutil.rmtree(tmp_path / "store/recipes")
    assert run("b/recipe.yaml", text(model="owner/other", dataset="other")) != "recipe"
    assert run("a/recipe.yaml", text(epochs=5)) == "recipe"
