"""Extracting a few of a dataset's samples again, and comparing them with what is stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from draftmill.data.dataset import DatasetChain, to_generated
from draftmill.data.numbering import NUMBERING_CONFIRMED, confirm_numbering, rests_on_a_statement
from draftmill.data.online import extract_and_check
from draftmill.data.repeat_error import REPEAT_ERROR, measure_repeat_error
from draftmill.data.verdicts import Verdict
from draftmill.engines import Engine, ExtractionRequest, Refusal
from draftmill.integrity.checker import Checker, Outcome
from draftmill.integrity.second_pass import Comparison, compare, tolerance_for
from draftmill.recipe import ValidationSettings
from draftmill.store.codecs import dequantized, encode
from draftmill.store.sample_refs import StatesShard
from draftmill.store.states import SampleStates
from draftmill.store.tables import decode_rows

_COMPARISONS = "second_pass_errors"


class SecondPass:
    """`earlier` are the `stats` of a validation of the same states, whose comparisons need not be made again."""

    def __init__(
        self,
        settings: ValidationSettings,
        checker: Checker,
        engine: Engine,
        data: DatasetChain,
        earlier: Mapping[str, Any],
    ) -> None:
        self._settings, self._checker, self._engine, self._data = settings, checker, engine, data
        self._comparisons = {key: Comparison(**each) for key, each in earlier.get(_COMPARISONS, {}).items()}
        self._repeat_error: float | None = earlier.get(REPEAT_ERROR, data.states.manifest.stats.get(REPEAT_ERROR))
        self._numbering: bool | None = (data.states.manifest.stats | dict(earlier)).get(NUMBERING_CONFIRMED)

    @property
    def tolerance(self) -> float:
        return tolerance_for(self._settings.max_state_error, self._repeat_error or 0)

    @property
    def stats(self) -> dict[str, Any]:
        comparisons = {key: asdict(each) for key, each in self._comparisons.items()}
        stats = {_COMPARISONS: comparisons, REPEAT_ERROR: self._repeat_error, "second_pass_tolerance": self.tolerance}
        return stats if self._numbering is None else stats | {NUMBERING_CONFIRMED: self._numbering}

    def run(self, drawn: Sequence[Verdict]) -> dict[str, Outcome]:
        """Online, each sample is first extracted and checked, so that a wrong set-up shows now."""
        outcomes = {}
        for number, verdict in enumerate(drawn):  # One at a time, since a sample can be as large as a shard.
            sample_id = verdict["sample_id"]
            first, outcome = (None, Outcome()) if sample_id in self._comparisons else self._first_pass(verdict)
            is_compared = first is not None and number < self._settings.second_pass and not outcome.fails
            if first and is_compared:
                self._compare(first)
            if sample_id in self._comparisons or (first and not is_compared):
                outcomes[sample_id] = outcome
        for sample_id in outcomes.keys() & self._comparisons.keys():
            if finding := self._comparisons[sample_id].judge(self._data.layers, self.tolerance):
                outcomes[sample_id].findings.append(finding)
        return outcomes

    def sound_states(self, verdicts: Sequence[Verdict]) -> Iterator[SampleStates]:
        """Reads these samples' states, or extracts them if the run is online."""
        return (states for states, outcome in map(self._first_pass, verdicts) if states and not outcome.fails)

    def _first_pass(self, verdict: Verdict) -> tuple[SampleStates | None, Outcome]:
        data, sample_id = self._data, verdict["sample_id"]
        shard = data.holder.shard(verdict["states_shard"])
        if data.is_online:
            row = next(row for row in decode_rows(data.generations.read(shard)) if row["sample_id"] == sample_id)
            (checked,) = extract_and_check(self._engine, self._checker, self._settings, data, [to_generated(row)])
            return checked
        stored = StatesShard(data.states, shard).read_some([sample_id])[sample_id]
        return replace(stored, aux=dequantized(stored.aux), final=dequantized(stored.final)), Outcome()

    def _compare(self, first: SampleStates) -> None:
        data, request = self._data, ExtractionRequest(first.sample_id, first.token_ids.numpy(), first.prompt_length)
        if self._numbering is None and rests_on_a_statement(target := self._checker.target, self._engine.kind):
            self._numbering = confirm_numbering(target, self._engine, request, data.layers)
        (fresh,) = self._engine.extract([[request]], data.layers)
        if isinstance(fresh, Refusal):
            return
        is_coarse = data.extracted_with.header.codec == "int4" and not data.is_online
        rounded = dequantized(encode(fresh.aux, "int4", fresh.final.shape[1])) if is_coarse else None
        comparison = self._comparisons[first.sample_id] = compare(first, fresh, len(data.layers), rounded)
        if comparison.judge(data.layers, self.tolerance):
            # States from one pass come with no measurement, and this sample may be noisier than those that were tried.
            own_error = measure_repeat_error(self._engine, [request], data.layers)
            self._repeat_error = max(self._repeat_error or 0, own_error)
