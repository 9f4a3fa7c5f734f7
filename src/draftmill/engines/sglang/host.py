"""What a launched SGLang finds on this host: its Python, its GPUs and its spool."""

import subprocess
import tempfile
from pathlib import Path

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.sglang.checks import TESTED_VERSIONS
from draftmill.engines.sglang.launcher import shared_memory
from draftmill.engines.sglang.memory import fit_to_gpus
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from draftmill.recipe.flags import value_of
from draftmill.runtime.gpus import list_gpus
from draftmill.target import Target
from draftmill.target.weight_files import weight_sizes

_MOST_SHARED_WEIGHTS = 0.35
_PRINT_VERSION = "import importlib.metadata as m; print(m.version('sglang'))"


def fit_here(settings: EngineSettings, target: Target, drafter_bytes: int = 0) -> MemoryFit | None:
    gpus = list_gpus() if settings.launch else []
    return fit_to_gpus(settings, target, sum(weight_sizes(target).values()) + drafter_bytes, gpus) if gpus else None


def fitted(settings: EngineSettings, fit: MemoryFit | None) -> EngineSettings:
    if fit is None or settings.launch is None:
        return settings
    launch = settings.launch.model_copy(update={"args": (*settings.launch.args, *fit.flags)})
    return settings.model_copy(update={"launch": launch, "concurrency": fit.concurrency})


def beside_trainer(settings: EngineSettings, target: Target, trainer_gpus: int) -> EngineSettings:
    """Places a server that runs while the trainer does: on later GPUs if there are enough, or else on half of each."""
    launch = settings.launch
    gpus = list_gpus() if trainer_gpus else []
    if not (launch and gpus) or value_of(launch.args, "--base-gpu-id", "--mem-fraction-static"):
        return settings
    if trainer_gpus + launch.tp <= len(gpus):
        flags = "--base-gpu-id", str(trainer_gpus)
    elif sum(weight_sizes(target).values()) / launch.tp < _MOST_SHARED_WEIGHTS * gpus[0].total_bytes:
        flags = "--mem-fraction-static", "0.5"
    else:
        raise EngineError(
            f"online, SGLang runs beside the trainer, and this host's {len(gpus)} GPUs have no room for both; "
            "use engine.urls on another host, fewer training.processes, or stored states"
        )
    return settings.model_copy(update={"launch": launch.model_copy(update={"args": (*launch.args, *flags)})})


def installed_version(settings: EngineSettings) -> str:
    """Asks SGLang's Python. Raises an EngineError unless it has a version that capture may use."""
    assert settings.launch
    python = settings.launch.python
    try:
        command = [python, "-c", _PRINT_VERSION]
        version = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()[-1]
    except OSError as error:
        raise EngineError(
            f"can't run {python}: {error.strerror}; set engine.launch.python to SGLang's Python"
        ) from None
    except (subprocess.SubprocessError, IndexError):
        raise EngineError(f"{python} has no SGLang; set engine.launch.python to the Python that has it") from None
    if version not in TESTED_VERSIONS and not settings.allow_untested_version:
        raise EngineError(
            f"{python} has SGLang {version}, and capture is tested on {', '.join(TESTED_VERSIONS)}; "
            "install that, or set engine.allow_untested_version"
        )
    return version


def spool_place(settings: EngineSettings) -> Path:
    return Path(settings.spool or shared_memory() or tempfile.gettempdir())
