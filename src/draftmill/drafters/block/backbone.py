"""The layers that all three drafters share, over working weights. Training, replay and live drafting all run these."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftmill.drafters.block.attention import Attend, KeysAndValues, attention_of
from draftmill.drafters.block.batch import Blocks
from draftmill.drafters.block.model import BlockModel, Convolution, DecoderLayer
from draftmill.nn.fused import fused, widened
from draftmill.nn.rope import Rope, rotated
from draftmill.nn.swiglu import gated
from draftmill.nn.working import Projections

Context = Sequence[KeysAndValues]
"""For each decoder layer."""


class Backbone:
    def __init__(self, model: BlockModel, projections: Projections, embedding: Tensor) -> None:
        self._model, self._config = model, model.config
        self._fc = projections.add(model.fc, allow_fp8=False)  # Raw states have outliers that one scale can't span.
        self._layers = [_Layer(layer, projections) for layer in model.decoder_layers]
        self._mask = embedding[int(model.mask_token)].to(model.aux_scale.device, projections.dtype)

    def read_context(self, aux: Tensor, positions: Tensor) -> Context:
        """Turns the target's states into keys and values. No layer updates them, so each row stands alone."""
        scaled = torch.mul(aux, self._model.aux_scale, out=torch.empty_like(aux))
        states, rope = _normed(self._fc(scaled), self._model.hidden_norm), self._model.rope_tables(positions)
        return [layer.keys_and_values(states, rope) for layer in self._layers]

    def run(self, context: Context, blocks: Blocks) -> Tensor:
        """Gives the head's input for each draft: [blocks * drafts, hidden]."""
        rows = self._config.block_rows(blocks.drafts)
        masks = self._mask.expand(len(blocks.embedded), rows - 1, -1)
        x = torch.cat([blocks.embedded[:, None], masks], dim=1)
        positions = blocks.positions[:, None] + torch.arange(rows)
        rope = self._model.rope_tables(positions.flatten().to(x.device, non_blocking=True))
        attention = cache(partial(attention_of, blocks, rows, self._config.head_dim))
        for index, (layer, seen) in enumerate(zip(self._layers, context, strict=True)):
            x = layer.run(x, seen, rope, attention(*self._config.visibility(index)))
        return _normed(x[:, -blocks.drafts :].flatten(0, 1), self._model.norm)


class _Layer:
    def __init__(self, layer: DecoderLayer, projections: Projections) -> None:
        attention, mlp, add = layer.self_attn, layer.mlp, projections.add
        self._layer = layer
        self._q, self._kv = add(attention.q_proj), add(attention.k_proj, attention.v_proj)
        self._out, self._gate_up, self._down = (
            add(attention.o_proj),
            add(mlp.gate_proj, mlp.up_proj),
            add(mlp.down_proj),
        )
        # The few coefficients multiply whole states, so their rounding would count for much.
        convolutions = filter(None, (layer.attention_conv, layer.mlp_conv))
        self._kernels = {each: add(each.kernel_projection, allow_fp8=False) for each in convolutions}

    def keys_and_values(self, states: Tensor, rope: Rope) -> KeysAndValues:
        k, v = torch.unflatten(self._kv(states), 1, (2, -1, rope[0].shape[1])).unbind(1)
        return _placed(k, self._layer.self_attn.k_norm, rope), v

    def run(self, x: Tensor, context: KeysAndValues, rope: Rope, attend: Attend) -> Tensor:
        """`x` and the result are [blocks, rows of a block, hidden]."""
        layer, attention = self._layer, partial(self._attention, context=context, rope=rope, attend=attend)
        x = x + self._filtered(attention, _normed(x, layer.input_layernorm), layer.attention_conv)
        return x + self._filtered(self._mlp, _normed(x, layer.post_attention_layernorm), layer.mlp_conv)

    def _attention(self, y: Tensor, context: KeysAndValues, rope: Rope, attend: Attend) -> Tensor:
        q = _placed(torch.unflatten(self._q(y), 1, (-1, rope[0].shape[1])), self._layer.self_attn.q_norm, rope)
        return self._out(attend(q, context, self.keys_and_values(y, rope)))

    def _mlp(self, y: Tensor) -> Tensor:
        return self._down(gated(self._gate_up(y)))

    def _filtered(self, sublayer: Callable[[Tensor], Tensor], y: Tensor, convolution: Convolution | None) -> Tensor:
        """Runs a sublayer, between DFlash2's two filters if there are any."""
        if convolution is None:
            return sublayer(y.flatten(0, 1)).view_as(y)
        base = convolution.base_kernel
        dynamic = self._kernels[convolution](y.flatten(0, 1)).view(*y.shape[:2], *base.shape[:2], -1)
        output = sublayer(_convolved(y, dynamic[:, :, 0], base[:1]).flatten(0, 1)).view_as(y)
        return _convolved(output, dynamic[:, :, 1], base[1:])


def _normed(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)


def _placed(heads: Tensor, norm: nn.RMSNorm, rope: Rope) -> Tensor:
    """Norms and rotates [rows, heads, head_dim]."""
    return _norm_and_rotation(norm.eps)(heads, norm.weight[None], *rope)


@cache
def _norm_and_rotation(eps: float) -> Callable[..., Tensor]:
    @fused
    def apply(x: Tensor, gains: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        wide = widened(x)
        return rotated(wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * gains, cos, sin).to(x.dtype)

    return apply


@fused
def _convolved(z: Tensor, dynamic: Tensor, base: Tensor) -> Tensor:
    """`z` is [blocks, rows, hidden], `dynamic` [blocks, rows, taps, groups] and `base` [1, taps, hidden]."""
    rows, (taps, groups) = z.shape[1], dynamic.shape[2:]
    earlier = torch.stack([F.pad(z, (0, 0, tap, 0))[:, :rows] for tap in range(taps)], dim=2)
    coefficients = torch.unflatten(base, 2, (groups, -1)) + dynamic[..., None]
    return (coefficients.flatten(3) * earlier).sum(2).to(z.dtype)
