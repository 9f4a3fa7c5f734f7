"""A dataset's samples by their lengths and verdicts, and then a few of them whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from draftmill.integrity.samples import Sample
from draftmill.samples.dataset import PROMPT_COLUMNS, DatasetChain, to_sample
from draftmill.samples.stats import prompt_stats
from draftmill.samples.tables import PROMPTS, VERDICTS, decode_frame, read_frame, to_frame
from draftmill.store.tables import decode_rows, read_rows

BY_OUTPUT_LENGTH = ["output_tokens", "prompt_tokens", "sample_id"]


@dataclass(frozen=True)
class Entry:
    """A row of `sample_table`."""

    dataset: str
    sample_id: str
    shard: str
    prompt_tokens: int
    output_tokens: int
    finish_reason: str
    quarantined: bool | None = None
    """This is None before validation."""
    explained: float | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)


def sample_table(dataset: DatasetChain) -> pl.DataFrame:
    """Lists the generated samples, with a column for each field of `Entry`. It has no columns if there are none."""
    if not dataset.find("generate") or not (shards := dataset.generations.shards()):
        return pl.DataFrame()
    lengths = [pl.col(f"{side}_ids").list.len().alias(f"{side}_tokens") for side in ("prompt", "output")]
    samples = pl.concat(
        decode_frame(dataset.generations.read(shard), ["sample_id", *lengths, "finish_reason"]).with_columns(
            dataset=pl.lit(dataset.name), shard=pl.lit(shard.name)
        )
        for shard in shards
    )
    verdicts = read_frame(dataset.verdicts, prefix=VERDICTS) if dataset.find("validate") else to_frame([])
    verdicts = verdicts.select("sample_id", "quarantined", "explained", "findings")
    joined = samples.join(verdicts, "sample_id", "left", maintain_order="left")
    return joined.with_columns(pl.col("findings").fill_null([]))


def with_source_id(dataset: DatasetChain, source_id: str) -> list[str]:
    """Finds the imported samples whose row has this id of its own."""
    prompts = dataset.find("tokenize")
    if not prompts or "answers" not in prompt_stats(prompts):
        return []
    rows = read_rows(prompts, ["sample_id", "source_id"], PROMPTS)
    return [row["sample_id"] for row in rows if row["source_id"] == source_id]


def to_entries(samples: pl.DataFrame) -> list[Entry]:
    return [Entry(**row) for row in samples.iter_rows(named=True)]


def load_samples(dataset: DatasetChain, entries: Sequence[Entry]) -> dict[str, Sample]:
    wanted = {entry.sample_id: entry.shard for entry in entries if entry.dataset == dataset.name}
    if not wanted or not (generations := dataset.find("generate")):
        return {}
    rows = read_rows(dataset.prompts, PROMPT_COLUMNS, PROMPTS)
    prompts = {row["sample_id"]: row for row in rows if row["sample_id"] in wanted}
    return {
        row["sample_id"]: to_sample(prompts[row["sample_id"]], row)
        for name in set(wanted.values())
        for row in decode_rows(generations.read(generations.shard(name)))
        if row["sample_id"] in wanted
    }
