"""Training on the nodes of a Slurm allocation, through `srun`."""

import os
import socket
import subprocess
from functools import cache

from draftmill.drafters.training_defaults import most_micro_batches
from draftmill.errors import RecipeError, first_line
from draftmill.recipe import TrainingSettings

# It is called as ssh is, with a host and a command. `--overlap` shares the node with the step that may be running us.
_SRUN = 'exec srun --nodes=1 --ntasks=1 --overlap --cpu-bind=none --unbuffered --nodelist="$1" sh -c "$2"'
SRUN = ("sh", "-c", _SRUN, "srun")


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
