"""The closing summary of a run."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftmill.cli.text import printable
from draftmill.flows.result import RunResult
from draftmill.tasks.job import StageResult


def print_summary(result: RunResult) -> None:
    console = Console(highlight=False, markup=False, emoji=False)

    def line(text: str = "") -> None:
        console.print(Text(printable(text)), soft_wrap=True)

    line()
    console.print(_stages_table(result))
    if shared := [f"{stage.stage}: {_state(stage)}" for stage in result.stages if not stage.dataset]:
        line("   ".join(shared))
    if report := result.evaluation.get("eagle3"):
        line()
        console.print(_acceptance_table(report, result.evaluation["ngram"]))
        if live := report["live"]:
            line(
                f"Live check: {live['identical_outputs']} of {live['samples']} outputs equal plain decoding; "
                f"tau {_number(live['tau'])} live, {_number(live['replay_tau'])} replayed."
            )
        if served := report["served"]:
            line(
                f"Served by SGLang: tau {_number(served['tau'])}, against {_number(served['offline_tau'])} offline; "
                f"{served['identical_outputs']} of {served['samples']} outputs equal plain decoding; "
                f"{served['tokens_per_second']:,.0f} tokens/s with the drafter and "
                f"{served['tokens_per_second_without_drafter']:,.0f} without, {served['concurrency']} at a time."
            )
    line()
    line(f"Report:  {result.report}")
    if result.drafter is None:
        last = result.stages[-1].stage
        line(f"Stopped after {last}, which is stored in:")
        for stage in result.stages:
            if stage.stage == last:
                line(f"  {stage.uri}")
        return
    line(f"Drafter: {result.drafter}")
    line(f"Serve:   {result.serve_command}")


def _stages_table(result: RunResult) -> Table:
    table = Table(box=None, pad_edge=False)
    cells: dict[str, dict[str, str]] = {}
    for stage in result.stages:
        if stage.dataset:
            cells.setdefault(stage.dataset, {})[stage.stage] = f"{stage.rows:,} {_state(stage)}"
    table.add_column("Samples")
    for name in next(iter(cells.values())):
        table.add_column(name, justify="right")
    for dataset, row in cells.items():
        table.add_row(dataset, *row.values())
    return table


def _acceptance_table(report: dict[str, Any], baseline: dict[str, Any]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Held-out acceptance")
    for heading in ("samples", "tau", "by draft position", "n-gram tau"):
        table.add_column(heading, justify="right")
    for name, counts in [*report["by_dataset"].items(), ("(overall)", report)]:
        positions = " ".join("   -" if rate is None else f"{rate:4.0%}" for rate in counts["by_position"])
        beside = baseline["by_dataset"].get(name, baseline)
        table.add_row(name, str(counts["samples"]), _number(counts["tau"]), positions, _number(beside["tau"]))
    return table


def _state(stage: StageResult) -> str:
    return "Cached" if stage.cached else "built"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
