import shutil
from dataclasses import replace

import pytest

from draftmill.errors import EngineError, IntegrityError, RecipeError, StoreUnreachableError
from draftmill.stages.train import train_drafter
from draftmill.store.files import Files
from draftmill.training.state_buffer import StateBuffer
from draftmill.training.trainer import Trainer
from tests.support.project import with_fault
from tests.support.training import STEADY, assert_same_training, contents, trained

pytestmark = pytest.mark.slow

ONLINE = "extraction.mode=online"


def damaging(stages, damage, which):
    """After validation, so that only the checks on the way to the trainer can see it."""
    chosen = {sample.sample_id for sample in which(stages.sample_set().split(0.2)[0])}
    return with_fault(stages, "extract", lambda results: (damage(r) if r.sample_id in chosen else r for r in results))


def test_it_trains_what_stored_states_would_within_its_buffer_and_keeps_no_state(generated, monkeypatch):
    buffer, peaks, write = generated.folder / "buffer", [], Files.write

    def write_and_measure(files, path, data):
        write(files, path, data)
        peaks.append(sum(Files(str(buffer)).sizes("").values()))

    monkeypatch.setattr(Files, "write", write_and_measure)
    online = trained(generated.stages(ONLINE, f"extraction.buffer={buffer}", "extraction.buffer_gb=0.00025"))
    assert 50_000 < max(peaks) <= 250_000
    assert list(buffer.iterdir()) == list((generated.store / "extract").rglob("*.pt")) == []
    # Once for the fits, and once in each epoch.
    assert online.manifest.stats["online"] == {"checked": 3 * online.manifest.rows, "left_out": {}}
    assert_same_training(contents(online), contents(trained(generated.stages())))


def test_it_resumes_without_extracting_for_finished_steps_and_remembers_what_they_left_out(generated, monkeypatch):
    keys = ONLINE, "extraction.codec=int8", "validation.max_quarantined=0.5"
    step = Trainer.step

    def with_one_damaged(*more):
        first = lambda samples: [min(samples, key=lambda sample: sample.sample_id)]  # noqa: E731
        return damaging(generated.stages(*keys, *more), lambda states: replace(states, aux=states.aux / 0), first)

    def fail_in_the_second_epoch(trainer, *arguments):
        if trainer.steps_done == unbroken.manifest.stats["steps"] - 2:
            raise RuntimeError("injected")
        step(trainer, *arguments)

    unbroken = trained(with_one_damaged(f"store={generated.folder / 'other'}"))
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", fail_in_the_second_epoch)
        with pytest.raises(RuntimeError, match="injected"):
            trained(with_one_damaged())
    shutil.copytree(generated.store, generated.folder / "copy")
    assert contents(trained(with_one_damaged()))["history"] == contents(unbroken)["history"]
    # The second epoch alone: the fits are stored.
    mended = trained(generated.stages(*keys, f"store={generated.folder / 'copy'}")).manifest
    assert mended.stats["online"] == {"checked": mended.rows, "left_out": {"not_finite": 1}}


@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("not_finite", lambda states: replace(states, aux=states.aux / 0)),
        ("scale_outlier", lambda states: replace(states, aux=states.aux * 100)),
        ("unexplained_tokens", lambda states: replace(states, final=-states.final)),
    ],
)
def test_a_damaged_sample_is_left_out_even_if_it_is_a_whole_step(generated, code, damage):
    stages = generated.stages(ONLINE, "validation.max_quarantined=0.5", "training.batch_tokens=1", "training.epochs=1")
    longest = lambda samples: [max(samples, key=lambda sample: sample.supervised_rows)]  # noqa: E731
    stats = trained(damaging(stages, damage, longest)).manifest.stats
    assert (stats["online"]["left_out"], stats["skipped_steps"]) == ({code: 1}, 1)


def test_too_many_stop_the_training_and_a_wrong_set_up_stops_the_run_before_it(generated):
    shifted = lambda states: replace(states, final=states.final.roll(1, 0))  # noqa: E731
    with pytest.raises(IntegrityError, match=r"failed their checks \(.*rows_shifted"):
        trained(damaging(generated.stages(ONLINE), shifted, list))
    stages = generated.stages(ONLINE, "extraction.layers=[1, 3, 6]")
    with pytest.raises(IntegrityError, match="rows_shifted"):
        with_fault(stages, "extract", lambda results: map(shifted, results)).validate()
    assert generated.stages(ONLINE, "extraction.layers=[1, 3, 6]").validate().manifest.stats["damaged"] == 0


def test_an_engine_that_goes_wrong_is_stopped_before_a_datasets_ceiling(generated, monkeypatch):
    monkeypatch.setattr("draftmill.samples.online.RECENT_SAMPLES", 4)
    stages = generated.stages(ONLINE, "validation.max_quarantined=0.5")
    with pytest.raises(IntegrityError, match="of the last 4 samples"):
        trained(damaging(stages, lambda states: replace(states, aux=states.aux / 0), list))


def test_the_trainer_does_not_wait_for_a_feeder_that_lost_the_buffer_for_a_while(generated, monkeypatch):
    close, faults = StateBuffer.close, [StoreUnreachableError("injected")] * 3

    def fail(*arguments):
        raise faults.pop()

    monkeypatch.setattr(StateBuffer, "put", fail)
    monkeypatch.setattr(StateBuffer, "close", lambda buffer: fail() if faults else close(buffer))
    with pytest.raises(StoreUnreachableError, match="injected"):
        trained(generated.stages(ONLINE))


def test_the_engines_own_error_ends_the_training(generated):
    def crash(_):
        raise EngineError("injected")

    with pytest.raises(EngineError, match="injected"):
        trained(damaging(generated.stages(ONLINE), crash, lambda samples: samples[:1]))


def test_a_buffer_that_is_smaller_than_a_batch_is_refused(generated):
    with pytest.raises(RecipeError, match=r"extraction.buffer_gb: .* at least 0.001"):
        trained(generated.stages(ONLINE, "extraction.buffer_gb=0.00001"))


@pytest.mark.operations
def test_two_ranks_fed_through_s3_train_what_one_process_does(generated, bucket):
    keys = ONLINE, STEADY, "training.accumulation=2", "training.epochs=1"
    alone = trained(generated.stages(*keys, f"store={generated.folder / 'other'}"))
    ranks = trained(generated.stages(*keys, "training.processes=2", f"extraction.buffer={bucket}"))
    assert_same_training(contents(ranks), contents(alone))
    assert not any(Files(bucket).sizes("").values())


def test_extraction_ends_with_the_training_though_the_buffer_has_room(generated, monkeypatch):
    stages = generated.stages(ONLINE, "training.epochs=200")
    online = stages.source(sample_set := stages.sample_set())
    monkeypatch.setattr(Trainer, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_drafter(stages.store, stages.drafter, sample_set, online)
    assert online.stats["checked"] < 100 * len(sample_set.split(0.2)[0])


def test_held_out_samples_that_fail_are_counted(generated):
    keys = ONLINE, "validation.max_quarantined=0.5", "evaluation={live_samples: 0, sweep_samples: 0}"
    stages = generated.stages(*keys)
    trained(stages)
    held_out = stages.sample_set().split(0.2)[1]
    broken = {sample.sample_id for sample in held_out[:2]}
    with_fault(
        stages, "extract", lambda all_: (replace(r, aux=r.aux / 0) if r.sample_id in broken else r for r in all_)
    )
    results = stages.evaluate()
    assert (results["samples"], results["online"]["left_out"]) == (len(held_out) - 2, {"not_finite": 2})
