"""Running work that holds the GIL in a process of its own, so that it can't slow the client that feeds the GPUs.

The child sends its progress, its log and its error to the parent as lines of JSON in a file.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from draftmill import errors
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.progress import Meter, raise_if_stopped, track, watching
from draftmill.runtime.supervisor import SupervisedProcess

logger = logging.getLogger(__name__)

_REQUEST, _MESSAGES = "request.json", "messages.jsonl"


def run_aside(module: str, request: dict[str, Any]) -> None:
    """Runs `module`, which must call `serve`, and passes on what it reports until it ends."""
    with scratch_folder() as folder, ExitStack() as stack:
        (folder / _REQUEST).write_text(json.dumps(request))
        (folder / _MESSAGES).touch()
        messages, meters, unfinished = stack.enter_context((folder / _MESSAGES).open()), dict[str, Meter](), ""
        child = stack.enter_context(
            SupervisedProcess([sys.executable, "-P", "-m", module, str(folder)], folder / "log")
        )
        code = None
        while code is None:
            raise_if_stopped()
            time.sleep(0.2)
            code = child.exit_code  # First, so that no last message is missed.
            *lines, unfinished = (unfinished + messages.read()).split("\n")
            for message in map(json.loads, lines):
                if "error" in message:
                    raise getattr(errors, message["kind"], errors.DraftmillError)(message["error"])
                if "text" in message:
                    logger.log(message["level"], "%s", message["text"])
                    continue
                if (label := message["label"]) not in meters:
                    meters[label] = stack.enter_context(track(label, message["unit"], message["total"]))
                meters[label].advance(message["done"] - meters[label].done)
        if code:
            raise errors.WorkerLostError(f"the process of {module} died. Its log ends:\n{child.log_tail()}")


def serve(work: Callable[[dict[str, Any]], object]) -> None:
    """Does the child's part."""
    os.nice(10)
    folder = Path(sys.argv[1])
    with (folder / _MESSAGES).open("a", buffering=1) as messages:

        def tell(**message: object) -> None:
            messages.write(json.dumps(message) + "\n")

        class Forwarder(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                tell(level=record.levelno, text=record.getMessage())

        for name in ("draftmill", "__main__"):
            logging.getLogger(name).setLevel(logging.INFO)
            logging.getLogger(name).addHandler(Forwarder())
        try:
            with watching(lambda meter: tell(label=meter.label, unit=meter.unit, total=meter.total, done=meter.done)):
                work(json.loads((folder / _REQUEST).read_text()))
        except errors.DraftmillError as error:
            tell(error=str(error), kind=type(error).__name__)
