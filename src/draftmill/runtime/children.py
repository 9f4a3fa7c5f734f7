"""Child processes that report to their parent: a training's ranks, and work that would hold the parent's GIL.

A child prints its progress, its log and its error as marked lines of JSON, which cross ssh like any other output.
"""

import json
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from draftmill import errors
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.progress import Meter, raise_if_stopped, track, watching
from draftmill.runtime.supervisor import SupervisedProcess

logger = logging.getLogger(__name__)

_MARK = "draftmill-child: "


class Child:
    """A process that lives until `resources` are closed. Its `name` says in an error which one died."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        resources: ExitStack,
        env: Mapping[str, str] | None = None,
        remote_shell: Sequence[str] = (),
    ) -> None:
        self.name = name
        log = resources.enter_context(scratch_folder()) / "log"
        self.process = resources.enter_context(SupervisedProcess(command, log, env, remote_shell))
        self._log = resources.enter_context(log.open("rb"))
        self._unfinished = b""
        self.last_lines: deque[str] = deque(maxlen=60)

    def messages(self) -> Iterator[dict[str, Any]]:
        *lines, self._unfinished = (self._unfinished + self._log.read()).split(b"\n")
        for line in (line.decode(errors="replace").rstrip() for line in lines):
            if line.startswith(_MARK):
                yield json.loads(line.removeprefix(_MARK))
            elif line:
                self.last_lines.append(line)


def follow(children: Sequence[Child], on_progress: Callable[[], None] = lambda: None) -> None:
    """Passes on what the children report until all have ended. `on_progress` is called when a meter first shows."""
    meters: dict[str, Meter] = {}
    with ExitStack() as stack:
        while True:
            raise_if_stopped()
            codes = [child.process.exit_code for child in children]  # First, so that no last message is missed.
            for message in (message for child in children for message in child.messages()):
                if "error" in message:
                    raise getattr(errors, message["kind"], errors.DraftmillError)(message["error"])
                if "text" in message:
                    logger.log(message["level"], "%s", message["text"])
                elif meter := meters.get(message["label"]):
                    meter.advance(message["done"] - meter.done, message["note"])
                else:
                    on_progress()
                    tracked = track(message["label"], message["unit"], message["total"], resumed=message["done"])
                    meters[message["label"]] = stack.enter_context(tracked)
            for child, code in zip(children, codes, strict=True):
                if code:
                    raise errors.WorkerLostError(f"{child.name} died. Its log ends:\n" + "\n".join(child.last_lines))
            if all(code == 0 for code in codes):
                return
            time.sleep(0.1)


@contextmanager
def reporting_to_parent(*, only_errors: bool = False) -> Iterator[None]:
    """Does the child's part. After an error it exits at once, since a rank's tidy exit would wait for the others."""

    def tell(**message: object) -> None:
        os.write(sys.stdout.fileno(), f"\n{_MARK}{json.dumps(message)}\n".encode())

    def tell_progress(meter: Meter) -> None:
        if not (only_errors or meter.closed):
            tell(label=meter.label, unit=meter.unit, total=meter.total, done=meter.done, note=meter.note)

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not only_errors:
                tell(level=record.levelno, text=record.getMessage())

    for name in ("draftmill", "__main__"):
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).addHandler(Forwarder())
    try:
        with watching(tell_progress):
            yield
    except errors.DraftmillError as error:
        tell(error=str(error), kind=type(error).__name__)
        os._exit(1)
