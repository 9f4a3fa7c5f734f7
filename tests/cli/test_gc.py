import json
from pathlib import Path

import pytest

from draftmill.flows.build import build_drafter
from draftmill.stages.export import export
from draftmill.store import Spec, Store
from tests.support.project import write_times
from tests.support.training import trained

OTHER = "extraction.layers=[1, 3, 6]"


def collected(command, project, *arguments):
    code, output, errors = command("gc", project.recipe_file, "--json", *arguments)
    assert code == 0, errors
    return sorted(artifact["uri"] for artifact in json.loads(output)["artifacts"])


@pytest.mark.usefixtures("prefect_url")
@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.operations)])
def test_it_lists_then_deletes_only_what_the_recipe_does_not_need(project, command, request, on_s3):
    request.getfixturevalue("generated")  # It fills the same folder.
    location = request.getfixturevalue("bucket") if on_s3 else str(project.store)
    store, where = Store(location), ["--set", f"store={location}"]
    older = build_drafter(project.recipe(where[1], OTHER), "validate")
    foreign = [f"{older.stages[2].path}/notes.txt", "train/mine/a.pt", f"export/{'a' * 20}/model.safetensors"]
    for path in foreign:
        store.files.write(path, b"mine")
    assert collected(command, project, *where) == []  # `latest` holds them.

    build_drafter(project.recipe(where[1]))
    before = store.files.sizes("")
    expected = sorted(
        [*(s.uri for s in older.stages if s.stage in ("extract", "validate")), older.report.rpartition("/")[0]]
    )
    assert (collected(command, project, *where), store.files.sizes("")) == (expected, before)

    assert collected(command, project, *where, "--delete") == expected
    assert list(store.files.sizes(older.stages[2].path)) == ["notes.txt"]
    assert [store.files.read(path) for path in foreign] == [b"mine"] * 3
    assert all(stage.cached for stage in build_drafter(project.recipe(where[1])).stages)
    assert collected(command, project, *where) == []


def test_it_spares_a_live_runs_work_and_what_a_killed_run_can_resume(project, command, monkeypatch):
    Path(project.stages().extract().uri, "manifest.json").unlink()
    store = Store(str(project.store))
    with store.in_use():
        writer = store.writer(Spec(stage="train", stage_version=1, settings={}))
        writer.commit("checkpoint", "inputs", b"data", suffix=".pt", rows=0)
        before = write_times(project.store)
        assert (collected(command, project, "--delete"), write_times(project.store)) == ([], before)

        monkeypatch.setattr("draftmill.store.store.STALE_SECONDS", 0)
        assert len(collected(command, project, "--delete")) == 1
        assert not any((project.store / "train").iterdir())
        assert any(project.store.glob("extract/sums/*/*.pt"))


def test_it_keeps_the_stored_drafter_that_the_recipe_starts_from(project, command):
    stages = project.stages("training.epochs=1")
    exported = export(stages.store, stages.target, trained(stages), stages.recipe.export)
    assert exported.uri in collected(command, project)
    assert exported.uri not in collected(command, project, "--set", f"training.init={exported.uri}")
