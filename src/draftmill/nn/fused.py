"""Element-wise work, such as SwiGLU, that runs as one kernel on a GPU and as plain torch elsewhere."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Result = TypeVar("Result")


def fused(function: Callable[..., Result]) -> Callable[..., Result]:
    """Every argument is a tensor whose first dimension counts rows. One compilation serves any number from two up.

    Only these small functions are compiled. The step's time is in matrix products, which a compiler can't improve.
    """
    compiled = cache(lambda: torch.compile(function, dynamic=False))

    @wraps(function)
    def call(*tensors: Tensor) -> Result:
        if not tensors[0].is_cuda or len(tensors[0]) < 2:
            return function(*tensors)
        # Detached, a view no longer ties the compiled code to the size of its base.
        tensors = tuple(t if t.requires_grad and torch.is_grad_enabled() else t.detach() for t in tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*tensors)

    return call


def uncompiled(device: torch.device) -> AbstractContextManager[Any]:
    """Runs fused functions as plain torch. Compiling them would take longer than an evaluation."""
    return torch.compiler.set_stance("force_eager") if device.type == "cuda" else nullcontext()


def widened(tensor: Tensor) -> Tensor:
    """Casts to at least fp32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class SwiGLUWeights(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(hidden_size, intermediate_size, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)


@fused
def gated(gate_and_up: Tensor) -> Tensor:
    gate, up = widened(gate_and_up).chunk(2, dim=1)
    return (F.silu(gate) * up).to(gate_and_up.dtype)
