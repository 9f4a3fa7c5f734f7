"""One process of a training, under torchrun. It tells the launcher what happens through lines on standard output."""

import argparse
import json
import logging
import os
import sys
import threading
import time
from datetime import timedelta

import torch
from torch import distributed

from draftmill.errors import DraftmillError, TrainingError
from draftmill.registry import register_family
from draftmill.runtime.devices import rank_and_ranks
from draftmill.runtime.progress import Meter, watching
from draftmill.store import Shard, Store
from draftmill.training.inputs import TrainingInputs
from draftmill.training.loop import run_training
from draftmill.training.shard_cache import read_shared

MARK = "draftmill-rank: "
PATIENCE = timedelta(hours=1)
"""The others wait while the first rank stores a checkpoint. A dead rank is noticed by its exit, not by this."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("store", "artifact", "job", "address"):
        parser.add_argument(name)
    for name in ("port", "first_rank", "ranks"):
        parser.add_argument(name, type=int)
    # The family's import path comes from the launcher, since nothing in a store may choose what code runs.
    parser.add_argument("family", nargs="*")
    arguments = parser.parse_args()
    if arguments.family:
        register_family(*arguments.family)
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    logger = logging.getLogger("draftmill")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Forwarder())
    try:
        with watching(_tell_progress):
            _train(arguments)
    except DraftmillError as error:
        _tell(error=str(error), is_transient=isinstance(error, ConnectionError))
        os._exit(1)  # A tidy exit would wait for the other ranks.


def _train(arguments: argparse.Namespace) -> None:
    local_rank, on_gpu = int(os.environ["LOCAL_RANK"]), torch.cuda.is_available()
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


def _tell(**message: object) -> None:
    os.write(sys.stdout.fileno(), f"\n{MARK}{json.dumps(message)}\n".encode())


def _tell_progress(meter: Meter) -> None:
    if distributed.get_rank() == 0 and not meter.closed:
        _tell(total=meter.total, done=meter.done, note=meter.note)


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if rank_and_ranks()[0] == 0:
            _tell(level=record.levelno, text=record.getMessage())


if __name__ == "__main__":
    main()
