"""Matrix products over working copies of master weights, whose gradients are summed straight into one fp32 buffer.

Left to autograd, each unroll step would make a gradient as large as the weights, and add it in a pass of its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftmill.nn import fp8
from draftmill.nn.fp8 import ALIGNMENT
from draftmill.runtime.devices import has_fp8


def allocate_flat_gradients(model: nn.Module) -> Tensor:
    """Makes each parameter's gradient a view of the result, in the order of the parameters."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


class Projection:
    """Multiplies by the `columns` of `parts`, stacked: [outputs, inputs].

    `gains`, joined, are those of the norm before it. Folded into the matrix, they learn without the product that a
    gradient for the input would cost, so they are given where that input is frozen.
    """

    gradient: Tensor  # [outputs, inputs], fp32; only training sets it

    def __init__(
        self, parts: Sequence[Tensor], dtype: torch.dtype, columns: slice = slice(None), gains: Sequence[Tensor] = ()
    ) -> None:
        self.parts, self.columns = parts, columns
        self._dtype = dtype
        self._gains = gains
        self._learns = parts[0].requires_grad
        self.refresh()

    def __call__(self, x: Tensor) -> Tensor:
        # A master weight goes along so that autograd comes back here even if `x` is frozen.
        projected: Tensor = _Project.apply(x, self, self.parts[0])  # type: ignore[no-untyped-call]
        return projected

    def refresh(self) -> None:
        """After the master weights have changed."""
        self._weight = self._working_copy()

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Gives the product, and what `backward` needs."""
        return F.linear(x, self._weight), (x,)

    def add_product(self, x: Tensor, total: Tensor) -> None:
        """Adds the product to `total`, with no pass of its own over that."""
        total.addmm_(x, self._weight.T)

    def backward(self, d_out: Tensor, saved: Sequence[Tensor], *, for_input: bool = True) -> Tensor | None:
        (x,) = saved
        if self._learns and x.dtype == self.gradient.dtype:
            self.gradient.addmm_(d_out.T, x)
        elif self._learns:
            torch.addmm(self.gradient, d_out.T, x, out_dtype=self.gradient.dtype, out=self.gradient)
        return d_out @ self._weight if for_input else None

    @torch.no_grad()
    def unfold_gradient(self) -> None:
        """Once for each optimizer step: from the folded matrix's gradient to the master weights' and the gains'."""
        if not self._gains:
            return
        d_gain = torch.stack([(rows * master).sum(0) for master, rows in self._beside(self.gradient)]).sum(0)
        for gain, share in zip(self._gains, d_gain.chunk(len(self._gains)), strict=True):
            assert gain.grad is not None
            gain.grad += share
        self.gradient *= torch.cat([*self._gains])

    @torch.no_grad()
    def _working_copy(self) -> Tensor:
        first = self.parts[0][:, self.columns]
        if not self._learns and not self._gains and len(self.parts) == 1 and first.dtype == self._dtype:
            return first  # A copy of the target's head would take 2 GiB at Kimi-K2.5's shape.
        weight = first.new_empty(sum(map(len, self.parts)), first.shape[1], dtype=self._dtype)
        for master, rows in self._beside(weight):
            if self._gains:
                torch.mul(master, torch.cat([*self._gains]), out=rows)
            else:
                rows.copy_(master)
        return weight

    def _beside(self, stacked: Tensor) -> list[tuple[Tensor, Tensor]]:
        pieces = stacked.split([len(part) for part in self.parts])
        return [(part[:, self.columns], rows) for part, rows in zip(self.parts, pieces, strict=True)]


class Fp8Projection(Projection):
    """Both sides of the matrix must be multiples of `fp8.ALIGNMENT`."""

    def refresh(self) -> None:
        self._scaled, self._transposed = fp8.quantize(self._working_copy(), fp8.VALUES)

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        scaled, transposed = fp8.quantize(x, fp8.VALUES)
        return fp8.product(scaled, self._scaled, self._dtype, fast_sum=True), (transposed.data, transposed.scale)

    def backward(self, d_out: Tensor, saved: Sequence[Tensor], *, for_input: bool = True) -> Tensor | None:
        scaled, transposed = fp8.quantize(d_out, fp8.GRADIENTS)
        if self._learns:
            fp8.add_product(self.gradient, transposed, fp8.Scaled(*saved), self._dtype)
        return fp8.product(scaled, self._transposed, self._dtype) if for_input else None


class Fp8BackwardHead(Projection):
    """A frozen head under a softmax, with only its backward pass in FP8.

    With rounded logits, the layers would learn to undo a rounding that serving doesn't have.
    """

    def refresh(self) -> None:
        super().refresh()
        # The logits' gradient sums to zero, so the rows' common part adds only rounding error, and it is often large.
        self._transposed = fp8.quantize(self._weight - self._weight.mean(0), fp8.VALUES)[1]

    def backward(self, d_out: Tensor, saved: Sequence[Tensor], *, for_input: bool = True) -> Tensor:
        return fp8.product(fp8.quantize(d_out, fp8.GRADIENTS)[0], self._transposed, self._dtype)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, master: Tensor) -> Tensor:
        projected, saved = projection.forward(x)
        ctx.projection = projection
        ctx.save_for_backward(*saved)
        return projected

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.projection.backward(d_out, ctx.saved_tensors, for_input=ctx.needs_input_grad[0]), None, None


class Projections:
    """Keeps the working copies of a model's matrices in step with their master weights."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, *, fp8: bool) -> None:
        self._master = model
        self.dtype = dtype
        self._fp8 = fp8 and has_fp8(next(model.parameters()).device)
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
