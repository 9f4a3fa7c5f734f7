"""A program that was written against commit 6a9b74f, where its calls now go through `compat/`."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from prefect import flow

from draftmill.drafters.eagle3.loader import packed_ahead, stream
from draftmill.drafters.eagle3.plan import plan_epoch
from draftmill.drafters.eagle3.trainer import Schedule, Trainer
from draftmill.flows.result import summarise
from draftmill.inspection.audit import audit
from draftmill.inspection.garbage import find_garbage
from draftmill.inspection.listing import by_output_length, list_samples
from draftmill.inspection.lookup import Lookup
from draftmill.inspection.planning import plan_run
from draftmill.inspection.rates import Rates
from draftmill.report.build import report
from draftmill.stages.comparison import advice, better_drafter, evaluation_in
from draftmill.stages.export import load_export, vllm_command
from draftmill.stages.fitting import prepared
from draftmill.stages.held_out import draw_prompts
from draftmill.stages.ngram_samples import Sides
from draftmill.stages.online import read_into_memory
from draftmill.stages.preflight import open_recipe
from draftmill.stages.room import Amount
from draftmill.stages.train import load_trained, split_three_ways, train_spec
from draftmill.stages.verdicts import VERDICTS, count_verdicts, scale_check
from draftmill.store import Store
from draftmill.store.tables import read_rows
from draftmill.store.tensors import decode_tensors
from draftmill.target.weights import read_embedding, read_head
from draftmill.tasks import stages as tasks
from draftmill.tasks.job import DatasetResults, Job
from draftmill.tasks.report import report_task
from draftmill.tasks.stored import find_dataset_task, latest_task
from draftmill.training.job import TrainingJob
from draftmill.training.loop import run_training
from draftmill.training.selection import Selection

CPU = torch.device("cpu")


@pytest.fixture
def lookup(finished):
    recipe = finished.recipe()
    return Lookup(recipe, open_recipe(recipe))


@pytest.mark.usefixtures("prefect_url")
def test_a_flow_of_the_released_tasks_rebuilds_what_todays_flow_built(finished):
    shutil.rmtree(finished.store / "export")
    shutil.rmtree(finished.store / "evaluate")

    @flow
    def own_flow():
        job, chains = Job(finished.recipe(), "evaluate"), {}
        for dataset in job.recipe.datasets:
            prompts = tasks.tokenize_task.submit(job, dataset).result()
            generations = tasks.generate_task.submit(job, dataset.name, prompts).result()
            tasks.room_task(job, {dataset.name: generations}, True)
            states = tasks.extract_task.submit(job, dataset.name, generations).result()
            verdicts = tasks.validate_task.submit(job, dataset.name, prompts, generations, states).result()
            chains[dataset.name] = find_dataset_task.submit(job, dataset, True).result()
            assert chains[dataset.name] == [prompts, generations, states, verdicts]
        datasets = {
            name: DatasetResults(**dict(zip(DatasetResults.model_fields, chain, strict=True)))
            for name, chain in chains.items()
        }
        trained = tasks.train_task.submit(job, datasets, True).result()
        exported = tasks.export_task.submit(job, trained).result()
        shared = [tasks.ngram_task.submit(job, chains).result(), trained, exported]
        shared.append(tasks.evaluate_task.submit(job, datasets, trained, exported).result())
        latest_task(job, shared)
        result = summarise(job, [*chains["sums"], *chains["stories"], *shared])
        assert report_task.submit(job, result.stages, result.serve_commands, None).result().stage == "report"
        assert list(evaluation_in(map(job.open, shared))) == ["eagle3", "ngram"]
        return result

    result = own_flow()
    assert [stage.path for stage in result.stages] == [stage.path for stage in finished.result.stages]
    assert result.acceptance == pytest.approx(finished.result.acceptance)
    assert list(result.serve_commands) == ["eagle3", "ngram"]


def test_the_released_lookup_finds_audits_plans_and_reports(lookup):
    datasets, checked = [lookup.dataset(dataset) for dataset in lookup.recipe.datasets], lookup.checked
    sums, shared = datasets[0], lookup.drafter(datasets)
    assert [artifact.manifest.spec.stage for artifact in shared] == ["ngram", "train", "export"]
    assert {artifact.path for artifact in (*shared, *sums.artifacts)} <= lookup.visited
    assert lookup.from_prompts("sums", None).generations is None
    assert lookup.from_prompts("sums", lookup.prompts(lookup.recipe.datasets[0])).verdicts.path == sums.verdicts.path
    assert (audit(lookup).faults, find_garbage(checked.store, [lookup])) == ([], [])
    assert all(stage.cached for stage in plan_run(lookup).stages)
    assert Rates(lookup).of("train").assumption is None
    assert report(lookup, datasets, shared).shard("report.html").size > 10_000

    verdicts = list(read_rows(sums.verdicts, prefix=VERDICTS))
    assert count_verdicts(verdicts).items() <= sums.verdicts.manifest.stats.items()
    assert [f.code for f in scale_check(verdicts, sums.extracted)({"scales": [1e6] * 4})] == ["scale_outlier"]
    assert by_output_length(list(list_samples(sums)))[-1].output_tokens == 16
    size = Amount.generated(sums.generations).states_bytes(checked.target.shape, "bf16")
    assert size == pytest.approx(sum(shard.size for shard in sums.states.shards()), rel=0.02)

    held_out = lookup.corpus(datasets).split(0.2)[1]
    assert len(draw_prompts(lookup.corpus(datasets), held_out, checked.target, 2)) == 2
    assert len(Sides.of(lookup.recipe, checked, [data.answered for data in datasets]).held_out) == len(held_out)
    torch.testing.assert_close(load_export(shared[2]).state_dict(), load_trained(shared[1]).state_dict())
    assert vllm_command(checked.target, ".", 3, tp=2).endswith("--tensor-parallel-size 2")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stored drafter was trained on the GPU")
def test_a_released_job_trains_what_todays_stage_does(lookup, tmp_path):
    settings, target = lookup.recipe.training, lookup.checked.target
    datasets = [lookup.dataset(dataset) for dataset in lookup.recipe.datasets]
    corpus, expected = lookup.corpus(datasets), load_trained(lookup.drafter(datasets)[1])
    samples, validation, _ = split_three_ways(settings, target.shape, corpus)
    vocabulary, embedding = expected.t2d.nonzero().flatten(), read_embedding(target)
    job = TrainingJob(
        train_spec(settings, target, corpus), settings, samples, vocabulary, embedding, read_head(target)[vocabulary]
    )
    writer = (store := Store(str(tmp_path / "other"))).writer(job.spec)
    job = prepared(job, validation, writer, partial(read_into_memory, online=None))
    run_training(replace(TrainingJob.decode(job.encode(), lookup.checked.store), weights={}), store, CPU)
    weights = decode_tensors(writer.read(writer.committed("weights", job.spec.upstream_content)))["model"]
    torch.testing.assert_close(weights, expected.state_dict())

    (step, *_) = plan_epoch(samples, batch_tokens=200, lanes=2, seed=0, epoch=0)
    trainer = Trainer(job.first_model(), job.teacher_head, Schedule(1e-3, 0, 1), 2, CPU)
    trainer.step(packed_ahead(stream([step], 200), embedding, CPU), step.supervised_rows)
    assert (len(step.lanes), trainer.steps_done, trainer.steps_skipped) == (2, 1, 0)
    assert Selection(read_into_memory(samples, None), embedding, 2).measure(1, trainer.weights) > 1


def test_a_constant_that_is_set_on_a_released_module_reaches_the_code(monkeypatch):
    from draftmill.data import online

    monkeypatch.setattr("draftmill.stages.online.RECENT_SAMPLES", 5)
    assert online.RECENT_SAMPLES == 5


@pytest.mark.parametrize(("cost", "best"), [(0, "eagle3"), (0.03, "eagle3"), (0.05, "ngram")])
def test_eagle3_must_lead_by_what_its_drafting_costs(cost, best):
    def results(tau):
        return {"tau": tau, "draft_length": 3, "by_dataset": {"empty": {"tau": None}}}

    evaluation = {"eagle3": results(2.2), "ngram": results(2)}
    assert (better_drafter(evaluation, cost), better_drafter(evaluation, cost, "empty")) == (best, None)
    assert advice(evaluation, cost).startswith("Serve the EAGLE-3" if best == "eagle3" else "Serve the n-gram")
