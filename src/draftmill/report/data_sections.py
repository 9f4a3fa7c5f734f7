"""The report on the data: where each row went, and what the samples look like."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from draftmill.errors import DamagedShardError, DataError
from draftmill.integrity.authorship import judge_authorship
from draftmill.prompts.adapting import NOTICES
from draftmill.prompts.reader import Tally
from draftmill.recipe import Recipe
from draftmill.report.charts import lengths_chart, percentiles
from draftmill.report.content import Cell, Content, DatasetSection, Table
from draftmill.report.labelling import label_sample
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.listing import BY_OUTPUT_LENGTH, Entry, load_samples, sample_table, to_entries
from draftmill.samples.split import SampleSet
from draftmill.samples.stats import prompt_stats, verdict_stats
from draftmill.samples.tables import REJECTS, all_findings, read_frame
from draftmill.stages.sharding import refusals
from draftmill.stages.workspace import Workspace

EXTREMES = 2
QUARANTINED_SHOWN = 5

_LEFT_OUT = {
    "benchmark": "Overlaps a benchmark in training.exclude",
    "too_short": "The answer is a single token, so there is nothing to draft",
    "cut_off": "Cut off, and training.keep_cut_off is false",
    "duplicate": "Another dataset has the same prompt",
}


@dataclass
class Use:
    """What training makes of one dataset's sound samples."""

    left_out: Mapping[str, int] = field(default_factory=dict)
    held_out: int = 0
    training: int = 0


def uses_of(sample_set: SampleSet | None, held_out_share: float) -> dict[str, Use]:
    try:
        if sample_set is None:
            return {}
        training, held_out = (Counter(sample.dataset for sample in side) for side in sample_set.split(held_out_share))
    except (DataError, DamagedShardError):  # The run has failed for the same reason, and the report says so.
        return {}
    return {name: Use(sample_set.left_out[name], held_out[name], training[name]) for name in sample_set.names}


def add_data(content: Content, datasets: Sequence[DatasetChain], uses: Mapping[str, Use], checked: Workspace) -> None:
    rows: list[list[Cell]] = []
    lengths: list[list[Cell]] = []
    for dataset in datasets:
        section = DatasetSection(dataset.name)
        content.datasets.append(section)
        rows.append(_overview_row(dataset, uses.get(dataset.name)))
        try:
            if dataset.find("tokenize"):
                section.tables.append(_funnel(dataset, uses.get(dataset.name)))
            table = sample_table(dataset)
            if len(table):
                prompts = table["prompt_tokens"].to_list()
                outputs = table["output_tokens"].to_list()
                reasons = [len(table.filter(finish_reason=reason)) for reason in ("stop", "length")]
                spreads = [" / ".join(f"{mark:,}" for mark in percentiles(side)) for side in (prompts, outputs)]
                lengths.append([dataset.name, *spreads, min(outputs), max(outputs), *reasons])
                section.chart = lengths_chart(dataset.name, prompts, outputs)
                section.tables += [_findings(dataset, table, checked.recipe)] if dataset.find("validate") else []
                shown = _shown(table)
                samples = load_samples(dataset, [entry for _, entry in shown])
                for why, entry in shown:
                    labelled = label_sample(entry, samples[entry.sample_id], checked.target, checked.template)
                    section.samples.append((why, labelled))
        except DamagedShardError as error:
            section.fault = str(error)

    columns = ["Dataset", "Rows read", "Prompts", "Generated", "Quarantined", "Passed", "Held out", "Training"]
    content.overview.append(Table("samples", "From source to training", columns, rows))
    columns = ["Dataset", "Prompt", "Output", "Shortest", "Longest", "Finished", "Cut off"]
    note = "Tokens, as P10 / median / P90; then the extremes of the outputs, and their finish reasons."
    content.overview.append(Table("lengths", "Lengths and finish reasons", columns, lengths, note))


def _overview_row(dataset: DatasetChain, use: Use | None) -> list[Cell]:
    prompts = dataset.find("tokenize")
    generations = dataset.find("generate")
    verdicts = dataset.find("validate")
    return [
        dataset.name,
        *((prompt_stats(prompts)["rows_read"], prompts.manifest.rows) if prompts else (None, None)),
        generations.manifest.rows if generations else None,
        *((verdict_stats(verdicts)["quarantined"], verdicts.manifest.rows) if verdicts else (None, None)),
        *((use.held_out, use.training) if use else (None, None)),
    ]


def _funnel(dataset: DatasetChain, use: Use | None) -> Table:
    """Follows the rows from the source to training. Each step changes the count before it."""
    stats = prompt_stats(dataset.prompts)
    tally = Tally.from_stats(stats)
    examples: dict[tuple[bool, str], str] = {}
    rejects = read_frame(dataset.prompts, prefix=REJECTS) if dataset.prompts.shards(REJECTS) else None
    for reject in () if rejects is None else rejects.unique(["row_kept", "kind"], keep="first").to_dicts():
        place = f"{reject['file']} {'line' if reject['line'] else 'row'} {reject['line'] or reject['row']}".strip()
        examples[reject["row_kept"], reject["kind"]] = f"Such as {place}: {reject['reason']}"

    steps = [(f"Rows set aside: {kind}", -count, examples[False, kind]) for kind, count in tally.rows_set_aside.items()]
    steps.append(("Other turns of the rows kept", tally.prompts + tally.turns_set_aside.total() - tally.rows_kept, ""))
    steps += [
        (f"Turns set aside: {kind}", -count, examples[True, kind]) for kind, count in tally.turns_set_aside.items()
    ]
    if dataset.find("generate") and (refused := refusals(dataset.generations.shards())):
        steps.append(("Refused by the engine", -len(refused), f"Such as: {next(iter(refused.values()))}"))
    if dataset.find("validate"):
        steps.append(("Quarantined", -verdict_stats(dataset.verdicts)["quarantined"], "See the findings"))
    if use:
        steps += [("Left out of training", -count, _LEFT_OUT[why]) for why, count in use.left_out.items()]
        steps.append(("Held out", -use.held_out, "For evaluation; those that are left are trained on"))

    left = tally.rows_read
    rows: list[list[Cell]] = [["Rows read", None, left, ""]]
    for step, change, why in steps:
        left += change
        rows += [[step, f"{change:+,}", left, why]] if change else []
    notes = [
        f"In {n:,} prompts, the template has no place for {NOTICES[k]}."
        for k, n in stats["adaptations"].items()
        if k in NOTICES
    ]
    return Table(
        f"rows-{dataset.name}", "Where the rows went", ["Step", "Change", "Left", "Why"], rows, " ".join(notes)
    )


def _findings(dataset: DatasetChain, samples: pl.DataFrame, recipe: Recipe) -> Table:
    example = pl.format("{}: {}", pl.col("sample_id").first(), pl.col("message").first())
    found = all_findings(samples).group_by("code", "severity").agg(pl.col("sample_id").n_unique(), example=example)
    rows: list[list[Cell]] = [list(row) for row in found.sort("severity", "code").iter_rows()]
    stats = verdict_stats(dataset.verdicts)
    explained = samples.select(pl.col("explained").mean()).item()
    note = "" if explained is None else f"The final states explain {explained:.1%} of the checked tokens. "
    note += f"Of {stats['second_pass']} samples extracted again, {stats['second_pass_differs']} came out otherwise."
    if authorship := judge_authorship(stats, recipe.answer_temperature(dataset.name)):
        note += f" {authorship.description[0].upper()}{authorship.description[1:]}."
    return Table(f"findings-{dataset.name}", "Findings", ["Code", "Severity", "Samples", "Example"], rows, note)


def _shown(samples: pl.DataFrame) -> list[tuple[str, Entry]]:
    ordered = samples.sort(BY_OUTPUT_LENGTH)
    one_of_each_error = all_findings(samples).filter(severity="error").unique("code", keep="first", maintain_order=True)
    groups = {
        "Quarantined": samples.join(
            one_of_each_error.head(QUARANTINED_SHOWN), "sample_id", "semi", maintain_order="left"
        ),
        "Shortest": ordered.head(EXTREMES),
        "Longest": ordered[EXTREMES:].reverse().head(EXTREMES),
    }
    return [(why, entry) for why, group in groups.items() for entry in to_entries(group)]
