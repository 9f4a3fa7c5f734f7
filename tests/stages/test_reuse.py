"""Added rows cost only themselves, and new weights need cost no answers."""

import shutil
from pathlib import Path

import pytest

from draftmill.errors import StoreError
from draftmill.planning.disk_budget import check_disk_budget
from draftmill.store.states import read_states
from draftmill.store.tables import read_rows
from tests.support.models import save_tiny_model
from tests.support.project import with_fault


def counted(stages):
    """The samples that each of the engine's methods is asked for, up to the end of extraction."""
    asked = {"generate": [], "extract": []}
    for method, seen in asked.items():
        with_fault(stages, method, lambda results, seen=seen: (seen.append(r.sample_id) or r for r in results))
    stages.extract_unchecked()
    return {method: len(seen) for method, seen in asked.items()}


def tokens_of(stages):
    states = stages.extract()
    return sorted(
        (s.sample_id, s.token_ids.tolist()) for shard in states.shards() for s in read_states(states, shard)[1]
    )


@pytest.mark.parametrize(
    ("position", "order"), [(24, 1), (3, 1), (0, -1)], ids=["at the end", "in the middle", "reversed"]
)
def test_only_added_rows_are_generated_extracted_and_stored(project, position, order):
    before = project.stages().extract()
    lines = (project.folder / "sums.jsonl").read_text().splitlines()[::order]
    lines[position:position] = ['"A new one"', '"And another"']
    (project.folder / "sums.jsonl").write_text("\n".join(lines))

    assert counted(project.stages()) == {"generate": 2, "extract": 2}
    after = project.stages().extract()
    linked = {Path(before.shard_uri(shard)).stat().st_ino for shard in before.shards()}
    assert sum(shard.rows for shard in after.shards() if Path(after.shard_uri(shard)).stat().st_ino not in linked) == 2
    assert tokens_of(project.stages()) == tokens_of(project.stages(f"store={project.folder / 'clean'}"))
    assert project.stages().validate().manifest.stats["damaged"] == 0

    Path(after.shard_uri(next(shard for shard in after.shards() if shard.name.startswith("linked-")))).unlink()
    shutil.rmtree(before.uri)
    assert [shard.inputs for shard in project.stages().extract().shards()] == [shard.inputs for shard in after.shards()]


def test_stored_layers_serve_a_drafter_that_reads_some_of_them(project):
    wide = project.stages("drafters=[eagle3, dflash]")
    stored = [wide.validate(name).path for name in ("sums", "stories")]
    narrow = project.stages()
    assert (narrow.extraction.layers, len(narrow.drafter.layers)) == (wide.extraction.layers, 3)
    assert [narrow.validate(name).path for name in ("sums", "stories")] == stored
    assert narrow.train().path.endswith(project.stages(f"store={project.folder / 'new'}").train().path)
    for other in (
        "generation.max_new_tokens=15",
        "extraction.codec=int8",
        f"extraction.layers={list(narrow.drafter.layers)}",
    ):
        assert project.stages(other).extraction.layers == narrow.drafter.layers


def test_other_settings_or_another_template_reuse_nothing(project):
    project.stages().extract()
    assert counted(project.stages("generation.max_new_tokens=15"))["generate"] == 24
    retemplated = save_tiny_model(project.folder / "model", template="{{ messages[0].content }}<|turn|>")
    assert counted(project.stages(f"target.model={retemplated}", "generation.keep_answers=true"))["generate"] == 24


def test_new_weights_can_keep_the_answers_which_never_pass_for_their_own(project):
    old = project.stages()
    old.validate()
    new = f"target.model={save_tiny_model(project.folder / 'retrained', seed=1)}"
    keeping = (new, "generation.keep_answers=true")
    assert counted(project.stages(*keeping)) == {"generate": 0, "extract": 24}
    stats = project.stages(*keeping).validate().manifest.stats
    assert (stats["damaged"], stats["warnings"]["other_weights"] > 12) == (0, True)

    project.write_prompts("sums", 27)
    assert counted(project.stages(*keeping)) == {"generate": 3, "extract": 3}
    revisions = [row["revision"] == old.target.revision for row in read_rows(project.stages(*keeping).generate())]
    assert (revisions, counted(project.stages(*keeping))) == ([True] * 24 + [False] * 3, {"generate": 0, "extract": 0})
    assert (counted(project.stages(new))["generate"], counted(project.stages())["generate"]) == (27, 3)


def test_a_disk_that_is_too_small_is_known_before_extraction(project, monkeypatch):
    def check(free):
        monkeypatch.setattr("draftmill.store.files.Files.free_bytes", lambda _: free)
        stages = project.stages()
        check_disk_budget(
            stages.store, stages.recipe.extraction, stages.target, "transformers", {"sums": stages.generate()}
        )

    with pytest.raises(StoreError, match=r"the states need \d+\.\d kB, and .* has 1.0 kB free"):
        check(1000)
    stored = sum(shard.size for shard in project.stages().extract().shards())
    check(0)
    project.write_prompts("sums", 26)
    check(stored // 4)  # The other shards are linked to.
    with pytest.raises(StoreError, match="These would fit"):
        check(1000)


@pytest.mark.parametrize("earlier", [None, "finished", "killed", "renamed", "dropped"])
def test_a_large_target_gets_int8_unless_the_store_has_its_states_in_bf16(generated, monkeypatch, earlier):
    if earlier:
        stored = generated.stages().extract()
    if earlier == "killed":
        Path(stored.uri, "manifest.json").unlink()
    if earlier == "dropped":
        generated.stages().validate()
        shutil.rmtree(generated.store / "extract")
    monkeypatch.setattr("draftmill.target.defaults.LARGE_HIDDEN_SIZE", 1)
    name = "other" if earlier == "renamed" else "sums"
    states = generated.stages(f"datasets=[{{name: {name}, source: {generated.folder / 'sums.jsonl'}}}]").extract(name)
    assert states.manifest.spec.settings["header"]["codec"] == ("bf16" if earlier else "int8")
    assert states.manifest.work.samples == (0 if earlier == "killed" else 24)
    assert not earlier or states.path == stored.path


def test_small_trials_do_not_hide_the_whole_dataset(project):
    project.stages().extract()
    for limit in (3, 4, 5):
        project.stages(f"datasets.sums.limit={limit}").extract()
    assert counted(project.stages("datasets.sums.limit=20")) == {"generate": 0, "extract": 0}


def test_a_trial_of_bf16_does_not_move_a_recipe_off_its_default_int8(generated, monkeypatch):
    monkeypatch.setattr("draftmill.target.defaults.LARGE_HIDDEN_SIZE", 1)
    by_default = generated.stages().extract()
    assert generated.stages("extraction.codec=bf16").extract().path != by_default.path
    assert generated.stages().extract().path == by_default.path


@pytest.mark.parametrize("earlier", ["killed", "dropped"])
def test_another_datasets_bf16_does_not_move_a_recipe_off_the_int8_that_it_began(generated, monkeypatch, earlier):
    monkeypatch.setattr("draftmill.target.defaults.LARGE_HIDDEN_SIZE", 1)
    by_default = generated.stages().extract()
    if earlier == "killed":
        Path(by_default.uri, "manifest.json").unlink()
    else:
        generated.stages().validate()
        shutil.rmtree(generated.store / "extract")
    other = f"datasets=[{{name: other, source: {generated.folder / 'sums.jsonl'}, limit: 5}}]"
    generated.stages(other, "extraction.codec=bf16").extract("other")
    assert generated.stages().extract().path == by_default.path
