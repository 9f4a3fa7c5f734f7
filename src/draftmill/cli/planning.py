"""`draftmill doctor` and `draftmill plan`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from draftmill import api
from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import DraftmillError, RecipeError, StoreError
from draftmill.recipe import Recipe
from draftmill.runtime.excerpts import in_bytes

if TYPE_CHECKING:
    from draftmill.planning.costs import Plan
    from draftmill.planning.doctor import Check


def doctor(recipe: Recipe, *, rehearse: bool, as_json: bool) -> None:
    output = sys.stdout

    def show(check: "Check") -> None:
        if not as_json:
            print(printable(f"{check.status:<8} {check.name}: {check.message}"), file=output, flush=True)

    with display():
        result = api.doctor(recipe, rehearse=rehearse, on_check=show)
    if as_json:
        print(json.dumps(result, indent=2))
    if not result["ok"]:
        failed = [check["name"] for check in result["checks"] if check["status"] == "failed"]
        raise DraftmillError(f"this run would not work here; see {', '.join(failed)}")


def plan(recipe: Recipe, *, gpu: str | None, as_json: bool) -> None:
    with display():
        planned = api.plan(recipe, gpu=gpu)
    if as_json:
        print(json.dumps(asdict(planned), indent=2))
    else:
        _print_totals(planned)
        _print_stages(planned)
    if planned.problems:
        raise RecipeError(f"this would not run here: {'; and '.join(planned.problems)}")
    if planned.shortage:
        raise StoreError("the run would stop before extraction, since its states would not fit")


def _show(table: Table) -> None:
    # Wide, so that no figure is cut short in a pipe.
    Console(highlight=False, markup=False, emoji=False, width=200).print(table)


def _print_totals(planned: "Plan") -> None:
    from draftmill.drafters.hyperparameters import describe_chosen  # It imports torch.

    if planned.totals:
        table = Table("To run", box=None, pad_edge=False)
        for heading in ("Hours", "GPU-hours", "Bytes"):
            table.add_column(heading, justify="right")
        for stage in planned.totals:
            table.add_row(stage.stage, _hours(stage.hours), _hours(stage.gpu_hours), in_bytes(stage.bytes))
        _show(table)
        print()
    total, new = in_bytes(planned.bytes), in_bytes(planned.new_bytes)
    print(
        f"To run: {_hours(planned.hours)} hours, {_hours(planned.gpu_hours)} GPU-hours, and {new} more; {total} in all."
    )
    on_gpu = f", and {in_bytes(size)} on each GPU in training" if (size := planned.peak_training_gpu_bytes) else ""
    print(f"Peak memory: about {in_bytes(planned.peak_host_bytes)} on this host{on_gpu}.")
    if worst := planned.worst_case:
        fits = ", which would not fit" if worst.shortage else ""
        print(
            f"Worst case, if every answer reaches max_new_tokens: {_hours(worst.hours)} hours, "
            f"{_hours(worst.gpu_hours)} GPU-hours, and {in_bytes(worst.new_bytes)} more{fits}."
        )
    for other in planned.what_ifs:
        hours = f"{_hours(other.hours)} hours, {_hours(other.gpu_hours)} GPU-hours"
        print(f"If {other.condition}: {hours}, and {in_bytes(other.new_bytes)} more.")
    if planned.budget:
        print(f"{planned.budget}.")
    for each in planned.training:
        if chosen := describe_chosen(each.settings):
            print(f"For {each.output_tokens:,} output tokens, {each.drafter} trains with: {chosen}.")
    if planned.mtp_head:
        print(f"Note: {planned.mtp_head}.")
    for warning in planned.warnings:
        print(printable(f"Warning: {warning}."))
    print()


def _print_stages(planned: "Plan") -> None:
    notes = list(dict.fromkeys(note for stage in planned.stages for note in stage.assumptions))
    has_several = sum(stage.stage == "train" for stage in planned.stages) > 1
    table = Table("Stage", "Dataset or drafter" if has_several else "Dataset", "State", box=None, pad_edge=False)
    for heading in ("Samples", "Reused", "Tokens", "Bytes", "Hours", "Notes"):
        table.add_column(heading, justify="right")
    for stage in planned.stages:
        table.add_row(
            stage.stage,
            stage.dataset or (stage.drafter if has_several else None),
            "cached" if stage.cached else "to run",
            *(
                f"{count:,}" if count else ""
                for count in (stage.samples, 0 if stage.cached else stage.reused, stage.tokens)
            ),
            in_bytes(stage.bytes),
            "" if stage.cached else _hours(stage.hours),
            ",".join(str(notes.index(note) + 1) for note in stage.assumptions),
        )
    _show(table)
    print()
    for number, note in enumerate(notes, start=1):
        print(f"{number:>2}  {note}.")
    if planned.shortage:
        print(printable(f"\nThe run would stop before extraction: {planned.shortage}"))


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.005 else f"{hours:,.2f}"
