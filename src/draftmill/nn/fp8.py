"""Matrix products in FP8, with one scale for each tensor, taken from its largest value as it is cast.

Values are in E4M3, and gradients in E5M2. A matrix with a side that is no multiple of 16 stays in bf16. So does `fc`
without `fc_norm`, since raw states have outliers, and the forward pass of a block drafter's frozen head, since the
layers would learn to undo a rounding that serving doesn't have.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16


@dataclass(frozen=True)
class Scaled:
    data: Tensor  # [rows, columns], FP8
    scale: Tensor  # [], fp32: what the data is to be multiplied by


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Scaled, Scaled]:
    """`x` and its transpose, since the hardware sums only along rows. Zeros pad the transpose to the alignment."""
    x = x.contiguous()
    largest = torch.linalg.vector_norm(x, torch.inf).float()
    scale = largest.clamp(min=1e-24) / torch.finfo(dtype).max
    padding = -len(x) % ALIGNMENT
    if x.is_cuda:
        from draftmill.nn.fp8_kernel import cast_both_ways  # Triton comes only with torch for CUDA.

        data, transposed = cast_both_ways(x, scale, dtype, padding)
    else:
        data = (x / scale).to(dtype)
        transposed = F.pad(x.T / scale, (0, padding)).contiguous().to(dtype)
    return Scaled(data, scale), Scaled(transposed, scale)


def product(a: Scaled, b: Scaled, dtype: torch.dtype, *, fast_sum: bool = False) -> Tensor:
    """`a @ b.T`. A fast sum keeps fewer bits, which suits the forward pass and not gradients."""
    return torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=fast_sum)


def add_product(total: Tensor, a: Scaled, b: Scaled, dtype: torch.dtype) -> None:
    """Adds `a @ b.T`, rounded to `dtype`, to an fp32 `total`."""
    if total.is_cuda:
        from draftmill.nn.fp8_kernel import add_into

        add_into(total, product(a, b, dtype))
    else:
        total += product(a, b, dtype)
