"""Starting SGLang, and starting it again after a crash."""

import json
import logging
import os
import random
import re
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import yaml

from draftmill import __version__
from draftmill.engines.sglang import capture
from draftmill.engines.sglang.command import model_flags
from draftmill.engines.sglang.spool import MAX_BYTES_PER_SERVER
from draftmill.errors import EngineError, StoppedError
from draftmill.recipe import LaunchSettings
from draftmill.recipe.flags import VARIABLE
from draftmill.recipe.yaml_text import parse_yaml
from draftmill.runtime.folders import cache_folder, free_bytes, make_folder, scratch_folder, write_file
from draftmill.runtime.progress import raise_if_stopped
from draftmill.runtime.supervisor import SupervisedProcess
from draftmill.target import Target

logger = logging.getLogger(__name__)

# Below the ports that the kernel hands to outgoing connections, so none takes ours while the weights load.
_PORTS = range(20_000, 30_000)
# A server that has run this long was sound, and earlier crashes are forgotten.
STABLE_SECONDS = 2 * 3600
_SEARCHED_LINES = 200
_TOO_SMALL = "Its memory fraction is too small: take --mem-fraction-static out of engine.launch.args, or raise it"
_REMEDIES = (
    (r"Raise --mem-fraction-static above ([\d.]+\d)", rf"{_TOO_SMALL} well above \1"),
    (r"(?i)(increase|raise) --mem-fraction-static", _TOO_SMALL),
    (r"memory capacity is unbalanced", "Other processes hold memory on some of its GPUs: end them"),
    (
        r"CUDA out of memory|OutOfMemoryError",
        "It ran out of GPU memory: lower --mem-fraction-static in engine.launch.args",
    ),
    (r"No module named '?sglang\b", "Set engine.launch.python to the Python that has SGLang"),
)
"""What SGLang's log says, and what to do about it."""


class LaunchedServer:
    """A server on loopback that ends with this process, however that ends."""

    def __init__(self, target: Target, settings: LaunchSettings, flags: Sequence[str], spool: Path | None) -> None:
        self._target, self._settings = target, settings
        self._cleanup = ExitStack()
        self._scratch = self._cleanup.enter_context(scratch_folder())
        self.spool = spool or self._cleanup.enter_context(scratch_folder(shared_memory())) / "spool"
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [settings.python, "-m", "sglang.launch_server", *model_flags(target)]
        self.api_key = secrets.token_hex(24)  # One that began with a dash would be taken for a flag.
        words, self._hidden = _set_apart(flags, settings)
        config = self._scratch / "secrets.yaml"  # Other users can read a command line.
        write_file(config, json.dumps(self._hidden | {"api-key": self.api_key}).encode())
        self._command += ["--host", "127.0.0.1", "--port", str(port), *words, "--config", str(config)]
        logs = cache_folder("logs")
        make_folder(logs)
        self.log = logs / f"sglang-{time.strftime('%Y%m%d-%H%M%S')}-{port}.log"
        self._process: SupervisedProcess | None = None
        self._recent_starts: list[float] = []
        self._stopped = False
        self._lock = threading.Lock()

    def ensure_running(self) -> None:
        """Start it if it has not been started, or has died, and wait until it is healthy."""
        with self._lock:
            if self._stopped:
                raise StoppedError("SGLang was stopped")
            if self._process and self._process.exit_code is None:
                return
            if self._process:
                self._process.stop()
                if time.monotonic() - self._recent_starts[-1] > STABLE_SECONDS:
                    del self._recent_starts[:-1]
                crashes = len(self._recent_starts)
                if crashes > self._settings.restarts:
                    raise self._failure(self._process, f"died {crashes} times in a row, past engine.launch.restarts")
                logger.warning("SGLang died with exit code %s, and is started again", self._process.exit_code)
            else:
                logger.info("Starting SGLang; its log is %s", self.log)
            self._recent_starts.append(time.monotonic())
            process = self._process = SupervisedProcess(self._command, self.log, self._environment())
        self._wait_until_healthy(process)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._process:
                self._process.stop()
                self._blot_out_secrets()
            self._cleanup.close()

    def _blot_out_secrets(self) -> None:
        """SGLang logs its flags, and hides only some of those that are secret."""
        if values := [value for value in self._hidden.values() if isinstance(value, str) and len(value) > 3]:
            with suppress(OSError), self.log.open("r+b") as log:
                text = log.read()
                for value in values:
                    text = text.replace(value.encode(), b"*" * len(value.encode()))
                log.seek(0)
                log.write(text)

    def _wait_until_healthy(self, process: SupervisedProcess) -> None:
        deadline = time.monotonic() + 60 * self._settings.startup_minutes
        with httpx.Client(trust_env=False, timeout=10) as client:
            while process.exit_code is None:
                raise_if_stopped()
                if time.monotonic() > deadline:
                    raise self._failure(process, "was not ready within engine.launch.startup_minutes")
                with suppress(httpx.RequestError):
                    if client.get(f"{self.url}/health").is_success:
                        self._blot_out_secrets()
                        return
                time.sleep(0.5)
        raise self._failure(process, f"ended with exit code {process.exit_code} before it was ready")

    def _failure(self, process: SupervisedProcess, what: str) -> EngineError:
        self._blot_out_secrets()
        ending = process.log_tail(_SEARCHED_LINES)
        remedy = next((f" {found.expand(text)}." for sign, text in _REMEDIES if (found := re.search(sign, ending))), "")
        return EngineError(f"SGLang {what}.{remedy} {self.log} ends:\n{process.log_tail()}")

    def _environment(self) -> dict[str, str]:
        paths = [str(_install_plugin(self._scratch / "plugin")), os.environ.get("PYTHONPATH", "")]
        # As if its environment were activated: SGLang compiles kernels with the ninja that lies beside its Python.
        programs = [str(Path(shutil.which(self._settings.python) or "").parent), os.environ.get("PATH", "")]
        return {
            **os.environ,
            "PATH": os.pathsep.join(programs),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",
            capture.SPOOL_VARIABLE: str(self.spool),
        }


def _set_apart(flags: Sequence[str], settings: LaunchSettings) -> tuple[list[str], dict[str, Any]]:
    """Gives the words for the command line, and the keys for a config file: each variable's flag, with its value."""
    words: list[str] = []
    keys: dict[str, Any] = {}
    for word in (part for each in flags for part in (each.split("=", 1) if each.startswith("--config=") else [each])):
        if words[-1:] == ["--config"]:  # SGLang takes only one such file.
            try:
                keys = dict(parse_yaml(Path(word).read_bytes()) or {}) | keys
            except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
                raise EngineError(f"engine.launch.args: --config {word} is no readable YAML mapping") from error
            words.pop()
        elif word in settings.args and (variable := VARIABLE.fullmatch(word)):
            value = settings.secrets.get(variable[1], os.environ.get(variable[1]))
            if value is None:
                raise EngineError(f"engine.launch.args: set {variable[1]} in the environment of this host's run")
            if words[-1].startswith("--"):
                keys[words.pop().removeprefix("--")] = value
            else:
                raise EngineError(f"engine.launch.args: {word} must be the only value of its flag")
        else:
            words.append(word)
    return words, keys


def shared_memory() -> Path | None:
    """Gives the folder that is held in memory, if it is large enough. A spool there leaves the disk to the store."""
    folder = Path("/dev/shm")
    return folder if os.access(folder, os.W_OK) and free_bytes(folder) > 4 * MAX_BYTES_PER_SERVER else None


def _install_plugin(folder: Path) -> Path:
    """Gives the plugin as a distribution of one file, so that SGLang's environment needs nothing installed."""
    metadata = folder / f"draftmill_capture-{__version__}.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(capture.__file__, folder / "draftmill_capture.py")
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: draftmill-capture\nVersion: {__version__}\n")
    # Under the name that pyproject.toml uses. SGLang runs one plugin of each name, should both be there.
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\ndraftmill = draftmill_capture:register\n")
    return folder


def _free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise EngineError(f"no free port between {_PORTS.start} and {_PORTS.stop} for SGLang")
