"""This host's GPUs, as nvidia-smi lists them. Asking torch would need its CUDA build, and memory on a card."""

import csv
import os
import subprocess
from dataclasses import dataclass

CPU = "CPU"
_FIELDS = "index,uuid,name,memory.total,memory.free,compute_cap"


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    """0 for a card that shares the host's memory."""
    free_bytes: int
    compute_capability: str


def list_gpus() -> list[Gpu]:
    """Lists those that CUDA_VISIBLE_DEVICES leaves, in its order."""
    try:
        command = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = list(csv.DictReader(output.splitlines(), _FIELDS.split(","), restval="", skipinitialspace=True))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = filter(None, map(str.strip, visible.split(",")))
        rows = [row for name in names for row in rows if row["index"] == name or row["uuid"].startswith(name)]
    return [Gpu(r["name"], _bytes(r["memory.total"]), _bytes(r["memory.free"]), r["compute_cap"]) for r in rows]


def card_name() -> str:
    """Names this host's first GPU, or gives `CPU`."""
    return next((gpu.name for gpu in list_gpus()), CPU)


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) << 20 if mebibytes.isdecimal() else 0
