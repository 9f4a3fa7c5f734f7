"""Linear fits from second moments, which take one pass over the samples and no memory for their rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.state_statistics import TINY, matrix_power


@dataclass(frozen=True)
class Moments:
    """Of inputs x and outputs y, in fp64. In fp32, the rounding of a few huge channels could outweigh a ridge."""

    xx: Tensor  # [inputs, inputs]
    yx: Tensor  # [outputs, inputs]

    @classmethod
    def of(cls, pairs: Iterable[tuple[Tensor, Sequence[Tensor]]]) -> Self:
        """Each pair is some rows of x, and the same rows of the parts of y."""
        xx = yx = torch.empty(0)
        count = 0
        for inputs, parts in pairs:
            x, y = inputs.double(), torch.cat([part.double() for part in parts], dim=1)
            if not xx.numel():
                xx, yx = x.new_zeros(x.shape[1], x.shape[1]), x.new_zeros(y.shape[1], x.shape[1])
            xx.addmm_(x.T, x)
            yx.addmm_(y.T, x)
            count += len(x)
        return cls(xx.div_(max(1, count)), yx.div_(max(1, count)))

    def regression(self, ridge: float) -> Tensor:
        """Gives the matrix that best maps x to y. `ridge` is a share of the inputs' mean square."""
        factor = torch.linalg.cholesky(self._ridged(ridge))
        # At Kimi-K2.5's width each of these takes 10 GB, and `cholesky_solve` would copy the factor.
        halfway = torch.linalg.solve_triangular(factor, self.yx.T, upper=False)
        solved: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
        return solved.T

    def whitening(self, ridge: float) -> Tensor:
        return matrix_power(self._ridged(ridge), -0.5)

    def principal(self, matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Gives the main directions of `matrix @ x` as rows, the largest first, and their root mean squares."""
        squares, directions = torch.linalg.eigh(matrix @ self.xx @ matrix.T)
        floor = 1e-4 * squares.mean() + TINY
        return directions.flip(1)[:, :rank].T, squares.flip(0)[:rank].clamp(min=floor).sqrt()

    def _ridged(self, ridge: float) -> Tensor:
        ridged = self.xx.clone()
        ridged.diagonal().add_(ridge * self.xx.diagonal().mean() + TINY)
        return ridged


def canonical_maps(yx: Tensor, white_x: Tensor, white_y: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """By canonical correlation: the maps from x and from y whose white outputs agree best, [rank, inputs] each."""
    cross = white_y @ yx @ white_x
    directions = torch.linalg.eigh(cross @ cross.T).eigenvectors.flip(1)[:, :rank].T
    return F.normalize(directions @ cross, dim=1) @ white_x, directions @ white_y
