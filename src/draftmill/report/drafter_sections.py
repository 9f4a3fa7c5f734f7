"""The report on the drafters, and on what each stage cost."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import zip_longest
from typing import Any, TypeVar

from draftmill.drafters.hyperparameters import as_text
from draftmill.drafters.stored import HISTORY
from draftmill.evaluation.comparison import (
    ABOUT_INTERVALS,
    REPLAYS_SGLANG,
    describe_lengths,
    describe_tau,
    title_of,
    trained_only,
)
from draftmill.evaluation.divergence import describe_outputs
from draftmill.evaluation.learning import learning_advice
from draftmill.evaluation.recommendation import Advisor
from draftmill.evaluation.results import DrafterResults, Evaluation, LiveCheck, ServedCheck, server_of
from draftmill.evaluation.serving_gate import why_inconclusive
from draftmill.evaluation.speeds import requests
from draftmill.report.charts import acceptance_chart, data_chart, epochs_chart, speed_chart, training_chart
from draftmill.report.content import Cell, Chart, Content, Table
from draftmill.runtime.excerpts import in_bytes
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.stats import OnlineStats, training_stats
from draftmill.store import Artifact
from draftmill.store.tensors import decode_tensors

Part = TypeVar("Part", Chart, Table)


def _about(drafter: str | None, part: Part) -> Part:
    """Marks a chart or a table as one drafter's, where a report has several."""
    return replace(part, key=f"{part.key}-{drafter}", title=f"{part.title}: {title_of(drafter)}") if drafter else part


def add_training(content: Content, trained: Artifact, drafter: str | None) -> None:
    if history := decode_tensors(trained.read(trained.shard(HISTORY))):
        content.drafter_charts.append(_about(drafter, training_chart(history)))
    if training_stats(trained)["steps"] and (chosen := training_stats(trained).get("chosen")) and chosen["settings"]:
        values: list[list[Cell]] = [[f"training.{key}", as_text(value)] for key, value in chosen["settings"].items()]
        why = f"The recipe leaves these open, and they follow from its {chosen['output_tokens']:,} output tokens."
        table = Table("chosen", "The settings that were chosen", ["Key", "Value"], values, why)
        content.drafter_tables.append(_about(drafter, table))
    if validation := training_stats(trained).get("validation"):
        rows: list[list[Cell]] = [
            [each["epoch"], round(each["tau"], 3), "exported" if each["epoch"] == validation["best_epoch"] else ""]
            for each in validation["by_epoch"]
        ]
        curve = epochs_chart({each["epoch"]: each["tau"] for each in validation["by_epoch"]}, validation["best_epoch"])
        content.drafter_charts.append(_about(drafter, replace(curve, note=learning_advice(trained) or "")))
        note = f"On {validation['samples']:,} samples that are neither trained on nor held out."
        content.drafter_tables.append(
            _about(drafter, Table("epochs", "τ after each epoch", ["Epoch", "τ", "Choice"], rows, note))
        )
    timing = training_stats(trained).get("timing")
    if timing and timing["tokens"]:
        waited = timing["waited_seconds"]
        seconds = timing["seconds"]
        row: list[Cell] = [
            _duration(seconds),
            round(timing["tokens"] / seconds),
            f"{waited:,.1f} s",
            f"{waited / seconds:.1%}",
        ]
        note = "For the process that waited longest, since the last resume."
        if online := training_stats(trained).get("online"):
            note += f" {_online_checks(online)}"
        columns = ["Time", "Tokens a second", "Waited for data", "Share"]
        content.costs.append(_about(drafter, Table("feeding", "Feeding the trainer", columns, [row], note)))


def add_scaling(content: Content, scaling: Mapping[str, Any], drafter: str | None) -> None:
    chart = data_chart({row["samples"]: row["tau"] for row in scaling["shares"]})
    content.drafter_charts.append(_about(drafter, replace(chart, note=scaling["advice"])))


def _online_checks(online: OnlineStats) -> str:
    left_out = ", ".join(f"{count} {code}" for code, count in online["left_out"].items()) or "none"
    return f"States were extracted online, and checked {online['checked']:,} times. Left out: {left_out}."


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def add_held_out_results(content: Content, advisor: Advisor) -> None:
    evaluation = advisor.evaluation
    best = max(evaluation, key=lambda name: evaluation[name]["tau"] or 0)
    highest = (
        f"The highest τ is {describe_tau(evaluation[best])}, by {title_of(best)}, with {describe_lengths(evaluation)}."
    )
    content.drafter_charts.append(replace(acceptance_chart(evaluation), note=highest))
    if advisor.speeds:
        content.drafter_charts.append(replace(speed_chart(advisor.speeds), note=advisor.speeds.describe_loads()))
    names = [title_of(drafter) for drafter in evaluation]
    ours = next(iter(evaluation.values()))
    content.headline += [(f"τ, {name}", describe_tau(r)) for name, r in zip(names, evaluation.values(), strict=True)]

    def add(key: str, title: str, columns: list[str], rows: list[list[Cell]], note: str = "") -> None:
        content.drafter_tables.append(Table(key, title, [*columns, *names], rows, note))

    rows: list[list[Cell]] = [
        [name, counts["samples"], *(describe_tau(r["by_dataset"][name]) for r in evaluation.values())]
        for name, counts in ours["by_dataset"].items()
    ]
    rows.append(["All", ours["samples"], *map(describe_tau, evaluation.values())])
    note = f"Tokens produced for each verification step, with {describe_lengths(evaluation)}. {ABOUT_INTERVALS}"
    columns = ["Dataset", "Held out", *names]
    if len(evaluation) > 1 and advisor.basis == "assumed":
        columns.append("Faster")
        note += " The last column goes by the recipe's costs, so it need not name the higher τ."
        for row, name in zip(rows, [*ours["by_dataset"], None], strict=True):
            fastest = advisor.fastest_on(name)
            row.append(title_of(fastest) if fastest else None)
    if len({results["samples"] for results in evaluation.values()}) > 1:
        note += f" They were not all measured on the same samples, and the counts are for {names[0]}."
    notes = note
    trained = trained_only(evaluation)
    for name, results in trained.items():
        if checks := [*([_online_checks(results["online"])] if "online" in results else []), *_real_checks(results)]:
            notes = " ".join([notes, *([f"For {title_of(name)}:"] if len(trained) > 1 else []), *checks])
    content.drafter_tables.append(Table("tau-by-dataset", "τ by dataset", columns, rows, notes))

    rates = zip_longest(*(results["by_position"] for results in evaluation.values()))
    rows = [[str(n), *(None if r is None else f"{r:.0%}" for r in each)] for n, each in enumerate(rates, start=1)]
    add("by-position", "Accepted at each draft position", ["Position"], rows, "Of the steps that got that far.")

    taus = [{bucket["up_to"]: bucket["tau"] for bucket in results["by_context"]} for results in evaluation.values()]
    rows = [
        [f"{b['up_to']:,}", b["steps"], *(_rounded(tau.get(b["up_to"])) for tau in taus)] for b in ours["by_context"]
    ]
    add("tau-by-context", "τ by context length", ["Tokens, up to", "Steps"], rows)
    if ngram := evaluation.get("ngram"):
        content.drafter_tables.append(_ngram_budgets(ngram))


def add_warm_start(content: Content, evaluation: Evaluation) -> None:
    trained = trained_only(evaluation)
    for drafter, ours in trained.items():
        initial = ours.get("initial")
        if not initial:
            continue
        pairs = [(name, each["tau"], ours["by_dataset"][name]["tau"]) for name, each in initial["by_dataset"].items()]
        rows: list[list[Cell]] = [
            [name, _rounded(before), _rounded(after), f"{after / before - 1:+.1%}" if before and after else None]
            for name, before, after in [*pairs, ("All", initial["tau"], ours["tau"])]
        ]
        whose = f"{title_of(drafter)} " if len(trained) > 1 else ""
        content.headline.append((f"τ, {whose}before training", f"{initial['tau']:.2f}"))
        columns = ["Dataset", "Started from", "Trained", "Change"]
        table = Table("warm-start", "τ beside the drafter it started from", columns, rows)
        content.drafter_tables.append(_about(drafter if whose else None, table))


def add_speeds(content: Content, advisor: Advisor) -> None:
    speeds = advisor.speeds
    if speeds is None:
        return
    rows: list[list[Cell]] = [["No drafter", *(f"{each.tokens_per_second:,.0f} tokens/s" for each in speeds.plain)]]
    sound = (shape for shape in speeds.served if not shape.fault)
    rows += [[shape.title, *(f"{each.speed_up:.2f}x" for each in shape.timings)] for shape in sound]
    faults = "".join(f" {shape.title} is left out, since {shape.fault}." for shape in speeds.served if shape.fault)
    note = f"Measured with {speeds.where}, on held-out prompts. {speeds.describe_loads()}{faults}"
    content.drafter_tables.append(Table("speeds", "Served speed", ["Served", *map(requests, speeds.loads)], rows, note))


def add_shapes(content: Content, advisor: Advisor) -> None:
    content.advice = choice.text if (choice := advisor.choose()) else None
    trained = trained_only(advisor.evaluation)
    for drafter, results in trained.items():
        sweep = results.get("sweep")
        if not sweep:
            continue
        options = [option for option in advisor.ranked_options(drafter) if not option.adaptive]
        best_of_size = {(option.topk > 1, option.sampled, option.draft_tokens): option for option in reversed(options)}
        shown = [option for option in options if option in best_of_size.values()]
        columns = ["Steps", "Top-k", "Draft tokens", "Draft", "τ"]
        rows: list[list[Cell]] = [
            [o.steps, o.topk, o.draft_tokens, ("likeliest", "sampled")[o.sampled], _rounded(o.tau)] for o in shown
        ]
        note = (
            f"Each chain, and the best tree of each size, on {sweep['samples']:,} held-out prompts at temperature "
            f"{sweep['temperature']:g}. A larger draft takes longer, so a higher τ need not be faster."
        )
        if advisor.basis != "unmeasured":
            columns.append("Measured speed-up" if advisor.speeds else "Estimated speed-up")
            note += "" if advisor.speeds else f" {advisor.describe_costs()}"
            for row, option in zip(rows, shown, strict=True):
                row.append(f"{option.speed_up:.2f}" if option.speed_up else None)
        key = f"draft-shapes-{drafter}" if len(trained) > 1 else "draft-shapes"
        content.drafter_tables.append(Table(key, f"Shapes of draft for {title_of(drafter)}", columns, rows, note))


def _ngram_budgets(results: DrafterResults) -> Table:
    columns = ["Draft tokens", "Depth", "Breadth", "Match type", "From the corpus", "τ"]
    keys = "draft_tokens", "max_depth", "max_breadth", "match_type", "external_budget"
    rows = [[*(each["settings"][key] for key in keys), _rounded(each["tau"])] for each in results["by_budget"]]
    note = (
        f"Settings were chosen on {results['tuning_samples']:,} samples of the training side, and τ is held out. The "
        f"external corpus has {results['corpus']['tokens']:,} tokens. Draft tokens are as SGLang counts them: one more "
        f"than are drafted. {REPLAYS_SGLANG}"
    )
    return Table("ngram-budgets", "The n-gram drafter's best settings", columns, rows, note)


def _real_checks(results: DrafterResults) -> list[str]:
    def describe(who: str, check: LiveCheck | ServedCheck, replayed: float | None) -> str:
        return (
            f"{who} gave τ {_rounded(check['tau'])} on {check['samples']} prompts, where the replay gives "
            f"{_rounded(replayed)}; {describe_outputs(check)}."
        )

    live = results.get("live")
    served = results.get("served")
    sentences = [describe("A real draft-and-verify loop", live, live["replay_tau"])] if live else []
    if live and (drawn := live.get("sampled")):
        sentences.append(f"Sampling at temperature {drawn['temperature']:g}, it gave τ {_rounded(drawn['tau'])}.")
    if not served:
        return sentences
    sentences.append(describe(server_of(served), served, served["offline_tau"]))
    doubt = why_inconclusive(served)
    if sampled := served.get("sampled"):
        sentences.append(
            f"At temperature {sampled['temperature']:g}, it gave τ {_rounded(sampled['tau'])}, where the replay "
            f"gives {_rounded(sampled['offline_tau'])}."
        )
    return [*sentences, doubt] if doubt else sentences


def _rounded(tau: float | None) -> float | None:
    return None if tau is None else round(tau, 2)


def add_costs(content: Content, datasets: Sequence[DatasetChain], shared: Sequence[Artifact]) -> None:
    named = [(artifact, dataset.name) for dataset in datasets for artifact in dataset.artifacts]
    stages: dict[str, list[tuple[Artifact, str]]] = {}
    for artifact, name in (*named, *((artifact, "") for artifact in shared)):
        stages.setdefault(artifact.manifest.spec.stage, []).append((artifact, name))
    rows: list[list[Cell]] = []
    for stage, members in stages.items():
        slowest, name = max(members, key=lambda member: member[0].manifest.seconds)
        shards = [shard for artifact, _ in members for shard in artifact.shards()]
        duration = _duration(slowest.manifest.seconds)
        rows.append([stage, duration, in_bytes(sum(shard.size for shard in shards)), len(shards), name])
    note = (
        "The time is from the run that built the artifact. Datasets run side by side and share the engine, so it is "
        "that of the slowest, waits included. A resumed training counts only its last run."
    )
    content.costs.append(Table("costs", "Time and bytes", ["Stage", "Time", "Bytes", "Shards", "Slowest"], rows, note))
