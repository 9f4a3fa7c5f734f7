"""Training on several processes: one torchrun for each host, through ssh or Slurm, and the ranks' rendezvous."""

import json
import logging
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from torch import distributed

from draftmill.drafters.hyperparameters import most_micro_batches
from draftmill.errors import RecipeError, StoreError, TrainingError, WorkerLostError, first_line
from draftmill.recipe import TrainingSettings
from draftmill.registry import DRAFTER_FAMILIES
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.progress import Meter, raise_if_stopped, track
from draftmill.runtime.supervisor import SupervisedProcess
from draftmill.store import ArtifactWriter, Shard, Store
from draftmill.store.tensors import PT
from draftmill.training.inputs import TrainingInputs
from draftmill.training.rank import MARK, PATIENCE

logger = logging.getLogger(__name__)


# It is called as ssh is, with a host and a command. `--overlap` shares the node with the step that may be running us.
_SRUN = 'exec srun --nodes=1 --ntasks=1 --overlap --cpu-bind=none --unbuffered --nodelist="$1" sh -c "$2"'
SRUN = ("sh", "-c", _SRUN, "srun")

_LOOPBACK, _JOB = "127.0.0.1", "job-"
_THREADS_PER_RANK = 4
"""For packing batches. torchrun would allow one."""


def on_allocation(settings: TrainingSettings) -> TrainingSettings:
    """Adds as many of the allocation's other nodes as a step has batches for, unless the recipe names its hosts."""
    if "hosts" in settings.model_fields_set or not (others := other_nodes()):
        return settings
    hosts = others[: most_micro_batches(settings) // settings.processes - 1]
    return settings.model_copy(update={"hosts": tuple(hosts), "ssh": SRUN}) if hosts else settings


def other_nodes() -> list[str]:
    """Lists the nodes that share an allocation with this one. On a login node, there are none."""
    nodes = allocated_nodes()
    own = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    return [node for node in nodes if node != own] if own in nodes else []


def allocated_nodes() -> list[str]:
    if os.environ.get("SLURM_JOB_NUM_NODES") == "1" or not (node_list := os.environ.get("SLURM_JOB_NODELIST")):
        return []
    return _expand(node_list)


@cache
def _expand(node_list: str) -> list[str]:
    try:
        command = ["scontrol", "show", "hostnames", node_list]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError) as error:
        raise RecipeError(
            f"training.hosts: can't list the nodes of this Slurm allocation: {first_line(error)}. "
            "To train on this host alone, set it to []"
        ) from None


def launch_training(job: TrainingInputs, store: Store) -> None:
    """Runs `run_training` in every rank. When any rank ends early, all are ended."""
    settings, writer = job.settings, store.writer(job.spec)
    address = _address(settings)
    with ExitStack() as stack:
        port = stack.enter_context(_rendezvous(address))
        _discard(writer, [left for left in writer.all_committed() if left.name.startswith(_JOB)])  # By killed runs.
        shard = writer.commit(f"{_JOB}{uuid.uuid4().hex}", job.spec.upstream_content, job.encode(), suffix=PT, rows=0)
        logs = stack.enter_context(scratch_folder())
        try:
            common = [store.files.uri(), store.locate(job.spec), shard.model_dump_json(), address, str(port)]
            family, hosts = [job.family_name, DRAFTER_FAMILIES[job.family_name]], []
            for index, name in enumerate([None, *settings.hosts]):
                arguments = [*common, str(index * settings.processes), str(settings.ranks), *family]
                hosts.append(_Host(name, settings, arguments, logs / f"{index}.log", stack))
            _follow(hosts, on_start=lambda: _discard(writer, [shard]))
        finally:
            _discard(writer, [shard])


def _discard(writer: ArtifactWriter, jobs: list[Shard]) -> None:
    """A job has the first weights, the embedding and the validation states, which are gigabytes."""
    with suppress(StoreError):
        for shard in jobs:
            writer.discard(shard)


def _address(settings: TrainingSettings) -> str:
    return settings.address or (socket.gethostname() if settings.hosts else _LOOPBACK)


@contextmanager
def _rendezvous(address: str) -> Iterator[int]:
    """Starts the ranks' key-value store, and yields its port. torchrun's own would listen on every interface."""
    try:
        listener = socket.create_server((address, 0))
    except OSError as error:
        raise TrainingError(f"training.address: can't listen on {address}: {error.strerror}") from None
    port = listener.getsockname()[1]
    server = distributed.TCPStore(  # type: ignore[attr-defined]
        address, port, is_master=True, timeout=PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    try:
        yield port
    finally:
        del server


class _Host:
    def __init__(
        self, name: str | None, settings: TrainingSettings, arguments: list[str], log: Path, resources: ExitStack
    ) -> None:
        self.name = name or "this host"
        command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={settings.processes}"]
        command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={_LOOPBACK}"]
        command += ["--no-python", "--", sys.executable, "-P", "-m", "draftmill.training.rank", *arguments]
        defaults = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": str(_THREADS_PER_RANK)}
        if _address(settings) == _LOOPBACK:
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if name:
            command = ["env", *(f"{key}={value}" for key, value in defaults.items()), *command]
        remote_shell = [*settings.ssh, name] if name else ()
        self.process = SupervisedProcess(command, log, defaults | dict(os.environ), remote_shell)
        resources.enter_context(self.process)
        self._log: BinaryIO = resources.enter_context(log.open("rb"))
        self._unfinished = b""
        self.last_words: list[str] = []

    def messages(self) -> Iterator[dict[str, Any]]:
        *lines, self._unfinished = (self._unfinished + self._log.read()).split(b"\n")
        for line in (line.decode(errors="replace").rstrip() for line in lines):
            if line.startswith(MARK):
                yield json.loads(line.removeprefix(MARK))
            elif line:
                self.last_words = [*self.last_words[-59:], line]


def _follow(hosts: list[_Host], on_start: Callable[[], None]) -> None:
    """`on_start` is called once every rank has its job."""
    meter: Meter | None = None
    with ExitStack() as stack:
        while True:
            raise_if_stopped()
            codes = [host.process.exit_code for host in hosts]  # First, so that no last message is missed.
            for message in (message for host in hosts for message in host.messages()):
                if "error" in message:
                    raise (WorkerLostError if message["is_transient"] else TrainingError)(message["error"])
                if "text" in message:
                    logger.log(message["level"], "%s", message["text"])
                elif meter is None:
                    on_start()
                    meter = stack.enter_context(track("train", "steps", message["total"], resumed=message["done"]))
                else:
                    meter.advance(message["done"] - meter.done, message["note"])
            for host, code in zip(hosts, codes, strict=True):
                if code:
                    log = "\n".join(host.last_words)
                    raise WorkerLostError(f"a training process on {host.name} died. Its log ends:\n{log}")
            if all(code == 0 for code in codes):
                return
            time.sleep(0.1)
