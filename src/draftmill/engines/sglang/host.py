"""What a launched SGLang finds on this host: its Python, its GPUs and its spool."""

import subprocess
import tempfile
from pathlib import Path

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.sglang.checks import TESTED_VERSIONS
from draftmill.engines.sglang.launcher import shared_memory
from draftmill.engines.sglang.memory import fit_to_gpus
from draftmill.errors import EngineError
from draftmill.gpus import list_gpus
from draftmill.recipe import EngineSettings
from draftmill.target import Target
from draftmill.target.weight_files import weight_sizes

_PRINT_VERSION = "import importlib.metadata as m; print(m.version('sglang'))"


def fit_here(settings: EngineSettings, target: Target, drafter_bytes: int = 0) -> MemoryFit | None:
    gpus = list_gpus() if settings.launch else []
    return fit_to_gpus(settings, target, sum(weight_sizes(target).values()) + drafter_bytes, gpus) if gpus else None


def fitted(settings: EngineSettings, fit: MemoryFit | None) -> EngineSettings:
    if fit is None or settings.launch is None:
        return settings
    launch = settings.launch.model_copy(update={"args": (*settings.launch.args, *fit.flags)})
    return settings.model_copy(update={"launch": launch, "concurrency": fit.concurrency})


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
