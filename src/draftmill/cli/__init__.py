"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import argparse
import io
import json
import os
import pkgutil
import select
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TextIO

from draftmill.cli.parser import build_parser
from draftmill.cli.text import printable
from draftmill.errors import DraftmillError, RecipeError

EXIT_FAILED = 1
EXIT_BAD_RECIPE = 2
EXIT_INTERRUPTED = 130

# Defaults only, and set before the libraries that read them are imported.
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # Prefect's log still goes to its server. Here it would repeat each error with a traceback.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_EXTRA_LOGGERS": "draftmill",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
    "TRANSFORMERS_VERBOSITY": "error",
    # Their bars and ours would overwrite each other.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def _dispatch(arguments: argparse.Namespace) -> None:
    """Calls the command's function. Each parameter of that is the argument of the same name."""
    options = vars(arguments)
    handler = options.pop("handler")
    if "recipe" in options:  # The recipe is read first, so that a mistake in it shows before torch has loaded.
        from draftmill.recipe import load_recipe

        options["recipe"] = load_recipe(options["recipe"], options.pop("overrides"))
    pkgutil.resolve_name(f"draftmill.cli.{handler}")(**options)


def _has_lost_its_reader(stream: TextIO) -> bool:
    try:
        poll = select.poll()
        poll.register(stream, 0)
    except (OSError, ValueError):  # It is no file.
        return False
    return bool(poll.poll(0))


@contextmanager
def _failures_as_json(*, prints_lines: bool) -> Iterator[None]:
    """Adds `error` to the JSON that the command has printed, or prints that alone."""
    printed = io.StringIO()
    try:
        with nullcontext() if prints_lines else redirect_stdout(printed):
            yield
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        failure = {"type": type(error).__name__, "message": str(error), "exit_code": _exit_code(error)}
        printed = io.StringIO(json.dumps(json.loads(printed.getvalue() or "{}") | {"error": failure}) + "\n")
        raise
    finally:
        sys.stdout.write(printed.getvalue())


def _exit_code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED
    return EXIT_BAD_RECIPE if isinstance(error, RecipeError) else EXIT_FAILED


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text must not fail on a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _failures_as_json(prints_lines=words[0] == "prompts") if "--json" in words else nullcontext():
            _dispatch(build_parser().parse_args(words))
        sys.stdout.flush()
    except BrokenPipeError as error:
        if not _has_lost_its_reader(sys.stdout):  # Under `| head` it has, and nothing is wrong.
            print(f"draftmill: a connection was cut: {printable(str(error))}", file=sys.stderr)
            return EXIT_FAILED
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except DraftmillError as error:
        print(f"draftmill: {printable(str(error))}", file=sys.stderr)
        return _exit_code(error)
    except KeyboardInterrupt:
        print("draftmill: interrupted; finished shards are kept, and the same command resumes", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0
