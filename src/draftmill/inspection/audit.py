"""Reading everything that a recipe has stored, and checking it afresh. No engine starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from draftmill.errors import DamagedShardError
from draftmill.inspection.lookup import Lookup, StoredDataset
from draftmill.integrity.checker import Checker
from draftmill.progress import Meter, track
from draftmill.stages.stored_samples import Extracted
from draftmill.stages.validate import check_shard
from draftmill.stages.verdicts import VERDICTS, Verdict, add_findings, breach, count_verdicts, scale_check
from draftmill.store import Artifact
from draftmill.store.tables import read_rows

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


def audit(lookup: Lookup) -> Audit:
    datasets = [lookup.dataset(dataset) for dataset in lookup.recipe.datasets]
    drafter = lookup.drafter(datasets)
    shards = [
        shard for artifact in (*drafter, *(a for d in datasets for a in d.artifacts)) for shard in artifact.shards()
    ]
    result = Audit(len(shards), sum(shard.size for shard in shards))
    for uri in lookup.damaged_manifests:
        result.faults.append(Fault("damaged_manifest", f"{uri} can't be read; run again to rebuild it"))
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
        self._settings, self._faults, self._meter = lookup.recipe.validation, result.faults, meter
        self._checker = Checker(lookup.checked.target, lookup.checked.template)

    def is_whole(self, artifact: Artifact | None, dataset: str | None) -> bool:
        before = len(self._faults)
        if artifact:
            for shard in artifact.shards():
                with self._reading(dataset):
                    artifact.read(shard)
        return len(self._faults) == before

    def check_dataset(self, dataset: StoredDataset) -> dict[str, Any]:
        name, data = dataset.name, dataset.extracted
        tokens_whole = all([self.is_whole(dataset.prompts, name), self.is_whole(dataset.generations, name)])
        earlier = dataset.verdicts if self.is_whole(dataset.verdicts, name) else None
        if data is None or not tokens_whole:
            self.is_whole(dataset.states, name)
            return {}
        verdicts = self._fresh_verdicts(data)
        stats = self._compare(verdicts, earlier, name) if earlier else {}
        stats |= count_verdicts(verdicts)
        if reason := breach(stats, self._settings, self._checker.target.shape):
            self._faults.append(Fault("too_many_quarantined", reason, name))
        return stats

    def _fresh_verdicts(self, data: Extracted) -> list[Verdict]:
        verdicts: list[Verdict] = []
        if data.is_online:  # The generations' shards are gone through a second time.
            self._meter.total = (self._meter.total or 0) + len(data.generations.shards())
        for shard, samples in data.by_shard():
            with self._reading(data.name):
                verdicts += check_shard(self._settings, self._checker, data, shard, samples)
        outliers = scale_check(verdicts, data)
        return [add_findings(verdict, outliers(verdict)) for verdict in verdicts]

    def _compare(self, verdicts: list[Verdict], earlier: Artifact, dataset: str) -> dict[str, Any]:
        """Keeps what only the second pass could find, and withdraws verdicts that no longer hold."""
        stored = {row["sample_id"]: row for row in read_rows(earlier, prefix=VERDICTS)}
        newly_failed = [v for v in verdicts if v["quarantined"] and not stored[v["sample_id"]]["quarantined"]]
        for verdict in verdicts:
            verdict["findings"] += [
                f for f in stored[verdict["sample_id"]]["findings"] if f["code"] in _SECOND_PASS_CODES
            ]
        for verdict in newly_failed:
            finding = next(finding for finding in verdict["findings"] if finding["severity"] == "error")
            message = f"sample {verdict['sample_id']} in {verdict['states_shard']} had passed: {finding['message']}"
            self._faults.append(Fault(finding["code"], f"{message} Run again to quarantine it", dataset))
        if newly_failed:
            earlier.withdraw()
        return dict(earlier.manifest.stats)

    @contextmanager
    def _reading(self, dataset: str | None) -> Iterator[None]:
        try:
            yield
        except DamagedShardError as error:
            self._faults.append(Fault(error.code, str(error), dataset))
        self._meter.advance()
