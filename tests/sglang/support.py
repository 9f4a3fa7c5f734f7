from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.servers import running

PYTHON = str(Path(__file__).parent / "rig" / "python")


def sglang_processes(owner=None):
    """Those that descend from `owner`, by default this process. Each server's first process comes first."""
    found = []
    for child in psutil.Process(owner).children(recursive=True):
        with suppress(psutil.Error):
            words = " ".join(child.cmdline())
            if "supervisor.py" not in words and ("serve_cpu.py" in words or "sglang::" in words):
                found.append(child)
    return found


def running_server(flags, log, env=None):
    return running([PYTHON, "-m", "sglang.launch_server", *flags], log, env)
