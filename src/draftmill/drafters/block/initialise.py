"""A block drafter's first weights: linear fits, and attention circuits that training would take many tokens to find.

A block's rows start with one token and nothing else, so all that they know of the text must come through attention.

- In the first layer, *recency* heads read the last states of the context, and write the final state that those predict.
  *Anchor* heads give every row the anchor's token.
- In the second layer, *look-up* heads guess the anchor's state from that, find earlier rows like it, and copy what came
  next there. That is an n-gram drafter over the context, with states for n-grams.
- DSpark's Markov head starts from the mean final state after each token.

These are only starting values of ordinary weights, so an engine needs to know nothing of them.

With `initialisation: head`, only the last norm's gains and a scale for each channel of the states are fitted. The
export folds those scales into `fc`. On the 135M model, the look-up heads add about 6% to validation τ.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.block.batch import Batch, pack
from draftmill.drafters.block.config import BlockConfig
from draftmill.drafters.block.model import Attention, Backbone, BlockModel
from draftmill.drafters.family import INITIAL_WEIGHTS, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.engines import TokenIds
from draftmill.nn.fused import uncompiled
from draftmill.nn.projection import Projections
from draftmill.nn.rope import slow_dimensions
from draftmill.nn.states import (
    TINY,
    aux_spread,
    channel_moments,
    final_scale,
    in_stretches,
    matrix_power,
    output_aux_rows,
    state_metric,
)
from draftmill.runtime.devices import compute_dtype, default_device, has_room
from draftmill.store.states import SampleStates

VALUE_SIZE = 0.6

_WIDE_RIDGE = 0.1
_RIDGE = 0.01
_FITTED_FC = 0.6
_RANDOM_FC = 0.5
_RANDOM_SCORES = 0.3
"""Some of each random matrix stays, so that what the fits miss is still there to learn from."""
_RECENCY_POWER = 2.5
"""A recency head's attention falls with this power of the distance."""
_ANCHOR_SIZE = 0.25
_LOOKUP_SCORE = 13.0
_MATCH_SIZE = 0.6
"""The first is what a perfect match scores in the softmax."""
_PRIOR_COUNT = 4
"""A token's own mean outweighs the regression on its embedding once it has been seen this often."""

_FITTED = "fitted"
_SMALLEST_CHANNEL = 0.1
"""This is a share of the median channel's size, so that a dead channel's rounding is not magnified."""


@dataclass(frozen=True)
class Moments:
    """Sums the moments of inputs and outputs in fp64, since in fp32 a few huge channels' rounding could outweigh a
    ridge."""

    xx: Tensor  # [inputs, inputs]
    yx: Tensor  # [outputs, inputs]

    @classmethod
    def of(cls, pairs: Iterable[tuple[Tensor, Sequence[Tensor]]]) -> Self:
        """Each pair is some rows of x, and the same rows of the parts of y."""
        xx = yx = torch.empty(0)
        count = 0
        for inputs, parts in pairs:
            x = inputs.double()
            y = torch.cat([part.double() for part in parts], dim=1)
            if not xx.numel():
                xx, yx = x.new_zeros(x.shape[1], x.shape[1]), x.new_zeros(y.shape[1], x.shape[1])
            xx.addmm_(x.T, x)
            yx.addmm_(y.T, x)
            count += len(x)
        return cls(xx.div_(max(1, count)), yx.div_(max(1, count)))

    def regression(self, ridge: float) -> Tensor:
        """Gives the matrix that best maps x to y. `ridge` is a share of the inputs' mean square."""
        factor = torch.linalg.cholesky(self._ridged(ridge))
        # At Kimi-K2.5's width each of these takes 10 GB, and `cholesky_solve` would copy the factor.
        halfway = torch.linalg.solve_triangular(factor, self.yx.T, upper=False)
        solved: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
        return solved.T

    def whitening(self, ridge: float) -> Tensor:
        return matrix_power(self._ridged(ridge), -0.5)

    def principal(self, matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Gives the main directions of `matrix @ x` as rows, the largest first, and their root mean squares."""
        squares, directions = torch.linalg.eigh(matrix @ self.xx @ matrix.T)
        floor = 1e-4 * squares.mean() + TINY
        return directions.flip(1)[:, :rank].T, squares.flip(0)[:rank].clamp(min=floor).sqrt()

    def _ridged(self, ridge: float) -> Tensor:
        ridged = self.xx.clone()
        ridged.diagonal().add_(ridge * self.xx.diagonal().mean() + TINY)
        return ridged


def canonical_maps(yx: Tensor, white_x: Tensor, white_y: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Fits the maps from x and from y whose white outputs agree best (canonical correlation), [rank, inputs] each."""
    cross = white_y @ yx @ white_x
    directions = torch.linalg.eigh(cross @ cross.T).eigenvectors.flip(1)[:, :rank].T
    return F.normalize(directions @ cross, dim=1) @ white_x, directions @ white_y


def by_head(weight: Tensor, width: int) -> Tensor:
    return torch.unflatten(weight, 0, (-1, width))


def route(attention: Attention, heads: slice, moments: Moments, matrix: Tensor) -> None:
    """Has those KV heads carry the main part of `matrix` times the row that they attend to."""
    directions, sizes = moments.principal(matrix, len(_values_of(attention, heads)))
    gains = VALUE_SIZE * (sizes * sizes.mean()).rsqrt()
    connect(attention, heads, gains[:, None] * directions @ matrix, directions.T / gains)


def connect(attention: Attention, heads: slice, values: Tensor, outputs: Tensor) -> None:
    """`values` is [rank, hidden] and `outputs` [hidden, rank]. The heads that share a key share the writing."""
    width = len(attention.q_norm.weight)
    group = attention.q_proj.out_features // attention.k_proj.out_features
    v = _values_of(attention, heads)
    v[: len(values)] = values
    written = F.pad(outputs, (0, len(v) - len(values))).view(len(outputs), -1, 1, width) / group
    torch.unflatten(attention.o_proj.weight, 1, (-1, group, width))[:, heads] = written


def _values_of(attention: Attention, heads: slice) -> Tensor:
    return by_head(attention.v_proj.weight, len(attention.q_norm.weight))[heads].flatten(0, 1)


class Circuits:
    """`model` is freshly initialised, with its scales fitted. It is changed in place, and ends up on `device`."""

    def __init__(
        self, model: BlockModel, samples: Sequence[SampleStates], embedding: Tensor, device: torch.device
    ) -> None:
        self._model = model.to(device)
        self._config = model.config
        self._device = device
        self._samples, self._embedding = samples, embedding
        self._kept: list[Batch] = []
        # The fits make nine passes, and packing takes longer than their products.
        values = sum(len(sample.token_ids) for sample in samples) * (model.fc.in_features + 2 * model.fc.out_features)
        if has_room(2 * values, device):
            self._kept = list(self._batches())
        self._mean = channel_moments(batch.teacher_states.double() for batch in self._batches())[0].to(device)
        # From a final state, less the mean, to a white one.
        self._white = matrix_power(self._config.hidden_size * state_metric(samples, device).to(device).double(), 0.5)

    @torch.no_grad()
    def start_fusion(self) -> None:
        """Makes `fc` keep what predicts its own final state and the next, and tells its token and the one before."""
        fc = self._model.fc.weight
        hidden = self._config.hidden_size
        to_token = self._token_components(hidden // 3)

        def pairs(batch: Batch) -> tuple[Tensor, list[Tensor]]:
            tokens = _normed(batch.embedded) @ to_token.T
            states = batch.aux[_before_anchors(batch)]
            final = self._whitened(batch)
            at = _followed_by(batch, 2)
            return (states * self._model.aux_scale)[at + 2], [final[at + 2], final[at + 1], tokens[at + 1], tokens[at]]

        moments = Moments.of(map(pairs, self._batches()))
        regression = moments.regression(_WIDE_RIDGE)
        directions, sizes = moments.principal(regression, hidden)
        # Halfway to white, so that weak directions are not lost beside strong ones.
        gains = _FITTED_FC * (sizes * sizes.mean()).rsqrt()
        fc.mul_(_RANDOM_FC).add_(gains[:, None] * directions @ regression)

    @torch.no_grad()
    def start_first_layer(self) -> None:
        attention = self._model.decoder_layers[0].self_attn
        config = self._config
        anchor_heads = config.num_kv_heads // 3
        width = config.head_dim
        recency, anchor = slice(config.num_kv_heads - anchor_heads), slice(config.num_kv_heads - anchor_heads, None)
        mask = _normed(self._embedding[int(self._model.mask_token)].to(self._device))

        def kinds(batch: Batch) -> Iterator[tuple[Tensor, list[Tensor]]]:
            """With the signs that each kind of row is to have in a query, a recency key and an anchor key."""
            tokens = _normed(batch.embedded)
            rows = self._context(batch)[_before_anchors(batch)], tokens, mask.expand_as(tokens)
            for x, signs in zip(rows, ([0, 1, -1], [1, -1, 1], [1, -1, -1]), strict=True):
                yield x, [x.new_tensor(signs).expand(len(x), -1)]

        in_query, *in_keys = Moments.of(pair for batch in self._batches() for pair in kinds(batch)).regression(_RIDGE)
        # With a constant query and key, a score is a sum of cosines of the distance. Their frequencies fall
        # geometrically, so it falls with the distance's logarithm.
        turns = self._model.rope_tables(torch.ones(1, device=self._device))
        frequencies = torch.atan2(turns[1], turns[0])[0, : width // 2]
        query = math.sqrt(2) * torch.cat([frequencies.cos(), -frequencies.sin()])
        key = math.sqrt(2) * (torch.arange(width, device=self._device) < width // 2)
        by_head(attention.q_proj.weight, width).mul_(_RANDOM_SCORES).add_(torch.outer(query, in_query))
        for heads, sign in zip((recency, anchor), in_keys, strict=True):
            by_head(attention.k_proj.weight, width)[heads].mul_(_RANDOM_SCORES).add_(torch.outer(key, sign))
        for norm in (attention.q_norm, attention.k_norm):
            norm.weight.fill_(math.sqrt(_RECENCY_POWER * math.log(config.rope["rope_theta"]) / math.sqrt(width)))

        gain = self._model.norm.weight
        moments = Moments.of((self._context(b)[_before_anchors(b)], [b.teacher_states / gain]) for b in self._batches())
        route(attention, recency, moments, moments.regression(_RIDGE))
        if anchor_heads:
            tokens = self._token_components(anchor_heads * width)
            outputs = attention.o_proj.weight[:, : len(tokens)].double()  # As random as any.
            outputs *= _ANCHOR_SIZE / VALUE_SIZE / outputs.square().sum(1).mean().sqrt()
            connect(attention, anchor, VALUE_SIZE * tokens, outputs)

    @torch.no_grad()
    def start_lookup_heads(self, head: Tensor, seed: int) -> None:
        """A third of the KV heads look for the anchor's state, and copy the final state that the target made of it.

        The others look for the state after the anchor's, and write its token's row of the target's `head`.
        The second layer's MLP is left at zero.
        """
        config = self._config
        layer = self._model.decoder_layers[1]
        gain = self._model.norm.weight
        attention = layer.self_attn
        hidden = config.hidden_size
        width = config.head_dim
        for output in (attention.o_proj, layer.mlp.down_proj):  # So that the backbone gives this layer's input.
            output.weight.zero_()
        projections = Projections(self._model, compute_dtype(self._device), fp8=False)
        backbone = Backbone(self._model, projections, self._embedding)

        def guessed(batch: Batch) -> tuple[Tensor, list[Tensor]]:
            context = backbone.read_context(batch.aux, batch.positions)
            inputs = torch.cat([backbone.run(context, b) for b, _ in batch.groups(torch.arange(len(batch.spans)), 1)])
            # What all of a sample's states have in common would tell none of them from another.
            states = _centred(self._context(batch)[_before_anchors(batch)], batch)
            at = _followed_by(batch, 2)
            return (inputs / gain)[at], [states[at + 1], states[at + 2]]

        def copied(batch: Batch) -> tuple[Tensor, list[Tensor]]:
            parts = batch.teacher_states / gain, _normed(head[batch.tokens.cpu()].to(self._device))
            at = _followed_by(batch, 1)
            return self._context(batch)[_before_anchors(batch)[at + 1]], [_centred(part, batch)[at] for part in parts]

        with uncompiled(self._device):
            queries, keys = (Moments.of(map(pairs, self._batches())) for pairs in (guessed, copied))
        from_query = queries.whitening(_RIDGE)
        from_key = keys.whitening(_RIDGE)
        is_slow = slow_dimensions(width, self._device)
        q = torch.unflatten(attention.q_proj.weight.mul_(_RANDOM_SCORES), 0, (config.num_kv_heads, -1, width))
        k = by_head(attention.k_proj.weight.mul_(_RANDOM_SCORES), width)
        generator = torch.Generator().manual_seed(seed)
        kinds = slice(config.num_kv_heads // 3), slice(config.num_kv_heads // 3, None)
        crosses = queries.yx.split(hidden)
        copies = keys.regression(_RIDGE).split(hidden)
        for heads, cross, copy in zip(kinds, crosses, copies, strict=True):
            guess, match = canonical_maps(cross, from_query, from_key, 2 * width)
            for kv_head in range(config.num_kv_heads)[heads]:  # Each matches in its own mix of those directions.
                mixing = torch.nn.init.orthogonal_(torch.empty(int(is_slow.sum()), len(guess)), _MATCH_SIZE, generator)
                q[kv_head, :, is_slow] += (mixing.to(guess) @ guess).float()
                k[kv_head, is_slow] += (mixing.to(match) @ match).float()
            if len(k[heads]):
                route(attention, heads, keys, copy)
        for norm in (attention.q_norm, attention.k_norm):
            norm.weight.fill_(math.sqrt(_LOOKUP_SCORE / math.sqrt(width)))

    @torch.no_grad()
    def start_markov_head(self, head: Tensor) -> Tensor:
        """Gives the map from a Markov embedding to the change in the final state that it stands for: [hidden, rank]."""
        markov = self._model.markov_head
        rank = self._config.rank
        assert markov
        moments = Moments.of((_normed(batch.embedded), [self._whitened(batch)]) for batch in self._batches())
        regression = moments.regression(_WIDE_RIDGE)
        directions, _ = moments.principal(regression, rank)
        chunks = (_normed(rows.to(self._device)) @ (directions @ regression).T for rows in self._embedding.split(4096))
        table = torch.cat([*chunks])
        errors, counts = torch.zeros_like(table), torch.zeros_like(table[:, :1])
        for batch in self._batches():
            errors.index_add_(0, batch.tokens, self._whitened(batch) @ directions.T - table[batch.tokens])
            counts.index_add_(0, batch.tokens, counts.new_ones(len(batch.tokens), 1))
        table += errors / (counts + _PRIOR_COUNT)

        basis = torch.linalg.solve(self._white, directions.T)
        logits = torch.cat([rows.to(basis) @ basis for rows in head.split(4096)])
        logits -= logits.mean(0)
        # Both tables get one size, since one learning rate moves both.
        balance = (
            logits.square().mean() / (table.square().mul(counts).sum() / counts.sum() / rank + TINY)
        ) ** 0.25 + TINY
        markov.markov_w1.weight.copy_(table * balance)
        markov.markov_w2.weight.copy_(logits / balance)
        result: Tensor = (basis / balance).float().cpu()
        return result

    def _batches(self) -> Iterator[Batch]:
        return iter(self._kept or (pack(some, self._embedding, self._device) for some in in_stretches(self._samples)))

    def _whitened(self, batch: Batch) -> Tensor:
        return (batch.teacher_states - self._mean).double() @ self._white

    def _context(self, batch: Batch) -> Tensor:
        return _normed(self._model.fc(batch.aux * self._model.aux_scale))

    def _token_components(self, count: int) -> Tensor:
        """Gives the map from a normed embedding to its main components after the mean, each of size 1."""
        moments = Moments.of((_normed(batch.embedded), [batch.embedded[:, :0]]) for batch in self._batches())
        directions, sizes = moments.principal(torch.eye(len(moments.xx)).to(moments.xx), count + 1)
        return (directions / sizes[:, None])[1:]


def _before_anchors(batch: Batch) -> Tensor:
    return batch.spans[:, 1] - 1


def _followed_by(batch: Batch, count: int) -> Tensor:
    """Gives the anchors after which their sample has that many more."""
    return (batch.spans[:, 3] > count).nonzero().flatten()


def _centred(by_anchor: Tensor, batch: Batch) -> Tensor:
    """Takes each sample's own mean from its rows."""
    return torch.cat([rows - rows.mean(0) for rows in by_anchor.split(batch.anchor_counts)])


def _normed(x: Tensor) -> Tensor:
    return F.rms_norm(x.double(), x.shape[-1:])


def choose_mask_token(embedding: Tensor, outputs: Iterable[TokenIds]) -> int:
    """Chooses the rarest token, and of those the last, whose embedding is of a usual size.

    The row is frozen. That of a padding or reserved token can be zero, which would leave the first layer no query.
    """
    counts = np.zeros(len(embedding), dtype=np.int64)
    for output in outputs:
        np.add.at(counts, output, 1)
    sizes = torch.linalg.vector_norm(embedding, dim=1).float()
    counts[(sizes < sizes.median() / 2).numpy()] = counts.max() + 1
    return int(np.flatnonzero(counts == counts.min())[-1])


def starts_from_fits(settings: Hyperparameters) -> bool:
    return not settings.init and settings.initialisation != "random"


def first_model(setup: TrainingSetup[BlockConfig]) -> BlockModel:
    model = BlockModel(setup.config)
    if initial := setup.tensors.get(INITIAL_WEIGHTS):
        model.load_state_dict(initial)
        if setup.hyperparameters.init:
            _even_out_fusion(model)
    else:
        model.initialise(setup.tensors["mask_token"], setup.hyperparameters.seed)
        # Only what was fitted is stored. The rest comes from the seed, and would be 12 GB at Kimi-K2.5's shape.
        model.load_state_dict(setup.tensors.get(_FITTED, {}), strict=False)
    return model


@torch.no_grad()
def _even_out_fusion(model: BlockModel) -> None:
    """Moves the size of each of a saved `fc`'s columns into `aux_scale`, which leaves the drafter's output as it is.

    The columns that read the target's huge channels are tiny, and one step of the usual size would swamp them.
    """
    sizes = model.fc.weight.square().mean(0).sqrt() * model.fc.in_features**0.5
    sizes = sizes.clamp(min=1e-3 * sizes.median() + 1e-12)
    model.fc.weight /= sizes
    model.aux_scale *= sizes


def fit(setup: TrainingSetup[BlockConfig], states: Sequence[SampleStates]) -> dict[str, Any]:
    settings = setup.hyperparameters
    device = default_device()
    fits = dict[str, Any]()
    if settings.state_loss:
        fits["state_metric"] = settings.state_loss * state_metric(states, device)
    if settings.state_noise:
        fits["aux_noise"] = settings.state_noise * aux_spread(states, device)
    if not starts_from_fits(settings):
        return fits
    squares = channel_moments(output_aux_rows(states, device))[1]
    sizes = squares.sqrt().view(len(setup.config.layers), -1)
    floor = (_SMALLEST_CHANNEL * sizes.median(1, keepdim=True).values).clamp(min=1e-6)
    fits[_FITTED] = {"aux_scale": 1 / sizes.maximum(floor).flatten(), "norm.weight": final_scale(states, device)}
    if settings.initialisation == "lookup":
        shallow = replace(setup.config, depth=min(2, setup.config.depth))  # The later layers stay random.
        model = first_model(replace(setup, config=shallow, tensors={**setup.tensors, **fits}))
        circuits = Circuits(model, states, setup.tensors["embedding"], device)
        circuits.start_fusion()
        circuits.start_first_layer()
        if shallow.depth > 1:
            circuits.start_lookup_heads(setup.tensors["head"], settings.seed)
        if model.markov_head:
            fits["markov_basis"] = circuits.start_markov_head(setup.tensors["head"])
        weights = model.cpu().state_dict()
        fits[_FITTED] |= {name: weights[name] for name in weights if re.search(r"^fc\.|self_attn|markov", name)}
    return fits
