"""The EAGLE-3 model: its weights, under the names that SGLang loads, its one layer, and the multi-step unroll.

The input is [norm(embedding), norm(state)], and what its halves give is passed in apart, since the unroll computes the
token's half only once. Results are [rows, heads, width], with one width, ready for a softmax scaled by width ** -0.5.

The embedding is not here: it is the target's, frozen, and SGLang shares it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftmill.drafters.eagle3.attention import unrolled_attention
from draftmill.drafters.eagle3.batch import Batch, at_step
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.nn.fused import fused, gated, widened
from draftmill.nn.projection import Projections
from draftmill.nn.rope import Rope as Rope
from draftmill.nn.rope import rotary_embedding, rotated
from draftmill.nn.rows import selected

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
        self.to_query = (self.q_proj,)
        self.to_key_and_value = (self.k_proj, self.v_proj)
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
        q_rank = config.mla["q_lora_rank"]
        self._rank = config.mla["kv_lora_rank"]
        self._still = config.mla["qk_nope_head_dim"]
        rotating = config.mla["qk_rope_head_dim"]
        self._heads = config.num_heads
        self._width = max(self._still + rotating, config.head_dim)
        self.q_a_proj = nn.Linear(2 * config.hidden_size, q_rank, bias=False)
        self.q_a_layernorm = RMSNorm(config, q_rank)
        self.q_b_proj = nn.Linear(q_rank, self._heads * (self._still + rotating), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(2 * config.hidden_size, self._rank + rotating, bias=False)
        self.kv_a_layernorm = RMSNorm(config, self._rank)
        self.kv_b_proj = nn.Linear(self._rank, self._heads * (self._still + config.head_dim), bias=False)
        self.o_proj = nn.Linear(self._heads * config.head_dim, config.hidden_size, bias=False)
        self.to_query = (self.q_a_proj,)
        self.to_key_and_value = (self.kv_a_proj_with_mqa,)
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


class SwiGLU(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class DecoderLayer(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.hidden_norm = RMSNorm(config)
        self.self_attn = LatentAttention(config) if config.mla else Attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = SwiGLU(config)


class Eagle3Model(nn.Module):
    d2t: Tensor  # [draft vocabulary]: offsets, so draft id i is target id i + d2t[i]
    t2d: Tensor  # [vocabulary]: whether a target id is in the draft vocabulary

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = config
        self.input_norm = RMSNorm(config, len(config.layers) * config.hidden_size) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(config) for _ in config.layers) if config.fc_norm else None
        self.fc = nn.Linear(len(config.layers) * config.hidden_size, config.hidden_size, bias=False)
        self.midlayer = DecoderLayer(config)
        self.norm = RMSNorm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < config.draft_vocab_size)
        rotated = config.mla["qk_rope_head_dim"] if config.mla else config.head_dim
        self.rotary = rotary_embedding(config.rope, rotated, config.context_length)

    @torch.no_grad()
    def initialise(self, vocabulary: Tensor, teacher_head: Tensor | None, seed: int) -> None:
        """`vocabulary` is the rising target ids to draft from. `teacher_head` is the target's head at those."""
        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                bound = module.in_features**-0.5
                module.weight.uniform_(-bound, bound, generator=generator)
        if teacher_head is not None:
            self.lm_head.weight.copy_(teacher_head)
        self.set_vocabulary(vocabulary)

    def set_vocabulary(self, vocabulary: Tensor) -> None:
        self.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        self.t2d.fill_(False)[vocabulary] = True

    def target_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids + self.d2t[draft_ids]

    def rope_tables(self, positions: Tensor) -> Rope:
        """Computes the tables in fp32."""
        cos, sin = self.rotary(self.norm.weight, positions[None])
        return cos[0].contiguous(), sin[0].contiguous()


class WorkingWeights(Projections):
    def __init__(self, model: Eagle3Model, dtype: torch.dtype, *, fp8: bool = False) -> None:
        super().__init__(model, dtype, fp8=fp8)
        self.model = model
        layer = model.midlayer
        hidden = model.config.hidden_size
        attention, mlp = layer.self_attn, layer.mlp
        add = self.add

        # Raw states have outliers that one scale can't span.
        fc_gains = [gain for norm in (model.input_norm, model.fc_norm) if norm for gain in norm.parameters()]
        self.fc = add(model.fc, gains=fc_gains, allow_fp8=bool(fc_gains))
        of_token = slice(hidden)
        of_state = slice(hidden, None)
        token_gain = [layer.input_layernorm.weight]
        self.token_q = add(*attention.to_query, columns=of_token, gains=token_gain)
        self.token_kv = add(*attention.to_key_and_value, columns=of_token, gains=token_gain)
        self.state_q = add(*attention.to_query, columns=of_state)
        self.state_kv = add(*attention.to_key_and_value, columns=of_state)
        self._inner = {matrix: add(matrix) for matrix in attention.inner}
        self.attention_out = add(attention.o_proj)
        self.gate_up = add(mlp.gate_proj, mlp.up_proj)
        self.down = add(mlp.down_proj)
        self.head = add(model.lm_head)

    def multiply(self, matrix: nn.Linear, x: Tensor) -> Tensor:
        """Multiplies by one of the attention's inner matrices."""
        return self._inner[matrix](x)


class Layer:
    def __init__(self, weights: WorkingWeights) -> None:
        self.weights = weights
        self.model = weights.model
        self._config = weights.model.config
        self._attention = self.model.midlayer.self_attn

    def norm(self, x: Tensor, module: RMSNorm | None = None) -> Tensor:
        """Normalises the rows. Without a module, the gain is folded into the projection that follows."""
        return F.rms_norm(x, x.shape[-1:], module.weight.to(x.dtype) if module else None, self._config.norm_eps)

    def fuse(self, aux: Tensor) -> Tensor:
        """[rows, 3 * hidden] -> [rows, hidden]"""
        if self._config.fc_norm:
            aux = self.norm(torch.unflatten(aux, 1, (-1, self._config.hidden_size))).flatten(1)
        return self.weights.fc(self.norm(aux) if self._config.norm_before_fc else aux)

    def normed_state(self, state: Tensor) -> Tensor:
        return self.norm(state, self.model.midlayer.hidden_norm)

    def queries(self, token_q: Tensor, normed: Tensor, rope: Rope) -> Tensor:
        return self._attention.queries(token_q, self.weights.state_q(normed), rope, self.weights.multiply)

    def keys_and_values(self, token_kv: Tensor, normed: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        return self._attention.keys_and_values(token_kv, self.weights.state_kv(normed), rope, self.weights.multiply)

    def finish(self, state: Tensor, normed: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """Maps the attention's output [rows, heads, width] to the next step's state and the head's input."""
        weights, config = self.weights, self._config
        values = attended[..., : config.head_dim] if config.mla else attended
        state = (normed if config.norm_before_residual else state) + weights.attention_out(values.flatten(1))
        mlp_input = self.norm(state, self.model.midlayer.post_attention_layernorm)
        state = state + weights.down(gated(weights.gate_up(mlp_input)))
        head_input = self.norm(state, self.model.norm)
        return head_input if config.norm_output else state, head_input


def unroll(weights: WorkingWeights, batch: Batch, steps: int, anchors: Tensor | None = None) -> Iterator[Tensor]:
    """Gives what each step gives the head, [supervised, hidden]. At step k, row t predicts token t + k + 2.

    With `anchors`, which index the supervised rows, the steps after the first have only those rows.
    """
    model = weights.model
    layer = Layer(weights)
    supervised = batch.supervised

    # There is one layer, so all that a prompt row contributes is its key and value at step 0.
    tokens = layer.norm(batch.embedded)
    state = layer.fuse(batch.aux)  # [rows, hidden]
    token_kv = weights.token_kv(tokens)
    normed = layer.normed_state(state)
    positions = batch.positions[supervised]
    later = positions if anchors is None else positions[anchors]
    ropes = _rope_tables_of(model, [batch.positions, positions, *(later + step for step in range(1, steps))])
    context = layer.keys_and_values(token_kv, normed, next(ropes))

    # From here on, supervised rows alone. The token's half of Q, K and V is the same at every step, but shifted.
    tokens, token_kv, state, normed = (selected(x, supervised) for x in (tokens, token_kv, state, normed))
    token_q = weights.token_q(tokens)
    packing = batch.packing
    own: list[tuple[Tensor, Tensor]] = []

    def shifted(x: Tensor, step: int) -> Tensor:
        return at_step(x, step) if packing.anchors is None else selected(x, (packing.anchors + step) % len(x))

    for step, rope in enumerate(ropes):
        if step == 1 and anchors is not None:
            packing = replace(packing, anchors=anchors)
            state = selected(state, anchors)
        if step:
            normed = layer.normed_state(state)
            own.append(layer.keys_and_values(shifted(token_kv, step), normed, rope))
        q = layer.queries(shifted(token_q, step), normed, rope)
        attended = unrolled_attention(q, context, own, packing, model.config.window)
        state, head_input = layer.finish(state, normed, attended)
        yield head_input


def _rope_tables_of(model: Eagle3Model, positions: list[Tensor]) -> Iterator[Rope]:
    """Computes several at once. In a small step, each call takes the host as long as a matrix product."""
    cos, sin = (table.split([len(each) for each in positions]) for table in model.rope_tables(torch.cat(positions)))
    return zip(cos, sin, strict=True)
