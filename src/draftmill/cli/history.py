"""`draftmill runs`, `compare`, `scaling`, `promote`, `pin`, `unpin` and `publish`."""

import json
from collections.abc import Sequence
from typing import Any

from draftmill import api
from draftmill.cli.display import display
from draftmill.cli.text import print_table, printable
from draftmill.evaluation.counts import Difference
from draftmill.history.stored_runs import SHORT_ID
from draftmill.recipe import Recipe


def runs(recipe: Recipe, *, with_copies: bool, as_json: bool) -> None:
    with display():
        rows = api.runs(recipe, saved=with_copies, ngram=not as_json)  # Programs take each id for a trained one.
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        _print_drafters(rows)
    else:
        print(printable(f"{recipe.store} has no drafter yet"))


def compare(recipe: Recipe, ids: Sequence[str], *, as_json: bool) -> None:
    with display():
        result = api.compare(recipe, ids)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    first, *others = rows = result["drafters"]
    print(f"On the {result['shared_samples']:,} held-out prompts that they share:\n")
    _print_drafters(rows)
    print()
    by_dataset = [[name, *(_number(row["by_dataset"].get(name)) for row in rows)] for name in first["by_dataset"]]
    print_table([["tau by dataset", *(row["id"][:SHORT_ID] for row in rows)], *by_dataset])
    print()
    for row in others:
        lead = Difference(row["difference"]["tau"], row["difference"]["interval"])
        print(f"{row['id'][:SHORT_ID]} against {first['id'][:SHORT_ID]}: tau {lead.describe()}.")
    for caution in result["cautions"]:
        print(caution)


def scaling(recipe: Recipe, shares: Sequence[float], *, as_json: bool) -> None:
    with display():
        result = api.scaling(recipe, shares)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    for name, own in result.items():
        rows = [
            [f"{r['share']:.0%}", f"{r['samples']:,}", _number(r["tau"]), r["id"][:SHORT_ID]] for r in own["shares"]
        ]
        print_table([[name, "Samples", "tau", "Id"], *rows])
        print(own["advice"].replace("τ", "tau"), end="\n\n")


def pin(recipe: Recipe, wanted: str, *, as_json: bool) -> None:
    result = api.pin(recipe, wanted)
    print(json.dumps(result) if as_json else f"Pinned {result['id'][:SHORT_ID]}: gc will keep it")


def unpin(recipe: Recipe, wanted: str, *, as_json: bool) -> None:
    result = api.unpin(recipe, wanted)
    print(json.dumps(result) if as_json else f"Unpinned {result['id'][:SHORT_ID]}")


def promote(recipe: Recipe, wanted: str, slot: str | None, *, as_json: bool) -> None:
    with display():
        result = api.promote(recipe, wanted, name=slot)
    done = f"{result['id'][:SHORT_ID]} is now the recipe's latest {result['drafter']} drafter"
    print(json.dumps(result) if as_json else done)


def publish(
    recipe: Recipe, destination: str, wanted: str, base_model: str | None, *, public: bool, replace: bool, as_json: bool
) -> None:
    with display():
        result = api.publish(
            recipe, destination, drafter_id=wanted, base_model=base_model, public=public, replace=replace
        )
    done = printable(f"Published drafter {result['id'][:SHORT_ID]} to {result['uri']}")
    print(json.dumps(result) if as_json else done)


def _print_drafters(rows: Sequence[dict[str, Any]]) -> None:
    lines = [["Id", "Drafter", "Made (UTC)", "tau", "95% interval", "Served", "Kept as"]]
    details: list[str] = [""]
    for row in rows:
        interval = row["tau_interval"]
        speed = row["tokens_per_second"]
        lines.append(
            [
                row["id"][:SHORT_ID],
                row["drafter"],
                row["created"][:16].replace("T", " "),
                _number(row["tau"]),
                f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-",
                f"{speed:,.0f} tokens/s, {row['speed_up']:.2f}x at {row['concurrency']}" if speed else "-",
                ", ".join(_marks(row)),
            ]
        )
        settings = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in row["settings"].items())
        details.append(" ".join(settings))
    print_table(lines, details)


def _marks(row: dict[str, Any]) -> list[str]:
    latest = ["latest"] if row["latest"] else [f"latest of {name}" for name in row["latest_of"]]
    return [*latest, "pinned"] if row["pinned"] else latest


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
