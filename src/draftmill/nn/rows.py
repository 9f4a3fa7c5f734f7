"""Moving rows about. torch's `roll`, and the gradient of its `index_select`, take several times as long as a copy."""

from typing import Any

import torch
from torch import Tensor


def rolled(x: Tensor, rows: int) -> Tensor:
    """Gives `x.roll(rows, 0)`."""
    result: Tensor = _Roll.apply(x, rows) if rows % len(x) else x  # type: ignore[no-untyped-call]
    return result


def selected(x: Tensor, distinct_rows: Tensor) -> Tensor:
    """Gives `x[distinct_rows]`."""
    result: Tensor = _Select.apply(x, distinct_rows)  # type: ignore[no-untyped-call]
    return result


class _Roll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: int) -> Tensor:
        ctx.rows = rows
        cut = -rows % len(x)
        return torch.cat([x[cut:], x[:cut]])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return rolled(d_out, -ctx.rows), None


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.shape = x.shape
        ctx.save_for_backward(rows)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        return d_out.new_zeros(ctx.shape).index_copy_(0, rows, d_out), None
