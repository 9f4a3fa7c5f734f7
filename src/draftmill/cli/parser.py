"""The commands and their arguments. Each names its function as `module:function`, which is imported only to run."""

import argparse
import sys
from typing import NoReturn

from draftmill import __version__
from draftmill.errors import RecipeError
from draftmill.stage_names import STAGES


class UsageError(RecipeError):
    """A mistake in a command's arguments."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise UsageError(message)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="draftmill", description="Build speculative-decoding drafters for large language models.")
    parser.add_argument("--version", action="version", version=f"draftmill {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(handler: str, summary: str, example: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(
            handler.partition(":")[2], help=summary, description=description, allow_abbrev=False
        )
        added.set_defaults(handler=handler)
        added.add_argument(
            "--set",
            action="append",
            default=[],
            dest="overrides",
            metavar="KEY=VALUE",
            help=f"change one key, as in {example}; may be repeated",
        )
        added.add_argument(
            "--json", dest="as_json", action="store_true", help="print JSON, and nothing else, on stdout"
        )
        return added

    def recipe_command(handler: str, summary: str) -> argparse.ArgumentParser:
        added = command(handler, summary, "training.epochs=2 or datasets.math.limit=64")
        added.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a bundled recipe: demo or kimi-k2.5")
        return added

    run = recipe_command(
        "run:run", "take prompts to a trained, exported and evaluated drafter, reusing what the store has"
    )
    run.add_argument(
        "--until", choices=STAGES, default=STAGES[-1], metavar="STAGE", help=f"stop after one of: {', '.join(STAGES)}"
    )

    evaluate = recipe_command(
        "run:evaluate", "measure the recipe's stored drafter, or another, on the held-out prompts"
    )
    evaluate.add_argument(
        "--id",
        dest="drafter_id",
        metavar="ID",
        type=_not_empty,
        help="a stored drafter, with the data that it came from; or latest",
    )
    evaluate.add_argument(
        "--prompts", action="append", default=[], metavar="FILE", help="also score every row of it; may be repeated"
    )
    evaluate.add_argument(
        "--drafter",
        metavar="PATH",
        type=_not_empty,
        help="a folder or hub id, as SpecForge, TorchSpec, speculators or draftmill saved it",
    )

    bench = recipe_command(
        "run:bench", "serve drafters on SGLang or vLLM beside plain decoding, and time them at several loads"
    )
    for flag, dest, name, meaning in (
        (
            "--id",
            "ids",
            "ID",
            "a stored drafter, as `runs` lists it, latest or latest:NAME; by default the recipe's own",
        ),
        ("--drafter", "drafters", "PATH", "a folder or hub id, converted only if the engine would misread it"),
        (
            "--launch",
            "launch_overrides",
            "KEY=VALUE",
            "a key of engine.launch, whatever the recipe's engine, as in python=PATH or tp=8",
        ),
    ):
        help_text = f"{meaning}; may be repeated"
        bench.add_argument(flag, dest=dest, action="append", default=[], type=_not_empty, metavar=name, help=help_text)
    bench.add_argument(
        "--concurrency",
        type=_count,
        nargs="+",
        default=[],
        metavar="N",
        help="requests in flight; by default 1, evaluation.served_concurrency, 32 and 128",
    )

    follow = recipe_command("run:follow", "take in what is new in the sources, and train on from the latest drafter")
    follow.add_argument("--only-if-better", action="store_true", help="move `latest` only for a gain beyond noise")

    recipe_command("run:refresh", "follow new weights of the target, from the latest drafter and the stored answers")

    runs = recipe_command("history:runs", "list the drafters in the recipe's store, and how they differ")
    runs.add_argument(
        "--saved", dest="with_copies", action="store_true", help="also those that `evaluate --drafter` has measured"
    )

    compare = recipe_command(
        "history:compare", "set drafters beside the first, on the held-out prompts that they share"
    )
    compare.add_argument("ids", metavar="ID", nargs="+", help="as `runs` lists it, or latest")

    scaling = recipe_command(
        "history:scaling", "train on shares of the stored states, to see whether more data would help"
    )
    scaling.add_argument(
        "--shares", type=float, nargs="+", default=[0.25, 0.5], metavar="SHARE", help="0.25 and 0.5 by default"
    )

    for name, summary in (("pin", "keep a drafter from gc"), ("unpin", "let gc take a drafter again")):
        recipe_command(f"history:{name}", summary).add_argument(
            "wanted", metavar="ID", help="as `runs` lists it, or latest"
        )

    promote = recipe_command(
        "history:promote", "make a stored drafter the recipe's latest, whatever its acceptance length"
    )
    promote.add_argument("wanted", metavar="ID", help="as `runs` lists it")
    promote.add_argument("--as", dest="slot", metavar="NAME", help="its name, if the recipe has several of its family")

    publish = recipe_command(
        "history:publish", "write a drafter and its model card to a folder, or upload them to the hub"
    )
    publish.add_argument("destination", metavar="DESTINATION", type=_not_empty, help="a new folder, or hf://OWNER/NAME")
    publish.add_argument(
        "--id", dest="wanted", metavar="ID", default="latest", help="the drafter; by default the recipe's latest"
    )
    publish.add_argument(
        "--base-model", metavar="OWNER/NAME", help="the target's name on the hub, if it is a folder here"
    )
    publish.add_argument("--public", action="store_true", help="allow a public repository; a new one is made so")
    publish.add_argument("--replace", action="store_true", help="overwrite a drafter that the destination has")

    plan = recipe_command(
        "planning:plan", "list what is cached and what would run, with tokens, bytes and hours; loads no weights"
    )
    plan.add_argument("--gpu", metavar="NAME", help="plan for a host with these cards, such as H100 or B200")

    doctor = recipe_command(
        "planning:doctor", "check that the run will work on this host; fails, with remedies, if it won't"
    )
    doctor.add_argument(
        "--rehearse", action="store_true", help="also take a few samples through every stage, and measure for `plan`"
    )

    prompts = command(
        "prompts:prompts",
        "show how a source is read, and what is set aside; --set takes a dataset's keys",
        "columns.prompt=Task or limit=10",
    )
    prompts.add_argument("source", metavar="FILE", help="a file, folder, glob, s3:// or hf:// URL, or a catalog name")

    recipe_command("maintenance:validate", "read all that is stored and check it again; fails if anything is damaged")

    inspect = recipe_command(
        "inspect:inspect", "decode stored samples, and label their parts; by default, three at random"
    )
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
        "maintenance:gc",
        "list what nothing in the store needs, and what else could be given up",
        "store=s3://bucket/prefix",
    )
    gc.add_argument(
        "recipe_names", metavar="RECIPE", nargs="+", help="any recipe of the store; its present settings count too"
    )
    gc.add_argument("--delete", action="store_true", help="delete what is listed")
    for flag, name, meaning in (
        ("--forget", "NAME", "give up this recipe, or with NAME:DRAFTER one of its drafters"),
        ("--drop-states", "ID", "give up this drafter's hidden states, which only `evaluate --id` needs"),
    ):
        gc.add_argument(flag, action="append", default=[], metavar=name, help=f"{meaning}; may be repeated")
    gc.add_argument(
        "--forget-unclaimed", action="store_true", help="give up unvalidated answers whose recipe is not known"
    )

    summary = "start Prefect's server, its UI and the deployments, on loopback"
    serve = commands.add_parser("serve", help=summary, description=f"S{summary[1:]}.", allow_abbrev=False)
    serve.set_defaults(handler="serve:serve")
    serve.add_argument("recipe_name", metavar="RECIPE", nargs="?", default="demo", help="the forms' default (demo)")
    serve.add_argument("--port", type=_count, default=4200, metavar="PORT", help="4200 by default")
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
