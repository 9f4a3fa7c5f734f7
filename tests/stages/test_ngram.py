import json
import shutil
from dataclasses import replace

import pytest

from draftmill.runtime.progress import watching
from draftmill.samples.split import in_priority_order
from draftmill.stages.ngram import split_texts
from tests.support.project import with_fault

pytestmark = pytest.mark.slow


def sides_of(stages):
    workspace, datasets = stages.workspace, in_priority_order(stages.answered(), stages.recipe.weights)
    return split_texts(workspace, datasets)


def test_it_is_measured_on_eagle3s_held_out_samples_and_tuned_and_built_on_none_of_them(project):
    stages = project.stages()
    made, sides = stages.ngram(), sides_of(stages)
    assert not (project.store / "extract").exists()
    results, (training, held_out) = made.manifest.stats["ngram"], stages.sample_set().split(0.2)
    assert (results["samples"], results["tokens"]) == (len(held_out), sum(s.supervised_rows for s in held_out))
    assert max(text.split_key for text in sides.held_out) < min(text.split_key for text in sides.tuning)
    assert max(text.split_key for text in sides.tuning) < min(text.split_key for text in sides.learnt)

    lines = made.read(made.shard("corpus.jsonl")).splitlines()
    assert sorted(map(json.loads, lines)) == sorted(
        stages.template.decode(o.tolist()) for o in stages.sample_set().outputs(training)
    )

    sweep = json.loads(made.read(made.shard("sweep.json")))
    assert [each["settings"]["draft_tokens"] for each in results["by_budget"]] == [4, 8]
    tuned = {json.dumps(each["settings"]): each["tau"] for each in sweep if each["settings"]["draft_tokens"] == 4}
    assert len(tuned) == 2 * 2 * 2 * 4
    assert tuned[json.dumps(results["settings"])] == max(tuned.values())


def test_a_loop_does_not_count(project):
    def some_loop(results):
        for r in results:
            yield replace(r, output_ids=[50] * 60, logprobs=[], finish_reason="length") if r.sample_id < "8" else r

    stages = with_fault(project.stages("generation.max_new_tokens=60"), "generate", some_loop)
    sides = sides_of(stages)
    outputs = [text.output.tolist() for text in (*sides.learnt, *sides.tuning, *sides.held_out)]
    assert outputs
    assert [50] * 60 not in outputs


def test_the_corpus_stays_within_its_limit(project):
    assert 50 < project.stages("ngram.corpus_tokens=100").ngram().manifest.stats["ngram"]["corpus"]["tokens"] < 100


@pytest.mark.parametrize(("unweighted", "owner"), [("sums", "stories"), ("stories", "sums")])
def test_a_prompt_in_two_datasets_belongs_to_the_heavier_for_both_drafters(project, unweighted, owner):
    (project.folder / "stories.jsonl").write_text(
        "\n".join((project.folder / "sums.jsonl").read_text().splitlines()[::-1])
    )
    stages = project.stages(f"datasets.{unweighted}.weight=0")
    (training, held_out), sides = stages.sample_set().split(0.2), sides_of(stages)
    assert {sample.dataset for sample in (*training, *held_out, *sides.learnt, *sides.held_out)} == {owner}
    assert len(training) == len(sides.learnt) + len(sides.tuning)


def test_a_large_sweep_runs_in_another_process_and_gives_the_same_drafter(generated, monkeypatch):
    here = generated.stages().ngram()
    shutil.rmtree(here.uri)
    monkeypatch.setattr("draftmill.stages.ngram.MIN_TOKENS_FOR_A_PROCESS", 0)
    monkeypatch.setattr("draftmill.stages.ngram.tune_ngram", lambda *_, **__: pytest.fail("it ran in this process"))
    meters = set()
    with watching(meters.add):
        aside = generated.stages().ngram()
    assert (aside.path, aside.manifest.content, aside.cached) == (here.path, here.manifest.content, False)
    assert [meter.done == meter.total for meter in meters if meter.label == "ngram sweep"] == [True]
