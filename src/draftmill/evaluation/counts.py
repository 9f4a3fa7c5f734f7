"""Acceptance prompt by prompt, and how much of a τ, or of a difference between two, may be chance."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from draftmill.drafters import Acceptance
from draftmill.drafters.family import ReplayingDrafter
from draftmill.errors import DamagedShardError
from draftmill.runtime.progress import track
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.sources import StateSource
from draftmill.samples.tables import VERDICTS, decode_frame, read_frame
from draftmill.store import Artifact
from draftmill.store.states.index import SampleRef

logger = logging.getLogger(__name__)

COUNTS = "counts"
INITIAL_COUNTS = "initial-counts"
"""The evaluate artifact's shards: of the drafter, and of the one that its training started from."""
SCHEMA = {"sample_id": pl.String, "dataset": pl.String, "split_key": pl.Float64, "tokens": pl.Int64, "steps": pl.Int64}
RESAMPLES = 2000
CONFIDENCE = 0.95
_DRAWS_AT_ONCE = 1_000_000
MIN_CONVERSATIONS = 5
"""With fewer conversations, a bootstrap interval is far too narrow to mean anything."""

Interval = tuple[float, float]
Replayed = list[tuple[SampleRef, Acceptance]]


def replay_each(
    drafters: Sequence[ReplayingDrafter], samples: Sequence[SampleRef], source: StateSource, length: int
) -> list[Replayed]:
    """Gives each drafter's acceptance on each sample, in one pass over the states."""
    replayed: list[Replayed] = [[] for _ in drafters]
    with track("evaluate by replay", "samples", len(samples)) as meter:
        for batch in source.batches(samples):
            references, states = zip(*batch, strict=True)
            for drafter, own in zip(drafters, replayed, strict=True):
                own += zip(references, drafter.replay(states, length), strict=True)
            meter.advance(len(batch))
    return replayed


def count_table(replayed: Replayed, datasets: Iterable[DatasetChain]) -> pl.DataFrame:
    """Has a row of `SCHEMA` for each sample."""
    verdicts = pl.concat(read_frame(data.verdicts, ["sample_id", "split_key"], VERDICTS) for data in datasets)
    keys = dict(verdicts.iter_rows())
    rows = sorted((s.sample_id, s.dataset, keys[s.sample_id], each.tokens, each.steps) for s, each in replayed)
    return pl.DataFrame(rows, SCHEMA, orient="row")


def stored_counts(measured: Artifact, shard: str = COUNTS) -> pl.DataFrame | None:
    """Reads an evaluation's table. One of format 1 has none, and a damaged one is made again by the next run."""
    try:
        return next((decode_frame(measured.read(each)) for each in measured.shards(shard)), None)
    except DamagedShardError as error:
        logger.warning("%s", error)
        return None


def tau_of(counts: pl.DataFrame) -> float | None:
    tokens, steps = counts.select("tokens", "steps").sum().row(0)
    return tokens / steps if steps else None


def tau_interval(counts: pl.DataFrame) -> Interval | None:
    taus = _resampled_taus(counts, ["tokens", "steps"])
    return None if taus is None else _middle(taus[:, 0])


@dataclass(frozen=True)
class Difference:
    """Holds one drafter's τ less another's, on the same prompts."""

    tau: float
    interval: Interval | None

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "too few prompts to tell"
        return "better" if self.interval[0] > 0 else "worse" if self.interval[1] < 0 else "within noise"

    def describe(self) -> str:
        within = f" ({self.interval[0]:+.3f} to {self.interval[1]:+.3f})" if self.interval else ""
        return f"{self.tau:+.3f}{within}: {self.verdict}"


def difference(counts: pl.DataFrame, baseline: pl.DataFrame) -> Difference:
    """Both drafters get the same draws of prompts, so that how hard a prompt is cancels out."""
    both = counts.join(baseline, "sample_id", suffix="_baseline")
    columns = ["tokens", "steps", "tokens_baseline", "steps_baseline"]
    tokens, steps, other_tokens, other_steps = both.select(columns).sum().row(0)
    taus = _resampled_taus(both, columns)
    interval = None if taus is None else _middle(taus[:, 0] - taus[:, 1])
    return Difference(tokens / steps - other_tokens / other_steps, interval)


def _resampled_taus(counts: pl.DataFrame, columns: list[str]) -> np.ndarray | None:
    """Draws whole conversations, since the turns of one are alike. Gives [resamples, pairs of columns]."""
    totals = counts.group_by("split_key").agg(pl.col(columns).sum()).sort("split_key").select(columns).to_numpy()
    if len(totals) < MIN_CONVERSATIONS:
        return None
    generator = np.random.default_rng(0)
    at_once = max(1, _DRAWS_AT_ONCE // len(totals))
    batches = (min(at_once, RESAMPLES - start) for start in range(0, RESAMPLES, at_once))
    sums = np.concatenate([totals[generator.integers(len(totals), size=(n, len(totals)))].sum(1) for n in batches])
    taus: np.ndarray = sums[:, ::2] / sums[:, 1::2]
    return taus


def _middle(values: np.ndarray) -> Interval:
    low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
