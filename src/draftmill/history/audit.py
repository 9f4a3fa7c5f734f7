"""Reading everything that a recipe has stored, and checking it afresh. No engine starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from draftmill.errors import DamagedShardError, StoreError, StoreUnreachableError
from draftmill.integrity.samples import Finding
from draftmill.runtime.progress import Meter, track
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.stats import verdict_stats
from draftmill.samples.tables import (
    VERDICTS,
    ScaleCheck,
    Verdict,
    all_findings,
    breach,
    read_frame,
    summarise_verdicts,
    to_frame,
    with_findings,
)
from draftmill.stages.lookup import Lookup
from draftmill.stages.validate import check_shard
from draftmill.store import Artifact
from draftmill.store.pointers import read_latest

_SECOND_PASS_CODES = ("wrong_layers", "foreign_states")


@dataclass(frozen=True)
class Fault:
    code: str
    message: str
    dataset: str | None = None


@dataclass
class Audit:
    shards: int = 0
    bytes: int = 0
    faults: list[Fault] = field(default_factory=list)
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The last stage that is stored; and if the states are, the counts of samples and findings."""


def audit_store(lookup: Lookup) -> Audit:
    found = lookup.everything()
    datasets = [lookup.dataset(dataset.name) for dataset in lookup.workspace.recipe.datasets]
    drafter = list({artifact.path: artifact for node, artifact in found.items() if node.drafter}.values())
    shards = [
        shard for artifact in (*drafter, *(a for d in datasets for a in d.artifacts)) for shard in artifact.shards()
    ]
    result = Audit(len(shards), sum(shard.size for shard in shards))
    for uri in lookup.damaged_manifests:
        result.faults.append(Fault("damaged_manifest", f"{uri} is damaged; run again to rebuild it"))
    try:
        read_latest(lookup.workspace.store.files, lookup.workspace.name)
    except StoreUnreachableError:
        raise
    except StoreError as error:
        result.faults.append(Fault("damaged_pointer", str(error)))
    with track("validate", "shards", len(shards)) as meter:
        auditor = _Auditor(lookup, result, meter)
        for dataset in datasets:
            stage = dataset.artifacts[-1].manifest.spec.stage if dataset.artifacts else None
            result.datasets[dataset.name] = {"stage": stage, **auditor.check_dataset(dataset)}
        for artifact in drafter:
            auditor.is_whole(artifact, None)
    return result


class _Auditor:
    def __init__(self, lookup: Lookup, result: Audit, meter: Meter) -> None:
        self._settings = lookup.workspace.recipe.validation
        self._faults = result.faults
        self._meter = meter
        self._checker = lookup.workspace.checker

    def is_whole(self, artifact: Artifact | None, dataset: str | None) -> bool:
        before = len(self._faults)
        if artifact:
            for shard in artifact.shards():
                with self._reading(dataset):
                    artifact.read(shard)
        return len(self._faults) == before

    def check_dataset(self, dataset: DatasetChain) -> dict[str, Any]:
        name = dataset.name
        states = dataset.find("extract")
        tokens_whole = all(
            [self.is_whole(dataset.find("tokenize"), name), self.is_whole(dataset.find("generate"), name)]
        )
        earlier = dataset.find("validate") if self.is_whole(dataset.find("validate"), name) else None
        if states is None or not tokens_whole:
            self.is_whole(states, name)
            return {}
        verdicts = self._fresh_verdicts(dataset)
        if earlier:
            verdicts = self._compare(verdicts, earlier, name)
        stats = summarise_verdicts(verdicts)
        if earlier:
            stats = verdict_stats(earlier) | stats
        if reason := breach(stats, self._settings, self._checker.target.shape):
            self._faults.append(Fault("too_many_quarantined", reason, name))
        return dict(stats)

    def _fresh_verdicts(self, data: DatasetChain) -> pl.DataFrame:
        verdicts: list[Verdict] = []
        if data.is_online:  # The generations' shards are gone through a second time.
            self._meter.total = (self._meter.total or 0) + len(data.generations.shards())
        for shard, samples in data.by_shard():
            with self._reading(data.name):
                verdicts += check_shard(self._settings, self._checker, data, shard, samples)
        checked = to_frame(verdicts)
        return with_findings(checked, ScaleCheck(checked, data.layers).find_outliers(checked))

    def _compare(self, verdicts: pl.DataFrame, earlier: Artifact, dataset: str) -> pl.DataFrame:
        """Adds what only the second pass could find, and withdraws stored verdicts that no longer hold."""
        stored = read_frame(earlier, prefix=VERDICTS)
        newly_failed = verdicts.filter("quarantined").join(
            stored.filter("quarantined"), "sample_id", "anti", maintain_order="left"
        )
        for verdict in newly_failed.iter_rows(named=True):
            finding = next(finding for finding in verdict["findings"] if finding["severity"] == "error")
            message = f"sample {verdict['sample_id']} in {verdict['states_shard']} had passed: {finding['message']}"
            self._faults.append(Fault(finding["code"], f"{message} Run again to quarantine it", dataset))
        if len(newly_failed):
            earlier.withdraw()
        kept = all_findings(stored).filter(pl.col("code").is_in(_SECOND_PASS_CODES))
        return with_findings(verdicts, {row.pop("sample_id"): [Finding(**row)] for row in kept.to_dicts()})

    @contextmanager
    def _reading(self, dataset: str | None) -> Iterator[None]:
        try:
            yield
        except DamagedShardError as error:
            self._faults.append(Fault(error.code, str(error), dataset))
        self._meter.advance()
