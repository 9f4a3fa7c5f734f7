"""Starting vLLM, behind the guard."""

import os
import re
import shutil
from pathlib import Path

from draftmill.engines.server.launcher import LaunchedServer
from draftmill.engines.vllm import guard
from draftmill.engines.vllm.command import PROGRAM, model_flags
from draftmill.recipe.flags import value_of

_GUARD_MODULE = "draftmill_guard"
_WORKERS_ERROR = re.compile(r" ERROR [^\]]*\] ([\w.]*(?:Error|Exception): .*)")
_SEARCHED_BYTES = 1 << 18
_REMEDIES = (
    (r"Free memory on device", "Other processes hold memory on its GPUs: end them, or lower --gpu-memory-utilization"),
    (
        r"larger than the available KV cache memory",
        "One request of the whole context does not fit: put --max-model-len auto in engine.launch.args",
    ),
    (
        r"No available memory for the cache blocks",
        "The weights leave no room for a cache: raise engine.launch.tp, or --gpu-memory-utilization",
    ),
    (
        r"CUDA out of memory|OutOfMemoryError",
        "It ran out of GPU memory: lower --gpu-memory-utilization or --max-num-seqs in engine.launch.args",
    ),
    (r"does not support EAGLE3 interface", "Its class for this target gives no hidden states: use SGLang"),
    (r"No module named 'vllm'", "Set engine.launch.python to the Python that has vLLM"),
)


class LaunchedVllm(LaunchedServer):
    program = PROGRAM
    remedies = _REMEDIES

    def _arguments(self) -> list[str]:
        serve = ["-m", "vllm.entrypoints.cli.main", "serve", *model_flags(self._target)]
        return [*serve, "--enable-scale-out", "--middleware", f"{_GUARD_MODULE}.{guard.Guard.__name__}"]

    def _root_cause(self) -> str:
        """The API server's traceback comes last, and only says that the cause is above."""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _SEARCHED_BYTES))
            this_start = log.read().decode(errors="replace").rpartition("non-default args:")[2]
        found = _WORKERS_ERROR.search(this_start)
        return found[1][:500].rstrip(".") if found else ""

    def _install_plugin(self, folder: Path) -> dict[str, str]:
        shutil.copyfile(guard.__file__, folder / f"{_GUARD_MODULE}.py")
        defaults = {"VLLM_NO_USAGE_STATS": "1"}
        if not value_of(self._settings.args, "--nnodes", "--distributed-executor-backend", "--data-parallel-address"):
            defaults["VLLM_HOST_IP"] = "127.0.0.1"  # Its processes would otherwise meet on the host's outer address.
        chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
        return chosen | {"VLLM_USE_RUST_FRONTEND": "0"}  # The other front end runs no middleware.
