"""Muon: momentum, with each matrix's singular values evened out before it is applied.

torch's own works in bf16, which is very slow on a CPU, and would have every rank do every matrix. That takes about as
long as a rank's batch, so here the ranks share the matrices out.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, distributed

from draftmill.devices import compute_dtype, rank_and_ranks

MOMENTUM = 0.95
ITERATIONS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315
"""Each iteration takes a singular value s to A s + B s^3 + C s^5."""
_ADAM_RMS = 0.2
"""Updates are scaled to about the size of AdamW's, whatever the matrix's shape."""


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float = 0) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rank, ranks = rank_and_ranks()
        matrices = sorted(group["params"], key=lambda matrix: -matrix.numel() * min(matrix.shape))
        for first in range(0, len(matrices), ranks):
            turn = matrices[first : first + ranks]
            updates = [self._update(matrix, ours=owner == rank) for owner, matrix in enumerate(turn)]
            for owner, (matrix, update) in enumerate(zip(turn, updates, strict=True)):
                if ranks > 1:
                    distributed.broadcast(update, owner)
                if group["weight_decay"]:
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(update, alpha=-group["lr"] * _ADAM_RMS * math.sqrt(max(matrix.shape)))

    def _update(self, matrix: Tensor, *, ours: bool) -> Tensor:
        """Computes the matrix's update, or only allocates it if another rank will send it.

        Every rank keeps the momentum, so that a checkpoint says nothing of ranks.
        """
        assert matrix.grad is not None
        if not (state := self.state[matrix]):
            state["momentum"] = torch.zeros_like(matrix)
        state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
        if not ours:
            return torch.empty_like(matrix, dtype=compute_dtype(matrix.device))
        return orthogonalized(matrix.grad.lerp(state["momentum"], MOMENTUM))


def orthogonalized(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / matrix.norm().clamp(min=1e-20)).to(compute_dtype(matrix.device))
    x = (by_products if x.is_cuda else by_eigenvalues)(x.T if is_tall else x)
    return (x.T if is_tall else x).contiguous()


def by_products(x: Tensor) -> Tensor:
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def by_eigenvalues(x: Tensor) -> Tensor:
    """The same iterations, on the singular values alone. A CPU does this in under half the time."""
    squares, vectors = torch.linalg.eigh(x @ x.T)
    gain = torch.ones_like(squares)
    for _ in range(ITERATIONS):
        current = squares.clamp(min=0) * gain**2
        gain = gain * (_A + _B * current + _C * current**2)
    result: Tensor = (vectors * gain) @ vectors.T @ x
    return result
