"""Muon: momentum, with each matrix's singular values evened out before it is applied.

torch's own works in bf16, which is very slow on a CPU, and would have every rank do every matrix. That takes about as
long as a rank's batch, so here the ranks share the matrices out.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, distributed

from draftmill.runtime.devices import compute_dtype, rank_and_ranks

MOMENTUM = 0.95
ITERATIONS = 5
_A = 3.4445
_B = -4.7750
_C = 2.0315
"""Each iteration takes a singular value s to A s + B s^3 + C s^5."""
_BLOCK_ROWS = 1024
_ADAM_RMS = 0.2
"""Updates are scaled to about the size of AdamW's, whatever the matrix's shape."""
_MOST_REPLAYED_VALUES = 1 << 25
"""Up to this size, launching a matrix's hundred kernels takes the host longer than running them takes the GPU."""


class _Replay:
    """Runs `orthogonalized` as a CUDA graph. Each call reads `matrix`, and overwrites the last call's result."""

    def __init__(self, like: Tensor, stream: torch.cuda.Stream) -> None:
        self.matrix = torch.ones_like(like)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            orthogonalized(self.matrix)  # cuBLAS sets itself up at its first call, which a graph can't hold.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._result = orthogonalized(self.matrix)

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float = 0) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._replays: dict[torch.Size, _Replay] = {}
        small = {m.shape: m for m in self.param_groups[0]["params"] if m.is_cuda and m.numel() <= _MOST_REPLAYED_VALUES}
        if small and rank_and_ranks()[1] == 1:
            stream = torch.cuda.Stream()
            self._replays = {shape: _Replay(matrix.detach(), stream) for shape, matrix in small.items()}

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
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
        if not ours:
            return torch.empty_like(matrix, dtype=compute_dtype(matrix.device))
        if replay := self._replays.get(matrix.shape):
            torch.lerp(matrix.grad, state["momentum"], MOMENTUM, out=replay.matrix)
            return replay()
        return orthogonalized(matrix.grad.lerp(state["momentum"], MOMENTUM))


def orthogonalized(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    dtype = compute_dtype(matrix.device)
    is_large = matrix.is_cuda and min(matrix.shape) >= 2 * _BLOCK_ROWS
    x = torch.empty_like(matrix, dtype=torch.float16 if is_large else dtype)
    torch.div(matrix, matrix.norm().clamp(min=1e-20), out=x)
    x = (by_gram_matrices if is_large else by_products if x.is_cuda else by_eigenvalues)(x.T if is_tall else x)
    return (x.T if is_tall else x).to(dtype, memory_format=torch.contiguous_format).contiguous()


def by_gram_matrices(x: Tensor) -> Tensor:
    """Runs the same iterations on x x^T, in about half the arithmetic.

    That matrix is smaller than x, and all its polynomials are symmetric. Rounding can give it negative eigenvalues,
    which grow twelvefold in each iteration. So this needs fp16's three extra bits, and starts afresh from x once.
    """
    for iterations in (ITERATIONS // 2, ITERATIONS - ITERATIONS // 2):
        gram = _symmetric_product(x, x.T)
        gain = None
        for left in reversed(range(iterations)):
            # An iteration multiplies x by A + rest. A is added apart, so that rounding does not swallow the rest.
            rest = _symmetric_product(gram, gram, gram, beta=_B, alpha=_C)
            if gain is None:
                gain = rest.clone()
                gain.diagonal().add_(_A)
            else:
                gain = _symmetric_product(gain, rest, gain, beta=_A)
            if left:
                half = _symmetric_product(gram, rest, gram, beta=_A)
                gram = _symmetric_product(rest, half, half, beta=_A)
        assert gain is not None
        x = gain @ x
    return x


def _symmetric_product(a: Tensor, b: Tensor, add: Tensor | None = None, beta: float = 0, alpha: float = 1) -> Tensor:
    """Computes `beta * add + alpha * a @ b`, which must be symmetric, from the diagonal rightwards, and mirrors it."""
    if len(a) <= 2 * _BLOCK_ROWS:  # Smaller blocks would leave part of the GPU idle, and mirroring costs too.
        return a @ b if add is None else torch.addmm(add, a, b, beta=beta, alpha=alpha)
    result = a.new_empty(len(a), len(a))
    for start in range(0, len(a), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        right = slice(start, None)
        below = slice(start + _BLOCK_ROWS, None)
        out = result[rows, right]
        torch.addmm(out if add is None else add[rows, right], a[rows], b[:, right], beta=beta, alpha=alpha, out=out)
        result[below, rows] = result[rows, below].T
    return result


def by_products(x: Tensor) -> Tensor:
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def by_eigenvalues(x: Tensor) -> Tensor:
    """Runs the same iterations, on the singular values alone. A CPU does this in under half the time."""
    squares, vectors = torch.linalg.eigh(x @ x.T)
    gain = torch.ones_like(squares)
    for _ in range(ITERATIONS):
        current = squares.clamp(min=0) * gain**2
        gain = gain * (_A + _B * current + _C * current**2)
    result: Tensor = (vectors * gain) @ vectors.T @ x
    return result
