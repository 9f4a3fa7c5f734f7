"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import argparse
import io
import os
import select
import sys
from collections.abc import Sequence
from typing import TextIO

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

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        added.add_argument(
            "--set",
            action="append",
            default=[],
            dest="overrides",
            metavar="KEY=VALUE",
            help=f"change one key, as in {example}; may be repeated",
        )
        added.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
        return added

    def recipe_command(name: str, summary: str) -> argparse.ArgumentParser:
        added = command(name, summary, "training.epochs=2 or datasets.math.limit=64")
        added.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a bundled recipe: demo or kimi-k2.5")
        return added

    run = recipe_command("run", "take prompts to a trained, exported and evaluated drafter, reusing what the store has")
    run.add_argument(
        "--until", choices=STAGES, default=STAGES[-1], metavar="STAGE", help=f"stop after one of: {', '.join(STAGES)}"
    )

    evaluate = recipe_command("evaluate", "measure the recipe's stored drafter, or another, on the held-out prompts")
    evaluate.add_argument("--id", type=_not_empty, help="a stored drafter, with the data that it came from; or latest")
    evaluate.add_argument(
        "--prompts", action="append", default=[], metavar="FILE", help="also score every row of it; may be repeated"
    )
    evaluate.add_argument(
        "--drafter",
        metavar="PATH",
        type=_not_empty,
        help="a folder or hub id, as SpecForge, TorchSpec, speculators or draftmill saved it",
    )

    bench = recipe_command("bench", "serve drafters on SGLang beside plain decoding, and time them at several loads")
    for flag, name, meaning in (
        ("--id", "ID", "a stored drafter, as `runs` lists it, latest or latest:NAME; by default the recipe's own"),
        ("--drafter", "PATH", "a folder or hub id, which is served as it is"),
        ("--launch", "KEY=VALUE", "a key of engine.launch, whatever the recipe's engine, as in python=PATH or tp=8"),
    ):
        help_text = f"{meaning}; may be repeated"
        bench.add_argument(flag, action="append", default=[], type=_not_empty, metavar=name, help=help_text)
    bench.add_argument(
        "--concurrency",
        type=_count,
        nargs="+",
        default=[],
        metavar="N",
        help="requests in flight; by default 1, evaluation.served_concurrency, 32 and 128",
    )

    follow = recipe_command("follow", "take in what is new in the sources, and train on from the latest drafter")
    follow.add_argument("--only-if-better", action="store_true", help="move `latest` only for a gain beyond noise")

    runs = recipe_command("runs", "list the trained drafters in the recipe's store, and how they differ")
    runs.add_argument("--saved", action="store_true", help="also those that `evaluate --drafter` has measured")

    compare = recipe_command("compare", "set drafters beside the first, on the held-out prompts that they share")
    compare.add_argument("ids", metavar="ID", nargs="+", help="as `runs` lists it, or latest")

    scaling = recipe_command("scaling", "train on shares of the stored states, to see whether more data would help")
    scaling.add_argument("--shares", type=float, nargs="+", default=[0.25, 0.5], help="0.25 and 0.5 by default")

    for name, summary in (("pin", "keep a drafter from gc"), ("unpin", "let gc take a drafter again")):
        recipe_command(name, summary).add_argument("id", metavar="ID", help="as `runs` lists it, or latest")

    promote = recipe_command("promote", "make a stored drafter the recipe's latest, whatever its acceptance length")
    promote.add_argument("id", metavar="ID", help="as `runs` lists it, or the name of an n-gram drafter's folder")
    promote.add_argument("--as", dest="slot", metavar="NAME", help="its name, if the recipe has several of its family")

    publish = recipe_command("publish", "write a drafter and its model card to a folder, or upload them to the hub")
    publish.add_argument("destination", metavar="DESTINATION", type=_not_empty, help="a new folder, or hf://OWNER/NAME")
    publish.add_argument("--id", default="latest", help="the drafter; by default the recipe's latest")
    publish.add_argument(
        "--base-model", metavar="OWNER/NAME", help="the target's name on the hub, if it is a folder here"
    )
    publish.add_argument("--public", action="store_true", help="allow a public repository; a new one is made so")
    publish.add_argument("--replace", action="store_true", help="overwrite a drafter that the destination has")

    recipe_command("plan", "list what is cached and what would run, with tokens, bytes and hours; loads no weights")

    doctor = recipe_command("doctor", "check that the run will work on this host; fails, with remedies, if it won't")
    doctor.add_argument(
        "--rehearse", action="store_true", help="also take a few samples through every stage, and measure for `plan`"
    )

    prompts = command("prompts", "show how a source is read, and what is set aside", "columns.prompt=Task or limit=10")
    prompts.add_argument("source", metavar="FILE", help="a file, folder, glob, s3:// or hf:// URL, or a catalog name")

    recipe_command("validate", "read all that is stored and check it again; fails if anything is damaged")

    inspect = recipe_command("inspect", "decode stored samples, and label their parts; by default, three at random")
    inspect.add_argument("--dataset", metavar="NAME", help="only from this dataset")
    which = inspect.add_mutually_exclusive_group()
    which.add_argument(
        "--sample",
        metavar="ID",
        help="this one, unabridged; the start of its id is enough, or an imported row's own id",
    )
    for name, default, meaning in (
        ("shortest", 3, "those with the shortest outputs"),
        ("longest", 3, "those with the longest outputs"),
        ("quarantined", 20, "those that failed validation"),
        ("random", 3, "any"),
    ):
        help_text = f"{meaning} (N is {default} if left out)"
        which.add_argument(f"--{name}", type=_count, nargs="?", const=default, metavar="N", help=help_text)

    gc = command(
        "gc", "list what nothing in the store needs, and what else could be given up", "store=s3://bucket/prefix"
    )
    gc.add_argument(
        "recipes", metavar="RECIPE", nargs="+", help="any recipe of the store; its present settings count too"
    )
    gc.add_argument("--delete", action="store_true", help="delete what is listed")
    for flag, name, meaning in (
        ("--forget", "NAME", "give up this recipe, or with NAME:DRAFTER one of its drafters"),
        ("--drop-states", "ID", "give up this drafter's hidden states, which `evaluate --id` needs"),
    ):
        gc.add_argument(flag, action="append", default=[], metavar=name, help=f"{meaning}; may be repeated")
    gc.add_argument("--forget-unclaimed", action="store_true", help="give up answers whose recipe is not known")

    summary = "start Prefect's server, its UI and the deployments, on loopback"
    serve = commands.add_parser("serve", help=summary, description=f"S{summary[1:]}.", allow_abbrev=False)
    serve.add_argument("recipe", metavar="RECIPE", nargs="?", default="demo", help="the forms' default (demo)")
    serve.add_argument("--port", type=_count, default=4200, help="4200 by default")
    serve.add_argument("--cron", metavar="SCHEDULE", help="re-extract RECIPE on this schedule, in UTC: '0 3 * * *'")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more")
    return int(text)


def _not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _dispatch(arguments: argparse.Namespace) -> None:
    match arguments.command:
        case "run":
            from draftmill.cli.run import run

            run(arguments.recipe, arguments.overrides, arguments.until, as_json=arguments.json)
        case "evaluate":
            from draftmill.cli.run import evaluate

            evaluate(
                arguments.recipe,
                arguments.overrides,
                arguments.drafter,
                as_json=arguments.json,
                drafter_id=arguments.id,
                prompts=arguments.prompts,
            )
        case "plan":
            from draftmill.cli.plan import plan

            plan(arguments.recipe, arguments.overrides, as_json=arguments.json)
        case "doctor":
            from draftmill.cli.doctor import doctor

            doctor(arguments.recipe, arguments.overrides, rehearse=arguments.rehearse, as_json=arguments.json)
        case "validate":
            from draftmill.cli.validate import validate

            validate(arguments.recipe, arguments.overrides, as_json=arguments.json)
        case "inspect":
            from draftmill.cli.inspect import Selection, inspect

            selection = Selection(**{name: getattr(arguments, name) for name in Selection.__dataclass_fields__})
            inspect(arguments.recipe, arguments.overrides, selection, as_json=arguments.json)
        case "gc":
            from draftmill.cli.gc import collect

            collect(
                arguments.recipes,
                arguments.overrides,
                arguments.forget,
                arguments.drop_states,
                forget_unclaimed=arguments.forget_unclaimed,
                delete=arguments.delete,
                as_json=arguments.json,
            )
        case "serve":
            from draftmill.cli.serve import serve

            serve(arguments.recipe, arguments.port, arguments.cron)
        case "prompts":
            from draftmill.cli.prompts import show_prompts

            show_prompts(arguments.source, arguments.overrides, as_json=arguments.json)
        case _:
            _dispatch_experiment(arguments)


def _dispatch_experiment(arguments: argparse.Namespace) -> None:
    from draftmill.recipe import load_recipe

    recipe, as_json = load_recipe(arguments.recipe, arguments.overrides), arguments.json

    from draftmill.cli import bench, experiments, run
    from draftmill.experiments.destinations import Destination

    match arguments.command:
        case "bench":
            named = arguments.id, arguments.drafter
            bench.bench(recipe, *named, arguments.concurrency, arguments.launch, as_json=as_json)
        case "follow":
            run.follow(recipe, only_if_better=arguments.only_if_better, as_json=as_json)
        case "runs":
            experiments.runs(recipe, with_copies=arguments.saved, as_json=as_json)
        case "compare":
            experiments.compare(recipe, arguments.ids, as_json=as_json)
        case "scaling":
            experiments.scaling(recipe, arguments.shares, as_json=as_json)
        case "pin" | "unpin":
            experiments.set_pin(recipe, arguments.id, pinned=arguments.command == "pin", as_json=as_json)
        case "publish":
            where = Destination.of(arguments.destination, public=arguments.public, replace=arguments.replace)
            experiments.publish(recipe, where, arguments.id, arguments.base_model, as_json=as_json)
        case "promote":
            experiments.promote(recipe, arguments.id, arguments.slot, as_json=as_json)


def _has_lost_its_reader(stream: TextIO) -> bool:
    try:
        poll = select.poll()
        poll.register(stream, 0)
    except (OSError, ValueError):  # It is no file.
        return False
    return bool(poll.poll(0))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text must not fail on a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except BrokenPipeError as error:
        if not _has_lost_its_reader(sys.stdout):  # Under `| head` it has, and nothing is wrong.
            print(f"draftmill: a connection was cut: {printable(str(error))}", file=sys.stderr)
            return EXIT_FAILED
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except DraftmillError as error:
        print(f"draftmill: {printable(str(error))}", file=sys.stderr)
        return EXIT_BAD_RECIPE if isinstance(error, RecipeError) else EXIT_FAILED
    except KeyboardInterrupt:
        print("draftmill: interrupted; finished shards are kept, and the same command resumes", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0
