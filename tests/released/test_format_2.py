"""A store that commit 59d0126 wrote opens and stays cached, and its drafters stay usable under today's defaults."""

import json
import tarfile

import pytest

from draftmill.flows.build import build_drafter
from draftmill.recipe import load_recipe
from tests.released.cases import ARCHIVE, SMALL_BLOCK, with_earlier_defaults
from tests.support.models import VOCAB_SIZE

pytestmark = pytest.mark.usefixtures("prefect_url")

RUNS = {"int4": ["extraction.codec=int4", "drafters=[eagle3]"], "bf16": []}


@pytest.fixture
def recipe_file(tmp_path):
    with tarfile.open(ARCHIVE.with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "recipe.yaml"


def expected_taus(recipe_file, name):
    return json.loads(recipe_file.with_name("expected.json").read_text())["acceptance"][name]


@pytest.mark.parametrize("name", RUNS)
def test_with_the_changelogs_settings_a_run_is_wholly_cached(recipe_file, name):
    keys = with_earlier_defaults(recipe_file, RUNS[name], vocabulary=VOCAB_SIZE)
    if name == "bf16":
        keys.append(f"drafters.dspark.training={SMALL_BLOCK | {'kv_heads': 1}}")
    result = build_drafter(load_recipe(recipe_file, keys))
    assert [stage for stage in result.stages if not stage.cached] == []
    assert result.acceptance == expected_taus(recipe_file, name)


def test_under_todays_defaults_only_the_training_is_left_to_run(recipe_file, command):
    assert command("validate", recipe_file)[0] == 0
    stages = json.loads(command("plan", recipe_file, "--json")[1])["stages"]
    assert {stage["stage"] for stage in stages if not stage["cached"]} == {"train", "export", "evaluate"}


def test_an_earlier_drafter_stays_listed_and_usable(recipe_file, command):
    rows = json.loads(command("runs", recipe_file, "--json")[1])
    assert sorted(row["drafter"] for row in rows) == ["dspark", "eagle3", "eagle3"]
    (pinned,) = (row for row in rows if row["pinned"])
    code, output, errors = command("evaluate", recipe_file, "--id", pinned["id"], "--json")
    assert code == 0, errors
    assert json.loads(output)["acceptance"]["dspark"] == expected_taus(recipe_file, "bf16")["dspark"]
    assert command("publish", recipe_file, recipe_file.with_name("published"), "--id", pinned["id"])[0] == 0
