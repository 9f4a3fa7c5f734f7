"""DSpark, DFlash and DFlash2, from a recipe to the report."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import draftmill
from draftmill.drafters.stored import load_trained
from draftmill.runtime.progress import watching
from tests.support.block import KINDS
from tests.support.training import STEADY, assert_same_training, contents

ALL = "drafters=[dspark, dflash, dflash2, eagle3]", "evaluation={live_samples: 6, draft_cost: 0.03, verify_cost: 0.01}"
SHORT = "drafters=dspark", "training.depth=1", "training.anchors=4"
NO_CHECKS = "evaluation={live_samples: 0, sweep_samples: 0}"
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's backward pass is not repeatable to the bit")


@pytest.fixture(scope="module")
def built(prebuilt, tmp_path_factory, prefect_url):
    project = prebuilt.finished(tmp_path_factory.mktemp("blocks"))
    project.planned = draftmill.plan(project.recipe(*ALL))
    project.result = draftmill.run(project.recipe(*ALL))
    return project


@pytest.mark.parametrize("kind", KINDS)
def test_it_drafts_its_whole_block_live_as_in_the_replay(built, kind):
    results, exact = built.result.evaluation[kind], not torch.cuda.is_available()
    assert (results["draft_length"], len(results["by_position"])) == (7, 7)
    assert results["tau"] > 1.1
    assert results["live"]["identical_outputs"] >= (6 if exact else 1)
    assert results["live"]["tau"] == pytest.approx(results["live"]["replay_tau"], rel=0.03 if exact else 0.1)
    assert [(shape["steps"], shape["topk"]) for shape in results["sweep"]["shapes"]] == [(n, 1) for n in range(1, 8)]
    config = json.loads(Path(built.result.drafters[kind], "config.json").read_text())
    assert config["dflash_config"]["target_layer_ids"] == [1, 2, 3, 4]


def test_commands_advice_and_report_give_each_drafter_its_own_length(built):
    result, page = built.result, Path(built.result.report).read_text()
    assert f"{result.drafters['dspark']} --speculative-dspark-block-size 7 " in result.serve_commands["dspark"]
    assert f"{result.drafters['dflash2']} --speculative-num-draft-tokens 8 " in result.serve_commands["dflash2"]
    assert "--speculative-num-draft-tokens 4 " in result.serve_commands["eagle3"]
    best = result.shapes[0]
    assert best.speed_up == pytest.approx(best.tau / (1.03 + 0.01 * best.steps))  # One pass, whatever the length.
    assert "DSpark does best with --speculative-dspark-block-size" in result.shape_advice
    assert all(text in page for text in ("τ, DSpark", "Training curves: DFlash2", "7 drafted by DFlash2, 3 drafted by"))


def test_plan_foresaw_the_exports_and_then_finds_all_cached(built):
    planned = {stage.drafter: stage.bytes for stage in built.planned.stages if stage.stage == "export"}
    for kind in KINDS:
        stored = Path(built.result.drafters[kind], "model.safetensors").stat().st_size
        assert planned[kind] == pytest.approx(stored, rel=0.02)
    assert all(stage.cached for stage in draftmill.plan(built.recipe(*ALL)).stages)


def test_a_recipes_draft_length_holds_for_it_too_and_trains_nothing_again(built):
    stages = draftmill.plan(built.recipe(*ALL, "evaluation.draft_length=3")).stages
    assert [(stage.stage, stage.drafter) for stage in stages if not stage.cached] == [("evaluate", k) for k in KINDS]


def test_its_export_is_evaluated_as_a_saved_drafter_and_trained_on(built):
    folder, tau = built.result.drafters["dflash2"], built.result.acceptance["dflash2"]
    assert draftmill.evaluate(built.recipe(*ALL), folder).acceptance == {"dflash2": pytest.approx(tau, rel=0.02)}

    barely = f"training={{init: {folder}, epochs: 1, learning_rate: 1.0e-8, depth: 3, held_out: 0.2, anchors: 2}}"
    stages = built.stages("drafters=dflash2", barely, NO_CHECKS)
    assert stages.evaluate()["tau"] == pytest.approx(tau, rel=0.02)
    columns = load_trained(stages.train()).fc.weight.norm(dim=0)
    assert columns.max() < 1.01 * columns.min()  # So that a step suits them all.
    assert stages.drafter.warm_start_notes(None) == [f"training.depth is 2, as in {folder}, and not 3"]


@on_a_cpu
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(generated):
    keys = *SHORT, "training.checkpoint_minutes=0", "training.validation=0.2", "extraction.codec=int4"
    unbroken = generated.stages(*keys).train()
    expected = contents(unbroken)
    assert len(unbroken.manifest.stats["validation"]["by_epoch"]) == 2
    shutil.rmtree(unbroken.uri)

    def kill(meter):
        if meter.label == "train" and meter.done == 3 and not meter.closed:
            raise InterruptedError

    with watching(kill), pytest.raises(InterruptedError):
        generated.stages(*keys).train()
    meters = []
    with watching(meters.append):
        torch.testing.assert_close(
            contents(generated.stages(*keys).train())["model"], expected["model"], atol=0, rtol=0
        )
    assert meters[-1].resumed == 3


def test_it_trains_online(generated):
    results = generated.stages(*SHORT, "extraction.mode=online", NO_CHECKS).evaluate()
    assert (results["samples"] > 0, "online" in results, list(generated.store.glob("extract/**/*.pt"))) == (
        True,
        True,
        [],
    )


@pytest.mark.operations
def test_two_ranks_train_what_one_does(generated):
    keys = *SHORT, STEADY, "training.accumulation=2"
    alone = generated.stages(*keys).train()
    expected = contents(alone)
    shutil.rmtree(alone.uri)
    assert_same_training(contents(generated.stages(*keys, "training.processes=2").train()), expected)


@pytest.mark.operations
def test_an_abort_in_another_ranks_shutdown_does_not_lose_the_training(generated, tmp_path_factory, monkeypatch):
    hooks = tmp_path_factory.mktemp("hooks")
    (hooks / "sitecustomize.py").write_text(
        "import atexit, os\n"
        "if os.environ.get('LOCAL_RANK') == '1':\n"
        f"    open({str(hooks / 'planted')!r}, 'w').close()\n"
        "    atexit.register(os.abort)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(hooks))
    trained = generated.stages(*SHORT, "training.accumulation=2", "training.processes=2").train()
    assert (hooks / "planted").exists()
    assert trained.manifest.stats["timing"]["ranks"] == 2
