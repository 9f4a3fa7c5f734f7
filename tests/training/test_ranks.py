"""Two gloo ranks against one process."""

import subprocess
import sys

import pytest
import torch

from draftmill.errors import RecipeError, StoppedError, WorkerLostError
from draftmill.runtime.progress import watching
from draftmill.stages.train import training_spec
from tests.support.training import (
    STEADY,
    assert_same_training,
    contents,
    one_of_two,
    rank_processes,
    three_steps,
    trained,
)
from tests.test_supervisor import is_running

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="ranks would take GPUs")]


def test_the_update_is_one_processs_also_when_shares_are_uneven_or_empty(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", "tests.support.training", tmp_path / "meeting", tmp_path / "result"]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath), one_of_two(0, tmp_path / "meeting"):
        first = three_steps(0)
    torch.testing.assert_close(torch.load(tmp_path / "result"), first, atol=0, rtol=0)
    assert_same_training(first, alone := three_steps())
    # Of every matrix, and not only of its own, or the first rank's checkpoint would not resume elsewhere.
    torch.testing.assert_close(first["muon"], alone["muon"], atol=1e-5, rtol=0)


@pytest.mark.operations
def test_a_dead_rank_ends_the_others_and_a_run_resumes_under_any_number(validated):
    settings = (STEADY, "training.accumulation=2", "training.epochs=12", "training.checkpoint_minutes=0")
    unbroken = contents(trained(validated.stages(*settings, f"store={validated.folder / 'other'}")))
    starts, ranks, listening = [], [], set()

    def watch(meter):
        if meter.label != "train" or meter.closed:
            return
        if not meter.advanced:
            starts.append(meter.resumed)
        elif len(starts) == 1 and meter.done == 2:
            raise StoppedError("by the test")
        elif len(starts) == 2 and meter.advanced >= 2 and not ranks:
            assert not list(validated.store.glob("train/*/job-*"))  # Neither this run's nor the killed one's.
            ranks.extend(rank_processes())
            family = [*ranks, *ranks[0].parents()[:3]]
            listening.update(
                c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"
            )
            ranks[1].kill()

    with watching(watch):
        with pytest.raises(StoppedError):
            trained(validated.stages(*settings))
        stages = validated.stages(*settings)
        killed = stages.store.writer(training_spec(stages.drafter, stages.sample_set()))
        killed.commit("job-killed", "", b"left behind", suffix=".pt", rows=0)
        with pytest.raises(WorkerLostError, match="a training process on this host died") as lost:
            trained(validated.stages(*settings, "training.processes=2"))
        assert (len(ranks), any(map(is_running, ranks)), listening) == (2, False, {"127.0.0.1"})
        assert isinstance(lost.value, ConnectionError)  # Which is what a task retries.
        resumed = contents(trained(validated.stages(*settings)))

    assert starts[:2] == [0, 2]
    assert 4 <= starts[2] < len(unbroken["history"]["loss"])
    assert_same_training(resumed, unbroken)
    assert sorted(file.name.split("-")[0] for file in validated.store.glob("train/*/*.pt")) == ["history", "weights"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["training={processes: 2, accumulation: 1}"], "training.accumulation: 1 leaves some of 2 processes idle"),
        (["training.hosts=[-oProxyCommand=x]"], "training.hosts"),
        (["training={hosts: [b], accumulation: 2, ssh: [nowhere]}"], "training.ssh: no such program"),
    ],
)
def test_a_mistake_is_found_before_any_work(project, settings, cause):
    with pytest.raises(RecipeError, match=cause):
        project.stages(*settings)
