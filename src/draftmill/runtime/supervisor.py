"""Run a command so that it can't outlive its owner, even one that dies by SIGKILL.

A small process sits between the two and reads a pipe that only the owner holds. The pipe closes however the owner
ends, and the supervisor then ends the command's whole process group.
"""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

GRACE_SECONDS = 10
_ORPHAN_SECONDS = 30
_PR_SET_CHILD_SUBREAPER = 36


class SupervisedProcess:
    """Starts `command` at once, and appends its output to `log`.

    With a `remote_shell` such as `ssh HOST`, the supervisor runs there, and the connection stands for the pipe.
    """

    def __init__(
        self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None, remote_shell: Sequence[str] = ()
    ) -> None:
        self._log = log
        supervised = [sys.executable, "-I", __file__, *command]
        with open(log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            self._supervisor = subprocess.Popen(
                [*remote_shell, shlex.join(supervised)] if remote_shell else supervised,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                # A signal to the owner's group must not take the supervisor before it has cleaned up.
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        """Gives None while the command runs, and 128 plus the signal's number if one ended it."""
        return self._supervisor.poll()

    def log_tail(self, lines: int = 20) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 16_384))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-lines:])

    def stop(self) -> None:
        if self._supervisor.stdin:
            self._supervisor.stdin.close()
        self._supervisor.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.stop()


def _supervise(command: Sequence[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # The command's orphans become ours to wait for.
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"can't start {command[0]}: {error.strerror}")
        return 127
    ending = threading.Event()

    def watch_owner() -> None:
        os.read(sys.stdin.fileno(), 1)
        ending.set()

    def signal_group(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, number)

    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    threading.Thread(target=watch_owner, daemon=True).start()
    while child.poll() is None and not ending.is_set():
        _reap_orphans(child.pid)
        time.sleep(0.05)
    signal_group(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    signal_group(signal.SIGKILL)
    code = child.wait()
    _wait_for_orphans()
    return code if code >= 0 else 128 - code


def _reap_orphans(command: int) -> None:
    """Keeps zombies from piling up under a long-lived server. The command's own status is left for `Popen`."""
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != command:
        os.waitpid(ended.si_pid, 0)


def _wait_for_orphans() -> None:
    """Workers hold their GPUs until they have gone, in whichever group. One that is stuck in the driver never goes."""
    deadline = time.monotonic() + _ORPHAN_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.02)


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1:]))
