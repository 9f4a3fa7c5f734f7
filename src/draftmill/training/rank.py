"""One process of a training, under torchrun."""

import argparse
import os
import threading
import time
from datetime import timedelta

import torch
from torch import distributed

from draftmill.errors import DraftmillError, TrainingError, WorkerLostError
from draftmill.registry import register_family
from draftmill.runtime.children import reporting_to_parent
from draftmill.store import Shard, Store
from draftmill.training.inputs import TrainingInputs
from draftmill.training.loop import run_training
from draftmill.training.shard_cache import read_shared

PATIENCE = timedelta(hours=1)
"""The others wait while the first rank stores a checkpoint. A dead rank is noticed by its exit, not by this."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("store", "artifact", "job", "address"):
        parser.add_argument(name)
    for name in ("port", "first_rank", "ranks"):
        parser.add_argument(name, type=int)
    # The family's import path comes from the launcher, since nothing in a store may choose what code runs.
    parser.add_argument("family", nargs=2)
    arguments = parser.parse_args()
    register_family(*arguments.family)
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    rank = arguments.first_rank + int(os.environ["LOCAL_RANK"])
    with reporting_to_parent(only_errors=rank != 0):
        try:
            _train(arguments)
        except DraftmillError as error:
            raise (WorkerLostError if isinstance(error, ConnectionError) else TrainingError)(str(error)) from error
    if rank != 0:
        # If gloo frees the last collective's tensor while Python shuts down, the process aborts. torchrun would then
        # end the first rank, which is still storing the weights. See https://github.com/pytorch/pytorch/issues/190489.
        os._exit(0)


def _train(arguments: argparse.Namespace) -> None:
    local_rank = int(os.environ["LOCAL_RANK"])
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{local_rank}" if on_gpu else "cpu")
    if on_gpu:
        if local_rank >= torch.cuda.device_count():
            raise TrainingError(f"training.processes: a host has only {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device)
    store = Store(arguments.store)
    shard = Shard.model_validate_json(arguments.job)
    if store.files.size(f"{arguments.artifact}/{shard.file}") is None:
        raise TrainingError(f"training.hosts: a host does not see this run's files in {store.files.uri()}")
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=distributed.TCPStore(arguments.address, arguments.port, timeout=PATIENCE),  # type: ignore[attr-defined]
        rank=arguments.first_rank + local_rank,
        world_size=arguments.ranks,
        timeout=PATIENCE,
    )
    run_training(TrainingInputs.decode(read_shared(store.files, arguments.artifact, shard), store), store, device)
    distributed.destroy_process_group()


def _exit_with(parent: int) -> None:
    """torchrun gives each rank a session of its own, which the supervisor's signals don't reach."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    main()
