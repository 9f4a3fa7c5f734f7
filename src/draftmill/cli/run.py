"""`draftmill run`, `evaluate`, `follow`, `refresh` and `bench`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from draftmill import api
from draftmill.cli.display import display
from draftmill.cli.text import print_table, printable, printable_command
from draftmill.recipe import Recipe, StageName
from draftmill.recipe.loading import launch_with

if TYPE_CHECKING:
    from draftmill.flows.bench import BenchResult
    from draftmill.flows.result import RunResult


def run(recipe: Recipe, until: StageName, *, as_json: bool) -> None:
    with display():
        result = api.run(recipe, until)
    _print(result, as_json=as_json)


def evaluate(
    recipe: Recipe, drafter: str | None, drafter_id: str | None, prompts: Sequence[str], *, as_json: bool
) -> None:
    with display():
        result = api.evaluate(recipe, drafter, drafter_id=drafter_id, prompts=prompts)
    _print(result, as_json=as_json)


def follow(recipe: Recipe, *, only_if_better: bool, as_json: bool) -> None:
    with display():
        result = api.follow(recipe, only_if_better=only_if_better)
    _print(result, as_json=as_json)


def refresh(recipe: Recipe, *, as_json: bool) -> None:
    with display():
        result = api.refresh(recipe)
    _print(result, as_json=as_json)


def _print(result: "RunResult", *, as_json: bool) -> None:
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
    else:
        from draftmill.cli.summary import print_summary

        print_summary(result)


def bench(
    recipe: Recipe,
    ids: Sequence[str],
    drafters: Sequence[str],
    concurrency: Sequence[int],
    launch_overrides: Sequence[str],
    *,
    as_json: bool,
) -> None:
    launch = launch_with(recipe, launch_overrides)
    with display():
        result = api.bench(recipe, ids=ids, drafters=drafters, concurrency=concurrency, launch=launch)
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
    else:
        _print_speeds(result)


def _print_speeds(result: "BenchResult") -> None:
    print(printable(f"{result.where}:\n"))
    lines = [["Requests", "Drafter", "Draft", "Prompts", "tau", "Tokens/s", "Speed-up"]]
    for index, best in enumerate(result.best):
        sound = ((row, row.timings[index]) for row in result.served if not row.fault)
        for row, timing in sorted(sound, key=lambda pair: -pair[1].speed_up):
            way = [str(best.concurrency), row.drafter or "none", row.draft or ""]
            tau = f"{timing.tau:.2f}" if timing.tau else "-"
            lines.append(
                [*way, str(timing.samples), tau, f"{timing.tokens_per_second:,.0f}", f"{timing.speed_up:.2f}x"]
            )
    print_table(lines)
    print()
    for row in result.served:
        if row.fault:
            print(printable(f"Left out: {row.drafter} with {row.draft}, since {row.fault}"))
    print(printable(result.advice))
    for command in dict.fromkeys(best.command for best in result.best):
        loads = ", ".join(str(best.concurrency) for best in result.best if best.command == command)
        print(f"\nServe, at {loads}: {printable_command(command)}")
    if result.report:
        print(printable(f"\nReport: {result.report}"))
