"""The multi-step unroll over a packed batch, doing only the work that reaches the loss."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.attention import unrolled_attention
from draftmill.drafters.eagle3.batch import Batch, at_step
from draftmill.drafters.eagle3.model import Eagle3Model


def unroll(model: Eagle3Model, embedding: Tensor, batch: Batch, steps: int) -> Iterator[Tensor]:
    """Each step's logits, [supervised, draft vocabulary]. At step k, row t predicts token t + k + 2."""
    layer, dtype, supervised = model.midlayer, batch.aux.dtype, batch.supervised
    attention = layer.self_attn
    q_of_token, q_of_state = attention.q_proj.weight.to(dtype).chunk(2, dim=1)
    kv_weight = torch.cat([attention.k_proj.weight.to(dtype), attention.v_proj.weight.to(dtype)])
    kv_of_token, kv_of_state = kv_weight.chunk(2, dim=1)

    def keys_and_values(projected: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = model.heads(projected).chunk(2, dim=1)
        return model.rotate(keys, positions), values

    # There is one layer, so all that a prompt row contributes is its key and value at step 0.
    tokens = layer.input_layernorm(embedding[batch.input_ids].to(dtype))  # [rows, hidden]
    state = model.fuse(batch.aux)
    normed = layer.hidden_norm(state)
    token_kv = F.linear(tokens, kv_of_token)
    context = keys_and_values(token_kv + F.linear(normed, kv_of_state), batch.positions)

    # From here on, supervised rows alone. The token's half of Q, K and V is the same at every step, but shifted.
    token_q, token_kv = F.linear(tokens[supervised], q_of_token), token_kv[supervised]
    state, normed, first_positions = state[supervised], normed[supervised], batch.positions[supervised]
    own: list[tuple[Tensor, Tensor]] = []
    for step in range(steps):
        positions = first_positions + step
        if step:
            normed = layer.hidden_norm(state)
            own.append(keys_and_values(at_step(token_kv, step) + F.linear(normed, kv_of_state), positions))
        q = model.rotate(model.heads(at_step(token_q, step) + F.linear(normed, q_of_state)), positions)
        state, head_input = model.finish_step(state, unrolled_attention(q, context, own, batch.packing))
        yield model.lm_head(head_input)
