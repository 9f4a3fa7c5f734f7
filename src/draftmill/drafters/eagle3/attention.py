"""The attention of one unroll step over a packed batch, without a mask of k times the length.

Queries are [supervised, heads, head_dim], keys and values [rows, kv_heads, head_dim], and the log-sum-exp is
[supervised, heads]. `backward` takes the output and log-sum-exp of the *whole* softmax, which may span more keys than
these; the gradients that it returns are then these keys' share.

A row attends to step 0's keys up to itself, and to its own keys from steps 1 to k, in one softmax. The first part is
ordinary causal attention. The second is k dot products. Their log-sum-exps say how much of the softmax each takes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from draftmill.drafters.eagle3.batch import Packing
from draftmill.nn.fused import fused, widened


class CausalKernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]: ...


def choose_kernel(q: Tensor, packing: Packing, window: int | None = None) -> CausalKernel:
    if packing.anchors is not None:
        whole = choose_kernel(q, replace(packing, anchors=None), window)
        return SpreadKernel(whole, packing.anchors, sum(packing.supervised_counts))
    if packing.joined_at is not None:  # All samples are read as one, in which every row has a query.
        rows = [sum(packing.row_counts)]
        ends = packing.row_offsets[:: len(packing.row_counts)].contiguous()
        return SpreadKernel(choose_kernel(q, Packing(rows, rows, ends, ends), window), packing.joined_at, rows[0])
    head_dim = q.shape[-1]
    if window and window < max(packing.row_counts):
        return BlockKernel(packing, window)
    if q.is_cuda and q.dtype == torch.bfloat16 and head_dim % 8 == 0 and head_dim <= 192:
        return FlashKernel(packing)
    return BlockKernel(packing)


class FlashKernel:
    """torch's variable-length FlashAttention. Its causal mask aligns the last query with the last key, as we need."""

    def __init__(self, packing: Packing) -> None:
        self._layout = (
            packing.supervised_offsets,
            packing.row_offsets,
            max(packing.supervised_counts),
            max(packing.row_counts),
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *self._dropout_state, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *self._layout, dropout_p=0.0, is_causal=True, return_debug_mask=False
        )
        return out, lse.T.contiguous()

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        d_q, d_k, d_v = torch.ops.aten._flash_attention_backward(
            d_out, q, k, v, out, lse.T.contiguous(), *self._layout, 0.0, True, *self._dropout_state
        )
        return d_q, d_k, d_v


class BlockKernel:
    """Plain matrix products over a block of queries at a time. It runs anywhere, in memory linear in the length."""

    BLOCK_QUERIES = 256

    def __init__(self, packing: Packing, window: int | None = None) -> None:
        self._packing = packing
        self._window = window or max(packing.row_counts)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        dtype = q.dtype
        q = grouped(q, k)
        k = widened(k)
        v = widened(v)
        out = torch.empty_like(q)
        lse = q.new_empty(q.shape[:-1])
        for queries, keys in self._blocks():
            scores = self._scores(q[queries], k[keys])
            lse[queries] = scores.logsumexp(-1)
            out[queries] = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v[keys])
        return out.flatten(1, 2).to(dtype), lse.flatten(1, 2)

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype = q.dtype
        d_out, q, out, lse = (grouped(tensor, k) for tensor in (d_out, q, out, lse))
        k, v = widened(k), widened(v)
        d_q = torch.empty_like(q)
        d_k = torch.zeros_like(k)
        d_v = torch.zeros_like(v)
        mean_d_weight = (d_out * out).sum(-1, keepdim=True)
        for queries, keys in self._blocks():
            weights = (self._scores(q[queries], k[keys]) - lse[queries, ..., None]).exp()
            d_weights = torch.einsum("qhgd,khd->qhgk", d_out[queries], v[keys])
            d_scores = weights * (d_weights - mean_d_weight[queries]) * q.shape[-1] ** -0.5
            d_q[queries] = torch.einsum("qhgk,khd->qhgd", d_scores, k[keys])
            d_k[keys] += torch.einsum("qhgk,qhgd->khd", d_scores, q[queries])
            d_v[keys] += torch.einsum("qhgk,qhgd->khd", weights, d_out[queries])
        return d_q.flatten(1, 2).to(dtype), d_k.to(dtype), d_v.to(dtype)

    def _blocks(self) -> Iterator[tuple[slice, slice]]:
        """Queries, and the keys that any of them sees."""
        first_query = first_key = 0
        for rows, supervised in zip(self._packing.row_counts, self._packing.supervised_counts, strict=True):
            for start in range(0, supervised, self.BLOCK_QUERIES):
                end = min(start + self.BLOCK_QUERIES, supervised)
                visible = rows - supervised + end
                oldest = max(0, rows - supervised + start + 1 - self._window)
                yield slice(first_query + start, first_query + end), slice(first_key + oldest, first_key + visible)
            first_query += supervised
            first_key += rows

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        """[queries, kv_heads, group, keys]"""
        every = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
        own = len(k) - len(q)
        hidden = every.triu(own + 1) | every.tril(own - self._window)
        scores = torch.einsum("qhgd,khd->qhgk", q * q.shape[-1] ** -0.5, k)
        return scores.masked_fill_(hidden[:, None, None], -torch.inf)


class SpreadKernel:
    """Runs a kernel that takes `count` queries on those at some `places`. The other queries are zeros."""

    def __init__(self, kernel: CausalKernel, places: Tensor, count: int) -> None:
        self._kernel = kernel
        self._places = places
        self._count = count

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self._kernel.forward(self._spread(q), k, v)
        return out[self._places], lse[self._places]

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        d_out, q, out, lse = map(self._spread, (d_out, q, out, lse))
        d_q, d_k, d_v = self._kernel.backward(d_out, q, k, v, out, lse)
        return d_q[self._places], d_k, d_v

    def _spread(self, per_query: Tensor) -> Tensor:
        return per_query.new_zeros(self._count, *per_query.shape[1:]).index_copy_(0, self._places, per_query)


def grouped(per_head: Tensor, keys: Tensor) -> Tensor:
    """[rows, heads, ...] -> [rows, kv_heads, group, ...], widened."""
    return torch.unflatten(widened(per_head), 1, (keys.shape[1], -1))


def unrolled_attention(
    q: Tensor,
    context: tuple[Tensor, Tensor],
    own: Sequence[tuple[Tensor, Tensor]],
    packing: Packing,
    window: int | None = None,
) -> Tensor:
    """`q` and the result are [supervised, heads, head_dim].

    `context` is step 0's keys and values, [rows, kv_heads, head_dim]. `own` holds those of each later step so far,
    [supervised, kv_heads, head_dim].
    """
    kernel = choose_kernel(q, packing, window)
    flat = [tensor for pair in own for tensor in pair]
    attended: Tensor = _UnrolledAttention.apply(kernel, q, *context, *flat)  # type: ignore[no-untyped-call]
    return attended


class _UnrolledAttention(torch.autograd.Function):
    """Its backward pass is written by hand, because FlashAttention's log-sum-exp carries no gradient."""

    @staticmethod
    def forward(ctx: Any, kernel: CausalKernel, q: Tensor, k: Tensor, v: Tensor, *own: Tensor) -> Tensor:
        ctx.kernel = kernel
        out: Tensor
        out, lse = ctx.kernel.forward(q, k, v)
        for key, value in zip(own[0::2], own[1::2], strict=True):
            out, lse = _merge(q, key, value, out, lse)
        ctx.save_for_backward(q, k, v, out, lse, *own)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *own = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_q, d_k, d_v = ctx.kernel.backward(d_out, q, k, v, out, lse)
        d_own = []
        for key, value in zip(own[0::2], own[1::2], strict=True):
            d_q, d_key, d_value = _merge_backward(q, key, value, out, lse, d_out, d_q)
            d_own += [d_key, d_value]
        return None, d_q, d_k, d_v, *d_own


def _own_score(q: Tensor, key: Tensor) -> Tensor:
    """[supervised, kv_heads, group, 1]"""
    score: Tensor = (grouped(q, key) * key[:, :, None]).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    return score


@fused
def _merge(q: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the output and the log-sum-exp, with one more key in each row's softmax."""
    score = _own_score(q, key)
    total = torch.logaddexp(grouped(lse, key)[..., None], score)
    before = grouped(out, key)
    merged = before + (score - total).exp() * (value[:, :, None] - before)
    return merged.flatten(1, 2).to(q.dtype), total.flatten(1)


@fused
def _merge_backward(
    q: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_q: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`out` and `lse` are the whole softmax's. Gives `d_q` with this key's share added, `d_key` and `d_value`."""
    d_out = grouped(d_out, key)
    weight = (_own_score(q, key) - grouped(lse, key)[..., None]).exp()
    d_score = weight * (d_out * (value[:, :, None] - grouped(out, key))).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    d_q = (grouped(d_q, key) + d_score * key[:, :, None]).flatten(1, 2)
    return d_q.to(q.dtype), (d_score * grouped(q, key)).sum(2).to(q.dtype), (weight * d_out).sum(2).to(q.dtype)
