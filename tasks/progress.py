"""Progress bars and log lines in the Prefect UI."""

import logging
import time
from contextlib import suppress
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.orchestration import get_client
from prefect.logging.handlers import APILogHandler

from draftmill.progress import Meter
from draftmill.tasks.run_log import hide_repeated_errors

UPDATE_SECONDS = 5


class ProgressBars:
    """A watcher. It is called in the task's own thread, so each bar belongs to its task run."""

    def __init__(self) -> None:
        self._bars: dict[Meter, tuple[Any, float]] = {}

    def __call__(self, meter: Meter) -> None:
        bar, updated = self._bars.get(meter, (None, 0.0))
        if not meter.total or not (meter.closed or time.monotonic() - updated > UPDATE_SECONDS):
            return
        percent = round(100 * meter.done / meter.total, 1)
        description = f"`{meter.label}`: {meter.advanced:,} of {meter.total - meter.resumed:,} "
        description += f"new {meter.unit}, {meter.resumed:,} reused" if meter.resumed else meter.unit
        with suppress(Exception):  # A server that is restarting must not stop the work.
            if bar is None:
                bar = create_progress_artifact(percent, description=description)
            else:
                update_progress_artifact(bar, percent, description=description)
            self._bars[meter] = bar, time.monotonic()

    def remove_finished(self) -> None:
        """Clears the run's page for its result. A bar that stopped short stays, and shows where."""
        with suppress(Exception), get_client(sync_client=True) as client:
            for meter, (bar, _) in list(self._bars.items()):
                if meter.done == meter.total:
                    client.delete_artifact(bar)


def send_logs_to_prefect() -> None:
    hide_repeated_errors()
    logger = logging.getLogger("draftmill")
    logger.setLevel(logging.INFO)
    if not any(isinstance(handler, APILogHandler) for handler in logger.handlers):
        logger.addHandler(APILogHandler())
