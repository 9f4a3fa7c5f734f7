"""The report on the data: where each row went, and what the samples look like."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from draftmill.errors import DamagedShardError, DataError
from draftmill.inspection.labelling import label_sample
from draftmill.inspection.listing import Entry, by_output_length, list_samples, load_samples
from draftmill.inspection.lookup import StoredDataset
from draftmill.prompts.adapting import NOTICES
from draftmill.prompts.reader import Tally
from draftmill.report.charts import lengths_chart, percentiles
from draftmill.report.content import Cell, Content, DatasetSection, Table
from draftmill.stages.corpus import Corpus
from draftmill.stages.preflight import Checked
from draftmill.stages.prompt_table import REJECTS
from draftmill.stages.shards import refusals
from draftmill.store.tables import read_rows

EXTREMES, QUARANTINED_SHOWN = 2, 5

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


def uses_of(corpus: Corpus | None, held_out_share: float) -> dict[str, Use]:
    try:
        if corpus is None:
            return {}
        training, held_out = (Counter(sample.dataset for sample in side) for side in corpus.split(held_out_share))
    except (DataError, DamagedShardError):  # The run has failed for the same reason, and the report says so.
        return {}
    return {name: Use(corpus.left_out[name], held_out[name], training[name]) for name in corpus.names}


def add_data(content: Content, datasets: Sequence[StoredDataset], uses: Mapping[str, Use], checked: Checked) -> None:
    rows: list[list[Cell]] = []
    lengths: list[list[Cell]] = []
    for dataset in datasets:
        content.datasets.append(section := DatasetSection(dataset.name))
        rows.append(_overview_row(dataset, uses.get(dataset.name)))
        try:
            if dataset.prompts:
                section.tables.append(_funnel(dataset, uses.get(dataset.name)))
            if entries := list(list_samples(dataset)):
                prompts, outputs = [e.prompt_tokens for e in entries], [e.output_tokens for e in entries]
                reasons = Counter(entry.finish_reason for entry in entries)
                spreads = [" / ".join(f"{mark:,}" for mark in percentiles(side)) for side in (prompts, outputs)]
                lengths.append([dataset.name, *spreads, min(outputs), max(outputs), reasons["stop"], reasons["length"]])
                section.chart = lengths_chart(dataset.name, prompts, outputs)
                section.tables += [_findings(dataset, entries)] if dataset.verdicts else []
                shown = _shown(entries)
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


def _overview_row(dataset: StoredDataset, use: Use | None) -> list[Cell]:
    prompts, generations, verdicts = dataset.prompts, dataset.generations, dataset.verdicts
    return [
        dataset.name,
        *((prompts.manifest.stats["rows_read"], prompts.manifest.rows) if prompts else (None, None)),
        generations.manifest.rows if generations else None,
        *((verdicts.manifest.stats["quarantined"], verdicts.manifest.rows) if verdicts else (None, None)),
        *((use.held_out, use.training) if use else (None, None)),
    ]


def _funnel(dataset: StoredDataset, use: Use | None) -> Table:
    """Each step changes the count before it, so the last is explained by the first."""
    assert dataset.prompts is not None
    stats = dataset.prompts.manifest.stats
    tally = Tally.from_stats(stats)
    examples: dict[tuple[bool, str], str] = {}
    for reject in read_rows(dataset.prompts, prefix=REJECTS):
        place = f"{reject['file']} {'line' if reject['line'] else 'row'} {reject['line'] or reject['row']}".strip()
        examples.setdefault((reject["row_kept"], reject["kind"]), f"Such as {place}: {reject['reason']}")

    steps = [(f"Rows set aside: {kind}", -count, examples[False, kind]) for kind, count in tally.rows_set_aside.items()]
    steps.append(("Other turns of the rows kept", tally.prompts + tally.turns_set_aside.total() - tally.rows_kept, ""))
    steps += [
        (f"Turns set aside: {kind}", -count, examples[True, kind]) for kind, count in tally.turns_set_aside.items()
    ]
    if dataset.generations and (refused := refusals(dataset.generations.shards())):
        steps.append(("Refused by the engine", -len(refused), f"Such as: {next(iter(refused.values()))}"))
    if dataset.verdicts:
        steps.append(("Quarantined", -dataset.verdicts.manifest.stats["quarantined"], "See the findings"))
    if use:
        steps += [("Left out of training", -count, _LEFT_OUT[why]) for why, count in use.left_out.items()]
        steps.append(("Held out", -use.held_out, "For evaluation; those that are left are trained on"))

    left = tally.rows_read
    rows: list[list[Cell]] = [["Rows read", None, left, ""]]
    rows += [[step, f"{change:+,}", left := left + change, why] for step, change, why in steps if change]
    notes = [
        f"In {n:,} prompts, the template has no place for {NOTICES[k]}."
        for k, n in stats["adaptations"].items()
        if k in NOTICES
    ]
    return Table(
        f"rows-{dataset.name}", "Where the rows went", ["Step", "Change", "Left", "Why"], rows, " ".join(notes)
    )


def _findings(dataset: StoredDataset, entries: Sequence[Entry]) -> Table:
    assert dataset.verdicts is not None
    found: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for entry in entries:
        for finding in entry.findings:
            found[finding["severity"], finding["code"]].setdefault(entry.sample_id, finding["message"])
    rows: list[list[Cell]] = [
        [code, severity, len(samples), ": ".join(next(iter(samples.items())))]
        for (severity, code), samples in sorted(found.items())
    ]
    stats, explained = dataset.verdicts.manifest.stats, [e.explained for e in entries if e.explained is not None]
    note = (
        f"The final states explain {sum(explained) / len(explained):.1%} of the checked tokens. " if explained else ""
    )
    note += f"Of {stats['second_pass']} samples extracted again, {stats['second_pass_differs']} came out otherwise."
    return Table(f"findings-{dataset.name}", "Findings", ["Code", "Severity", "Samples", "Example"], rows, note)


def _shown(entries: Sequence[Entry]) -> list[tuple[str, Entry]]:
    ordered = by_output_length(entries)
    # One for each kind of error.
    by_code = {f["code"]: entry for entry in reversed(entries) for f in entry.findings if f["severity"] == "error"}
    groups = {"Quarantined": [*by_code.values()][:QUARANTINED_SHOWN], "Shortest": ordered[:EXTREMES]}
    groups["Longest"] = ordered[EXTREMES:][::-1][:EXTREMES]
    return [(why, entry) for why, group in groups.items() for entry in {e.sample_id: e for e in group}.values()]
