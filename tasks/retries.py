"""Trying a stage again after a fault that may pass.

Prefect's own count of retries never goes down, so five outages would end a run of days that lost nothing to them.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from draftmill.errors import first_line
from draftmill.progress import Meter, raise_if_stopped, watching

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

TRANSIENT_ERRORS = (ConnectionError, TimeoutError)
RETRY_SECONDS = (2, 10, 30, 120, 300)


def with_retries(label: str, attempt: Callable[[], Result]) -> Result:
    """Gives up once the waits are used up. An attempt that finds more work stored than the last starts them anew."""
    stored: Counter[str] = Counter()
    failures = 0

    def note_progress(meter: Meter) -> None:
        nonlocal failures
        if meter.resumed > stored[meter.label]:
            stored[meter.label], failures = meter.resumed, 0

    while True:
        try:
            with watching(note_progress):
                return attempt()
        except TRANSIENT_ERRORS as error:
            if failures == len(RETRY_SECONDS):
                raise
            logger.warning("%s is tried again in %g s, after: %s", label, RETRY_SECONDS[failures], first_line(error))
        until, failures = time.monotonic() + RETRY_SECONDS[failures], failures + 1
        while time.monotonic() < until:
            raise_if_stopped()
            time.sleep(0.1)
