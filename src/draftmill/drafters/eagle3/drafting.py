"""Drafting chains and trees with a trained EAGLE-3 model: live, as an engine does, or replayed over stored states.

A chain is a beam of one. This follows SGLang's `select_top_k_tokens` and `organize_draft_results`.

If the sample's output was drawn at some temperature, these are the figures of serving at that temperature: a fixed
draft is accepted just where the target would have drawn it anyway.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.drafters.eagle3.batch import at_step, pack
from draftmill.drafters.eagle3.model import Eagle3Model, Layer, WorkingWeights, unroll
from draftmill.drafters.live_loop import Draft, Sampler
from draftmill.engines.serving import DraftShape
from draftmill.nn.fused import widened
from draftmill.runtime.devices import compute_dtype
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import dequantized

Choose = Callable[[Tensor], tuple[Tensor, Tensor]]
"""It maps logits [nodes, draft vocabulary] to the probabilities and draft ids of their children, [nodes, topk]."""

MAX_STEPS = 6
TOPKS = (2, 4)
TREE_TOKENS = (4, 8, 16, 32)
CHAINS = [DraftShape(steps, 1, steps + 1) for steps in range(1, MAX_STEPS + 1)]
TREES = [
    DraftShape(steps, topk, tokens)
    for topk in TOPKS
    for steps in range(1, MAX_STEPS + 1)
    for tokens in TREE_TOKENS
    if steps <= tokens - 1 <= topk + (steps - 1) * topk**2
]
_ROWS_AT_ONCE = 256
_SCORES_AT_ONCE = 2**28


def likeliest(topk: int) -> Choose:
    return lambda logits: widened(logits).softmax(-1).topk(topk)


@dataclass(frozen=True)
class Trees:
    """Holds a tree for each row. Tensors are [rows, nodes], and nodes are in the order of their depth."""

    tokens: Tensor
    parents: Tensor  # -1 at depth 1
    scores: Tensor  # the drafter's probability of the whole path
    depth_ends: list[int]

    def ranking(self, steps: int) -> Tensor:
        """Gives the nodes down to that depth, the best first. A parent comes before its child even in a tie."""
        return self.scores[:, : self.depth_ends[steps - 1]].argsort(dim=1, descending=True, stable=True)

    def draft(self, size: int) -> Draft:
        """Gives the first row's draft."""
        kept = sorted(self.ranking(len(self.depth_ends))[0, :size].tolist())
        parents = [-1 if parent < 0 else kept.index(parent) for parent in self.parents[0, kept].tolist()]
        return Draft(self.tokens[0, kept].tolist(), None if parents == list(range(-1, len(kept) - 1)) else parents)

    def path(self, wanted: Tensor) -> Tensor:
        """[rows, steps] -> [rows, steps]: the node that has each wanted token after those before it, or else -2."""
        node = torch.full_like(wanted[:, :1], -1)
        nodes = []
        for token in wanted.split(1, dim=1):
            found, index = ((self.parents == node) & (self.tokens == token)).max(1, keepdim=True)
            node = index.where(found, -2)
            nodes.append(node)
        return torch.cat(nodes, dim=1)


class Context:
    """One request's rows that were made from the target's own states. Row t reads state t and token t + 1."""

    def __init__(self, layer: Layer, embedding: Tensor) -> None:
        self._layer, self._embedding = layer, embedding
        self._keys = self._values = embedding.new_empty(0)  # [rows, kv_heads, width]
        self._newest: tuple[Tensor, Tensor]

    def __len__(self) -> int:
        return len(self._keys)

    def extend(self, tokens: Tensor, aux: Tensor) -> None:
        layer = self._layer
        device = self._embedding.device
        embedded = self._embedded(tokens.to(device))
        state = layer.fuse(aux.to(self._embedding))
        rope = layer.model.rope_tables(torch.arange(len(self), len(self) + len(tokens), device=device))
        keys, values = layer.keys_and_values(layer.weights.token_kv(embedded), layer.normed_state(state), rope)
        self._keys, self._values = torch.cat([self._keys, keys]), torch.cat([self._values, values])
        self._newest = embedded, state

    def grow(self, rows: range, steps: int, choose: Choose) -> Trees:
        """`rows` are among those that were added last. Each sees none after itself."""
        layer = self._layer
        weights = self._layer.weights
        count = len(rows)
        positions = torch.arange(rows.start, rows.stop, device=self._embedding.device)
        embedded, state = (x[positions - len(self)] for x in self._newest)  # [count * beam, hidden]
        each = torch.arange(count, device=positions.device)[:, None]
        beam_nodes = torch.full_like(each, -1)
        beam_scores = torch.ones_like(each, dtype=torch.float32)
        own: list[Tensor] = []  # for each step after the first, [count, beam, 2, kv_heads, width]
        levels = []
        ends = [0]
        for step in range(steps):
            beam = beam_nodes.shape[1]
            normed = layer.normed_state(state)
            rope = layer.model.rope_tables((positions + step).repeat_interleave(beam))
            if step:
                pair = layer.keys_and_values(weights.token_kv(embedded), normed, rope)
                own.append(torch.unflatten(torch.stack(pair, dim=1), 0, (count, beam)))
            q = torch.unflatten(layer.queries(weights.token_q(embedded), normed, rope), 0, (count, beam))
            state, head_input = layer.finish(state, normed, self._attend(q, rows, own).flatten(0, 1))

            chances, draft_ids = choose(weights.head(head_input))
            topk = draft_ids.shape[1]
            tokens = layer.model.target_ids(draft_ids).view(count, -1)
            scores = (beam_scores[..., None] * chances.view(count, beam, topk)).flatten(1)
            levels.append((tokens, beam_nodes.repeat_interleave(topk, dim=1), scores))
            beam_scores, best = scores.topk(topk)
            beam_nodes = ends[-1] + best
            source = (each, best // topk)
            ends.append(ends[-1] + beam * topk)
            embedded = self._embedded(tokens[each, best].flatten())
            state = state.view(count, beam, -1)[source].flatten(0, 1)
            own = [pair[source] for pair in own]
        tokens, parents, scores = (torch.cat(parts, dim=1) for parts in zip(*levels, strict=True))
        return Trees(tokens, parents, scores, ends[1:])

    def _embedded(self, tokens: Tensor) -> Tensor:
        return self._layer.norm(self._embedding[tokens])

    def _attend(self, q: Tensor, rows: range, own: list[Tensor]) -> Tensor:
        """`q` and the result are [rows, beam, heads, width]. A node sees the context, and its own path."""
        keys = self._keys[: rows.stop]
        values = self._values[: rows.stop]
        q = torch.unflatten(q * q.shape[-1] ** -0.5, 2, (keys.shape[1], -1))
        every = torch.ones(len(rows), rows.stop, dtype=torch.bool, device=q.device)
        hidden = every.triu(rows.start + 1) | every.tril(rows.start - (self._layer.model.config.window or rows.stop))
        scores = [torch.einsum("rbhgd,thd->rbhgt", q, keys).masked_fill_(hidden[:, None, None, None], -torch.inf)]
        scores += [(q * pair[:, :, 0, :, None]).sum(-1, keepdim=True) for pair in own]
        shares = widened(torch.cat(scores, dim=-1)).softmax(-1).to(q.dtype).split([rows.stop] + [1] * len(own), -1)
        attended = torch.einsum("rbhgt,thd->rbhgd", shares[0], values)
        for share, pair in zip(shares[1:], own, strict=True):
            attended = attended + share * pair[:, :, 1, :, None]
        return attended.flatten(2, 3)


class Eagle3Drafter:
    def __init__(self, model: Eagle3Model, embedding: Tensor, device: torch.device) -> None:
        self.host_embedding = embedding.cpu()
        self._embedding = embedding.to(device, compute_dtype(device))
        self.weights = WorkingWeights(model.to(device), self._embedding.dtype)
        self._tree: DraftShape | None = None
        self._sampler: Sampler | None = None

    @property
    def layers(self) -> Sequence[int]:
        return self.weights.model.config.layers

    def drafting(self, how: DraftShape | Sampler) -> Self:
        """Gives the same drafter, whose sessions draft trees of that shape, or sample their chains."""
        other = copy.copy(self)
        other._tree, other._sampler = (how, None) if isinstance(how, DraftShape) else (None, how)
        return other

    def context(self) -> Context:
        return Context(Layer(self.weights), self._embedding)

    @contextmanager
    def session(self) -> Iterator["Eagle3Session"]:
        with uncompiled(self.weights):
            yield Eagle3Session(self.context(), self.weights.model, self._tree, self._sampler)

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        return replay(self.weights, self.host_embedding, samples, draft_length)

    def replay_shapes(
        self, sample: SampleStates, head: Tensor | None, sampler: Sampler
    ) -> dict[tuple[DraftShape, bool], Acceptance]:
        from draftmill.drafters.eagle3.drafting import CHAINS, TREES, replay_rejection, replay_shapes

        fixed = replay_shapes(self, sample, CHAINS + TREES)
        drawn = {} if head is None else replay_rejection(self, sample, head, sampler)
        return {(shape, False): n for shape, n in fixed.items()} | {(shape, True): n for shape, n in drawn.items()}


def uncompiled(weights: WorkingWeights) -> AbstractContextManager[Any]:
    """Compiling would take longer than an evaluation."""
    return torch.compiler.set_stance("force_eager") if weights.model.d2t.is_cuda else nullcontext()


@torch.no_grad()
def replay(
    weights: WorkingWeights, embedding: Tensor, samples: Sequence[SampleStates], draft_length: int
) -> list[Acceptance]:
    """Gives what a live loop would count on each sample, without running the target.

    The unroll feeds each step the generated token, and a live draft its own guess. The two are the same for as long as
    the draft is right, and nothing after its first mistake counts.
    """
    batch = pack(samples, embedding, weights.model.d2t.device)
    hits = []
    with uncompiled(weights):
        for step, head_input in enumerate(unroll(weights, batch, draft_length)):
            guesses = weights.model.target_ids(weights.head(head_input).argmax(-1))
            hits.append((guesses == at_step(batch.labels, step)) & (batch.steps_left > step))
    # [supervised]: the accepted length of a draft from each row
    matched = torch.stack(hits).cumprod(0).sum(0).cpu().split(batch.packing.supervised_counts)
    return [walk(rows.tolist(), s.prompt_length, draft_length) for rows, s in zip(matched, samples, strict=True)]


class Eagle3Session:
    def __init__(self, context: Context, model: Eagle3Model, tree: DraftShape | None, sampler: Sampler | None) -> None:
        self._context = context
        self._model = model
        self._tree = tree
        self._sampler = sampler

    @torch.no_grad()
    def propose(self, tokens: Sequence[int], aux: Tensor, length: int) -> Draft:
        # Rows made from the drafter's own states are not kept, even if accepted: the target's replace them.
        self._context.extend(torch.tensor(tokens[-len(aux) :]), aux)
        newest = range(len(self._context) - 1, len(self._context))
        if self._sampler:
            return self._sampled(newest, length, self._sampler)
        steps, topk = (self._tree.steps, self._tree.topk) if self._tree else (length, 1)
        return self._context.grow(newest, steps, likeliest(topk)).draft(length)

    def _sampled(self, newest: range, length: int, sampler: Sampler) -> Draft:
        drawn_from = []

        def choose(logits: Tensor) -> tuple[Tensor, Tensor]:
            q = (widened(logits) / sampler.temperature).softmax(-1)
            drawn_from.append(q)
            draft_id = sampler.draw(q)[:, None].to(q.device)
            return q.gather(1, draft_id), draft_id

        tokens = self._context.grow(newest, length, choose).tokens[0].tolist()
        proposal = drawn_from[0].new_zeros(length, len(self._model.t2d))
        proposal[:, self._model.t2d] = torch.cat(drawn_from)
        return Draft(tokens, proposal=proposal)


@torch.no_grad()
def replay_shapes(
    drafter: Eagle3Drafter, sample: SampleStates, shapes: list[DraftShape]
) -> dict[DraftShape, Acceptance]:
    context = drafter.context()
    config = drafter.weights.model.config
    device = drafter.weights.model.d2t.device
    first = sample.prompt_length - 1
    depth = max(s.steps for s in shapes)
    # Row t wants tokens t + 2 on. Past the end it wants what no draft has.
    wanted = F.pad(sample.token_ids[2:].long(), (0, depth - 1), value=-1).unfold(0, depth, 1).to(device)
    matched: dict[DraftShape, list[int]] = {shape: [] for shape in shapes}
    with uncompiled(drafter.weights):
        context.extend(sample.token_ids[1:-1].long(), dequantized(sample.aux[:-1]))
        for topk in {min(shape.topk, config.draft_vocab_size) for shape in shapes}:
            count = max(1, min(_ROWS_AT_ONCE, _SCORES_AT_ONCE // (topk * config.num_heads * len(context))))
            for start in range(first, len(context), count):
                rows = range(start, min(start + count, len(context)))
                trees = context.grow(rows, depth, likeliest(topk))
                path = trees.path(wanted[rows.start : rows.stop])
                for shape in (shape for shape in shapes if min(shape.topk, config.draft_vocab_size) == topk):
                    kept = trees.ranking(shape.steps)[:, : shape.draft_tokens - 1]
                    matched[shape] += (path[..., None] == kept[:, None]).any(-1).sum(-1).tolist()
    return {shape: walk(rows, sample.prompt_length, shape.steps) for shape, rows in matched.items()}


@torch.no_grad()
def replay_rejection(
    drafter: Eagle3Drafter, sample: SampleStates, head: Tensor, sampler: Sampler
) -> dict[DraftShape, Acceptance]:
    """Replays chains that are drawn from the drafter's q. `head` is the target's, on the drafter's device.

    Of the p(y) with which rejection sampling outputs y, min(p, q)(y) comes from an accepted draft. So given the output,
    a draft of it was accepted with chance min(1, q / p).
    """
    model = drafter.weights.model
    batch = pack([sample], drafter.host_embedding, head.device)
    p = torch.cat(
        [
            sampler.distribution(F.linear(states, head)).gather(1, labels[:, None])[:, 0]
            for states, labels in _in_chunks(batch.teacher_states, batch.labels)
        ]
    )
    draft_ids = (model.t2d.cumsum(0) - 1).clamp(min=0)[batch.labels]
    hits = []
    with uncompiled(drafter.weights):
        for step, head_input in enumerate(unroll(drafter.weights, batch, MAX_STEPS)):
            q = torch.cat(
                [
                    (widened(drafter.weights.head(x)) / sampler.temperature).softmax(-1).gather(1, ids[:, None])[:, 0]
                    for x, ids in _in_chunks(head_input, at_step(draft_ids, step))
                ]
            )
            possible = model.t2d[at_step(batch.labels, step)] & (batch.steps_left > step)
            hits.append(possible & (sampler.uniform(len(q)).to(q) * at_step(p, step) < q))
    matched = torch.stack(hits).cumprod(0).sum(0)
    return {s: walk(matched.clamp(max=s.steps).tolist(), sample.prompt_length, s.steps) for s in CHAINS}


def _in_chunks(states: Tensor, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(states.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True)
