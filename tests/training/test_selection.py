"""The best epoch is kept, and training stops when τ no longer rises."""

from types import SimpleNamespace

import pytest
import torch

from draftmill.drafters.eagle3.drafting import Eagle3Drafter
from draftmill.drafters.stored import load_trained
from draftmill.errors import StoppedError
from draftmill.evaluation.replay import replayed
from draftmill.runtime.devices import default_device
from draftmill.runtime.progress import watching
from draftmill.samples.sources import StoredStates, read_copies
from draftmill.target.weights import read_embedding
from draftmill.training.checkpoints import Checkpoints
from draftmill.training.selection import BestEpoch
from draftmill.training.trainer import Schedule
from tests.support.training import contents, trained

pytestmark = pytest.mark.slow

# So few samples are soon learnt by heart.
OVERFITS = ("training.epochs=40", "training.validation=0.25", "training.accumulation=2")


def test_the_best_epoch_is_exported_also_after_a_resume(validated, monkeypatch):
    # Uphill after a few steps, so that chance can't make the last epoch as good as the best.
    monkeypatch.setattr(Schedule, "learning_rate", lambda _, step: 3e-3 if step < 6 else -2e-2)
    stages = validated.stages(*OVERFITS, f"store={validated.folder / 'other'}")
    unbroken = trained(stages)
    stats, validation = unbroken.manifest.stats, unbroken.manifest.stats["validation"]
    taus = [each["tau"] for each in validation["by_epoch"]]
    assert len(taus) < 40
    assert taus[-1] < max(taus) == taus[validation["best_epoch"] - 1]

    sample_set = stages.sample_set()
    (training, held_out), chosen = sample_set.split(0.2), sample_set.validation(0.2, 0.25, 10**6)
    assert not set(chosen) & set(held_out)
    assert (stats["training_samples"], validation["samples"]) == (len(training) - len(chosen), len(chosen))
    drafter = Eagle3Drafter(load_trained(unbroken), read_embedding(stages.target), default_device())
    assert replayed(drafter, read_copies(StoredStates(), chosen), 3).tau == pytest.approx(max(taus))

    def stop(meter):
        if meter.label == "train" and meter.done == stats["steps"] - 1 and not meter.closed:
            raise StoppedError("by the test")

    with watching(stop), pytest.raises(StoppedError):
        trained(validated.stages(*OVERFITS))
    resumed = trained(validated.stages(*OVERFITS))
    assert resumed.manifest.stats["validation"] == validation
    torch.testing.assert_close(contents(resumed)["model"], contents(unbroken)["model"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="ranks would take GPUs")
@pytest.mark.operations
def test_two_ranks_that_are_fed_online_through_a_small_buffer_stop_together(validated):
    online = "extraction={mode: online, buffer_gb: 0.0002}", "training.processes=2"
    validation = trained(validated.stages(*OVERFITS, *online)).manifest.stats["validation"]
    assert 2 < len(validation["by_epoch"]) < 40


def test_the_validation_samples_stay_within_their_limits(validated):
    sample_set = validated.stages().sample_set()
    assert 100 < sum(sample.tokens for sample in sample_set.validation(0.2, 0.9, 200)) <= 200
    assert len(sample_set.validation(0.2, 0.99, 10**6)) == len(sample_set.split(0.2)[0]) - 1
    lengths = sorted(sample.tokens for sample in sample_set.validation(0.2, 0.9, 10**6))
    short = [sample.tokens for sample in sample_set.validation(0.2, 0.9, 10**6, lengths[-1] - 1)]
    assert sorted(short) == [length for length in lengths if length < lengths[-1]] != []
    assert "validation" not in trained(validated.stages()).manifest.stats  # Too few for the default share.


@pytest.mark.parametrize(
    ("taus", "best", "stalled"),
    [
        ({1: 1.5, 2: 1.4}, 1, None),
        ({1: 1.5, 2: 1.4, 3: 1.5}, 3, 3),
        ({1: 1.5, 2: 1.4, 3: 1.6}, 3, None),
        ({0: 2.0, 1: 1.7, 2: 1.8, 3: 1.9}, 0, None),
    ],
)
def test_patience(taus, best, stalled):
    selection = BestEpoch([], patience=2)
    selection.load_state_dict({"taus": taus})
    assert (selection.best_epoch, selection.stalled_after) == (best, stalled)


def test_once_validation_stalls_the_rate_falls_to_zero_over_one_last_epoch(validated, monkeypatch):
    taus = iter([1.2, 1.5, 1.4, 1.45, 1.6])

    def measure(self, epoch, trainable):
        self.taus[epoch] = next(taus)
        return self.taus[epoch]

    monkeypatch.setattr(BestEpoch, "measure", measure)
    made = trained(validated.stages(*OVERFITS))
    assert made.manifest.stats["validation"]["best_epoch"] == 5
    rates = torch.tensor(contents(made)["history"]["learning_rate"])
    steps = len(rates) // 5
    torch.testing.assert_close(rates[-steps:], rates[-steps] * torch.arange(steps, 0, -1) / steps)
    assert rates[-steps] > 0.9 * rates.max()


@pytest.mark.parametrize(
    ("weights", "seconds", "ends_epoch", "is_due"),
    [
        (10**6, 0, True, True),
        (10**8, 20, True, False),
        (10**8, 101, True, True),
        (10**8, 101, False, False),
        (10**10, 901, False, True),
    ],
)
def test_a_large_drafter_gets_a_checkpoint_after_an_epoch_only_if_that_keeps_enough_work(
    monkeypatch, weights, seconds, ends_epoch, is_due
):
    trainer = SimpleNamespace(model=torch.nn.Linear(weights, 1, bias=False, device="meta"))
    moments = iter([0, seconds])
    monkeypatch.setattr("draftmill.training.checkpoints.time", SimpleNamespace(monotonic=lambda: next(moments)))
    checkpoints = Checkpoints(SimpleNamespace(spec=SimpleNamespace(upstream_content="")), trainer, None, "")
    assert checkpoints.is_due(15, ends_epoch=ends_epoch) == is_due
