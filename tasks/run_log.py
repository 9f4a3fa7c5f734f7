"""Keeping a run's log in the Prefect UI readable.

Prefect logs an exception twice for its task and twice for its flow, with tracebacks. Ours are sentences for the user.
"""

import logging

from draftmill import errors

_OUR_ERRORS = tuple(f" {name}: " for name, kind in vars(errors).items() if isinstance(kind, type))
_NOT_RUN = tuple(f"Finished in state {name}" for name in ("Cancelled", "NotReady", "Pending"))


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Leaves one line of such a failure: the flow's final state."""
    if record.exc_info and isinstance(record.exc_info[1], errors.DraftmillError):
        return False
    text = record.getMessage()
    is_ours = text.startswith("Finished in state Failed") and any(name in text for name in _OUR_ERRORS)
    if record.name == "prefect.task_runs":
        return not (is_ours or text.startswith(_NOT_RUN))
    if is_ours:
        record.levelno, record.levelname = logging.ERROR, "ERROR"
    return True


def hide_repeated_errors() -> None:
    for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_is_worth_showing)  # Adding it again does nothing.
