"""A model's matrices as a step multiplies by them, and one buffer for all gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from draftmill.nn.fp8 import ALIGNMENT
from draftmill.nn.gradients import allocate_flat_gradients
from draftmill.nn.projection import Fp8Projection, Projection


class Projections:
    """Keeps the working copies of a model's matrices in step with their master weights."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, *, fp8: bool) -> None:
        self._master, self.dtype, self._fp8 = model, dtype, fp8
        self._all: list[Projection] = []

    def add(
        self, *parts: nn.Linear, columns: slice = slice(None), gains: Sequence[Tensor] = (), allow_fp8: bool = True
    ) -> Projection:
        """Gives one in FP8 only if the matrix's sides allow it."""
        weights = [part.weight for part in parts]
        in_fp8 = allow_fp8 and all(self.takes_fp8(weight[:, columns]) for weight in weights)
        self._all.append((Fp8Projection if in_fp8 else Projection)(weights, self.dtype, columns, gains))
        return self._all[-1]

    def takes_fp8(self, matrix: Tensor) -> bool:
        return self._fp8 and all(size % ALIGNMENT == 0 for size in matrix.shape)

    def allocate_gradients(self) -> Tensor:
        """Makes each parameter's gradient, and each projection's, a view of the result.

        Parameters that a projection stacks are neighbours in the model, so their gradients are one matrix too.
        """
        flat = allocate_flat_gradients(self._master)
        for projection in self._all:
            first = projection.parts[0].grad
            assert first is not None
            stacked = flat[first.storage_offset() :][: sum(part.numel() for part in projection.parts)]
            projection.gradient = stacked.view(-1, first.shape[1])[:, projection.columns]
        return flat

    def unfold_gradients(self) -> None:
        for projection in self._all:
            projection.unfold_gradient()

    def refresh(self) -> None:
        for projection in self._all:
            projection.refresh()
