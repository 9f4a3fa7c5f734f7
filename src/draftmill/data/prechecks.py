"""Checking a shard's states while they are still in memory, so that validation need only verify its checksum.

The outcomes go into the shard's entry in the manifest, under a digest of all that they depend on. If any of that has
changed by the time of validation, the shard is decoded and checked again. `draftmill validate` always does so.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from draftmill.data.shards import ids_checksum
from draftmill.hashing import checksum, digest
from draftmill.integrity.checker import Checker, Expectations, Outcome
from draftmill.integrity.findings import Finding
from draftmill.integrity.samples import Generated
from draftmill.recipe import ValidationSettings
from draftmill.store import Shard
from draftmill.store.states import StatesHeader, decode_record

CHECKED = "checked"
CHECKS_VERSION = 1
"""It goes up when a check of the states changes."""


@dataclass(frozen=True)
class Precheck:
    checker: Checker
    settings: ValidationSettings

    def run(
        self,
        header: StatesHeader,
        temperature: float,
        samples: Sequence[Generated],
        refused: Mapping[str, str],
        records: Sequence[Mapping[str, Any]],
        shard_checksum: str,
    ) -> dict[str, Any]:
        """Checks the `records` of an encoded shard, and so the very bytes that will be stored."""
        expected = Expectations(asdict(header), temperature, self.settings.positions)
        outcomes = self.checker.check_states(samples, list(map(decode_record, records)), refused, expected)
        return {"of": _digest(self.checker, expected, samples, shard_checksum), "outcomes": list(map(asdict, outcomes))}


def recall_outcomes(
    checker: Checker, expected: Expectations, samples: Sequence[Generated], shard: Shard
) -> list[Outcome] | None:
    """Gives what the checks of the states found when the shard was made, if that still holds."""
    checked = shard.stats.get(CHECKED)
    if not checked or checked["of"] != _digest(checker, expected, samples, shard.checksum):
        return None
    return [
        Outcome([Finding(**finding) for finding in each["findings"]], each["scales"], each["explained"])
        for each in checked["outcomes"]
    ]


def _digest(checker: Checker, expected: Expectations, samples: Sequence[Generated], shard_checksum: str) -> str:
    answers = [
        [
            sample.sample_id,
            sample.revision,
            ids_checksum(sample.prompt_ids),
            ids_checksum(sample.output_ids),
            checksum(np.asarray(sample.logprobs, "<f4").tobytes()),
        ]
        for sample in samples
    ]
    return digest(CHECKS_VERSION, checker.target.profile.name, asdict(expected), answers, shard_checksum)
