"""The closing summary of a run."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftmill.cli.text import printable
from draftmill.flows.result import RunResult
from draftmill.stages.comparison import DRAFTER_NAMES
from draftmill.tasks.job import StageResult


def print_summary(result: RunResult) -> None:
    console = Console(highlight=False, markup=False, emoji=False)

    def line(text: str = "") -> None:
        console.print(Text(printable(text)), soft_wrap=True)

    line()
    console.print(_stages_table(result))
    if shared := [f"{stage.stage}: {_state(stage)}" for stage in result.stages if not stage.dataset]:
        line("   ".join(shared))
    if result.evaluation:
        line()
        console.print(_acceptance_table(result))
    if ngram := result.evaluation.get("ngram"):
        taus = (f"{_number(each['tau'])} with {each['settings']['draft_tokens'] - 1}" for each in ngram["by_budget"])
        line(f"n-gram tau by tokens drafted: {', '.join(taus)}.")
    if report := result.evaluation.get("eagle3"):
        if initial := report["initial"]:
            line(f"It started from a drafter with tau {_number(initial['tau'])}.")
        if live := report["live"]:
            line(
                f"Live check: {live['identical_outputs']} of {live['samples']} outputs equal plain decoding; "
                f"tau {_number(live['tau'])} live, {_number(live['replay_tau'])} replayed."
            )
            if sampled := live.get("sampled"):
                line(f"Sampled at temperature {sampled['temperature']:g}: tau {_number(sampled['tau'])} live.")
        if served := report["served"]:
            line(
                f"Served by SGLang: tau {_number(served['tau'])}, against {_number(served['offline_tau'])} offline; "
                f"{served['identical_outputs']} of {served['samples']} outputs equal plain decoding; "
                f"{served['tokens_per_second']:,.0f} tokens/s with the drafter and "
                f"{served['tokens_per_second_without_drafter']:,.0f} without, {served['concurrency']} at a time."
            )
    for advice in filter(None, (result.advice, result.shape_advice)):
        line(advice.replace("τ", "tau"))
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
    if len(result.serve_commands) > 1:
        line(f"n-gram:  {result.serve_commands['ngram']}")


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


def _acceptance_table(result: RunResult) -> Table:
    (first, report), *others = result.evaluation.items()
    table = Table(box=None, pad_edge=False)
    table.add_column("Held-out acceptance")
    beside = ["n-gram tau", "serve"] if others else []
    for heading in ("samples", "tau" if first == "eagle3" else "n-gram tau", "by draft position", *beside):
        table.add_column(heading, justify="right")
    for name, counts in [*report["by_dataset"].items(), ("(overall)", report)]:
        positions = " ".join("   -" if rate is None else f"{rate:4.0%}" for rate in counts["by_position"])
        cells = [name, str(counts["samples"]), _number(counts["tau"]), positions]
        for _, other in others:
            better = result.recommended_by_dataset.get(name, result.recommended)
            cells += [_number(other["by_dataset"].get(name, other)["tau"]), DRAFTER_NAMES.get(better or "", "-")]
        table.add_row(*cells)
    return table


def _state(stage: StageResult) -> str:
    return "Cached" if stage.cached else "built"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
