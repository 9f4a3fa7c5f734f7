"""The attention of an unroll step, without a mask of k times the length.

A row attends to step 0's keys up to itself, and to its own keys from steps 1 to k, in one softmax. The first part is
ordinary causal attention. The second is k dot products. Their log-sum-exps say how much of the softmax each takes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from draftmill.drafters.eagle3.batch import Packing
from draftmill.drafters.eagle3.kernels import choose_kernel, grouped, widened


def unrolled_attention(
    q: Tensor, context: tuple[Tensor, Tensor], own: Sequence[tuple[Tensor, Tensor]], packing: Packing
) -> Tensor:
    """`q` and the result are [supervised, heads, head_dim].

    `context` is step 0's keys and values, [rows, kv_heads, head_dim]. `own` holds those of each later step so far,
    [supervised, kv_heads, head_dim].
    """
    flat = [tensor for pair in own for tensor in pair]
    attended: Tensor = _UnrolledAttention.apply(packing, q, *context, *flat)  # type: ignore[no-untyped-call]
    return attended


def _own_score(q: Tensor, key: Tensor) -> Tensor:
    """[supervised, kv_heads, group, 1]"""
    score: Tensor = (q * key[:, :, None]).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    return score


class _UnrolledAttention(torch.autograd.Function):
    """By hand, because FlashAttention's log-sum-exp carries no gradient."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, q: Tensor, k: Tensor, v: Tensor, *own: Tensor) -> Tensor:
        ctx.kernel = choose_kernel(q, packing)
        with torch.autocast(q.device.type, enabled=False):
            out: Tensor
            out, lse = ctx.kernel.forward(q, k, v)
            if own:
                wide_q = grouped(q, k)
                scores = [grouped(lse, k)[..., None], *(_own_score(wide_q, key) for key in own[0::2])]
                total = torch.stack(scores).logsumexp(0)
                values = [grouped(out, k), *(value[:, :, None] for value in own[1::2])]
                merged = torch.zeros_like(wide_q)
                for score, value in zip(scores, values, strict=True):
                    merged.addcmul_((score - total).exp(), value)
                out, lse = merged.flatten(1, 2).to(q.dtype), total.flatten(1)
        ctx.save_for_backward(q, k, v, out, lse, *own)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *own = ctx.saved_tensors
        d_q, d_k, d_v = ctx.kernel.backward(d_out.contiguous(), q, k, v, out, lse)
        d_own = []
        if own:
            wide_q, d_out, d_q, total = grouped(q, k), grouped(d_out, k), grouped(d_q, k), grouped(lse, k)[..., None]
            mean_d_weight = (d_out * grouped(out, k)).sum(-1, keepdim=True)
            for key, value in zip(own[0::2], own[1::2], strict=True):
                weight = (_own_score(wide_q, key) - total).exp()
                d_weight = (d_out * value[:, :, None]).sum(-1, keepdim=True)
                d_score = weight * (d_weight - mean_d_weight) * q.shape[-1] ** -0.5
                d_q = d_q + d_score * widened(key)[:, :, None]
                d_own += [(d_score * wide_q).sum(2).to(q.dtype), (weight * d_out).sum(2).to(q.dtype)]
            d_q = d_q.flatten(1, 2).to(q.dtype)
        return None, d_q, d_k, d_v, *d_own
