"""Starting some attention heads off as circuits that training would take many tokens to find.

Row s holds the state at token s and, in its value, token s + 1. So a row that can guess its *next* state can look for
earlier rows with such a state, and read what followed them. That is an n-gram drafter over the context, with states for
n-grams. A *look-up* head does this. A *self* head reads the row's own token, which reaches the MLP in no other way.

These are only starting values of ordinary weights, so an engine needs to know nothing of them.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.devices import compute_dtype
from draftmill.drafters.eagle3.heads import Attention
from draftmill.drafters.eagle3.layer import Layer
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.nn.rope import slow_dimensions
from draftmill.store.codecs import dequantized
from draftmill.store.states import SampleStates

_LOOKUP_SCORE, _SELF_SCORE = 10.0, 12.0
"""What a perfect match scores in the softmax."""
_VALUE_SIZE, _COPY_SIZE, _SELF_GAIN, _STATE_IN_VALUE = 0.6, 0.45, 3.0, 0.3
_RIDGE = 1e-3


@torch.no_grad()
def start_lookup_heads(
    model: Eagle3Model, samples: Iterable[SampleStates], embedding: Tensor, seed: int, device: torch.device
) -> None:
    """`model` is freshly initialised, with the target's rows in its head. It ends up on `device`."""
    config, attention = model.to(device).config, model.midlayer.self_attn
    assert isinstance(attention, Attention)
    hidden, width, generator = config.hidden_size, config.head_dim, torch.Generator().manual_seed(seed)
    is_slow = slow_dimensions(width, device)  # Look-up heads match in these, and self heads in the rest.

    def mixing(dimensions: Tensor, rank: int, score: float) -> Tensor:
        """From a white vector with `rank` degrees of freedom to those dimensions of a head."""
        count = int(dimensions.sum())
        scale = math.sqrt(score * math.sqrt(width) / max(1, count) / rank)
        return scale * torch.randn(count, hidden, generator=generator).to(device)

    guess, match, rank = _next_state(_rows(model, samples, embedding, device), hidden, device)
    tokens = _normed(embedding[model.t2d.cpu()].to(device))
    white, values, outputs = _token_maps(tokens, _normed(model.lm_head.weight), width)

    q, k, v = (
        torch.unflatten(each.weight, 0, (-1, width)) for each in (*attention.to_query, *attention.to_key_and_value)
    )
    o = torch.unflatten(attention.o_proj.weight, 1, (-1, width))
    group = config.num_heads // config.num_kv_heads
    period = max(3, group)  # In each, one head looks up, one reads its token, and the rest stay random.
    for kv_head in range(config.num_kv_heads):
        by_state, by_token = mixing(is_slow, rank, _LOOKUP_SCORE), mixing(~is_slow, hidden, _SELF_SCORE) @ white
        block = kv_head * group // period % len(values)
        k[kv_head] = 0
        k[kv_head, is_slow, hidden:], k[kv_head, ~is_slow, :hidden] = by_state @ match, by_token
        v[kv_head, :, :hidden] = values[block]
        v[kv_head, :, hidden:] *= _STATE_IN_VALUE
        for head in range(kv_head * group, (kv_head + 1) * group):
            if head % period == 0:
                q[head] = 0
                q[head, is_slow], o[:, head] = by_state @ guess, outputs[block]
            elif head % period == 1:
                q[head] = 0
                q[head, ~is_slow, :hidden] = by_token
                o[:, head] *= _SELF_GAIN


def _rows(
    model: Eagle3Model, samples: Iterable[SampleStates], embedding: Tensor, device: torch.device
) -> Iterator[Tensor]:
    """[rows, 3 * hidden]: the attention's input at each row, and then the next row's normed state."""
    layer = Layer(WorkingWeights(model, compute_dtype(device)))
    for sample in samples:
        states = _normed(layer.fuse(dequantized(sample.aux.to(device)).to(compute_dtype(device))))
        yield torch.cat([_normed(embedding[sample.token_ids[1:-1].long()].to(device)), states[:-1], states[1:]], dim=1)


def _next_state(rows: Iterable[Tensor], hidden: int, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """By canonical correlation: maps from a row's input and from a state, which agree best if that state is the next.

    They are [hidden, 2 * hidden] and [hidden, hidden], and both give white vectors of the rank that is returned.
    """
    # In fp32, the rounding of a few huge channels could outweigh the ridge.
    moments, count = torch.zeros(3 * hidden, 3 * hidden, dtype=torch.float64, device=device), 0
    for some in map(Tensor.double, rows):
        moments.addmm_(some.T, some)
        count += len(some)
    moments /= max(1, count)
    from_input, from_state = _whitening(moments[:-hidden, :-hidden]), _whitening(moments[-hidden:, -hidden:])
    cross, rank = from_state @ moments[-hidden:, :-hidden] @ from_input.T, hidden // 2
    # The strongest direction is the mean, which all rows share. As products, the maps don't depend on signs.
    squares, directions = (x[..., -rank - 1 : -1] for x in torch.linalg.eigh(cross @ cross.T))
    guess = directions * squares.clamp(min=_RIDGE).rsqrt() @ directions.T @ cross @ from_input
    return guess.float(), (directions @ directions.T @ from_state).float(), rank


def _token_maps(tokens: Tensor, head_rows: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """For embeddings and the head's rows, [draft vocabulary, hidden] each.

    Gives the embeddings' whitening; their principal components as values, [blocks, width, hidden]; and from each block
    to the head's row of the same token, [blocks, hidden, width].
    """
    precise = tokens.T.double() @ tokens.double() / len(tokens)
    moments = precise.float()
    components = torch.linalg.eigh(moments).eigenvectors.T.flip(0)[1:]  # Again, the first is the mean.
    blocks = max(1, len(components) // width)
    components = torch.unflatten(F.pad(components, (0, 0, 0, blocks * width - len(components))), 0, (blocks, width))
    variances = (components @ moments * components).sum(-1, keepdim=True).clamp(min=_RIDGE)
    sizes = _VALUE_SIZE * variances.mean(1, keepdim=True).rsqrt()
    regression = components @ (tokens.T @ head_rows / len(tokens)) / variances
    return _whitening(precise).float(), sizes * components, (_COPY_SIZE * regression / sizes).mT


def _whitening(moments: Tensor) -> Tensor:
    identity = torch.eye(len(moments), dtype=moments.dtype, device=moments.device)
    factor = torch.linalg.cholesky(moments + _RIDGE * identity)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse


def _normed(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:])
