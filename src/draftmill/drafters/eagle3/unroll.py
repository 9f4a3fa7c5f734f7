"""The multi-step unroll over a packed batch, doing only the work that reaches the loss."""

from collections.abc import Iterator

from torch import Tensor

from draftmill.drafters.eagle3.attention import unrolled_attention
from draftmill.drafters.eagle3.batch import Batch, at_step
from draftmill.drafters.eagle3.layer import Layer
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.nn.rows import selected


def unroll(weights: WorkingWeights, batch: Batch, steps: int) -> Iterator[Tensor]:
    """What each step gives the head, [supervised, hidden]. At step k, row t predicts token t + k + 2."""
    model, layer, supervised = weights.model, Layer(weights), batch.supervised

    # There is one layer, so all that a prompt row contributes is its key and value at step 0.
    tokens, state = layer.norm(batch.embedded), layer.fuse(batch.aux)  # [rows, hidden]
    token_kv, normed = weights.token_kv(tokens), layer.normed_state(state)
    context = layer.keys_and_values(token_kv, normed, model.rope_tables(batch.positions))

    # From here on, supervised rows alone. The token's half of Q, K and V is the same at every step, but shifted.
    tokens, token_kv, state, normed = (selected(x, supervised) for x in (tokens, token_kv, state, normed))
    token_q, positions = weights.token_q(tokens), batch.positions[supervised]
    own: list[tuple[Tensor, Tensor]] = []
    for step in range(steps):
        rope = model.rope_tables(positions + step)
        if step:
            normed = layer.normed_state(state)
            own.append(layer.keys_and_values(at_step(token_kv, step), normed, rope))
        q = layer.queries(at_step(token_q, step), normed, rope)
        attended = unrolled_attention(q, context, own, batch.packing, model.config.window)
        state, head_input = layer.finish(state, normed, attended)
        yield head_input
