"""A dataset's samples by their lengths and verdicts, and then a few of them whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from draftmill.inspection.lookup import StoredDataset
from draftmill.integrity.samples import Sample
from draftmill.stages.prompt_table import PROMPTS
from draftmill.stages.stored_samples import PROMPT_COLUMNS, to_sample
from draftmill.stages.verdicts import VERDICTS
from draftmill.store.tables import decode_rows, read_rows


@dataclass(frozen=True)
class Entry:
    dataset: str
    sample_id: str
    shard: str
    prompt_tokens: int
    output_tokens: int
    finish_reason: str
    quarantined: bool | None = None
    """None before validation."""
    explained: float | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)


def list_samples(dataset: StoredDataset) -> Iterator[Entry]:
    if dataset.generations is None:
        return
    columns = ["sample_id", "quarantined", "explained", "findings"]
    verdicts = (
        {row.pop("sample_id"): row for row in read_rows(dataset.verdicts, columns, VERDICTS)}
        if dataset.verdicts
        else {}
    )
    for shard in dataset.generations.shards():
        for row in decode_rows(
            dataset.generations.read(shard), ["sample_id", "prompt_ids", "output_ids", "finish_reason"]
        ):
            lengths = len(row["prompt_ids"]), len(row["output_ids"])
            verdict = verdicts.get(row["sample_id"], {})
            yield Entry(dataset.name, row["sample_id"], shard.name, *lengths, row["finish_reason"], **verdict)


def by_output_length(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.output_tokens, entry.prompt_tokens, entry.sample_id))


def load_samples(dataset: StoredDataset, entries: Sequence[Entry]) -> dict[str, Sample]:
    wanted = {entry.sample_id: entry.shard for entry in entries if entry.dataset == dataset.name}
    if not wanted or not dataset.prompts or not (generations := dataset.generations):
        return {}
    rows = read_rows(dataset.prompts, PROMPT_COLUMNS, PROMPTS)
    prompts = {row["sample_id"]: row for row in rows if row["sample_id"] in wanted}
    return {
        row["sample_id"]: to_sample(prompts[row["sample_id"]], row)
        for name in set(wanted.values())
        for row in decode_rows(generations.read(generations.shard(name)))
        if row["sample_id"] in wanted
    }
