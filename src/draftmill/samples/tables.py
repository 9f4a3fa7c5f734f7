"""The Parquet tables of prompts and verdicts, read with polars. GPU hosts read tables through `store/tables.py`."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from draftmill.engines import TokenIds
from draftmill.integrity.authorship import TopChoices
from draftmill.integrity.samples import BAD_ANSWERS, Finding
from draftmill.integrity.tensors import MIN_SAMPLES_FOR_SCALE, check_scales
from draftmill.prompts.prompt import Prompt
from draftmill.recipe import ValidationSettings
from draftmill.runtime.hashing import digest
from draftmill.samples.stats import VerdictStats
from draftmill.store import Artifact
from draftmill.target import Shape, defaults

_PLACE = {"file": pa.string(), "row": pa.int64(), "line": pa.int64(), "turn": pa.int32()}

PROMPTS = "prompts-"
PROMPTS_SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        **_PLACE,
        "split_key": pa.float64(),
        "prompt_ids": pa.list_(pa.int32()),
        "messages": pa.large_string(),
        "tools": pa.large_string(),
        "template_args": pa.string(),
        "adaptations": pa.list_(pa.string()),
        "encoded_from": pa.string(),
    }
)
IMPORTED_SCHEMA = pa.schema([*PROMPTS_SCHEMA, ("output_ids", pa.list_(pa.int32())), ("source_id", pa.string())])
REJECTS = "rejects/rows"
REJECTS_SCHEMA = pa.schema({**_PLACE, "kind": pa.string(), "reason": pa.string(), "row_kept": pa.bool_()})

Verdict = dict[str, Any]

VERDICTS = "verdicts-"
SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        "states_shard": pa.string(),
        "split_key": pa.float64(),
        "prompt_tokens": pa.int32(),
        "output_tokens": pa.int32(),
        "finish_reason": pa.string(),
        "quarantined": pa.bool_(),
        "findings": pa.list_(pa.struct({"code": pa.string(), "severity": pa.string(), "message": pa.string()})),
        "scales": pa.list_(pa.float32()),
        "explained": pa.float32(),
    }
)


def encode_frame(frame: pl.DataFrame) -> bytes:
    data = io.BytesIO()
    frame.write_parquet(data)
    return data.getvalue()


def decode_frame(data: bytes, columns: Sequence[str | pl.Expr] | None = None) -> pl.DataFrame:
    return pl.scan_parquet(data).select(columns or pl.all()).collect()


def read_frame(artifact: Artifact, columns: Sequence[str | pl.Expr] | None = None, prefix: str = "") -> pl.DataFrame:
    """Joins the shards whose names start with `prefix`. Only `columns` are kept of each, so tokens needn't add up."""
    return pl.concat(decode_frame(artifact.read(shard), columns) for shard in artifact.shards(prefix))


@dataclass(frozen=True)
class Encoded:
    """What a row of the table has beside its place."""

    sample_id: str
    split_key: float
    prompt: Prompt
    token_ids: TokenIds
    adaptations: list[str]
    output_ids: TokenIds | None = None
    source_id: str | None = None
    encoded_from: str | None = None
    """This is a checksum of the text, by which the next reading finds these tokens."""


def stored_prompt(row: Mapping[str, Any]) -> Prompt:
    arguments = json.loads(row.get("template_args") or "{}")  # Formats 1 and 2 may lack this column.
    return Prompt(json.loads(row["messages"]), json.loads(row["tools"]), template_args=tuple(arguments.items()))


def add_findings(verdict: Verdict, findings: Iterable[Finding]) -> Verdict:
    verdict["findings"] += [asdict(finding) for finding in findings]
    verdict["quarantined"] = any(finding["severity"] == "error" for finding in verdict["findings"])
    return verdict


def to_frame(verdicts: Iterable[Verdict]) -> pl.DataFrame:
    return pl.DataFrame(pa.Table.from_pylist(list(verdicts), SCHEMA))


def with_findings(verdicts: pl.DataFrame, findings: Mapping[str, Sequence[Finding]]) -> pl.DataFrame:
    """Adds findings by sample id, and quarantines the samples that then have an error."""
    rows = ({"sample_id": key, "findings": list(map(asdict, found))} for key, found in findings.items())
    added = to_frame(rows).select("sample_id", added="findings")
    joined = verdicts.join(added, "sample_id", "left", maintain_order="left")
    merged = joined.with_columns(pl.col("findings").list.concat(pl.col("added").fill_null([]))).drop("added")
    is_error = pl.element().struct.field("severity") == "error"
    return merged.with_columns(quarantined=pl.col("findings").list.eval(is_error).list.any())


def all_findings(verdicts: pl.DataFrame) -> pl.DataFrame:
    """Gives one row for each finding, with its sample's id."""
    found = verdicts.select("sample_id", "findings").filter(pl.col("findings").list.len() > 0)
    return found.explode("findings").unnest("findings")


class ScaleCheck:
    """Compares a sample's scales with the medians of its dataset."""

    def __init__(self, verdicts: pl.DataFrame, layers: Sequence[int]) -> None:
        measured = verdicts.select("scales").drop_nulls()
        self._layers = layers
        by_layer = (pl.col("scales").list.get(i).cast(pl.Float64).alias(str(i)) for i in range(len(layers) + 1))
        self._usual = measured.select(by_layer).median().row(0) if len(measured) >= MIN_SAMPLES_FOR_SCALE else None

    def check(self, scales: Sequence[float] | None) -> list[Finding]:
        return [] if scales is None or self._usual is None else list(check_scales(scales, self._usual, self._layers))

    def find_outliers(self, verdicts: pl.DataFrame) -> dict[str, list[Finding]]:
        rows = verdicts.select("sample_id", "scales").iter_rows()
        return {sample_id: findings for sample_id, scales in rows if (findings := self.check(scales))}


def summarise_verdicts(verdicts: pl.DataFrame) -> VerdictStats:
    """Counts the samples: in all, quarantined, damaged, and by the codes of their errors and warnings."""
    found = all_findings(verdicts).unique(["sample_id", "severity", "code"])
    errors, warnings = (found.filter(severity=severity) for severity in ("error", "warning"))

    def by_code(findings: pl.DataFrame) -> dict[str, int]:
        return dict(findings.group_by("code").len().sort("len", "code", descending=[True, False]).iter_rows())

    return {
        "samples": len(verdicts),
        "quarantined": errors["sample_id"].n_unique(),
        "damaged": errors.filter(~pl.col("code").is_in(list(BAD_ANSWERS)))["sample_id"].n_unique(),
        "findings": by_code(errors),
        "warnings": by_code(warnings),
    }


def passing_content(states_fingerprint: str, verdicts: pl.DataFrame) -> str:
    """Digests which samples pass. Training depends only on that, so other checks with that outcome don't repeat it."""
    return digest(states_fingerprint, verdicts.filter(~pl.col("quarantined"))["sample_id"].to_list())


def describe_quarantine(stats: VerdictStats) -> str:
    causes = ", ".join(f"{count} {code}" for code, count in stats["findings"].items())
    return f"{stats['quarantined']} of {stats['samples']} samples failed validation ({causes})"


def has_shifted_rows(stats: VerdictStats) -> bool:
    return "top_choices" in stats and TopChoices(**stats["top_choices"]).are_shifted


def breach(stats: VerdictStats, settings: ValidationSettings, shape: Shape) -> str | None:
    """Says why the dataset fails, if it does."""
    max_damaged, max_in_all = defaults.quarantine_ceilings(settings, shape)
    if stats["damaged"] > max_damaged * stats["samples"] or stats["quarantined"] > max_in_all * stats["samples"]:
        return f"{describe_quarantine(stats)}, more than validation.max_quarantined allows"
    if has_shifted_rows(stats):
        return "the final states explain the tokens next to their own better than those (rows_shifted)"
    # Those few stand for the rest, whose aux states no other check can vouch for.
    differing = stats.get("second_pass_differs", 0)
    if differing > max_damaged * stats.get("second_pass", 0):
        return (
            f"{describe_quarantine(stats)}. {differing} of the {stats['second_pass']} that were extracted again came "
            "out otherwise, a larger share than validation.max_quarantined allows"
        )
    return None
