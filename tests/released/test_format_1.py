"""A store that commit 6a9b74f wrote opens, validates, resumes and stays cached."""

import json
import shutil
import tarfile
from types import SimpleNamespace

import pytest

from draftmill.flows.build import build_drafter
from draftmill.recipe import load_recipe
from draftmill.runtime.progress import watching
from tests.released.cases import ARCHIVE, FINISHED, KILLED, KILLED_AT_STEP, fingerprints, with_earlier_defaults
from tests.support.project import Stages
from tests.support.training import contents

pytestmark = pytest.mark.slow


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return SimpleNamespace(recipe_file=tmp_path / "recipe.yaml", **json.loads((tmp_path / "expected.json").read_text()))


def flags(overrides):
    return [word for override in overrides for word in ("--set", override)]


def test_no_fingerprint_has_moved(released):
    assert fingerprints(released.recipe_file) == json.loads(ARCHIVE.with_name("fingerprints.json").read_text())


@pytest.mark.usefixtures("prefect_url")
@pytest.mark.parametrize("name", FINISHED)
def test_each_run_validates_and_is_wholly_cached(released, command, name):
    keys = with_earlier_defaults(released.recipe_file, FINISHED[name])
    code, output, errors = command("validate", released.recipe_file, "--json", *flags(keys))
    assert code == 0, errors
    assert [found["samples"] for found in json.loads(output)["datasets"].values()] == [8, 6]

    planned = json.loads(command("plan", released.recipe_file, "--json", *flags(keys))[1])
    assert [stage["cached"] for stage in planned["stages"]] == [True] * 12

    result = build_drafter(load_recipe(released.recipe_file, keys))
    assert all(stage.cached for stage in result.stages)
    assert result.acceptance == released.acceptance[name]


def test_a_killed_training_resumes_to_the_same_curves(released):
    meters, keys = [], with_earlier_defaults(released.recipe_file, KILLED)
    with watching(meters.append):
        history = contents(Stages(load_recipe(released.recipe_file, keys)).train())["history"]
    assert (meters[-1].label, meters[-1].resumed) == ("train", KILLED_AT_STEP)
    assert len(history["loss"]) == 2 * KILLED_AT_STEP
    for name, series in released.history.items():
        assert history[name] == pytest.approx(series, rel=0.02, abs=0.03 * (name == "accuracy")), name


def test_it_stays_cached_without_its_hidden_folders_and_an_edited_result_shows(released, command):
    store = released.recipe_file.with_name("store")
    for folder in list(store.rglob(".commits")):
        shutil.rmtree(folder)
    keys = flags(with_earlier_defaults(released.recipe_file))
    assert all(
        stage["cached"] for stage in json.loads(command("plan", released.recipe_file, "--json", *keys)[1])["stages"]
    )
    for manifest in store.glob("evaluate/*/manifest.json"):
        manifest.write_text(manifest.read_text().replace('"tau": 1', '"tau": 3'))
    code, output, _ = command("validate", released.recipe_file, *keys)
    assert (code, "FAULT damaged_manifest" in output) == (1, True)
