"""The acceptance of many ways to draft, replayed over one sample. Each beam is grown once, to the greatest depth.

If the sample's output was drawn at some temperature, these are the figures of serving at that temperature: a fixed
draft is accepted just where the target would have drawn it anyway.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.drafters.eagle3.batch import at_step, pack
from draftmill.drafters.eagle3.drafter import Eagle3Drafter, uncompiled
from draftmill.drafters.eagle3.trees import likeliest
from draftmill.drafters.eagle3.unroll import unroll
from draftmill.drafters.protocol import DraftShape, Sampler
from draftmill.nn.fused import widened
from draftmill.store.codecs import dequantized
from draftmill.store.states import SampleStates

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
_ROWS_AT_ONCE, _SCORES_AT_ONCE = 256, 2**28


@torch.no_grad()
def replay_shapes(
    drafter: Eagle3Drafter, sample: SampleStates, shapes: list[DraftShape]
) -> dict[DraftShape, Acceptance]:
    context, config = drafter.context(), drafter.weights.model.config
    device, first, depth = drafter.weights.model.d2t.device, sample.prompt_length - 1, max(s.steps for s in shapes)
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
    """For chains that are drawn from the drafter's q. `head` is the target's, on the drafter's device.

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
    draft_ids, hits = (model.t2d.cumsum(0) - 1).clamp(min=0)[batch.labels], []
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
