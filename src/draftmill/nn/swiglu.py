"""Llama's MLP."""

from torch import Tensor, nn
from torch.nn import functional as F

from draftmill.nn.fused import fused, widened


class SwiGLUWeights(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(hidden_size, intermediate_size, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)


@fused
def gated(gate_and_up: Tensor) -> Tensor:
    gate, up = widened(gate_and_up).chunk(2, dim=1)
    return (F.silu(gate) * up).to(gate_and_up.dtype)
