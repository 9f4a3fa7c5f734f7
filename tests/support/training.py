"""Running the train stage, and one rank of a training by hand."""

import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from torch import distributed

from draftmill.drafters.planned import PlannedDrafter
from draftmill.recipe import TrainingSettings
from draftmill.recipe.drafters import TrainedDrafter
from draftmill.store.tensors import decode_tensors
from draftmill.training.trainer import Schedule
from tests.support.eagle3 import random_drafter, random_sample, take_step, trainer_for

# For comparing whole runs under different ranks. Within a few steps, Muon magnifies the last bits a hundred times.
STEADY = "training.optimizer=adamw"


def trained(stages):
    return stages.train()


def contents(artifact):
    return decode_tensors(artifact.read(artifact.shard("weights")))


def assert_same_training(ours, expected):
    """Ranks add in another order, so the last bits differ. One step moves a weight by 2e-3."""
    for name, series in expected["history"].items():
        assert ours["history"][name] == pytest.approx(series, rel=1e-3), name
    torch.testing.assert_close(ours["model"], expected["model"], atol=1e-4, rtol=0)


def rank_processes():
    """Among those that these tests started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[3:4] == ["draftmill.training.rank"]:
                found.append(process)
    return found


def three_steps(rank=None):
    """Rank 0 has two batches to rank 1's one, then rank 1 has nothing, then rank 0. Without a rank, it does all."""
    model, _, head = random_drafter()
    trainer = trainer_for(model, head, Schedule(1e-2, 0, 3), 3, torch.device("cpu"), optimizer="muon")
    a, b, c, d = (random_sample(model.config, 3 + seed, 2 + 9 * seed, seed) for seed in range(4))
    for by_rank in [([[a, d], [c]], [[b]]), ([[b, c]], []), ([], [[a], [d]])]:
        everything = [sample for batches in by_rank for batch in batches for sample in batch]
        take_step(trainer, [everything] if rank is None else by_rank[rank], everything)
    return {"model": model.state_dict(), "history": trainer.history, "muon": trainer.state_dict()["muon"]["state"]}


@contextmanager
def one_of_two(rank, file):
    distributed.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    try:
        yield
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    with one_of_two(1, sys.argv[1]):
        torch.save(three_steps(1), sys.argv[2])


def planned(family, target, layers=None, **keys):
    """A new drafter with these `training` keys, planned for little data."""
    entry = TrainedDrafter(name=family, family=family, layers=layers, training=TrainingSettings(**keys))
    return PlannedDrafter.of(entry, target, None, None).for_data(1000)
