"""Finished work is never redone, deleted or handed over damaged."""

import json
import os
import shutil
from pathlib import Path

import pytest

from draftmill.errors import StoreError, StoreUnreachableError
from draftmill.flows.build import build_drafter
from draftmill.runtime.progress import track
from draftmill.stages.workspace import open_workspace
from draftmill.tasks.stages import with_retries
from tests.cli.test_validate import flip
from tests.support.project import write_times

pytestmark = pytest.mark.usefixtures("prefect_url")


def manifest_of(project, stage):
    return Path(next(each.uri for each in project.result.stages if each.stage == stage), "manifest.json")


def rebuilt(project):
    return [stage.stage for stage in build_drafter(project.recipe()).stages if not stage.cached]


@pytest.mark.parametrize("stage", ["tokenize", "generate", "validate", "train"])
def test_gc_deletes_nothing_behind_a_truncated_or_lost_manifest(finished, command, stage):
    for records in ("latest", "recipes"):  # Or those would protect it all.
        shutil.rmtree(finished.store / records)
    manifest = manifest_of(finished, stage)
    manifest.write_bytes(manifest.read_bytes()[:100])
    before = write_times(finished.store)
    code, _, errors = command("gc", finished.recipe_file, "--delete")
    assert (code, f"{manifest} is damaged" in errors, write_times(finished.store)) == (1, True, before)

    manifest.unlink()
    assert command("gc", finished.recipe_file, "--delete")[0] == 0
    assert write_times(finished.store).keys() == before.keys() - {manifest}


def test_gc_keeps_unfinished_states_behind_a_lost_manifest(generated, command):
    stages = generated.stages()
    for artifact in (stages.extract(), stages.generate()):
        Path(artifact.uri, "manifest.json").unlink()
    before = write_times(generated.store)
    assert (command("gc", generated.recipe_file, "--delete")[0], write_times(generated.store)) == (0, before)


def test_a_copy_without_hidden_folders_is_whole_and_cached(finished, command):
    for folder in list(finished.store.rglob(".commits")):
        shutil.rmtree(folder)
    assert (command("validate", finished.recipe_file)[0], rebuilt(finished)) == (0, [])


def test_a_damaged_export_or_corpus_is_written_again_before_it_is_handed_over(finished):
    files = [
        Path(finished.result.drafter, "model.safetensors"),
        Path(finished.result.drafters["ngram"], "corpus.jsonl"),
    ]
    sound = [file.read_bytes() for file in files]
    for file in files:
        flip(file)
    assert (rebuilt(finished), [file.read_bytes() for file in files]) == (["ngram", "export"], sound)


@pytest.mark.parametrize(
    ("stage", "old", "new"), [("evaluate", '"tau": 1', '"tau": 3'), ("generate", '"cut_off"', '"cut_of"')]
)
def test_an_edited_manifest_fails_validate_and_is_rebuilt(finished, command, stage, old, new):
    manifest = manifest_of(finished, stage)
    manifest.write_text(manifest.read_text().replace(old, new))
    code, output, _ = command("validate", finished.recipe_file)
    assert (code, f"FAULT damaged_manifest: {manifest}" in output) == (1, True)
    result = build_drafter(finished.recipe())
    assert [each.stage for each in result.stages if not each.cached] == [stage]
    assert result.acceptance == finished.result.acceptance


@pytest.mark.parametrize("text", ["[]", '{"format_version": "1"}', '{"format_version": 1, "data": {"datasets": [1]}}'])
def test_a_damaged_pointer_gets_one_line_from_each_command(finished, command, text):
    (pointer := finished.store / "latest" / "recipe.json").write_text(text)
    for name in ("run", "gc", "validate"):
        code, output, errors = command(name, finished.recipe_file)
        assert (code, f"{pointer} is damaged" in output + errors) == (1, True)


def test_a_disk_that_fills_in_training_gets_one_error_and_the_run_resumes(validated, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    stages, real = validated.stages(), Path.open
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, *a, **k: (full if "tfevents" in path.name else real)(path, *a, **k))
        patch.setattr(
            "draftmill.training.loop.commit_weights",
            lambda writer, *_: (
                patch.setattr(os, "fsync", full) or writer.commit("weights", "", b"", suffix=".pt", rows=0)
            ),
        )
        with pytest.raises(StoreError, match="No space left on device"):
            stages.train()
    assert caplog.text.count("TensorBoard's file is behind") == 1
    with caplog.at_level("INFO", "draftmill"):
        stages.train()
    assert "Resuming training" in caplog.text


@pytest.mark.parametrize(("keeps_work", "attempts"), [(True, 20), (False, 6)])
def test_retries_start_anew_once_work_has_been_stored(monkeypatch, keeps_work, attempts):
    monkeypatch.setattr("draftmill.tasks.stages.RETRY_SECONDS", (0,) * 5)
    tried = []

    def attempt():
        with track("extract", "samples", 100, resumed=len(tried) * keeps_work) as meter:
            meter.advance()
            tried.append(1)
            raise StoreUnreachableError("down") if len(tried) < 20 else LookupError

    with pytest.raises(LookupError if keeps_work else StoreUnreachableError):
        with_retries("extract", attempt)
    assert len(tried) == attempts


@pytest.fixture
def on_hub(project, hub, tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project.folder / "hub-cache"))
    project.model = shutil.copytree(tiny_model, hub.folder / "owner" / "model")
    project.keys = ["target.model=owner/model", "datasets.sums.limit=4", "datasets.stories.limit=4"]
    return project


@pytest.mark.parametrize("store_has", ["records", "no records", "only shards"])
def test_a_commit_that_changes_only_the_readme_redoes_nothing(on_hub, hub, store_has):
    first = build_drafter(on_hub.recipe(*on_hub.keys), "validate")
    if store_has != "records":  # As a store of format 1.
        shutil.rmtree(on_hub.store / "targets")
    for manifest in on_hub.store.glob("generate/*/*/manifest.json") if store_has == "only shards" else ():
        manifest.unlink()
    shards = write_times(on_hub.store, "*.pt") | write_times(on_hub.store, "*.parquet")

    (on_hub.model / "README.md").write_text("Better words")
    second = build_drafter(on_hub.recipe(*on_hub.keys), "validate")
    assert [stage.uri for stage in second.stages] == [stage.uri for stage in first.stages]
    assert write_times(on_hub.store, "*.pt") | write_times(on_hub.store, "*.parquet") == shards
    target = open_workspace(on_hub.recipe(*on_hub.keys)).target
    assert target.revision != target.hub_revision == hub.commit("owner/model")


@pytest.mark.parametrize("changed", ["model.safetensors", "config.json"])
def test_other_weights_or_another_config_count_as_another_model(on_hub, changed):
    first = on_hub.stages(*on_hub.keys).generate()
    if changed == "config.json":
        config = json.loads((on_hub.model / changed).read_text())
        (on_hub.model / changed).write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    else:
        flip(on_hub.model / changed)
    assert on_hub.stages(*on_hub.keys).generate().path != first.path


def test_weights_are_downloaded_ahead_and_only_if_they_fit(on_hub, monkeypatch):
    from draftmill.errors import EngineError
    from draftmill.target.weight_files import download_weights, still_to_download

    target = open_workspace(on_hub.recipe(*on_hub.keys)).target
    assert still_to_download(target) == {"model.safetensors": (on_hub.model / "model.safetensors").stat().st_size}
    with monkeypatch.context() as patch:
        patch.setattr("draftmill.target.weight_files.free_bytes", lambda _: 1000)
        with pytest.raises(EngineError, match=r"has 1\.0 kB free; point HF_HOME"):
            download_weights(target)
    download_weights(target)
    assert still_to_download(target) == {}
