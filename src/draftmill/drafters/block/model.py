"""The model that DSpark, DFlash and DFlash2 share: its weights, under the names that the engines load, and its layers.

The embedding and the head are not here: they are the target's, frozen, and an engine shares them.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftmill.drafters.block.attention import Attend, KeysAndValues, attention_of
from draftmill.drafters.block.batch import Blocks
from draftmill.drafters.block.config import DFLASH2, DSPARK, BlockConfig
from draftmill.nn.fused import SwiGLUWeights, fused, gated, widened
from draftmill.nn.projection import Fp8BackwardHead, Projection, Projections
from draftmill.nn.rope import Rope, rotary_embedding, rotated
from draftmill.runtime.devices import compute_dtype
from draftmill.target.weights import capped

_TABLE_SIZE = 0.02
_BRANCH_SIZE = 0.3
"""Layers start out writing little, so that they don't drown the embedding or what is fitted."""

Context = Sequence[KeysAndValues]
"""A context has an entry for each decoder layer."""


class Attention(nn.Module):
    """Qwen3's, whatever the target."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.head_dim
        bias = config.attention_bias
        self.q_proj = nn.Linear(hidden, config.num_heads * width, bias)
        self.k_proj, self.v_proj = (nn.Linear(hidden, config.num_kv_heads * width, bias) for _ in range(2))
        self.o_proj = nn.Linear(config.num_heads * width, hidden, bias)
        self.q_norm, self.k_norm = (nn.RMSNorm(width, config.norm_eps) for _ in range(2))


class Convolution(nn.Module):
    """DFlash2's two filters along a block: side 0 on a sublayer's input, and side 1 on its output."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        hidden, taps = config.hidden_size, config.conv_taps
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * taps * hidden // config.conv_group, bias=False)


class DecoderLayer(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = SwiGLUWeights(config.hidden_size, config.intermediate_size)
        self.attention_conv = Convolution(config) if config.conv_taps else None
        self.mlp_conv = Convolution(config) if config.conv_taps else None


class MarkovHead(nn.Module):
    """DSpark adds `markov_w2(markov_w1[previous token])` to the logits."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.rank)
        self.markov_w2 = nn.Linear(config.rank, config.draft_vocab_size or config.vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """DSpark's logit of the chance that a draft is accepted."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.proj = nn.Linear(config.confidence_inputs, 1)


class CandidateSelector(nn.Module):
    """DFlash2 adds `<predecessor[previous token] * hidden_projection(state), successor[token]>` to the likeliest."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.rank))
        self.hidden_projection = nn.Linear(config.hidden_size, config.rank, bias=False)


class BlockModel(nn.Module):
    # No engine knows of these buffers. An export folds them into its weights and its config.
    aux_scale: Tensor  # [layers * hidden]: it evens out the channels, so that an optimizer's step suits them all
    mask_token: Tensor  # []
    vocabulary: Tensor  # [draft vocabulary]: rising target ids

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.layers) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.depth))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.markov_head = MarkovHead(config) if config.kind == DSPARK else None
        self.confidence_head = ConfidenceHead(config) if config.confidence_inputs else None
        self.candidate_selector = CandidateSelector(config) if config.kind == DFLASH2 else None
        self.register_buffer("aux_scale", torch.ones(self.fc.in_features))
        self.register_buffer("mask_token", torch.tensor(config.mask_token_id or 0))
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size or config.vocab_size))
        self.rotary = rotary_embedding(config.rope, config.head_dim, config.context_length)

    @property
    def decoder_layers(self) -> list[DecoderLayer]:
        return [layer for layer in self.layers if isinstance(layer, DecoderLayer)]

    @torch.no_grad()
    def initialise(self, mask_token: int, seed: int) -> None:
        """Draws the backbone at random. Convolutions start as the identity, and the heads add nothing yet."""
        generator = torch.Generator().manual_seed(seed)
        self.mask_token.fill_(mask_token)
        for linear in (module for module in self.modules() if isinstance(module, nn.Linear)):
            linear.weight.uniform_(-1, 1, generator=generator).mul_(linear.in_features**-0.5)
        for layer in self.decoder_layers:
            layer.self_attn.o_proj.weight.mul_(_BRANCH_SIZE)
            layer.mlp.down_proj.weight.mul_(_BRANCH_SIZE)
        for convolution in (module for module in self.modules() if isinstance(module, Convolution)):
            convolution.base_kernel[:, 0] = 1
            convolution.kernel_projection.weight.zero_()
        if self.markov_head:
            self.markov_head.markov_w1.weight.zero_()
        if self.confidence_head:
            self.confidence_head.proj.weight.zero_()
            self.confidence_head.proj.bias.zero_()
        if self.candidate_selector:
            self.candidate_selector.predecessor_codebook.normal_(0, _TABLE_SIZE, generator=generator)

    def draft_ids(self, target_ids: Tensor) -> Tensor:
        """Gives -1 for a token that the drafter can't draft."""
        places = torch.searchsorted(self.vocabulary, target_ids).clamp(max=len(self.vocabulary) - 1)
        return places.where(self.vocabulary[places] == target_ids, -1)

    def rope_tables(self, positions: Tensor) -> Rope:
        cos, sin = self.rotary(self.aux_scale, positions[None])
        return cos[0].contiguous(), sin[0].contiguous()


class Backbone:
    def __init__(self, model: BlockModel, projections: Projections, embedding: Tensor) -> None:
        self._model = model
        self._config = model.config
        self._fc = projections.add(model.fc, allow_fp8=False)  # Raw states have outliers that one scale can't span.
        self._layers = [_Layer(layer, projections) for layer in model.decoder_layers]
        self._mask = embedding[int(model.mask_token)].to(model.aux_scale.device, projections.dtype)

    def read_context(self, aux: Tensor, positions: Tensor) -> Context:
        """Turns the target's states into keys and values. No layer updates them, so each row stands alone."""
        scaled = torch.mul(aux, self._model.aux_scale, out=torch.empty_like(aux))
        states = _normed(self._fc(scaled), self._model.hidden_norm)
        rope = self._model.rope_tables(positions)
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
        attention = layer.self_attn
        mlp = layer.mlp
        add = projections.add
        self._layer = layer
        self._q = _affine(projections, attention.q_proj)
        self._kv = _affine(projections, attention.k_proj, attention.v_proj)
        self._out = _affine(projections, attention.o_proj)
        self._gate_up = add(mlp.gate_proj, mlp.up_proj)
        self._down = add(mlp.down_proj)
        # The few coefficients multiply whole states, so their rounding would count for much.
        convolutions = filter(None, (layer.attention_conv, layer.mlp_conv))
        self._kernels = {each: add(each.kernel_projection, allow_fp8=False) for each in convolutions}

    def keys_and_values(self, states: Tensor, rope: Rope) -> KeysAndValues:
        k, v = torch.unflatten(self._kv(states), 1, (2, -1, rope[0].shape[1])).unbind(1)
        return _placed(k, self._layer.self_attn.k_norm, rope), v

    def run(self, x: Tensor, context: KeysAndValues, rope: Rope, attend: Attend) -> Tensor:
        """`x` and the result are [blocks, rows of a block, hidden]."""
        layer = self._layer
        attention = partial(self._attention, context=context, rope=rope, attend=attend)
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


def _affine(projections: Projections, *parts: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Stacks the parts' products. A bias lies between two weights' gradients, so parts that have one run apart."""
    if parts[0].bias is None:
        return projections.add(*parts)
    products = [(projections.add(part), part.bias) for part in parts]
    return lambda x: torch.cat([product(x) + bias.to(x.dtype) for product, bias in products], dim=1)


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
    rows = z.shape[1]
    taps, groups = dynamic.shape[2:]
    earlier = torch.stack([F.pad(z, (0, 0, tap, 0))[:, :rows] for tap in range(taps)], dim=2)
    coefficients = torch.unflatten(base, 2, (groups, -1)) + dynamic[..., None]
    return (coefficients.flatten(3) * earlier).sum(2).to(z.dtype)


class WorkingWeights(Projections):
    """`embedding` and `head` are [vocabulary, hidden]. The embedding stays on the host."""

    def __init__(
        self,
        model: BlockModel,
        embedding: Tensor,
        head: Tensor,
        logit_cap: float | None,
        device: torch.device,
        *,
        fp8: bool = False,
    ) -> None:
        super().__init__(model.to(device), compute_dtype(device), fp8=fp8)
        self.model = model
        self.device = device
        self.embedding = embedding
        self._logit_cap = logit_cap
        self.backbone = Backbone(model, self, embedding)
        self.markov = self.add(model.markov_head.markov_w2, allow_fp8=False) if model.markov_head else None
        rows = head[model.vocabulary.cpu()] if model.config.draft_vocab_size else head
        self._teacher_head = rows.to(device, self.dtype)
        head_type = Fp8BackwardHead if self.takes_fp8(self._teacher_head) else Projection
        self.head = head_type([self._teacher_head], self.dtype)

    @property
    def chunk_rows(self) -> int:
        """Rows of logits at a time. A CPU is fastest with few, and a GPU with many."""
        return max(2, (2**28 if self.device.type == "cuda" else 2**23) // len(self._teacher_head))

    def teacher_logits(self, final_states: Tensor) -> Tensor:
        return capped(F.linear(final_states, self._teacher_head), self._logit_cap)

    def transitions(self, states: Tensor, previous: Tensor) -> Tensor:
        """Gives what the head knows of the token before each draft: [rows, rank]. DFlash's rank is 0."""
        if markov := self.model.markov_head:
            return F.embedding(previous, markov.markov_w1.weight).to(self.dtype)
        if selector := self.model.candidate_selector:
            projected = F.linear(widened(states), selector.hidden_projection.weight)
            return F.embedding(previous, selector.predecessor_codebook) * projected
        return states.new_empty(len(states), 0)

    def rescored(self, logits: Tensor, candidates: Tensor, transitions: Tensor) -> Tensor:
        """Gives DFlash2's scores of these candidates: [rows, candidates]."""
        assert self.model.candidate_selector
        successors = self.model.candidate_selector.successor_codebook[candidates]
        return logits.gather(1, candidates) + torch.einsum("rcd,rd->rc", successors, transitions)

    def scores(self, logits: Tensor, states: Tensor, previous: Tensor) -> Tensor:
        """Gives what drafts are chosen by, from the target's head's `logits` of `states`: [rows, draft vocabulary]."""
        logits = widened(logits)
        transitions = self.transitions(states, previous)
        if self.markov:
            return logits + self.markov(transitions)
        if self.model.candidate_selector:
            candidates = logits.topk(self.model.config.candidates).indices
            rescored = self.rescored(logits, candidates, transitions)
            return torch.full_like(logits, -torch.inf).scatter_(1, candidates, rescored)
        return logits
