import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftmill.errors import RecipeError
from draftmill.recipe import Recipe, load_dataset_settings, load_recipe

SMALLEST = "target: {model: org/model}\ndatasets:\n  - {name: math.v2, source: data/math.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def load(text=SMALLEST, *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_paths_in_the_file_start_from_it_and_others_from_here(load, tmp_path):
    assert load().datasets[0].source == str(tmp_path / "data/math.jsonl")
    assert load().target.model == "org/model"
    assert load().store == str(Path.cwd() / "store")
    assert load(SMALLEST + "store: out").store == str(tmp_path / "out")
    assert load(SMALLEST + "store: out", "store=other").store == str(Path.cwd() / "other")
    assert load(SMALLEST + "store: s3://bucket/a").store == "s3://bucket/a"
    (tmp_path / "org/model").mkdir(parents=True)
    assert load().target.model == str(tmp_path / "org/model")


def test_an_override_changes_one_key_and_keeps_the_rest(load):
    recipe = load(
        SMALLEST + "training: {epochs: 7}\ngeneration:\n",
        "training.learning_rate=1e-4",
        "extraction.layers=[1, 2, 3]",
        "datasets.math.v2.limit=5",
        "datasets.0.max_rejected=0.5",
    )
    assert (recipe.training.epochs, recipe.training.learning_rate) == (7, 1e-4)
    assert recipe.extraction.layers == (1, 2, 3)
    assert (recipe.datasets[0].limit, recipe.datasets[0].max_rejected) == (5, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_is_the_same(load, encoding):
    assert load(SMALLEST.replace("\n", "\r\n"), encoding=encoding) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.epoch=2", "training.epoch: unknown key; did you mean epochs?"),
        ("trainig.epochs=2", "trainig: unknown key; did you mean training?"),
        ("datasets.0.limt=2", "datasets.math.v2.limt: unknown key; did you mean limit?"),
        ("training.epochs=0", "training.epochs: without training.init, give 1 or more, not 0"),
        ("training.epochs=yes", "training.epochs: this key takes no true or false"),
        ("training.learning_rate=.nan", "training.learning_rate: input should be a finite number"),
        ("extraction.layers=[3, 2, 1]", "extraction.layers: give different layers in rising order"),
        ("extraction.layers=1,2,3", "extraction.layers: expected a list"),
        ("target=org/model", "target: expected a mapping, with keys from model"),
        ("target={}", "target.model: this key is required"),
        ("datasets=[]", "datasets: list at least one dataset"),
        ("datasets=[{name: a, source: x}, {name: a, source: y}]", "datasets: two datasets are named a"),
        ("datasets.0.name=../up", "datasets.0.name: use 1 to 64 letters"),
        ("datasets.chat.limit=1", "datasets.chat.limit: the list has no entry chat"),
        ("target.model.size=1", "target.model.size: size is not inside a mapping"),
        ("training.epochs", "training.epochs: an override has the form KEY=VALUE"),
        ("engine.kind=sglang", "engine: kind sglang takes either `urls` or `launch`"),
        ("engine.launch.tp=8", "engine: `urls` and `launch` need `kind: sglang`"),
        ("engine.launch.pt=8", "engine.launch.pt: unknown key"),
        ("engine.urls=['http://me:secret@host']", "engine.urls: each is like http://host:30000, with no password"),
        ("engine.launch.args=--api-key=secret", "engine.launch.args: leave out --api-key;"),
        ("store=gs://bucket", "store: use a folder or s3://bucket/prefix"),
    ],
)
def test_a_mistake_names_its_key(load, override, message):
    with pytest.raises(RecipeError, match="^" + re.escape(message)):
        load(SMALLEST, override)


def test_a_password_in_the_store_is_refused_without_being_shown(load):
    with pytest.raises(RecipeError) as caught:
        load(SMALLEST, "store=s3://key:hunter2@bucket/x")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALLEST + "training: {epochs: 1}\ntraining: {seed: 1}\n", "line 5: training is given twice"),
        ("target:\n\tmodel: x\n", "line 2: found character"),
        ("target: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("", "a recipe is a YAML mapping"),
        ("[" * 5000, "not readable as YAML"),
        ("#" * 1_000_001, "at most 1,000,000 bytes"),
    ],
    ids=["repeat", "tab", "code", "empty", "deep", "large"],
)
def test_a_broken_file_is_explained(load, text, message):
    with pytest.raises(RecipeError, match=message):
        load(text)


def test_an_unknown_name_lists_the_bundled_recipes():
    with pytest.raises(RecipeError, match="bundled recipes are demo"):
        load_recipe("demoo")


WORDS = st.sampled_from(["datasets", "0", "9", "name", "source", "target", "model", "store", "training", "seed", ""])
VALUES = st.sampled_from(["1", "[]", "[1]", "{}", "{1: 2}", "null", "~x", "2020-13-45", "[{}]", '"\\0"']) | st.text()


@given(st.lists(st.tuples(st.lists(WORDS, min_size=1, max_size=3), VALUES), min_size=1, max_size=3))
def test_any_overrides_give_a_recipe_or_a_recipe_error(overrides):
    try:
        result = load_recipe("demo", [f"{'.'.join(words)}={value}" for words, value in overrides])
    except RecipeError as error:
        result = str(error)
    assert isinstance(result, Recipe) or ": " in result


@pytest.mark.parametrize(
    ("source", "on_the_hub"),
    [
        ("openai/gsm8k", True),
        ("a/ShareGPT_V4.3", True),
        ("data/math.jsonl", False),
        ("here/gone", False),
        ("./a/b", False),
    ],
)
def test_a_source_is_on_the_hub_if_it_can_be_no_path(tmp_path, monkeypatch, source, on_the_hub):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert load_dataset_settings(source).source == (f"hf://{source}" if on_the_hub else str(tmp_path / source))
