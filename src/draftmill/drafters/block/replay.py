"""What a live loop would accept of stored samples, without running the target.

Here a head is given the generated token before each draft, and live it gets its own last draft. The two are the same
for as long as the draft is right, and nothing after its first mistake counts.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.drafters.block.batch import Batch, pack
from draftmill.drafters.block.weights import WorkingWeights
from draftmill.drafters.protocol import Sampler
from draftmill.nn.fused import uncompiled
from draftmill.store.states import SampleStates

Judge = Callable[[Tensor, Tensor], Tensor]
"""From drafts' scores, and the anchors whose labels they have, to whether each is accepted."""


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
