"""The report on the drafter, and on what each stage cost."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from draftmill.excerpts import in_bytes
from draftmill.inspection.lookup import StoredDataset
from draftmill.report.charts import DRAFTER_NAMES, acceptance_chart, training_chart
from draftmill.report.content import Cell, Content, Table
from draftmill.stages.train import HISTORY
from draftmill.store import Artifact
from draftmill.store.tensors import decode_tensors


def add_training(content: Content, trained: Artifact) -> None:
    content.drafter_charts.append(training_chart(decode_tensors(trained.read(trained.shard(HISTORY)))))


def add_acceptance(content: Content, evaluation: Mapping[str, Any]) -> None:
    content.drafter_charts.append(acceptance_chart(evaluation))
    names, ours = [DRAFTER_NAMES.get(drafter, drafter) for drafter in evaluation], evaluation["eagle3"]
    content.headline += [(f"τ, {name}", f"{r['tau']:.2f}") for name, r in zip(names, evaluation.values(), strict=True)]

    def add(key: str, title: str, columns: list[str], rows: list[list[Cell]], note: str = "") -> None:
        content.drafter_tables.append(Table(key, title, [*columns, *names], rows, note))

    rows: list[list[Cell]] = [
        [name, counts["samples"], *(_rounded(r["by_dataset"][name]["tau"]) for r in evaluation.values())]
        for name, counts in ours["by_dataset"].items()
    ]
    rows.append(["All", ours["samples"], *(_rounded(r["tau"]) for r in evaluation.values())])
    note = f"Tokens produced for each verification step, with a chain of {ours['draft_length']} drafted."
    add("tau-by-dataset", "τ by dataset", ["Dataset", "Held out"], rows, " ".join([note, *_real_checks(ours)]))

    rates = zip(*(results["by_position"] for results in evaluation.values()), strict=True)
    rows = [[str(n), *(None if r is None else f"{r:.0%}" for r in each)] for n, each in enumerate(rates, start=1)]
    add("by-position", "Accepted at each draft position", ["Position"], rows, "Of the steps that got that far.")

    taus = [{bucket["up_to"]: bucket["tau"] for bucket in results["by_context"]} for results in evaluation.values()]
    rows = [
        [f"{b['up_to']:,}", b["steps"], *(_rounded(tau.get(b["up_to"])) for tau in taus)] for b in ours["by_context"]
    ]
    add("tau-by-context", "τ by context length", ["Tokens, up to", "Steps"], rows)


def _real_checks(results: Mapping[str, Any]) -> list[str]:
    checks = (("live", "A real draft-and-verify loop", "replay_tau"), ("served", "SGLang", "offline_tau"))
    return [
        f"{who} gave τ {_rounded(check['tau'])} on {check['samples']} prompts, where the replay gives "
        f"{_rounded(check[replayed])}; {check['identical_outputs']} outputs equal plain decoding's."
        for key, who, replayed in checks
        if (check := results[key])
    ]


def _rounded(tau: float | None) -> float | None:
    return None if tau is None else round(tau, 2)


def add_costs(content: Content, datasets: Sequence[StoredDataset], shared: Sequence[Artifact]) -> None:
    named = [(artifact, dataset.name) for dataset in datasets for artifact in dataset.artifacts]
    stages: dict[str, list[tuple[Artifact, str]]] = {}
    for artifact, name in (*named, *((artifact, "") for artifact in shared)):
        stages.setdefault(artifact.manifest.spec.stage, []).append((artifact, name))
    rows: list[list[Cell]] = []
    for stage, members in stages.items():
        slowest, name = max(members, key=lambda member: member[0].manifest.seconds)
        shards = [shard for artifact, _ in members for shard in artifact.shards()]
        duration = str(timedelta(seconds=round(slowest.manifest.seconds)))
        rows.append([stage, duration, in_bytes(sum(shard.size for shard in shards)), len(shards), name])
    note = (
        "The time is from the run that built the artifact. Datasets run side by side and share the engine, so it is "
        "that of the slowest, waits included. A resumed training counts only its last run."
    )
    content.costs.append(Table("costs", "Time and bytes", ["Stage", "Time", "Bytes", "Shards", "Slowest"], rows, note))
