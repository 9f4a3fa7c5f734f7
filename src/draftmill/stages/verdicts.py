"""The table of verdicts, and the ceilings that it is held to."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from draftmill.integrity.findings import BAD_ANSWERS, Finding
from draftmill.integrity.tensors import MIN_SAMPLES_FOR_SCALE, check_scales
from draftmill.recipe import ValidationSettings
from draftmill.stages.stored_samples import Extracted
from draftmill.target import Shape, defaults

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


def add_findings(verdict: Verdict, findings: Iterable[Finding]) -> Verdict:
    verdict["findings"] += [asdict(finding) for finding in findings]
    verdict["quarantined"] = any(finding["severity"] == "error" for finding in verdict["findings"])
    return verdict


def scale_check(verdicts: Iterable[Verdict], data: Extracted) -> Callable[[Verdict], Iterable[Finding]]:
    """Compares one sample's scales with the dataset's medians."""
    four: Any = np.dtype((float, 4))
    scales = np.fromiter((verdict["scales"] for verdict in verdicts if verdict["scales"] is not None), four)
    if len(scales) < MIN_SAMPLES_FOR_SCALE:
        return lambda verdict: ()
    usual = np.median(scales, axis=0).tolist()
    return lambda verdict: () if verdict["scales"] is None else check_scales(verdict["scales"], usual, data.layers)


def count_verdicts(verdicts: Iterable[Verdict]) -> dict[str, Any]:
    samples = quarantined = damaged = 0
    codes: dict[str, Counter[str]] = {"error": Counter(), "warning": Counter()}
    for verdict in verdicts:
        found = {severity: {f["code"] for f in verdict["findings"] if f["severity"] == severity} for severity in codes}
        samples += 1
        quarantined += bool(found["error"])
        damaged += bool(found["error"] - BAD_ANSWERS)
        for severity, counts in codes.items():
            counts.update(sorted(found[severity]))
    counted = {"findings": dict(codes["error"].most_common()), "warnings": dict(codes["warning"].most_common())}
    return {"samples": samples, "quarantined": quarantined, "damaged": damaged, **counted}


def describe_quarantine(stats: Mapping[str, Any]) -> str:
    causes = ", ".join(f"{count} {code}" for code, count in stats["findings"].items())
    return f"{stats['quarantined']} of {stats['samples']} samples failed validation ({causes})"


def breach(stats: Mapping[str, Any], settings: ValidationSettings, shape: Shape) -> str | None:
    """Why the dataset fails, if it does."""
    max_damaged, max_in_all = defaults.quarantine_ceilings(settings, shape)
    if stats["damaged"] > max_damaged * stats["samples"] or stats["quarantined"] > max_in_all * stats["samples"]:
        return f"{describe_quarantine(stats)}, more than validation.max_quarantined allows"
    # Those few stand for the rest, whose aux states no other check can vouch for.
    if (differing := stats.get("second_pass_differs", 0)) > max_damaged * stats.get("second_pass", 0):
        return (
            f"{describe_quarantine(stats)}. {differing} of the {stats['second_pass']} that were extracted again came "
            "out otherwise, a larger share than validation.max_quarantined allows"
        )
    return None
