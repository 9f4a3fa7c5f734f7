"""The multi-step unroll over a packed batch, doing only the work that reaches the loss."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.attention import unrolled_attention
from draftmill.drafters.eagle3.batch import Batch, at_step
from draftmill.drafters.eagle3.fused import fused, widened
from draftmill.drafters.eagle3.model import RMSNorm, rotated
from draftmill.drafters.eagle3.rows import selected
from draftmill.drafters.eagle3.weights import WorkingWeights


def unroll(weights: WorkingWeights, batch: Batch, steps: int) -> Iterator[Tensor]:
    """What each step gives the head, [supervised, hidden]. At step k, row t predicts token t + k + 2."""
    model, supervised = weights.model, batch.supervised
    layer, hidden = model.midlayer, model.config.hidden_size

    def norm(x: Tensor, module: RMSNorm | None = None) -> Tensor:
        """Without a module, the gain is folded into the projection that follows."""
        return F.rms_norm(x, [hidden], module.weight.to(x.dtype) if module else None, model.config.norm_eps)

    # There is one layer, so all that a prompt row contributes is its key and value at step 0.
    tokens = norm(batch.embedded)  # [rows, hidden]
    state = weights.fc(norm(torch.unflatten(batch.aux, 1, (-1, hidden))).flatten(1) if model.fc_norm else batch.aux)
    normed = norm(state, layer.hidden_norm)
    token_kv = weights.token_kv(tokens)
    context = _keys_and_values(token_kv, weights.state_kv(normed), *model.rope_tables(batch.positions))

    # From here on, supervised rows alone. The token's half of Q, K and V is the same at every step, but shifted.
    tokens, token_kv, state, normed = (selected(x, supervised) for x in (tokens, token_kv, state, normed))
    token_q, positions = weights.token_q(tokens), batch.positions[supervised]
    own: list[tuple[Tensor, Tensor]] = []
    for step in range(steps):
        rope = model.rope_tables(positions + step)
        if step:
            normed = norm(state, layer.hidden_norm)
            own.append(_keys_and_values(at_step(token_kv, step), weights.state_kv(normed), *rope))
        q = _queries(at_step(token_q, step), weights.state_q(normed), *rope)
        state = state + weights.attention_out(unrolled_attention(q, context, own, batch.packing).flatten(1))
        state = state + weights.down(_gated(weights.gate_up(norm(state, layer.post_attention_layernorm))))
        head_input = norm(state, model.norm)
        state = head_input if model.config.norm_output else state
        yield head_input


@fused
def _queries(of_token: Tensor, of_state: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[rows, heads, head_dim]"""
    q = torch.unflatten(widened(of_token) + of_state, 1, (-1, cos.shape[-1]))
    return rotated(q, cos, sin).to(of_state.dtype)


@fused
def _keys_and_values(of_token: Tensor, of_state: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Each [rows, kv_heads, head_dim]."""
    keys, values = torch.unflatten(widened(of_token) + of_state, 1, (-1, cos.shape[-1])).chunk(2, dim=1)
    return rotated(keys, cos, sin).to(of_state.dtype), values.to(of_state.dtype)


@fused
def _gated(gate_and_up: Tensor) -> Tensor:
    gate, up = widened(gate_and_up).chunk(2, dim=1)
    return (F.silu(gate) * up).to(gate_and_up.dtype)
