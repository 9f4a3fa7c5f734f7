"""What today's families of target need on a plain CPU: their fused kernels, written in plain PyTorch.

SGLang's own model code, weight loader and capture hooks run.
"""

import os
from dataclasses import replace

import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.layers.attention import torch_native_backend as native
from sglang.srt.layers.moe import fused_moe_native

# gpt-oss and Gemma 4 accept only the back ends that have sinks and windows. This one has both, with the code below.
model_hook.attention_backends_of = lambda _: ("intel_amx", "intel_amx")

_plain_attention = native.scaled_dot_product_attention


def _attention_with(sinks):
    """A sink is one more score in each head's softmax, with no value."""

    def attend(q, k, v, attn_mask=None, enable_gqa=False, scale=None, is_causal=False):
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        scores = q @ k.mT * scale  # [1, heads, queries, keys]
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool)
        visible = attn_mask if attn_mask is not None else visible.tril() if is_causal else visible
        scores = torch.cat([scores.where(visible, -torch.inf), sinks.view(1, -1, 1, 1).expand_as(scores[..., :1])], -1)
        return scores.softmax(-1)[..., :-1] @ v

    return attend


def _taking_sinks(forward):
    def wrapped(*arguments, sinks=None, **options):
        native.scaled_dot_product_attention = _plain_attention if sinks is None else _attention_with(sinks)
        return forward(*arguments, **options)

    return wrapped


for _name in ("forward_extend", "forward_decode"):
    setattr(native.TorchNativeAttnBackend, _name, _taking_sinks(getattr(native.TorchNativeAttnBackend, _name)))


def _normed(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _gemma_qkv_rmsnorm(q, k, v, q_weight, k_weight, num_q_heads, num_kv_heads, head_dim, eps):
    for x, weight in ((q, q_weight), (k, k_weight), (v, 1)):
        if x is not None:
            x.copy_((_normed(x.unflatten(-1, (-1, head_dim)), eps) * weight).flatten(-2))


def _unwritten(*_, **__):
    raise NotImplementedError("this kernel is not available on this CPU")


# The model files bind these as they are imported. Qwen3-VL's processor imports Qwen3.5's.
_kernels = torch.ops.sgl_kernel
_kernels.gemma_qkv_rmsnorm_cpu = _gemma_qkv_rmsnorm
_kernels.gemma_rmsnorm_residual_scalar_cpu = lambda x, w, residual, scalar, eps: (
    (_normed(x, eps) * w + residual) * scalar
)
for _name in (
    *("gemma_dual_rmsnorm_residual_scalar", "gemma4_fused_routing", "gemma_routing_post_topk", "fused_sigmoid_mul"),
    *("fused_qk_gemma_rmsnorm", "fused_qk_gemma_rmsnorm_with_gate", "fused_qkvzba_split_reshape_cat_contiguous"),
):
    setattr(_kernels, f"{_name}_cpu", _unwritten)

_plain_experts = fused_moe_native.moe_forward_native


def _experts(layer, x, routing, config):
    """Llama 4 weights the input of its one expert, and not the output."""
    if config.apply_router_weight_on_input:
        x, routing = x * routing.topk_weights, routing._replace(topk_weights=torch.ones_like(routing.topk_weights))
        config = replace(config, apply_router_weight_on_input=False)
    return _plain_experts(layer, x, routing, config)


fused_moe_native.moe_forward_native = _experts

if "minimax_m2" in os.environ["RIG_MODEL_FILES"]:
    from sglang.srt.models.minimax_m2 import MiniMaxM2QKRMSNorm

    MiniMaxM2QKRMSNorm.forward = lambda self, q, k: (
        _normed(q, self._eps) * self._q_norm.weight,
        _normed(k, self._eps) * self._k_norm.weight,
    )

if "llama4" in os.environ["RIG_MODEL_FILES"]:
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding

    _rotated = RotaryEmbedding.forward

    def _rotate_in_place(self, positions, q, k, *more, **options):
        """As the GPU's kernel does. Llama 4 does not read the result."""
        new_q, new_k = _rotated(self, positions, q, k, *more, **options)
        return q.copy_(new_q), k.copy_(new_k)

    RotaryEmbedding.forward = _rotate_in_place
