"""The two kinds of attention, as far as they differ: from the layer's input to each head's query, key and value.

The input is [norm(embedding), norm(state)], and what its halves give is passed in apart, since the unroll computes the
token's half only once. Results are [rows, heads, width], with one width, ready for a softmax scaled by width ** -0.5.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.nn.fused import fused, widened
from draftmill.nn.rope import Rope as Rope
from draftmill.nn.rope import rotated

Multiply = Callable[[nn.Linear, Tensor], Tensor]
"""The unroll multiplies by a working copy of the matrix."""


class RMSNorm(nn.Module):
    def __init__(self, config: Eagle3Config, size: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size or config.hidden_size))
        self.eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps).to(x.dtype)


class Attention(nn.Module):
    """Llama's."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.q_proj = nn.Linear(2 * config.hidden_size, config.num_heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * config.hidden_size, config.num_kv_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * config.hidden_size, config.num_kv_heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_heads * config.head_dim, config.hidden_size, bias=False)
        # Tuples, which torch does not take for more modules.
        self.to_query, self.to_key_and_value = (self.q_proj,), (self.k_proj, self.v_proj)
        self.inner: tuple[nn.Linear, ...] = ()

    def queries(self, of_token: Tensor, of_state: Tensor, rope: Rope, multiply: Multiply) -> Tensor:
        return _queries(of_token, of_state, *rope)

    def keys_and_values(
        self, of_token: Tensor, of_state: Tensor, rope: Rope, multiply: Multiply
    ) -> tuple[Tensor, Tensor]:
        return _keys_and_values(of_token, of_state, *rope)


class LatentAttention(nn.Module):
    """DeepSeek's MLA, with keys and values expanded. An engine caches only the latent and the rotated key."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        assert config.mla
        q_rank, self._rank = config.mla["q_lora_rank"], config.mla["kv_lora_rank"]
        self._still, rotating = config.mla["qk_nope_head_dim"], config.mla["qk_rope_head_dim"]
        self._heads, self._width = config.num_heads, max(self._still + rotating, config.head_dim)
        self.q_a_proj = nn.Linear(2 * config.hidden_size, q_rank, bias=False)
        self.q_a_layernorm = RMSNorm(config, q_rank)
        self.q_b_proj = nn.Linear(q_rank, self._heads * (self._still + rotating), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(2 * config.hidden_size, self._rank + rotating, bias=False)
        self.kv_a_layernorm = RMSNorm(config, self._rank)
        self.kv_b_proj = nn.Linear(self._rank, self._heads * (self._still + config.head_dim), bias=False)
        self.o_proj = nn.Linear(self._heads * config.head_dim, config.hidden_size, bias=False)
        self.to_query, self.to_key_and_value = (self.q_a_proj,), (self.kv_a_proj_with_mqa,)
        self.inner = (self.q_b_proj, self.kv_b_proj)
        # Under YaRN, DeepSeek sharpens the whole softmax.
        yarn = 1 + 0.1 * config.rope.get("mscale_all_dim", 0) * math.log(max(config.rope.get("factor", 1), 1))
        self._query_scale: float = yarn**2 * math.sqrt(self._width / (self._still + rotating))

    def queries(self, of_token: Tensor, of_state: Tensor, rope: Rope, multiply: Multiply) -> Tensor:
        q = self._by_head(multiply(self.q_b_proj, self.q_a_layernorm(of_token + of_state) * self._query_scale))
        return self._padded(q[..., : self._still], _rotated_in_pairs(q[..., self._still :], *rope))

    def keys_and_values(
        self, of_token: Tensor, of_state: Tensor, rope: Rope, multiply: Multiply
    ) -> tuple[Tensor, Tensor]:
        joined = of_token + of_state
        expanded = self._by_head(multiply(self.kv_b_proj, self.kv_a_layernorm(joined[:, : self._rank])))
        shared = _rotated_in_pairs(joined[:, None, self._rank :], *rope).expand(-1, self._heads, -1)
        return self._padded(expanded[..., : self._still], shared), self._padded(expanded[..., self._still :])

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self._heads, -1))

    def _padded(self, *parts: Tensor) -> Tensor:
        """FlashAttention wants keys and values of one width, and zeros change no product."""
        lacking = self._width - sum(part.shape[-1] for part in parts)
        return torch.cat([*parts, parts[0].new_zeros(*parts[0].shape[:-1], lacking)], dim=-1)


def _rotated_in_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """DeepSeek's rope turns neighbours. They come out in another order, the same for queries and keys."""
    return rotated(torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1), cos, sin).to(x.dtype)


@fused
def _queries(of_token: Tensor, of_state: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = torch.unflatten(widened(of_token) + of_state, 1, (-1, cos.shape[-1]))
    return rotated(q, cos, sin).to(of_state.dtype)


@fused
def _keys_and_values(of_token: Tensor, of_state: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = torch.unflatten(widened(of_token) + of_state, 1, (-1, cos.shape[-1])).chunk(2, dim=1)
    return rotated(keys, cos, sin).to(of_state.dtype), values.to(of_state.dtype)
