"""Progress bars and a readable log in the Prefect UI.

Prefect logs an exception twice for its task and twice for its flow, with tracebacks. Ours are sentences for the user.
"""

import logging
import time
from contextlib import suppress
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.orchestration import get_client
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogHandler

from draftmill import errors
from draftmill.runtime.progress import Meter

_OUR_ERRORS = tuple(f" {name}: " for name, kind in vars(errors).items() if isinstance(kind, type))
_NOT_RUN = tuple(f"Finished in state {name}" for name in ("Cancelled", "NotReady", "Pending"))
_STILL_RUNNING = tuple(f"Finished in state {name}" for name in ("Running", "Cancelling"))
"""A cancelled flow logs this, since it is the runner that sets its last state, after the flow's process has ended."""
_NEED_NO_TRACEBACK = errors.DraftmillError, KeyboardInterrupt, TerminationSignal

STOPPED = "The run was stopped. Finished work is kept, and running it again resumes."
UPDATE_SECONDS = 5


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Leaves one line of such a failure: the flow's final state."""
    if record.exc_info and isinstance(record.exc_info[1], _NEED_NO_TRACEBACK):
        return False
    text = record.getMessage()
    if record.name == "prefect.flow_runs" and text.startswith(_STILL_RUNNING):
        record.msg = STOPPED
        record.args = ()
        record.levelno = logging.WARNING
        record.levelname = "WARNING"
    is_ours = text.startswith("Finished in state Failed") and any(name in text for name in _OUR_ERRORS)
    if record.name == "prefect.task_runs":
        return not (is_ours or text.startswith(_NOT_RUN))
    if is_ours:
        record.levelno = logging.ERROR
        record.levelname = "ERROR"
    return True


def hide_repeated_errors() -> None:
    for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_is_worth_showing)  # Adding it again does nothing.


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
