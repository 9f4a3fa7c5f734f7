"""The top of the report: which build it is, and plain answers to what a reader asks first."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from draftmill.drafters.stored import HISTORY
from draftmill.errors import DamagedShardError
from draftmill.evaluation.comparison import title_of
from draftmill.evaluation.learning import has_converged, learning_advice
from draftmill.evaluation.next_steps import cut_off_warning, next_steps
from draftmill.integrity.authorship import judge_authorship
from draftmill.recipe import Recipe
from draftmill.report.content import Cell, Content, Table
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.stats import training_stats, verdict_stats
from draftmill.samples.tables import breach
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact
from draftmill.store.tensors import decode_tensors

_SHOWN_SECTIONS = ("generation", "extraction", "validation", "training", "export", "evaluation")
_PLACES = ("hosts", "address", "ssh", "cache", "init", "exclude", "buffer", "launch")


def shown_settings(recipe: Recipe) -> dict[str, Any]:
    """Lists the keys that the recipe sets. Those that name hosts, folders or commands stay out."""
    given = recipe.model_dump(mode="json", exclude_unset=True)
    keys = {f"{name}.{key}": value for name in _SHOWN_SECTIONS for key, value in given.get(name, {}).items()}
    return {"engine.kind": recipe.engine.kind, **{k: v for k, v in keys.items() if k.partition(".")[2] not in _PLACES}}


def add_answers(
    content: Content,
    workspace: Workspace,
    datasets: Sequence[DatasetChain],
    trained: Mapping[str, Artifact],
    *,
    has_speed: bool,
) -> None:
    """`content.advice` must be set."""
    cut_off = cut_off_warning(datasets)
    content.warnings += [cut_off] if cut_off else []
    answers = {
        "Is the data sound?": _doubts(workspace, datasets) or _soundness(datasets),
        "Did training converge?": " ".join(_convergence(name, each, len(trained)) for name, each in trained.items()),
        "What should I serve?": content.advice or "",
        "What should I do next?": _what_next(content, datasets, list(trained.values()), has_speed=has_speed),
    }
    content.answers = [(question, answer or "This run did not get that far.") for question, answer in answers.items()]


def _doubts(workspace: Workspace, datasets: Sequence[DatasetChain]) -> str:
    recipe = workspace.recipe
    sentences = []
    for data in (data for data in datasets if data.find("validate")):
        stats = verdict_stats(data.verdicts)
        if reason := breach(stats, recipe.validation, workspace.target.shape):
            sentences.append(f"No. In {data.name}, {reason}.")
        elif (authorship := judge_authorship(stats, recipe.answer_temperature(data.name))) and authorship.is_foreign:
            sentences.append(f"Perhaps not. In {data.name}, {authorship.description}.")
    return " ".join(sentences)


def _soundness(datasets: Sequence[DatasetChain]) -> str:
    stats = [verdict_stats(data.verdicts) for data in datasets if data.find("validate")]
    if len(stats) < len(datasets):
        return f"Only {len(stats)} of {len(datasets)} datasets were validated." if stats else ""
    samples, quarantined, damaged = (sum(s[key] for s in stats) for key in ("samples", "quarantined", "damaged"))
    if not quarantined:
        return f"Yes. All {samples:,} samples passed the checks of their tokens and hidden states."
    verdict = f"{damaged:,} samples have damaged tokens or hidden states." if damaged else "Yes, with some bad answers."
    return (
        f"{verdict} {quarantined:,} of {samples:,} samples are quarantined, which means that they failed a check and "
        "are left out of training. Each dataset's findings give the causes."
    )


def _convergence(name: str, trained: Artifact, drafters: int) -> str:
    sentences = [f"{title_of(name)}:"] if drafters > 1 else []
    if training_stats(trained)["steps"]:
        sentences.append({True: "Yes.", False: "Not yet.", None: "This run can't tell."}[has_converged(trained)])
    with suppress(DamagedShardError):
        losses = np.asarray(decode_tensors(trained.read(trained.shard(HISTORY))).get("loss", ()))
        taken = losses[np.isfinite(losses)]
        if len(taken) > 1:
            first, *_, last = (part.mean() for part in np.array_split(taken, min(10, len(taken))))
            sentences.append(f"The loss went from {first:.4g} to {last:.4g}, over {len(losses):,} steps.")
    if skipped := training_stats(trained)["skipped_steps"]:
        sentences.append(f"{skipped:,} steps were skipped, since their gradient was not finite.")
    return " ".join([*sentences, learning_advice(trained) or "It was only measured, and not trained."])


def _what_next(content: Content, datasets: Sequence[DatasetChain], trained: list[Artifact], *, has_speed: bool) -> str:
    if content.failure:
        return "Mend the cause above, and run the same command again. All finished work is kept."
    steps = next_steps(datasets, trained, has_speed=has_speed)
    if trained:
        steps.append("To try other settings, run again with --set, and compare with draftmill compare.")
    return " ".join(steps)


def add_reuse(content: Content, datasets: Sequence[DatasetChain]) -> None:
    rows: list[list[Cell]] = []
    for data in datasets:
        for label, artifact in (("Answers", data.find("generate")), ("Hidden states", data.find("extract"))):
            if artifact and (counts := artifact.manifest.new_and_reused):
                rows.append([data.name, label, *counts, artifact.manifest.created[:16].replace("T", " ")])
    note = "In the run that built them. A sample is reused if an earlier run, finished or not, had already made it."
    content.overview.append(
        Table("reuse", "New and reused", ["Dataset", "Made", "New", "Reused", "Built (UTC)"], rows, note)
    )
