"""One run at a time on each GPU host, by a global concurrency limit.

A small process holds the slot, under the supervisor. So the slot is handed back as soon as the run ends, even by
SIGKILL, when no code of the run's own could do it. Only if the whole host dies does it wait for the lease to expire.
"""

import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound, PrefectHTTPStatusError
from prefect.settings import get_current_settings

from draftmill.errors import DraftmillError
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.progress import raise_if_stopped
from draftmill.runtime.supervisor import SupervisedProcess

logger = logging.getLogger(__name__)

HOST_VARIABLE = "DRAFTMILL_GPU_HOST"
LEASE_SECONDS = 120
_PATIENCE_SECONDS = 20


def limit_name() -> str:
    return f"draftmill-gpu-{os.environ.get(HOST_VARIABLE) or socket.gethostname()}"


class GpuSlot:
    """Taken when a run first needs the device, so that a cached run waits for nobody."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._held = False

    def take(self) -> None:
        with self._lock, ExitStack() as stack:
            if self._held:
                return
            raise_if_stopped()
            folder = stack.enter_context(scratch_folder())
            command = [sys.executable, "-P", "-m", __name__, limit_name(), str(folder / "held")]
            env = os.environ | get_current_settings().to_environment_variables(exclude_unset=True)
            holder = stack.enter_context(SupervisedProcess(command, folder / "log", env))
            tell_at = time.monotonic() + _PATIENCE_SECONDS
            while not (folder / "held").exists():
                raise_if_stopped()
                if holder.exit_code is not None:
                    raise DraftmillError(f"can't take a slot of {limit_name()}: {holder.log_tail(1)}")
                if time.monotonic() > tell_at:
                    logger.info("Waiting for another run to free %s", limit_name())
                    tell_at = float("inf")
                time.sleep(0.1)
            self._resources = stack.pop_all()
            self._held = True

    def give_back(self) -> None:
        with self._lock:
            self._resources.close()
            self._held = False


def _hold(name: str, sign: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # A limit that exists keeps its size, which an operator may have raised. Without one, `strict` fails below.
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists, PrefectHTTPStatusError):
        try:
            client.read_global_concurrency_limit_by_name(name)
        except ObjectNotFound:
            client.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name=name, limit=1))
    with concurrency(name, strict=True, lease_duration=LEASE_SECONDS, raise_on_lease_renewal_failure=False):
        sign.touch()
        while True:
            time.sleep(1)


if __name__ == "__main__":
    _hold(sys.argv[1], Path(sys.argv[2]))
