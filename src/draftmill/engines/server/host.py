"""What a launched server finds on this host: its Python, its GPUs and its spool."""

import os
import subprocess
import tempfile
from pathlib import Path

from draftmill.engines.serving import Program
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.runtime.folders import free_bytes
from draftmill.runtime.gpus import list_gpus
from draftmill.target import Target
from draftmill.target.weight_files import weight_sizes

MAX_BYTES_PER_SERVER = 4_000_000_000
"""The most states that are on their way from one server."""
SHARED_MEMORY = Path("/dev/shm")
_MOST_SHARED_WEIGHTS = 0.35


def installed_version(program: Program, settings: EngineSettings, section: str = "engine") -> str:
    """Asks the engine's Python. Raises an EngineError unless it has a version that capture may use."""
    assert settings.launch
    python = settings.launch.python
    try:
        command = [python, "-c", f"import importlib.metadata as m; print(m.version('{program.kind}'))"]
        version = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()[-1]
    except OSError as error:
        raise EngineError(
            f"can't run {python}: {error.strerror}; set {section}.launch.python to {program.title}'s Python"
        ) from None
    except (subprocess.SubprocessError, IndexError):
        raise EngineError(
            f"{python} has no {program.title}; set {section}.launch.python to the Python that has it"
        ) from None
    check_version(program, version, settings, f"{python} has")
    return version


def check_version(program: Program, version: str, settings: EngineSettings, who_has: str) -> None:
    release = version.partition("+")[0]  # What follows names the build, as in +cu130.
    if release not in program.tested_versions and not settings.allow_untested_version:
        raise EngineError(
            f"{who_has} {program.title} {version}, and capture is tested on {', '.join(program.tested_versions)}; "
            "use that, or set engine.allow_untested_version"
        )


def weight_bytes(target: Target) -> int:
    return sum(weight_sizes(target).values())


def gpus_after_trainer(program: Program, launch: LaunchSettings, target: Target, trainer_gpus: int) -> range | None:
    """Places a server that runs while the trainer does: on later GPUs if there are enough.

    Gives None if it is to take half of each of the trainer's.
    """
    gpus = list_gpus()
    if trainer_gpus + launch.gpus <= len(gpus):
        return range(trainer_gpus, trainer_gpus + launch.gpus)
    if weight_bytes(target) / launch.tp < _MOST_SHARED_WEIGHTS * gpus[0].total_bytes:
        return None
    raise EngineError(
        f"online, {program.title} runs beside the trainer, and this host's {len(gpus)} GPUs have no room for both; "
        "use engine.urls on another host, fewer training.processes, or stored states"
    )


def shared_memory() -> Path | None:
    """Gives the folder that is held in memory, if it is large enough. A spool there leaves the disk to the store."""
    is_usable = os.access(SHARED_MEMORY, os.W_OK) and free_bytes(SHARED_MEMORY) > 4 * MAX_BYTES_PER_SERVER
    return SHARED_MEMORY if is_usable else None


def spool_place(settings: EngineSettings) -> Path:
    return Path(settings.spool or shared_memory() or tempfile.gettempdir())
