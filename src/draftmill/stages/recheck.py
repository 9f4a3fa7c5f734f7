"""Extracting a few samples again, to check the stored states, their layer numbers and how well the engine repeats.

SGLang agrees with itself whatever the statement, so its states are compared with those of transformers. Only the
first few layers are loaded, on the CPU.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from draftmill.engines import Engine, ExtractionRequest, Refusal
from draftmill.errors import IntegrityError, RecipeError, first_line
from draftmill.integrity.checker import Checker, Outcome
from draftmill.integrity.tensors import (
    MAX_MEASURED_TOLERANCE,
    REPEAT_ERROR_MARGIN,
    Comparison,
    compare,
    errors_by_layer,
    row_errors,
    tolerance_for,
)
from draftmill.recipe import ValidationSettings
from draftmill.samples.dataset import DatasetChain, to_generated
from draftmill.samples.online import extract_and_check
from draftmill.samples.tables import Verdict
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import dequantized, encode
from draftmill.store.states.index import StatesShard
from draftmill.store.tables import decode_rows
from draftmill.target import Target

logger = logging.getLogger(__name__)


NUMBERING_CONFIRMED = "numbering_confirmed"
"""This is a key in the stats of the extract and validate artifacts."""
_TRIAL_TOKENS = 64

REPEAT_ERROR = "repeat_error"
"""This is a key in the stats of the extract and validate artifacts."""

_COMPARISONS = "second_pass_errors"


def uses_stated_layer_numbering(target: Target, engine_kind: str) -> bool:
    return target.stated_numbering is not None and engine_kind == "sglang"


def confirm_numbering(target: Target, engine: Engine, request: ExtractionRequest, layers: Sequence[int]) -> bool:
    """Raises a RecipeError if the statement is wrong. Gives False, with a warning, if it can't be tested."""
    tokens = request.token_ids[:_TRIAL_TOKENS]
    layer = layers[0]
    (captured,) = engine.extract([[ExtractionRequest(request.sample_id, tokens, 1)]], layers)
    try:
        if isinstance(captured, Refusal):
            raise ValueError(captured.reason)
        expected = _first_states(target, torch.tensor(tokens[:-1], dtype=torch.long), layer + 2)
    except Exception as error:  # The model's code can raise anything on a config that was cut short.
        logger.warning("target.layer_numbering could not be tested against transformers: %s", first_line(error))
        return False
    first = captured.aux[:, : target.shape.hidden_size]
    errors = [row_errors(first, states).median().item() for states in expected]
    nearest = errors.index(min(errors))
    if nearest == layer and errors[layer] < MAX_MEASURED_TOLERANCE:
        return True
    other, shift = ("inputs", -1) if target.stated_numbering == "outputs" else ("outputs", 1)
    if nearest == layer + shift and errors[nearest] < MAX_MEASURED_TOLERANCE:
        found = f"is transformers' layer {nearest}; set it to {other}"
    else:
        found = "is none of transformers' states near it, so neither numbering fits this class"
    raise RecipeError(f"target.layer_numbering: with {target.stated_numbering}, SGLang's layer {layer} {found}")


def _first_states(target: Target, tokens: Tensor, count: int) -> list[Tensor]:
    """Gives the inputs of the first `count` layers, each [tokens, hidden]."""
    from transformers import AutoConfig  # Few runs come here, and the import takes seconds.

    from draftmill.engines.transformers_model import load_model

    config = AutoConfig.from_pretrained(target.model, **target.load_options)
    text = config.get_text_config()
    depth = target.shape.num_layers
    for key, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == depth:  # One entry for each layer.
            setattr(text, key, value[:count])
    text.num_hidden_layers = min(count, depth)
    model = load_model(target, torch.float32, config=config)
    with torch.no_grad():
        output = model(tokens[None], output_hidden_states=True, use_cache=False, logits_to_keep=1)
    return [states[0] for states in output.hidden_states[:-1]]


def measure_repeat_error(engine: Engine, requests: Sequence[ExtractionRequest], layers: Sequence[int]) -> float:
    """Extracts the samples together, as the stage does, and then each alone, as the second pass does."""
    together = {result.sample_id: result for result in engine.extract([requests], layers)}
    errors = [0.0]
    for request in requests:
        first = together[request.sample_id]
        (again,) = engine.extract([[request]], layers)
        if isinstance(first, Refusal) or isinstance(again, Refusal):
            continue
        # A sample whose states overflow is quarantined for that, and says nothing of the others.
        if all(torch.isfinite(states).all() for each in (first, again) for states in (each.aux, each.final)):
            errors += errors_by_layer(first, again, len(layers))
    return max(errors)


def check_repeat_error(error: float, settings: ValidationSettings) -> None:
    """Refuses an engine whose sound states would fail the second pass."""
    tolerance = tolerance_for(settings.max_state_error, error)
    if REPEAT_ERROR_MARGIN * error > max(MAX_MEASURED_TOLERANCE, settings.max_state_error):
        raise IntegrityError(
            f"two extractions of one sample differ by {error:.0%}, so wrong states could not be told from sound ones. "
            "Start SGLang with --enable-deterministic-inference, or vLLM with VLLM_BATCH_INVARIANT=1, "
            "or set validation.second_pass to 0"
        )
    if tolerance > settings.max_state_error:
        logger.info("The engine's extractions differ by %.3f, so the second pass allows %.3f", error, tolerance)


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
        self._settings = settings
        self._checker = checker
        self._engine = engine
        self._data = data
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
        data = self._data
        sample_id = verdict["sample_id"]
        shard = data.sharded_artifact.shard(verdict["states_shard"])
        if data.is_online:
            row = next(row for row in decode_rows(data.generations.read(shard)) if row["sample_id"] == sample_id)
            (checked,) = extract_and_check(self._engine, self._checker, self._settings, data, [to_generated(row)])
            return checked
        stored = StatesShard(data.states, shard).read_some([sample_id])[sample_id]
        return replace(stored, aux=dequantized(stored.aux), final=dequantized(stored.final)), Outcome()

    def _compare(self, first: SampleStates) -> None:
        data = self._data
        request = ExtractionRequest(first.sample_id, first.token_ids.numpy(), first.prompt_length)
        if self._numbering is None and uses_stated_layer_numbering(target := self._checker.target, self._engine.kind):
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
