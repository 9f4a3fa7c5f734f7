"""Setting what some attention heads read from a row, and what they write to the residual stream."""

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.block.model import Attention
from draftmill.drafters.block.regression import Moments

VALUE_SIZE = 0.6


def by_head(weight: Tensor, width: int) -> Tensor:
    return torch.unflatten(weight, 0, (-1, width))


def route(attention: Attention, heads: slice, moments: Moments, matrix: Tensor) -> None:
    """Has those KV heads carry the main part of `matrix` times the row that they attend to."""
    directions, sizes = moments.principal(matrix, len(_values_of(attention, heads)))
    gains = VALUE_SIZE * (sizes * sizes.mean()).rsqrt()
    connect(attention, heads, gains[:, None] * directions @ matrix, directions.T / gains)


def connect(attention: Attention, heads: slice, values: Tensor, outputs: Tensor) -> None:
    """`values` is [rank, hidden] and `outputs` [hidden, rank]. The heads that share a key share the writing."""
    width, group = len(attention.q_norm.weight), attention.q_proj.out_features // attention.k_proj.out_features
    v = _values_of(attention, heads)
    v[: len(values)] = values
    written = F.pad(outputs, (0, len(v) - len(values))).view(len(outputs), -1, 1, width) / group
    torch.unflatten(attention.o_proj.weight, 1, (-1, group, width))[:, heads] = written


def _values_of(attention: Attention, heads: slice) -> Tensor:
    return by_head(attention.v_proj.weight, len(attention.q_norm.weight))[heads].flatten(0, 1)
