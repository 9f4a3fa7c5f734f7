"""`gc` deletes only what nothing in the store needs, and `publish` replaces nothing unasked."""

import shutil
from pathlib import Path

import pytest

from draftmill.errors import TrainingError
from draftmill.flows.build import build_drafter, follow_traffic
from draftmill.history.garbage import Collector, GivenUp
from draftmill.store import Store
from draftmill.training.checkpoints import Checkpoints
from tests.support.history import QUICK, latest_id, other_recipe
from tests.support.project import write_times

SHORTER = ["generation.max_new_tokens=8"]


def test_the_latest_and_a_pinned_drafter_keep_what_their_commands_need(finished, ask, command):
    recipe, good = finished.recipe_file, latest_id(ask, finished.recipe_file)
    ask("run", recipe, "--until", "validate", keys=SHORTER)
    ask("gc", recipe, "--delete", keys=SHORTER)
    assert ask("evaluate", recipe, "--id", "latest")["acceptance"] == finished.result.acceptance

    ask("pin", recipe, good)
    listing = ask("gc", recipe, "--delete", "--forget", "recipe")
    assert Path(finished.result.report).is_file()
    assert ask("evaluate", recipe, "--id", good, keys=["drafters=eagle3"])["drafter"] == finished.result.drafter

    offer = next(each for each in listing["could_free"] if each["flags"] == ["--drop-states", good[:8]])
    freed = ask("gc", recipe, "--delete", *offer["flags"])["artifacts"]
    assert sum(each["bytes"] for each in freed) == offer["bytes"]
    assert not list(finished.store.glob("extract/*/*/*.pt"))
    assert ask("publish", recipe, finished.folder / "out", "--id", good)["id"] == good

    ask("unpin", recipe, good)
    ask("gc", recipe, "--delete", "--forget", "recipe")
    assert ask("runs", recipe) == []
    assert "the store has no recipe nope" in command("gc", recipe, "--forget", "nope")[2]


def test_a_recipe_that_is_not_named_keeps_its_answers_even_from_an_earlier_release(finished, ask):
    other = other_recipe(finished, file="short.yaml", generation={"max_new_tokens": 6})
    answers = {stage["uri"] for stage in ask("run", other, "--until", "generate")["stages"][1::2]}

    def listed(*flags):
        return {
            each["uri"]
            for each in ask("gc", finished.recipe_file, *flags)["artifacts"]
            if "/report/" not in each["uri"]
        }

    assert (listed(), listed("--forget", "short")) == (set(), answers)
    shutil.rmtree(finished.store / "recipes")
    assert (listed(), listed("--forget-unclaimed")) == (set(), answers)


def test_a_drafter_that_the_recipe_no_longer_lists_can_be_given_up(finished, ask):
    keys = ["drafters=eagle3", "ngram.depths=[6]"]
    assert ["--forget", "recipe:ngram"] in [
        each["flags"] for each in ask("gc", finished.recipe_file, keys=keys)["could_free"]
    ]
    ask("gc", finished.recipe_file, "--delete", "--forget", "recipe:ngram", keys=keys)
    assert (list(finished.store.glob("ngram/*")), len(ask("runs", finished.recipe_file))) == ([], 1)


def test_a_killed_follow_keeps_its_checkpoint(finished, ask, monkeypatch, caplog):
    def save_and_die(checkpoints):
        save(checkpoints)
        raise TrainingError("killed")

    finished.write_prompts("sums", 30)
    save, recipe = Checkpoints.save, finished.recipe(*QUICK)
    with monkeypatch.context() as patch, pytest.raises(TrainingError):  # noqa: PT012
        patch.setattr(Checkpoints, "save", save_and_die)
        follow_traffic(recipe)
    ask("gc", finished.recipe_file, "--delete")
    with caplog.at_level("INFO", "draftmill"):
        follow_traffic(recipe)
    assert "Resuming training" in caplog.text


def test_a_run_keeps_the_export_that_it_starts_from(finished, ask, monkeypatch):
    def collect_and_save(checkpoints):
        collected.append(Collector(Store(str(finished.store)), []).delete(GivenUp(frozenset(["recipe"]))))
        save(checkpoints)

    save, collected = Checkpoints.save, []
    monkeypatch.setattr(Checkpoints, "save", collect_and_save)
    result = build_drafter(finished.recipe(*QUICK, "name=warm", f"training.init={finished.result.drafter}"))
    assert len(collected) == 1
    assert result.evaluation["eagle3"]["initial"]["tau"] == finished.result.acceptance["eagle3"]


def test_a_repository_is_neither_overwritten_nor_public_unless_asked(finished, command, hub):
    def publish(*flags):
        return command("publish", finished.recipe_file, "hf://someone/theirs", *flags)

    (config := hub.folder / "someone/theirs/config.json").parent.mkdir(parents=True)
    config.write_text("theirs")
    hub.private["someone/theirs"] = False
    for flags, cause in (((), "has files already"), (("--public",), "has files"), (("--replace",), "is public")):
        code, _, errors = publish(*flags)
        assert (code, cause in errors, config.read_text()) == (2, True, "theirs")
    assert (publish("--replace", "--public")[0], len(hub.files("someone/theirs"))) == (0, 3)


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_is_whole_or_absent(finished, command, monkeypatch, exists):
    def fill_the_disk(path, data):
        path.write_bytes(data[:100])
        if len(data) > 10_000:
            raise OSError(28, "No space left on device")

    out = finished.folder / "published" / "out"
    (out if exists else out.parent).mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr("draftmill.history.destinations.write_file", fill_the_disk)
        assert "No space left" in command("publish", finished.recipe_file, out)[2]
    assert (list(out.parent.rglob("*")), command("publish", finished.recipe_file, out)[0]) == ([out] * exists, 0)

    before = write_times(out)
    assert (command("publish", finished.recipe_file, out)[0], write_times(out)) == (2, before)
    assert command("publish", finished.recipe_file, out, "--replace")[0] == 0
