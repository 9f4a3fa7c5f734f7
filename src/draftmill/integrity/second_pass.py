"""Aux states against the same sample extracted again. Nothing else can tell which layer or sample they are of."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from draftmill.integrity.findings import Finding
from draftmill.integrity.tensors import row_errors
from draftmill.store.states import SampleStates

# A token that is routed to other experts differs by much, so a few rows may.
MAX_DIFFERING_ROWS = 0.3
# Layers of one sample move together from token to token, and other samples' don't.
SAME_SAMPLE_CORRELATION = 0.5


def compare_aux(
    stored: SampleStates, fresh: SampleStates, layers: Sequence[int], max_error: float, rounded: Tensor | None = None
) -> Finding | None:
    """Compares the two. `rounded` is the fresh aux states through a lossy codec, whose own error does not count."""
    pairs = list(zip(stored.aux.chunk(len(layers), -1), fresh.aux.chunk(len(layers), -1), strict=True))
    outputs = len(stored.final)

    def differs(errors: Tensor) -> bool:
        # The output's rows also count alone: a long system text is the same in every sample.
        return any((rows > max_error).float().mean() > MAX_DIFFERING_ROWS for rows in (errors, errors[-outputs:]))

    errors = [row_errors(*pair) for pair in pairs]
    if rounded is not None:  # Independent errors add as squares.
        own = (row_errors(a, b) for a, (_, b) in zip(rounded.chunk(len(layers), -1), pairs, strict=True))
        errors = [(total**2 - codec**2).clamp(min=0).sqrt() for total, codec in zip(errors, own, strict=True)]
    differing = [layer for layer, rows in zip(layers, errors, strict=True) if differs(rows)]
    if not differing:
        return None
    if len(differing) < len(layers) or any(
        _correlation(ours[-outputs:], theirs[-outputs:]) > SAME_SAMPLE_CORRELATION for ours, theirs in pairs
    ):
        listed = " and ".join(map(str, differing))
        return Finding("wrong_layers", f"What is stored as layer {listed} is not what a second extraction gives there.")
    return Finding("foreign_states", "The aux states are unrelated to a second extraction's, as if of other tokens.")


def _correlation(a: Tensor, b: Tensor) -> float:
    a, b = a.float(), b.float()
    return F.cosine_similarity(a - a.mean(0), b - b.mean(0)).median().item()
