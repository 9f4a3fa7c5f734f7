"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence

from draftmill import __version__
from draftmill.cli.text import printable
from draftmill.errors import DraftmillError, RecipeError
from draftmill.recipe.stage_names import STAGES

EXIT_FAILED, EXIT_BAD_RECIPE, EXIT_INTERRUPTED = 1, 2, 130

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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftmill", description="Build speculative-decoding drafters for large language models."
    )
    parser.add_argument("--version", action="version", version=f"draftmill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    summary = "take prompts to a trained, exported and evaluated drafter, reusing what the store has"
    run = commands.add_parser("run", help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
    run.add_argument("recipe", metavar="RECIPE", help="a YAML file, or the name of a bundled recipe, such as demo")
    run.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="change one key, as in training.epochs=2 or datasets.math.limit=64; may be repeated",
    )
    run.add_argument(
        "--until", choices=STAGES, default=STAGES[-1], metavar="STAGE", help=f"stop after one of: {', '.join(STAGES)}"
    )
    run.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else, on stdout")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        from draftmill.cli.run import run

        run(arguments.recipe, arguments.overrides, arguments.until, as_json=arguments.json)
    except DraftmillError as error:
        print(f"draftmill: {printable(str(error))}", file=sys.stderr)
        return EXIT_BAD_RECIPE if isinstance(error, RecipeError) else EXIT_FAILED
    except KeyboardInterrupt:
        print("draftmill: interrupted; finished shards are kept, and the same command resumes", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0
