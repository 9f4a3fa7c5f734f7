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


def compare_aux(stored: SampleStates, fresh: SampleStates, layers: Sequence[int], max_error: float) -> Finding | None:
    pairs = list(zip(stored.aux.chunk(len(layers), -1), fresh.aux.chunk(len(layers), -1), strict=True))
    outputs = len(stored.final)

    def differs(errors: Tensor) -> bool:
        # The output's rows also count alone: a long system text is the same in every sample.
        return any((rows > max_error).float().mean() > MAX_DIFFERING_ROWS for rows in (errors, errors[-outputs:]))

    differing = [layer for layer, pair in zip(layers, pairs, strict=True) if differs(row_errors(*pair))]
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
