"""A held-out τ is on prompts that no ancestor trained on, with answers that the target's present weights wrote."""

import shutil

import polars as pl
import pytest

from draftmill.engines.embedded import TransformersEngine
from tests.support.history import QUICK, fine_tuned, id_in
from tests.support.project import write_jsonl


def table(project, pattern):
    return pl.concat(pl.read_parquet(file) for file in project.store.glob(pattern))


def measured_ids(project, result):
    path = next(stage["path"] for stage in result["stages"] if stage["stage"] == "evaluate")
    return set(table(project, f"{path}/counts-*.parquet")["sample_id"])


@pytest.mark.parametrize("source", ["store", "published", "earlier release"])
def test_a_saved_drafter_is_not_measured_on_what_it_was_trained_on(finished, ask, monkeypatch, source):
    drafter = finished.result.drafter
    if source == "published":
        drafter = ask("publish", finished.recipe_file, finished.folder / "out")["uri"]
    if source == "earlier release":  # Its manifests list no such shard.
        monkeypatch.setattr("draftmill.samples.lineage.SEEN", "absent")
    result = ask("evaluate", finished.recipe_file, "--drafter", drafter, keys=[*QUICK, "training.held_out=0.7"])
    assert result["evaluation"]["eagle3"]["seen"] > 10
    assert result["acceptance"]["eagle3"] == finished.result.acceptance["eagle3"]


def test_follow_is_honest_after_the_split_has_changed_and_the_ancestor_is_gone(finished, ask):
    seen = set(table(finished, "train/*/seen-*.parquet")["sample_id"])
    rows = [{"prompt": f"Tell me about sums {'number ' * (i % 5)}{i * 37}", "user": f"u{i}"} for i in range(50)]
    for count, keys in ((30, []), (50, ["datasets.sums.group_by=user"])):
        write_jsonl(finished.folder / "sums.jsonl", rows[:count])
        result = ask("follow", finished.recipe_file, keys=[*QUICK, *keys])
        ask("promote", finished.recipe_file, id_in(result))
        ask("gc", finished.recipe_file, "--delete", keys=[*QUICK, *keys, "training.seed=9"])
    assert result["evaluation"]["eagle3"]["seen"] > 0
    assert measured_ids(finished, result).isdisjoint(seen)


def test_follow_starts_afresh_once_a_benchmark_that_it_has_learnt_is_excluded(finished, ask):
    benchmark = shutil.copy(finished.folder / "stories.jsonl", finished.folder / "benchmark.jsonl")
    result = ask("follow", finished.recipe_file, keys=[*QUICK, f"training.exclude={benchmark}"])
    assert result["evaluation"]["eagle3"]["initial"] is None


def test_a_benchmarks_overlap_with_training_is_left_out_and_counted(finished, ask, command):
    held_out = finished.result.evaluation["eagle3"]["by_dataset"]["sums"]["samples"]
    (scores,) = ask("evaluate", finished.recipe_file, "--prompts", finished.folder / "sums.jsonl")["benchmarks"]
    assert scores["rows"] + scores["overlapping"] == 24
    assert 0 < scores["rows"] <= held_out
    assert "left out since they overlap" in command("evaluate", finished.recipe_file, "--prompts", scores["source"])[1]


def test_after_new_weights_the_held_out_prompts_are_answered_afresh(finished, ask, tiny_model):
    keys = ["evaluation.live_samples=0", f"target.model={fine_tuned(tiny_model, finished.folder / 'tuned')}"]
    kept = ask("run", finished.recipe_file, keys=[*keys, "generation.keep_answers=true"])
    own = ask("evaluate", finished.recipe_file, "--drafter", kept["drafter"], keys=keys)
    assert own["stages"][1]["path"] != kept["stages"][1]["path"]
    assert kept["acceptance"]["eagle3"] == pytest.approx(own["acceptance"]["eagle3"], rel=0.02)


def test_imported_answers_that_the_target_would_not_write_flatter_nothing(project, ask, monkeypatch):
    answer = {"role": "assistant", "content": "Please restart the router, and then call us again tomorrow."}
    rows = [{"messages": [{"role": "user", "content": f"Tell me about {i * 37}"}, answer]} for i in range(30)]
    keys = [f"datasets=[{{name: logs, source: {write_jsonl(project.folder / 'logs.jsonl', rows)}, answers: import}}]"]
    keys += ["evaluation.live_samples=0", "datasets.logs.answer_temperature=0.7"]
    samplings, generate = [], TransformersEngine.generate

    def recording(engine, groups, sampling, **options):
        samplings.append(sampling.temperature)
        return generate(engine, groups, sampling, **options)

    monkeypatch.setattr(TransformersEngine, "generate", recording)
    result = ask("run", project.recipe_file, keys=keys)
    assert result["acceptance"]["ngram"] < 1.5
    benchmark = write_jsonl(project.folder / "benchmark.jsonl", [{"prompt": "Something else"}])
    assert ask("evaluate", project.recipe_file, "--prompts", benchmark, keys=keys)["benchmarks"][0]["rows"] == 1
    assert set(samplings) == {0.7}
