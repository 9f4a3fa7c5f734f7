"""The attention of an unroll step, without a mask of k times the length.

A row attends to step 0's keys up to itself, and to its own keys from steps 1 to k, in one softmax. The first part is
ordinary causal attention. The second is k dot products. Their log-sum-exps say how much of the softmax each takes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from draftmill.drafters.eagle3.batch import Packing
from draftmill.drafters.eagle3.kernels import CausalKernel, choose_kernel, grouped
from draftmill.nn.fused import fused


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
    """By hand, because FlashAttention's log-sum-exp carries no gradient."""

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
    """The output and the log-sum-exp, with one more key in each row's softmax."""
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
