"""Starting a server, and starting it again after a crash."""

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
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import yaml

from draftmill.engines.serving import Program
from draftmill.errors import EngineError, StoppedError
from draftmill.recipe import LaunchSettings
from draftmill.recipe.flags import VARIABLE
from draftmill.recipe.yaml_text import parse_yaml
from draftmill.runtime.folders import cache_folder, make_folder, scratch_folder, write_file
from draftmill.runtime.progress import raise_if_stopped
from draftmill.runtime.supervisor import SupervisedProcess
from draftmill.target import Target

logger = logging.getLogger(__name__)

# Below the ports that the kernel hands to outgoing connections, so none takes ours while the weights load.
_PORTS = range(20_000, 30_000)
# A server that has run this long was sound, and earlier crashes are forgotten.
STABLE_SECONDS = 2 * 3600
_SEARCHED_LINES = 200


class LaunchedServer(ABC):
    """A server on loopback that needs a key, and ends with this process, however that ends."""

    program: Program
    remedies: Sequence[tuple[str, str]]
    """What its log may say, and what to do about that."""

    def __init__(self, target: Target, settings: LaunchSettings, flags: Sequence[str], spool: Path) -> None:
        self._target = target
        self._settings = settings
        self._cleanup = ExitStack()
        self._scratch = self._cleanup.enter_context(scratch_folder())
        self.spool = spool
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.api_key = secrets.token_hex(24)  # One that began with a dash would be taken for a flag.
        words, self._hidden = _set_apart(flags, settings)
        config = self._scratch / "secrets.yaml"  # Other users can read a command line.
        write_file(config, json.dumps(self._hidden | {"api-key": self.api_key}).encode())
        address = "--host", "127.0.0.1", "--port", str(port)
        self._command = [settings.python, *self._arguments(), *address, *words, "--config", str(config)]
        logs = cache_folder("logs")
        make_folder(logs)
        self.log = logs / f"{self.program.kind}-{time.strftime('%Y%m%d-%H%M%S')}-{port}.log"
        self._process: SupervisedProcess | None = None
        self._recent_starts: list[float] = []
        self._stopped = False
        self._lock = threading.Lock()

    @abstractmethod
    def _arguments(self) -> list[str]:
        """Gives the words after the Python: the module, the model, and the flags that only a launched one has."""

    @abstractmethod
    def _install_plugin(self, folder: Path) -> dict[str, str]:
        """Copies our code for the server into a folder on its path. Gives the variables that it is to run with."""

    def _root_cause(self) -> str:
        """Gives the error that ended it, if the end of its log would not show that."""
        return ""

    def ensure_running(self) -> None:
        """Start it if it has not been started, or has died, and wait until it is healthy."""
        with self._lock:
            if self._stopped:
                raise StoppedError(f"{self.program.title} was stopped")
            if self._process and self._process.exit_code is None:
                return
            if self._process:
                self._process.stop()
                if time.monotonic() - self._recent_starts[-1] > STABLE_SECONDS:
                    del self._recent_starts[:-1]
                crashes = len(self._recent_starts)
                if crashes > self._settings.restarts:
                    raise self._failure(self._process, f"died {crashes} times in a row, past engine.launch.restarts")
                code = self._process.exit_code
                logger.warning("%s died with exit code %s, and is started again", self.program.title, code)
            else:
                logger.info("Starting %s; its log is %s", self.program.title, self.log)
            self._recent_starts.append(time.monotonic())
            process = self._process = SupervisedProcess(self._command, self.log, self._environment())
        self._wait_until_healthy(process)

    def first_request_failure(self) -> EngineError:
        assert self._process
        return self._failure(self._process, "failed its first request")

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._process:
                self._process.stop()
                self._blot_out_secrets()
            self._cleanup.close()

    def _blot_out_secrets(self) -> None:
        """A server logs its flags, and hides only some of those that are secret."""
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
        cause = self._root_cause()
        ending = f"{process.log_tail(_SEARCHED_LINES)}\n{cause}"
        matches = ((re.search(sign, ending), text) for sign, text in self.remedies)
        remedy = next((f" {found.expand(text)}." for found, text in matches if found), "")
        return EngineError(
            f"{self.program.title} {what}{cause and f': {cause}'}.{remedy} {self.log} ends:\n{process.log_tail()}"
        )

    def _environment(self) -> dict[str, str]:
        plugin = self._scratch / "plugin"
        plugin.mkdir(exist_ok=True)
        paths = [str(plugin), os.environ.get("PYTHONPATH", "")]
        # As if its environment were activated: it compiles kernels with the ninja that lies beside its Python.
        programs = [str(Path(shutil.which(self._settings.python) or "").parent), os.environ.get("PATH", "")]
        return {
            **os.environ,
            "PATH": os.pathsep.join(programs),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            **self._install_plugin(plugin),
        }


def _set_apart(flags: Sequence[str], settings: LaunchSettings) -> tuple[list[str], dict[str, Any]]:
    """Gives the words for the command line, and the keys for a config file: each variable's flag, with its value."""
    words: list[str] = []
    keys: dict[str, Any] = {}
    for word in (part for each in flags for part in (each.split("=", 1) if each.startswith("--config=") else [each])):
        if words[-1:] == ["--config"]:  # A server takes only one such file.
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


def _free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise EngineError(f"no free port between {_PORTS.start} and {_PORTS.stop} for the server")
