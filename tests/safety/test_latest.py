"""The latest drafter is the one to serve."""

import json
import shutil
from pathlib import Path

import pytest

from draftmill.registry import DRAFTER_FAMILIES
from tests.cli.test_validate import flip
from tests.support.history import QUICK, WEAK, fine_tuned, id_in, latest_id, other_recipe, weights_in


def test_a_worse_drafter_stays_back_until_it_is_promoted(finished, ask, command):
    recipe, good = finished.recipe_file, latest_id(ask, finished.recipe_file)
    result = ask("run", recipe, keys=WEAK)
    assert (latest_id(ask, recipe), result["no_better"]) == (good, ["eagle3"])
    assert (result["drafter"], result["serve_command"]) == (finished.result.drafter, finished.result.serve_command)
    assert "worse" in result["advice"]
    ask("gc", recipe, "--delete", keys=WEAK)
    assert weights_in(ask("publish", recipe, finished.folder / "out")["uri"]) == weights_in(finished.result.drafter)

    assert ask("promote", recipe, id_in(result)[:8]) == {"id": id_in(result), "drafter": "eagle3"}
    assert latest_id(ask, recipe) == id_in(result)
    assert "no drafter of family eagle3" in command("promote", recipe, good, "--set", "drafters=dflash")[2]


@pytest.mark.parametrize(
    "change", ["generation.max_new_tokens=12", "evaluation.draft_length=5", "extraction.layers=[1, 3, 6]"]
)
def test_a_worse_drafter_stays_back_also_on_other_answers_lengths_or_layers(finished, ask, change):
    assert ask("run", finished.recipe_file, keys=[*WEAK, *QUICK, change])["drafter"] == finished.result.drafter


def test_the_latest_always_moves_to_new_weights(finished, ask, tiny_model):
    keys = [*QUICK, f"target.model={fine_tuned(tiny_model, finished.folder / 'tuned')}", "training.learning_rate=1e-9"]
    result = ask("follow", finished.recipe_file, "--only-if-better", keys=keys)
    assert (result["no_better"], latest_id(ask, finished.recipe_file)) == ([], id_in(result))
    ask("gc", finished.recipe_file, "--delete", keys=keys)
    assert ask("publish", finished.recipe_file, finished.folder / "out", keys=keys)["id"] == id_in(result)


def test_another_recipe_of_the_same_file_name_gets_drafters_of_its_own(finished, ask):
    own, other = latest_id(ask, finished.recipe_file), other_recipe(finished, training={"epochs": 1, "held_out": 0.2})
    theirs = id_in(ask("run", other, keys=QUICK))
    assert ask("gc", other, "--delete")["artifacts"] == []
    assert ask("publish", finished.recipe_file, finished.folder / "a")["id"] == own
    assert ask("publish", other, finished.folder / "b")["id"] == theirs != own


@pytest.mark.parametrize("rate", ["1e18", "1000"])
def test_a_training_that_diverged_fails(finished, ask, command, rate):
    before = latest_id(ask, finished.recipe_file)
    code, _, errors = command("run", finished.recipe_file, "--set", f"training.learning_rate={rate}")
    assert (code, "lower training.learning_rate" in errors) == (1, True)
    assert [row["id"] for row in ask("runs", finished.recipe_file)] == [before]


def test_a_damaged_export_is_never_started_from(finished, ask, command):
    sound = weights_in(finished.result.drafter)
    flip(Path(finished.result.drafter, "model.safetensors"))
    code, _, errors = command("evaluate", finished.recipe_file, "--drafter", finished.result.drafter)
    assert (code, "model.safetensors is damaged" in errors) == (2, True)

    finished.write_prompts("sums", 30)
    result = ask("follow", finished.recipe_file, "--only-if-better", keys=[*QUICK, "training.learning_rate=1e-9"])
    assert (result["no_better"], weights_in(result["drafter"])) == (["eagle3"], sound)


def test_a_latest_with_damaged_weights_is_judged_by_its_counts(finished, ask):
    flip(next(finished.store.glob("train/*/weights-*.pt")))
    finished.write_prompts("sums", 30)
    assert ask("run", finished.recipe_file, keys=[*WEAK, *QUICK])["drafter"] == finished.result.drafter


def test_a_deleted_pointer_loses_nothing(finished, ask, command):
    good = latest_id(ask, finished.recipe_file)
    (finished.store / "latest/recipe.json").unlink()
    assert ask("follow", finished.recipe_file, "--only-if-better")["drafter"] == finished.result.drafter

    for records in ("latest", "recipes"):  # As in the store of an earlier release.
        shutil.rmtree(finished.store / records)
    code, _, errors = command("follow", finished.recipe_file)
    assert (code, good[:8] in errors, "draftmill promote" in errors) == (1, True, True)


def test_the_ngram_drafter_is_kept_and_published_like_any_other(generated, ask, command):
    recipe = generated.recipe_file
    first = Path(ask("run", recipe, "--until", "ngram")["drafter"])
    assert ask("pin", recipe, "latest:ngram")["id"] == first.name
    other = ["ngram.depths=[6]"]
    ask("run", recipe, "--until", "ngram", keys=other)
    ask("gc", recipe, "--delete", keys=other)
    folder = Path(ask("publish", recipe, generated.folder / "out", "--id", first.name[:8])["uri"])
    assert (folder / "corpus.jsonl").read_bytes() == (first / "corpus.jsonl").read_bytes()
    assert "--speculative-algorithm NGRAM" in (folder / "README.md").read_text()

    assert ask("run", recipe, keys=[*WEAK, "evaluation.draft_cost=0.5"])["recommended"] == "ngram"
    code, _, errors = command("publish", recipe, generated.folder / "which", "--set", "evaluation.draft_cost=0.5")
    assert (code, "latest:ngram" in errors) == (2, True)


def test_runs_lists_the_store_whatever_one_record_lacks(finished, ask, monkeypatch):
    (finished.store / "latest/other.json").write_text("[")
    flip(next(finished.store.glob("evaluate/*/counts-*.parquet")))
    monkeypatch.delitem(DRAFTER_FAMILIES, "eagle3")
    (row,) = ask("runs", finished.recipe_file, keys=["drafters=ngram"])
    assert (row["latest"], row["tau"], row["tau_interval"]) == (True, finished.result.acceptance["eagle3"], None)
    assert json.loads((finished.store / "latest/recipe.json").read_text())["drafter"]["stages"]["train"]
