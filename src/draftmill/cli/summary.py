"""The closing summary of a run."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftmill.cli.text import printable, printable_command
from draftmill.evaluation.benchmark_scores import describe_rows
from draftmill.evaluation.comparison import (
    ABOUT_INTERVALS,
    REPLAYS_SGLANG,
    describe_lengths,
    describe_tau,
    title_of,
    trained_only,
)
from draftmill.evaluation.divergence import describe_outputs
from draftmill.evaluation.results import BenchmarkScores, DrafterResults, server_of
from draftmill.evaluation.serving_gate import why_inconclusive
from draftmill.flows.result import RunResult
from draftmill.registry import MTP, NGRAM
from draftmill.tasks.stages import StageResult


def print_summary(result: RunResult) -> None:
    console = Console(highlight=False, markup=False, emoji=False)

    def line(text: str = "") -> None:
        console.print(Text(printable(text)), soft_wrap=True)

    line()
    console.print(_stages_table(result))
    has_several = sum(stage.stage == "train" for stage in result.stages) > 1
    rows: dict[str, list[str]] = {}
    for stage in (stage for stage in result.stages if not stage.dataset):
        label = f"{title_of(stage.drafter)}:  " if has_several and stage.drafter and stage.drafter != NGRAM else ""
        rows.setdefault(label, []).append(f"{stage.stage}: {_state(stage)}")
    for label, states in rows.items():
        line(label + "   ".join(states))
    if result.evaluation:
        line()
        Console(highlight=False, markup=False, emoji=False, width=200).print(_acceptance_table(result))
        line(
            f"{ABOUT_INTERVALS} By draft position: the share accepted, of the steps that got that far."
            + " Faster: at this draft length, by the recipe's costs." * _names_faster(result)
        )
        if len({report["draft_length"] for report in result.evaluation.values()}) > 1:
            line(f"Each tau is at the drafter's own length: {describe_lengths(result.evaluation)}.")
    if ngram := result.evaluation.get("ngram"):
        taus = (f"{_number(each['tau'])} with {each['settings']['draft_tokens'] - 1}" for each in ngram["by_budget"])
        line(f"n-gram tau by tokens drafted: {', '.join(taus)}.")
        if result.served_on == "vllm":
            line(REPLAYS_SGLANG.replace("τ", "tau"))
    for name, report in trained_only(result.evaluation).items():
        for sentence in _checks(report):
            line(f"{title_of(name)}: {sentence}" if has_several else sentence)
    for benchmark in result.benchmarks:
        line()
        line(describe_rows(benchmark))
        console.print(_benchmark_table(benchmark))
    for name, advice in result.learning_advice.items():
        line((f"{title_of(name)}: {advice}" if has_several else advice).replace("τ", "tau"))
    if result.advice:
        line()
        line(result.advice.replace("τ", "tau"))
    line()
    line(f"Report:  {result.report}")
    if result.drafter is None:
        last = result.stages[-1].stage
        line(f"Stopped after {last}, which is stored in:")
        for stage in result.stages:
            if stage.stage == last:
                line(f"  {stage.uri}")
        return
    for name, folder in result.drafters.items():
        if folder != result.recommended_folder:
            line(f"{title_of(name)} drafter: {folder}")
    if NGRAM in result.drafters:
        line("The n-gram drafter's folder has your model's answers in plain text.")
    if command := result.recommended_command:
        drafter = "the target's own MTP head" if result.recommended == MTP else result.recommended_folder
        line(f"Drafter: {drafter or 'none'}")
        line(f"Serve:   {printable_command(command)}")


def _checks(report: DrafterResults) -> Iterator[str]:
    if initial := report["initial"]:
        yield f"It started from a drafter with tau {_number(initial['tau'])}."
    if live := report["live"]:
        yield (
            f"Live check: {describe_outputs(live)}; "
            f"tau {_number(live['tau'])} live, {_number(live['replay_tau'])} replayed."
        )
        if sampled := live.get("sampled"):
            yield f"Sampled at temperature {sampled['temperature']:g}: tau {_number(sampled['tau'])} live."
    if served := report["served"]:
        yield (
            f"Served by {server_of(served)}: tau {_number(served['tau'])}, "
            f"against {_number(served['offline_tau'])} offline; {describe_outputs(served)}; "
            f"{served['tokens_per_second']:,.0f} tokens/s with the drafter and "
            f"{served['tokens_per_second_without_drafter']:,.0f} without, {served['concurrency']} at a time."
        )
        if sampled := served.get("sampled"):
            yield (
                f"Served at temperature {sampled['temperature']:g}: tau {_number(sampled['tau'])}, "
                f"against {_number(sampled['offline_tau'])} offline."
            )
        if doubt := why_inconclusive(served):
            yield doubt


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
    beside = [f"{title_of(name)} tau" for name, _ in others] + ["faster"] * _names_faster(result)
    is_only_trained = list(trained_only(result.evaluation)) == [first]
    for heading in ("samples", "tau" if is_only_trained else f"{title_of(first)} tau", "by draft position", *beside):
        table.add_column(heading, justify="right")
    for name, counts in [*report["by_dataset"].items(), ("(overall)", report)]:
        positions = " ".join("   -" if rate is None else f"{rate:4.0%}" for rate in counts["by_position"])
        cells = [name, str(counts["samples"]), describe_tau(counts), positions]
        cells += [describe_tau(other["by_dataset"].get(name, other)) for _, other in others]
        if _names_faster(result):
            better = result.recommended_by_dataset.get(name)
            cells.append(title_of(better) if better else "")
        table.add_row(*cells)
    return table


def _names_faster(result: RunResult) -> bool:
    return len(result.evaluation) > 1 and any(result.recommended_by_dataset.values())


def _benchmark_table(benchmark: BenchmarkScores) -> Table:
    table = Table(box=None, pad_edge=False)
    drafters = benchmark["drafters"]
    table.add_column("Category")
    for heading in ("rows", *(f"{title_of(name)} tau" for name in drafters)):
        table.add_column(heading, justify="right")
    categories = next(iter(drafters.values()))["by_category"]
    for category in (*categories, None):
        counts = [each if category is None else each["by_category"][category] for each in drafters.values()]
        label = Text(printable(category or "(overall)"))
        table.add_row(label, str(counts[0]["samples"]), *(_number(each["tau"]) for each in counts))
    return table


def _state(stage: StageResult) -> str:
    if not stage.cached and stage.new is not None and stage.new < stage.rows:
        return f"({stage.new:,} new, {stage.rows - stage.new:,} reused)"
    return "Cached" if stage.cached else "built"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
