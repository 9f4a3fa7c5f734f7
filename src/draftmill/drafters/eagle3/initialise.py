"""EAGLE-3's draft vocabulary and first weights, which are fitted to some training samples before the first step.

A few channels hold most of a state's variance. A random `fc` would pass on little else, and a plain distance would
measure little else.

Row s holds the state at token s and, in its value, token s + 1. So a row that can guess its *next* state can look for
earlier rows with such a state, and read what followed them. That is an n-gram drafter over the context, with states for
n-grams. A *look-up* head does this. A *self* head reads the row's own token, which reaches the MLP in no other way.

These are only starting values of ordinary weights, so an engine needs to know nothing of them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Attention, Eagle3Model, Layer, WorkingWeights
from draftmill.drafters.family import INITIAL_WEIGHTS, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.errors import RecipeError
from draftmill.nn.rope import slow_dimensions
from draftmill.nn.states import (
    SMALLEST_CHANNEL,
    TINY,
    fp64_zeros,
    in_fp64,
    in_stretches,
    joined,
    matrix_power,
    output_aux_rows,
)
from draftmill.nn.states import aux_spread as aux_spread
from draftmill.nn.states import final_scale as final_scale
from draftmill.nn.states import state_metric as state_metric
from draftmill.runtime.devices import compute_dtype, default_device
from draftmill.store.states import SampleStates

_AUX_RIDGE = 3e-2
"""The ridge is a share of the mean variance."""

_LOOKUP_SCORE = 10.0
_SELF_SCORE = 12.0
"""What a perfect match scores in the softmax."""
_VALUE_SIZE = 0.6
_COPY_SIZE = 0.45
_SELF_GAIN = 3.0
_STATE_IN_VALUE = 0.3
_RIDGE = 1e-3

MAX_HEAD_DRIFT = 0.5
"""The drift is a share of the head's norm. A head that was trained from random is at about 1."""


def most_frequent_tokens(outputs: Iterable[NDArray[np.int32]], vocab_size: int, size: int) -> torch.Tensor:
    """`size` target ids, rising. Little data leaves room, which goes to the lowest ids: BPE's commonest tokens."""
    counts = np.zeros(vocab_size, dtype=np.int64)
    for output in outputs:
        np.add.at(counts, output, 1)
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))


@torch.no_grad()
def start_fusion(model: Eagle3Model, samples: Sequence[SampleStates], metric: Tensor, device: torch.device) -> None:
    """Makes `fc` pass on the directions of the aux states that best predict the next final state, by `metric`."""
    hidden, width = model.fc.weight.shape
    moments = fp64_zeros(width, width, device)
    cross = fp64_zeros(hidden, width, device)
    count = 0
    aux_total, final_total = moments.new_zeros(width), moments.new_zeros(hidden)
    finals = (in_fp64([sample.final[1:] for sample in some], device) for some in in_stretches(samples))
    for aux, final in zip(output_aux_rows(samples, device), finals, strict=True):
        if model.fc_norm:
            aux = F.rms_norm(torch.unflatten(aux, 1, (-1, hidden)), [hidden], eps=model.config.norm_eps).flatten(1)
        moments.addmm_(aux.T, aux)
        cross.addmm_(final.T, aux)
        aux_total = aux_total + aux.sum(0)
        final_total = final_total + final.sum(0)
        count = count + len(aux)
    if count < width:  # Too few rows to span the states, so a fit would throw most of them away.
        return

    squares = moments.diagonal() / count
    gain = (squares + SMALLEST_CHANNEL * squares.mean() + TINY).rsqrt()
    moments *= torch.outer(gain, gain / count)
    cross = (cross - torch.outer(final_total, aux_total) / count) * gain / count
    factor = torch.linalg.cholesky(moments + _AUX_RIDGE * torch.eye(width, device=device))
    # [hidden, width], between white states: its singular values are the canonical correlations.
    correlation = matrix_power(metric.to(cross), 0.5) @ torch.linalg.solve_triangular(
        factor.T, cross, upper=True, left=False
    )
    # Each direction is weighted by the root of its correlation, so that weak ones are still there to learn from.
    weighted = matrix_power(correlation @ correlation.T, -0.25) @ correlation
    weight = torch.linalg.solve_triangular(factor, weighted, upper=False, left=False)
    weight /= (weight @ moments * weight).sum(1).mean().sqrt().clamp(min=TINY)

    model.fc.weight.copy_(weight if model.fc_norm else weight * gain)
    for norm, part in zip(model.fc_norm or (), gain.split(hidden), strict=False):
        norm.get_parameter("weight").copy_(part)


@torch.no_grad()
def start_lookup_heads(
    model: Eagle3Model, samples: Sequence[SampleStates], embedding: Tensor, seed: int, device: torch.device
) -> None:
    """`model` is freshly initialised, with the target's rows in its head. It ends up on `device`."""
    config = model.to(device).config
    attention = model.midlayer.self_attn
    assert isinstance(attention, Attention)
    hidden = config.hidden_size
    width = config.head_dim
    generator = torch.Generator().manual_seed(seed)
    is_slow = slow_dimensions(width, device)  # Look-up heads match in these, and self heads in the rest.

    def mixing(dimensions: Tensor, rank: int, score: float) -> Tensor:
        """Gives the map from a white vector with `rank` degrees of freedom to those dimensions of a head."""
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
        by_state = mixing(is_slow, rank, _LOOKUP_SCORE)
        by_token = mixing(~is_slow, hidden, _SELF_SCORE) @ white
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
    model: Eagle3Model, samples: Sequence[SampleStates], embedding: Tensor, device: torch.device
) -> Iterator[Tensor]:
    """[rows, 3 * hidden]: the attention's input at each row, and then the next row's normed state."""
    layer = Layer(WorkingWeights(model, compute_dtype(device)))
    for some in in_stretches(samples):
        states = _normed(layer.fuse(joined([sample.aux for sample in some], device, compute_dtype(device))))
        tokens = _normed(embedding[torch.cat([sample.token_ids[1:] for sample in some]).long()].to(device))
        has_next = torch.cat([torch.arange(len(sample.aux), 0, -1) > 1 for sample in some])
        yield torch.cat([tokens[:-1], states[:-1], states[1:]], dim=1)[has_next[:-1]]


def _next_state(rows: Iterable[Tensor], hidden: int, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Fits maps from a row's input and from a state that agree best if that state is the next (canonical correlation).

    They are [hidden, 2 * hidden] and [hidden, hidden], and both give white vectors of the rank that is returned.
    """
    # In fp32, the rounding of a few huge channels could outweigh the ridge.
    moments = torch.zeros(3 * hidden, 3 * hidden, dtype=torch.float64, device=device)
    count = 0
    for some in map(Tensor.double, rows):
        moments.addmm_(some.T, some)
        count += len(some)
    moments /= max(1, count)
    from_input, from_state = _whitening(moments[:-hidden, :-hidden]), _whitening(moments[-hidden:, -hidden:])
    cross = from_state @ moments[-hidden:, :-hidden] @ from_input.T
    rank = hidden // 2
    # The strongest direction is the mean, which all rows share. As products, the maps don't depend on signs.
    squares, directions = (x[..., -rank - 1 : -1] for x in torch.linalg.eigh(cross @ cross.T))
    guess = directions * squares.clamp(min=_RIDGE).rsqrt() @ directions.T @ cross @ from_input
    return guess.float(), (directions @ directions.T @ from_state).float(), rank


def _token_maps(tokens: Tensor, head_rows: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Fits the maps for embeddings and the head's rows, [draft vocabulary, hidden] each.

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


def first_model(setup: TrainingSetup[Eagle3Config]) -> Eagle3Model:
    model = Eagle3Model(setup.config)
    tensors = setup.tensors
    if initial := tensors.get(INITIAL_WEIGHTS):
        model.load_state_dict(initial)
    else:
        head = None if setup.hyperparameters.initialisation == "random" else tensors["teacher_head"]
        model.initialise(tensors["vocabulary"], head, setup.hyperparameters.seed)
    return model


def needs_fits(settings: Hyperparameters) -> bool:
    return settings.initialisation == "lookup" or _needs_scale(settings) or bool(settings.state_noise)


def fit(setup: TrainingSetup[Eagle3Config], states: Sequence[SampleStates]) -> dict[str, Any]:
    settings = setup.hyperparameters
    device = default_device()
    initial = setup.tensors.get(INITIAL_WEIGHTS)
    fits: dict[str, Any] = {}
    metric = state_metric(states, device)
    scale = final_scale(states, device)
    if settings.state_loss:
        scale = _saved_scale(initial["lm_head.weight"], setup.tensors["teacher_head"]) if initial else scale
        fits["state_loss"] = [settings.state_loss * metric, scale]
    if settings.state_noise:
        fits["aux_noise"] = settings.state_noise * aux_spread(states, device)
    if not initial and settings.initialisation != "random":
        model = first_model(setup)
        if settings.initialisation == "lookup":
            start_fusion(model, states, metric, device)
            start_lookup_heads(model, states, setup.tensors["embedding"], settings.seed, device)
        fits[INITIAL_WEIGHTS] = model.cpu().state_dict()
        if _needs_scale(settings):
            fits[INITIAL_WEIGHTS]["lm_head.weight"] *= scale
    return fits


def _needs_scale(settings: Hyperparameters) -> bool:
    """A head that learns by the logits alone finds its own scale."""
    return bool(settings.state_loss) or not settings.train_head


def _saved_scale(head: Tensor, teacher_head: Tensor) -> Tensor:
    """Measures how much larger each of the head's columns is than the target's, and so its input smaller: [hidden]."""
    teacher_head = teacher_head.float()
    scale = (head * teacher_head).sum(0) / teacher_head.square().sum(0).clamp(min=1e-12)
    if (head - teacher_head * scale).norm() > MAX_HEAD_DRIFT * head.norm():
        raise RecipeError("training.state_loss: it needs a head like the target's, and that of training.init is not")
    return scale
