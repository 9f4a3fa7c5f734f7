import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from draftmill.errors import StoppedError
from draftmill.runtime.progress import watching
from tests.support.training import contents, trained

pytestmark = pytest.mark.slow


def losses_in(folder):
    events = EventAccumulator(str(folder)).Reload()
    assert "tokens_per_second" in events.Tags()["scalars"]
    return [event.value for event in events.Scalars("loss")]


def test_tensorboard_has_each_step_once_after_a_resume(validated):
    def stop_past_the_checkpoint(meter):
        if meter.label == "train" and meter.done == meter.total - 1 and not meter.closed:
            raise StoppedError("by the test")

    with watching(stop_past_the_checkpoint), pytest.raises(StoppedError):
        trained(validated.stages())
    history = contents(trained(validated.stages()))["history"]
    (folder,) = validated.store.glob("tensorboard/*")
    assert losses_in(folder) == pytest.approx(history["loss"])


def test_with_the_store_on_s3_and_weights_and_biases(validated, bucket, monkeypatch):
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(validated.folder))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    stages = validated.stages(f"store={bucket}", "training.wandb_project=drafters")
    history = contents(trained(stages))["history"]
    wandb.teardown()

    (record,) = validated.folder.glob("wandb/offline-run-*/*.wandb")
    assert repr(history["loss"][-1]).encode() in record.read_bytes()
    (file,) = stages.store.files.sizes("tensorboard")
    (copy := validated.folder / file.partition("/")[2]).write_bytes(stages.store.files.read(f"tensorboard/{file}"))
    assert losses_in(copy) == pytest.approx(history["loss"])
