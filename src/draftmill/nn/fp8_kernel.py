# mypy: allow-untyped-decorators
"""The passes around an FP8 product: casting a matrix into both layouts, and summing a gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128
ADDED = 2048


def cast_both_ways(x: Tensor, scale: Tensor, dtype: torch.dtype, padding: int) -> tuple[Tensor, Tensor]:
    """[rows, columns] and [columns, rows + padding]"""
    rows, columns = x.shape
    data = torch.empty_like(x, dtype=dtype)
    transposed = x.new_empty(columns, rows + padding, dtype=dtype)
    grid = triton.cdiv(columns, TILE), triton.cdiv(rows + padding, TILE)
    _cast[grid](x, scale, data, transposed, rows, rows + padding, columns, TILE, num_warps=8)
    return data, transposed


@triton.jit(do_not_specialize=["rows"])
def _cast(
    x: tl.tensor,
    scale: tl.tensor,
    data: tl.tensor,
    transposed: tl.tensor,
    rows: tl.int32,
    padded_rows: tl.int32,
    columns: tl.int32,
    TILE: tl.constexpr,
) -> None:
    column = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    row = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    offsets = row[:, None] * columns + column[None, :]
    tile = tl.load(x + offsets, inside, other=0.0).to(tl.float32) * (1.0 / tl.load(scale))
    tile = tile.to(data.dtype.element_ty)
    tl.store(data + offsets, tile, inside)
    inside_padded = (column[:, None] < columns) & (row[None, :] < padded_rows)
    tl.store(transposed + column[:, None] * padded_rows + row[None, :], tl.trans(tile), inside_padded)


def add_into(total: Tensor, part: Tensor) -> None:
    """Adds a contiguous matrix to one of a wider type. torch's own kernel for mixed types is not vectorised."""
    rows, columns = part.shape
    _add[rows, triton.cdiv(columns, ADDED)](total, part, total.stride(0), columns, ADDED)


@triton.jit
def _add(total: tl.tensor, part: tl.tensor, stride: tl.int32, columns: tl.int32, ADDED: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * ADDED + tl.arange(0, ADDED)
    inside = column < columns
    places = total + row * stride + column
    tl.store(places, tl.load(places, inside) + tl.load(part + row * columns + column, inside).to(tl.float32), inside)
