from dataclasses import replace

import pytest

from draftmill.drafters.eagle3.trainer import Trainer
from draftmill.errors import EngineError, IntegrityError, RecipeError
from draftmill.store.files import Files
from tests.support.project import with_fault
from tests.support.training import assert_same_training, contents, trained

ONLINE = "extraction.mode=online"


def damaging(stages, damage, which):
    """After validation, so that only the checks on the way to the trainer can see it."""
    chosen = {sample.sample_id for sample in which(stages.corpus().split(0.2)[0])}
    return with_fault(stages, "extract", lambda results: (damage(r) if r.sample_id in chosen else r for r in results))


def test_it_trains_what_stored_states_would_within_its_buffer_and_keeps_no_state(project, monkeypatch):
    buffer, peaks, write = project.folder / "buffer", [], Files.write

    def write_and_measure(files, path, data):
        write(files, path, data)
        peaks.append(sum(Files(str(buffer)).sizes("").values()))

    monkeypatch.setattr(Files, "write", write_and_measure)
    online = trained(project.stages(ONLINE, f"extraction.buffer={buffer}", "extraction.buffer_gb=0.00025"))
    assert 50_000 < max(peaks) <= 250_000
    assert list(buffer.iterdir()) == list((project.store / "extract").rglob("*.pt")) == []
    assert online.manifest.stats["online"] == {"checked": 2 * online.manifest.rows, "left_out": {}}
    assert_same_training(contents(online), contents(trained(project.stages())))


def test_it_resumes_without_extracting_for_finished_steps(project, monkeypatch):
    unbroken = trained(project.stages(ONLINE, f"store={project.folder / 'other'}", "extraction.codec=int8"))
    step = Trainer.step

    def fail_in_the_second_epoch(trainer, *arguments):
        if trainer.steps_done == unbroken.manifest.stats["steps"] - 2:
            raise RuntimeError("injected")
        step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", fail_in_the_second_epoch)
        with pytest.raises(RuntimeError, match="injected"):
            trained(project.stages(ONLINE, "extraction.codec=int8"))
    resumed = trained(project.stages(ONLINE, "extraction.codec=int8"))
    assert resumed.manifest.stats["online"]["checked"] == resumed.manifest.rows
    assert contents(resumed)["history"] == contents(unbroken)["history"]


@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("not_finite", lambda states: replace(states, aux=states.aux / 0)),
        ("scale_outlier", lambda states: replace(states, aux=states.aux * 100)),
        ("unexplained_tokens", lambda states: replace(states, final=-states.final)),
    ],
)
def test_a_damaged_sample_is_left_out_even_if_it_is_a_whole_step(project, code, damage):
    stages = project.stages(ONLINE, "validation.max_quarantined=0.5", "training.batch_tokens=1", "training.epochs=1")
    longest = lambda samples: [max(samples, key=lambda sample: sample.supervised_rows)]  # noqa: E731
    stats = trained(damaging(stages, damage, longest)).manifest.stats
    assert (stats["online"]["left_out"], stats["skipped_steps"]) == ({code: 1}, 0)


def test_too_many_stop_the_training_and_a_wrong_set_up_stops_the_run_before_it(project):
    shifted = lambda states: replace(states, final=states.final.roll(1, 0))  # noqa: E731
    with pytest.raises(IntegrityError, match=r"failed their checks \(.*rows_shifted"):
        trained(damaging(project.stages(ONLINE), shifted, list))
    stages = project.stages(ONLINE, "extraction.layers=[1, 3, 6]")
    with pytest.raises(IntegrityError, match="rows_shifted"):
        with_fault(stages, "extract", lambda results: map(shifted, results)).validate()


def test_the_engines_own_error_ends_the_training(project):
    def crash(_):
        raise EngineError("injected")

    with pytest.raises(EngineError, match="injected"):
        trained(damaging(project.stages(ONLINE), crash, lambda samples: samples[:1]))


def test_a_buffer_that_is_smaller_than_a_batch_is_refused(project):
    with pytest.raises(RecipeError, match=r"extraction.buffer_gb: .* at least 0.001"):
        trained(project.stages(ONLINE, "extraction.buffer_gb=0.00001"))


def test_two_ranks_fed_through_s3_train_what_one_process_does(project, bucket):
    keys = ONLINE, "training.accumulation=2", "training.epochs=1"
    alone = trained(project.stages(*keys, f"store={project.folder / 'other'}"))
    ranks = trained(project.stages(*keys, "training.processes=2", f"extraction.buffer={bucket}"))
    assert_same_training(contents(ranks), contents(alone))
    assert not any(Files(bucket).sizes("").values())
