"""`draftmill inspect`: stored samples, decoded. It starts no flow and no engine."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import DataError, RecipeError
from draftmill.recipe import Recipe
from draftmill.report.labelling import Labelled, Side, label_sample
from draftmill.runtime.excerpts import shortened
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.listing import BY_OUTPUT_LENGTH, load_samples, sample_table, to_entries, with_source_id
from draftmill.stages.lookup import Lookup
from draftmill.stages.workspace import open_workspace

DEFAULT_COUNT = 3
SHOWN_CHARACTERS = 2000


@dataclass(frozen=True)
class Selection:
    dataset: str | None = None
    sample: str | None = None
    """An id, or its start; or an imported row's own id."""
    shortest: int | None = None
    longest: int | None = None
    quarantined: int | None = None
    random: int | None = None


def inspect(recipe: Recipe, *, as_json: bool, **choices: Any) -> None:
    selection = Selection(**choices)
    wanted = [dataset for dataset in recipe.datasets if selection.dataset in (None, dataset.name)]
    if not wanted:
        names = ", ".join(dataset.name for dataset in recipe.datasets)
        raise RecipeError(f"--dataset: the recipe has no {selection.dataset}; it has {names}")
    with display():
        workspace = open_workspace(recipe, until="validate")
        datasets = [Lookup(workspace).dataset(dataset.name) for dataset in wanted]
        tables = [table for dataset in datasets if len(table := sample_table(dataset))]
        if not tables:
            raise DataError(f"{recipe.store} holds no samples of this recipe; give the same --set as its run had")
        listed = pl.concat(tables)
        chosen = to_entries(
            named if len(named := _by_source_id(datasets, listed, selection)) else _choose(listed, selection)
        )
        samples = {dataset.name: load_samples(dataset, chosen) for dataset in datasets}
        labelled = [
            label_sample(e, samples[e.dataset][e.sample_id], workspace.target, workspace.template) for e in chosen
        ]

    if as_json:
        print(json.dumps({"samples": [asdict(sample) for sample in labelled]}, indent=2))
        return
    for sample in labelled:
        print(printable("\n".join(_lines(sample, whole=selection.sample is not None))), end="\n\n")
    judged = listed["quarantined"].drop_nulls()
    print(f"Shown: {len(labelled)} of {len(listed):,} samples; {len(judged):,} validated, {judged.sum():,} quarantined")


def _by_source_id(datasets: Sequence[DatasetChain], samples: pl.DataFrame, selection: Selection) -> pl.DataFrame:
    """A row's own id wins over the start of a sample's. A row can give several samples, and datasets can share ids."""
    wanted = selection.sample
    found = [(data.name, sample_id) for data in datasets if wanted for sample_id in with_source_id(data, wanted)]
    keys = pl.DataFrame(found, {"dataset": pl.String, "sample_id": pl.String}, orient="row")
    return samples.join(keys, keys.columns, "semi", maintain_order="left")


def _choose(samples: pl.DataFrame, selection: Selection) -> pl.DataFrame:
    def at_most(count: int) -> int:
        return min(count, len(samples))  # polars takes no number that is too large for a machine word.

    if selection.sample is not None:
        found = samples.filter(pl.col("sample_id").str.starts_with(printable(selection.sample)))
        count = found["sample_id"].n_unique()
        if count != 1:
            raise DataError(f"{count or 'no'} samples have an id that starts with {selection.sample!r}")
        return found
    if count := selection.shortest or selection.longest or 0:
        return samples.sort(BY_OUTPUT_LENGTH, descending=not selection.shortest).head(at_most(count))
    if selection.quarantined:
        return samples.filter("quarantined").head(at_most(selection.quarantined))
    return samples.sample(at_most(selection.random or DEFAULT_COUNT), shuffle=True)


def _lines(sample: Labelled, *, whole: bool) -> Iterator[str]:
    yield f"Sample {sample.sample_id} of {sample.dataset}: {sample.verdict}; finish reason {sample.finish_reason}"
    if sample.explained is not None:
        yield f"  Its final state explains {sample.explained:.0%} of the checked tokens."
    for finding in sample.findings:
        yield f"  {finding['severity']} {finding['code']}: {finding['message']}"
    for name, side in (("PROMPT", sample.prompt), ("OUTPUT", sample.output)):
        yield f"{name}, {side.tokens:,} tokens: " + ", ".join(f"{label} {n:,}" for label, n in side.counts.items())
        yield from _side_lines(side, whole=whole)


def _side_lines(side: Side, *, whole: bool) -> Iterator[str]:
    for part in side.parts:
        text = part.text if whole else shortened(part.text, SHOWN_CHARACTERS)
        # A bar before each line, so that no sample's text can pass for one of ours.
        first, *rest = text.replace("\n", "\\n").split("\n") if part.label == "template" else text.split("\n")
        yield f"  {f'{part.start}-{part.start + part.tokens - 1}':>11} {part.label:<11} | {first}"
        yield from (f"  {'':>23} | {line}" for line in rest)
    if side.special_tokens:
        places: dict[str, list[str]] = {}
        for token in side.special_tokens:
            places.setdefault(f"{token.text} ({token.id})", []).append(str(token.position))
        yield "  Special tokens: " + "; ".join(f"{name} at {', '.join(at)}" for name, at in places.items())
