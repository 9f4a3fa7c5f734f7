"""Aux states against the same sample extracted again. Nothing else can tell which layer or sample they are of."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from draftmill.integrity.findings import Finding
from draftmill.integrity.tensors import row_errors
from draftmill.store.states import SampleStates

# A token that is routed to other experts differs by much, so a few rows may.
MAX_DIFFERING_ROWS = 0.3
# Layers of one sample move together from token to token, and other samples' don't.
SAME_SAMPLE_CORRELATION = 0.5
REPEAT_ERROR_MARGIN = 2
MAX_MEASURED_TOLERANCE = 0.5
"""With a wider one, distant layers would pass for each other."""


@dataclass(frozen=True)
class Comparison:
    """All that the verdict needs of two extractions, whatever the tolerance."""

    errors: list[float]
    """For each layer, the relative error that all but `MAX_DIFFERING_ROWS` of its rows stay within."""
    is_related: bool

    def judge(self, layers: Sequence[int], max_error: float) -> Finding | None:
        differing = [layer for layer, error in zip(layers, self.errors, strict=True) if error > max_error]
        if not differing:
            return None
        if len(differing) < len(layers) or self.is_related:
            listed = " and ".join(map(str, differing))
            message = f"What is stored as layer {listed} is not what a second extraction gives there."
            return Finding("wrong_layers", message)
        return Finding(
            "foreign_states", "The aux states are unrelated to a second extraction's, as if of other tokens."
        )


def compare(stored: SampleStates, fresh: SampleStates, layer_count: int, rounded: Tensor | None = None) -> Comparison:
    """`rounded` is the fresh aux states through a lossy codec, whose own error does not count."""
    outputs = len(stored.final)
    pairs = zip(stored.aux[-outputs:].chunk(layer_count, -1), fresh.aux[-outputs:].chunk(layer_count, -1), strict=True)
    is_same_sample = any(_correlation(*pair) > SAME_SAMPLE_CORRELATION for pair in pairs)
    return Comparison(errors_by_layer(stored, fresh, layer_count, rounded), is_same_sample)


def errors_by_layer(
    stored: SampleStates, fresh: SampleStates, layer_count: int, rounded: Tensor | None = None
) -> list[float]:
    pairs = list(zip(stored.aux.chunk(layer_count, -1), fresh.aux.chunk(layer_count, -1), strict=True))
    errors = [row_errors(*pair) for pair in pairs]
    if rounded is not None:  # Independent errors add as squares.
        own = (row_errors(a, b) for a, (_, b) in zip(rounded.chunk(layer_count, -1), pairs, strict=True))
        errors = [(total**2 - codec**2).clamp(min=0).sqrt() for total, codec in zip(errors, own, strict=True)]
    # The output's rows also count alone: a long system text is the same in every sample.
    return [max(_bound_of_most(rows), _bound_of_most(rows[-len(stored.final) :])) for rows in errors]


def compare_aux(stored: SampleStates, fresh: SampleStates, layers: Sequence[int], max_error: float) -> Finding | None:
    return compare(stored, fresh, len(layers)).judge(layers, max_error)


def tolerance_for(least: float, repeat_error: float) -> float:
    """Widens the recipe's tolerance for an engine whose own extractions of one sample differ by `repeat_error`."""
    return max(least, min(REPEAT_ERROR_MARGIN * repeat_error, MAX_MEASURED_TOLERANCE))


def _bound_of_most(errors: Tensor) -> float:
    return errors.nan_to_num(1e9, 1e9).sort(descending=True).values[int(MAX_DIFFERING_ROWS * len(errors))].item()


def _correlation(a: Tensor, b: Tensor) -> float:
    a, b = a.float(), b.float()
    return F.cosine_similarity(a - a.mean(0), b - b.mean(0)).median().item()
