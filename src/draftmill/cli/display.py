"""Progress and log lines on standard error: bars on a terminal, and a line now and then in a log file."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from draftmill.cli.text import printable
from draftmill.runtime.progress import Meter, watching

LOG_LINE_SECONDS = 20


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def describe(meter: Meter) -> str:
    parts = [f"{meter.done:,}{'' if meter.total is None else f'/{meter.total:,}'} {meter.unit}"]
    if meter.advanced:
        parts.append(f"{meter.rate:,.{0 if meter.rate >= 100 else 1 if meter.rate >= 1 else 3}f}/s")
    if meter.closed:
        parts.append(f"took {_duration(time.monotonic() - meter.started)}")
    elif meter.seconds_left is not None:
        parts.append(f"{_duration(meter.seconds_left)} left")
    if meter.resumed:
        parts.append(f"{meter.advanced:,} new and {meter.resumed:,} done earlier")
    return ", ".join([*parts, meter.note] if meter.note else parts)


class _Display(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._logged: dict[Meter, int] = {}  # The open meters, and how far each was when it was last logged.
        self._meters_lock = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        self._print(prefix + record.getMessage())

    def watch(self, meter: Meter) -> None:
        with self._meters_lock:
            self._logged.setdefault(meter, 0)
            if meter.closed:
                del self._logged[meter]
        if meter.closed:
            self._print(f"{meter.label}: {describe(meter)}")

    def log_until(self, stop: threading.Event) -> None:
        """Logs on a timer, since work arrives a batch at a time, and its first item gives no true rate."""
        while not stop.wait(LOG_LINE_SECONDS):
            with self._meters_lock:
                moved = {meter: meter.advanced for meter, logged in self._logged.items() if meter.advanced > logged}
                self._logged |= moved
            for meter in moved:
                self._print(f"{meter.label}: {describe(meter)}")

    def bars(self) -> Table:
        table = Table.grid(padding=(0, 1))
        with self._meters_lock:
            meters = list(self._logged)
        for meter in meters:
            bar = ProgressBar(meter.total, meter.done, width=16)
            table.add_row(Text(printable(meter.label), no_wrap=True), bar, Text(describe(meter)))
        return table

    def _print(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)


@contextmanager
def display() -> Iterator[None]:
    """Shows progress and logs. What a library prints goes there too, so that it can't end up in the JSON."""
    console = Console(file=sys.stderr)
    handler = _Display(console)
    logger = logging.getLogger("draftmill")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.callback(logger.removeHandler, handler)
        stack.enter_context(watching(handler.watch))
        if console.is_interactive:
            stack.enter_context(Live(console=console, get_renderable=handler.bars, transient=True))
        else:
            stop = threading.Event()
            stack.callback(stop.set)
            threading.Thread(target=handler.log_until, args=(stop,), daemon=True).start()
        yield
