"""Training on several processes: one torchrun for each host, through ssh or Slurm, and the ranks' rendezvous."""

import logging
import os
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from torch import distributed

from draftmill.drafters.hyperparameters import most_micro_batches
from draftmill.errors import RecipeError, StoreError, TrainingError, first_line
from draftmill.recipe import TrainingSettings
from draftmill.registry import DRAFTER_FAMILIES
from draftmill.runtime.children import Child, follow
from draftmill.store import ArtifactWriter, Shard, Store
from draftmill.store.tensors import PT
from draftmill.training.inputs import TrainingInputs
from draftmill.training.rank import PATIENCE

logger = logging.getLogger(__name__)


# It is called as ssh is, with a host and a command. `--overlap` shares the node with the step that may be running us.
_SRUN = 'exec srun --nodes=1 --ntasks=1 --overlap --cpu-bind=none --unbuffered --nodelist="$1" sh -c "$2"'
SRUN = ("sh", "-c", _SRUN, "srun")

_LOOPBACK = "127.0.0.1"
_JOB = "job-"
_THREADS_PER_RANK = 4
"""These threads pack batches. torchrun would allow one."""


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
    settings = job.settings
    writer = store.writer(job.spec)
    address = _address(settings)
    with ExitStack() as stack:
        port = stack.enter_context(_rendezvous(address))
        _discard(writer, [left for left in writer.all_committed() if left.name.startswith(_JOB)])  # By killed runs.
        shard = writer.commit(f"{_JOB}{uuid.uuid4().hex}", job.spec.upstream_content, job.encode(), suffix=PT, rows=0)
        try:
            common = [store.files.uri(), store.locate(job.spec), shard.model_dump_json(), address, str(port)]
            family = [job.family_name, DRAFTER_FAMILIES[job.family_name]]
            hosts = []
            for index, name in enumerate([None, *settings.hosts]):
                arguments = [*common, str(index * settings.processes), str(settings.ranks), *family]
                hosts.append(_start_on_host(name, settings, arguments, stack))
            follow(hosts, on_progress=lambda: _discard(writer, [shard]))  # By then, every rank has its job.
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


def _start_on_host(name: str | None, settings: TrainingSettings, arguments: list[str], resources: ExitStack) -> Child:
    """Starts one torchrun, on the host of that name or else on this one."""
    command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={settings.processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={_LOOPBACK}"]
    command += ["--no-python", "--", sys.executable, "-P", "-m", "draftmill.training.rank", *arguments]
    defaults = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": str(_THREADS_PER_RANK)}
    if _address(settings) == _LOOPBACK:
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if name:
        command = ["env", *(f"{key}={value}" for key, value in defaults.items()), *command]
    remote_shell = [*settings.ssh, name] if name else ()
    label = f"a training process on {name or 'this host'}"
    return Child(label, command, resources, defaults | dict(os.environ), remote_shell)
