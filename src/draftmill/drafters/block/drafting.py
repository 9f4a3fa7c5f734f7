"""Drafting with a trained block drafter: live, block by block as an engine does, or replayed over stored states.

Here a head is given the generated token before each draft, and live it gets its own last draft. The two are the same
for as long as the draft is right, and nothing after its first mistake counts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.drafters.block.batch import Batch, Blocks, pack
from draftmill.drafters.block.config import DFLASH
from draftmill.drafters.block.model import Context, WorkingWeights
from draftmill.drafters.live_loop import Draft, Sampler
from draftmill.engines.serving import DraftShape
from draftmill.nn.fused import uncompiled
from draftmill.store.states import SampleStates

Judge = Callable[[Tensor, Tensor], Tensor]
"""It tells whether each draft is accepted, from their scores and the anchors whose labels they have."""


def replay_greedily(weights: WorkingWeights, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
    batch = pack(samples, weights.embedding, weights.device)
    (matched,) = match_drafts(weights, batch, [draft_length], by_likeliest(weights, batch))
    by_sample = zip(matched.split(batch.anchor_counts), samples, strict=True)
    return [walk(lengths.tolist(), sample.prompt_length, draft_length) for lengths, sample in by_sample]


def by_likeliest(weights: WorkingWeights, batch: Batch) -> Judge:
    return lambda scores, anchors: weights.model.vocabulary[scores.argmax(-1)] == batch.labels[anchors]


def by_rejection(weights: WorkingWeights, batch: Batch, head: Tensor, sampler: Sampler) -> Judge:
    """Judges drafts that are drawn from the drafter's q. Given that the output is y, a draft of it was accepted with
    chance min(1, q(y) / p(y)). `head` is the target's.
    """
    chunks = zip(
        *(each.split(weights.chunk_rows) for each in (batch.teacher_states, batch.labels[:, None])), strict=True
    )
    p = torch.cat([sampler.distribution(F.linear(x, head)).gather(1, y) for x, y in chunks])
    draft_ids = weights.model.draft_ids(batch.labels)[:, None]

    def judge(scores: Tensor, anchors: Tensor) -> Tensor:
        q = (scores / sampler.temperature).softmax(-1).gather(1, draft_ids[anchors].clamp(min=0))
        return ((draft_ids[anchors] >= 0) & (sampler.uniform(*q.shape).to(q) * p[anchors] < q))[:, 0]

    return judge


@torch.no_grad()
def match_drafts(weights: WorkingWeights, batch: Batch, lengths: Sequence[int], judge: Judge) -> list[Tensor]:
    """Gives, for each length of draft, how many tokens are accepted at each anchor: [anchors], on the host.

    Rows see the later rows of their block, so a short draft is not the start of a long one, and is run on its own.
    """
    matched = []
    with uncompiled(weights.device):
        context = weights.backbone.read_context(batch.aux, batch.positions)
        for length in lengths:
            hits = []
            for blocks, labelled in batch.groups(torch.arange(len(batch.spans)), length):
                states = weights.backbone.run(context, blocks)
                hits.append(torch.zeros(len(states), dtype=torch.bool, device=weights.device))
                rows = torch.stack([labelled.places, labelled.anchors]).to(weights.device)
                for places, anchors in rows.split(weights.chunk_rows, dim=1):
                    x = states[places]
                    hits[-1][places] = judge(weights.scores(weights.head(x), x, batch.tokens[anchors]), anchors)
            matched.append(torch.cat(hits).view(-1, length).cumprod(1).sum(1).cpu())
    return matched


class BlockDrafter:
    def __init__(self, weights: WorkingWeights, sampler: Sampler | None = None) -> None:
        self.weights = weights
        self._config = weights.model.config
        self._sampler = sampler
        # As in SGLang, where plain DFlash drafts its likeliest tokens at any temperature.
        self._samples_drafts = self._config.kind != DFLASH

    @property
    def layers(self) -> Sequence[int]:
        return self._config.layers

    def drafting(self, how: Sampler) -> "BlockDrafter":
        return BlockDrafter(self.weights, how) if self._samples_drafts else self

    @contextmanager
    def session(self) -> Iterator["BlockSession"]:
        with uncompiled(self.weights.device):
            yield BlockSession(self.weights, self._sampler)

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        return replay_greedily(self.weights, samples, draft_length)

    def replay_shapes(
        self, sample: SampleStates, head: Tensor | None, sampler: Sampler
    ) -> dict[tuple[DraftShape, bool], Acceptance]:
        weights = self.weights
        lengths = range(1, self._config.drafts + 1)
        batch = pack([sample], weights.embedding, weights.device)
        head = head if self._samples_drafts else None
        judge = by_likeliest(weights, batch) if head is None else by_rejection(weights, batch, head, sampler)
        return {
            (DraftShape(length, 1, length + 1), head is not None): walk(matched.tolist(), sample.prompt_length, length)
            for length, matched in zip(lengths, match_drafts(weights, batch, lengths, judge), strict=True)
        }


class BlockSession:
    def __init__(self, weights: WorkingWeights, sampler: Sampler | None) -> None:
        self._weights, self._sampler = weights, sampler
        self._context: Context = []

    @torch.no_grad()
    def propose(self, tokens: Sequence[int], aux: Tensor, length: int) -> Draft:
        weights = self._weights
        anchor = len(tokens) - 1
        self._extend(aux.to(weights.device, weights.dtype), anchor)
        embedded = weights.embedding[tokens[-1]].to(weights.device, weights.dtype)
        blocks = Blocks(embedded[None], torch.tensor([0]), torch.tensor([anchor]), torch.tensor([anchor]), length)
        states = weights.backbone.run(self._context, blocks)

        vocabulary = weights.model.vocabulary
        drafted = [tokens[-1]]
        drawn_from = []
        for logits, state in zip(weights.head(states).split(1), states.split(1), strict=True):
            scores = weights.scores(logits, state, torch.tensor(drafted[-1:], device=weights.device))
            if self._sampler:
                drawn_from.append((scores / self._sampler.temperature).softmax(-1))
            drafted.append(
                int(vocabulary[int(self._sampler.draw(drawn_from[-1]) if self._sampler else scores.argmax())])
            )
        if not drawn_from:
            return Draft(drafted[1:])
        proposal = drawn_from[0].new_zeros(length, weights.model.config.vocab_size)
        return Draft(drafted[1:], proposal=proposal.index_copy_(1, vocabulary, torch.cat(drawn_from)))

    def _extend(self, aux: Tensor, anchor: int) -> None:
        new = self._weights.backbone.read_context(aux, torch.arange(anchor - len(aux), anchor, device=aux.device))
        pairs = zip(self._context, new, strict=False)
        self._context = [(torch.cat([k, more_k]), torch.cat([v, more_v])) for (k, v), (more_k, more_v) in pairs] or new
