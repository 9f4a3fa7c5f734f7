"""What the target does to its head's output. A plain factor is folded into the head when that is read."""

from torch import Tensor


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Applies the soft cap of `Shape.logit_cap`, which the stored final state comes before."""
    return logits if cap is None else cap * (logits / cap).tanh()
