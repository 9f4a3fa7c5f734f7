"""The loss over the whole vocabulary, a chunk of rows at a time.

A chunk's logits give their gradient at once and are dropped. So the head is passed twice, and the teacher's once for
each distinct position, where autograd with recomputation would take five passes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.block.batch import Batch, Labelled
from draftmill.drafters.block.weights import WorkingWeights
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.nn.fused import fused, widened
from draftmill.nn.losses import LOSSES

L1_BLEND = "l1_blend"
"""DSpark's own loss: cross-entropy on the generated token, and the L1 distance from the target's distribution."""
_TOKEN_SHARE, _DISTANCE_SHARE = 0.1, 0.9
DECAY_LENGTH = 4
"""With fixed weights, draft k has exp(-k / 4), since it counts only if all before it are accepted."""
_LEAST_CHANCE = 0.3
"""With weights by acceptance, this keeps a block's later drafts learning while its first ones are still wrong."""


class Scored(NamedTuple):
    """Each has one row for each draft."""

    losses: Tensor
    """Weighted by the shares."""
    shares: Tensor
    guesses: Tensor
    acceptance: Tensor
    """The chance that a sampled draft would be accepted, if the weights or a confidence head need it."""
    d_states: Tensor
    d_transitions: Tensor


@torch.no_grad()
def score(
    weights: WorkingWeights,
    batch: Batch,
    states: Tensor,
    transitions: Tensor,
    labelled: Labelled,
    block_shares: Tensor,
    settings: Hyperparameters,
) -> Scored:
    """Scores the labelled drafts, and adds to the gradients of the heads' output tables."""
    chunks, parts = [], labelled.chunk(-(-len(states) // weights.chunk_rows))
    rows = (each.split([len(part.places) for part in parts]) for each in (states, transitions, block_shares))
    for part, x, known, share in zip(parts, *rows, strict=True):
        distinct, copies = (each.to(x.device, non_blocking=True) for each in part.anchors.unique(return_inverse=True))
        teacher = weights.teacher_logits(batch.teacher_states[distinct])
        if settings.objective.teacher_temperature != 1:
            teacher /= settings.objective.teacher_temperature
        teacher, labels = teacher[copies], weights.model.draft_ids(batch.labels[distinct])[copies]
        chunks.append(_score_chunk(weights, x, known, teacher, labels, share, part, settings))
    return Scored(*map(torch.cat, zip(*chunks, strict=True)))


def _score_chunk(
    weights: WorkingWeights,
    x: Tensor,
    transitions: Tensor,
    teacher: Tensor,
    labels: Tensor,
    share: Tensor,
    labelled: Labelled,
    settings: Hyperparameters,
) -> Scored:
    drafts, by_acceptance = weights.model.config.drafts, settings.draft_weights == "acceptance"
    logits, saved = weights.head.forward(x)
    if weights.markov:
        weights.markov.add_product(transitions, logits)
    if settings.objective.loss == L1_BLEND:
        losses, d_logits, guesses, acceptance = _l1_blend(logits, teacher, labels, share)
    else:
        losses, d_logits, guesses = LOSSES[settings.objective.loss](logits[:, None], teacher, share[:, None])
        losses, d_logits = losses[:, 0], d_logits[:, 0]
        is_needed = by_acceptance or weights.model.confidence_head
        acceptance = _overlap(logits, teacher) if is_needed else torch.zeros_like(losses)
    if by_acceptance:
        in_block = tokens_at_stake(acceptance, labelled.places, drafts) / drafts
    else:
        in_block = (-torch.arange(drafts) / DECAY_LENGTH).softmax(0)[labelled.steps].to(share, non_blocking=True)

    def weighted(rows: Tensor) -> Tensor:
        """Applied on the narrow side of each product, which saves a pass over the logits' gradient."""
        return (rows * in_block[:, None]).to(rows.dtype)

    d_transitions = weights.markov.backward(d_logits, [weighted(transitions)]) if weights.markov else transitions
    if weights.model.candidate_selector:
        wanted = teacher.argmax(-1)
        more, d_transitions = _score_selector(weights, logits, d_logits, transitions, wanted, share, in_block)
        losses = losses + more
    d_x = weights.head.backward(d_logits, saved)
    assert d_x is not None
    assert d_transitions is not None
    guesses = weights.model.vocabulary[guesses]
    return Scored(losses * in_block, share * in_block, guesses, acceptance, weighted(d_x), weighted(d_transitions))


def tokens_at_stake(acceptance: Tensor, places: Tensor, drafts: int) -> Tensor:
    """Gives the tokens that each draft and the rest of its block are expected to add, as in D-PACE.

    That is the gradient of the accepted length in the logarithm of this draft's chance. `places` are on the host.
    """
    chances = acceptance.new_zeros(int(places[-1]) // drafts + 1, drafts)
    places = places.to(acceptance.device, non_blocking=True)
    chances.view(-1).index_copy_(0, places, _LEAST_CHANCE + (1 - _LEAST_CHANCE) * acceptance)
    return chances.cumprod(1).flip(1).cumsum(1).flip(1).flatten()[places]


def _score_selector(
    weights: WorkingWeights,
    logits: Tensor,
    d_logits: Tensor,
    transitions: Tensor,
    wanted: Tensor,
    share: Tensor,
    in_block: Tensor,
) -> tuple[Tensor, Tensor]:
    """Gives the cross-entropy among the candidates and the gradient of `transitions`, and adds to `d_logits`.

    Where the target's choice is no candidate, it takes the last one's place. Only the codebook's gradient is weighted
    by `in_block` here.
    """
    assert weights.model.candidate_selector
    successors = weights.model.candidate_selector.successor_codebook
    candidates = logits.topk(weights.model.config.candidates).indices
    candidates[:, -1] = candidates[:, -1].where((candidates == wanted[:, None]).any(1), wanted)
    log_q, is_wanted = weights.rescored(logits, candidates, transitions).log_softmax(1), candidates == wanted[:, None]
    d_scores = (log_q.exp() - is_wanted.float()) * share[:, None]
    d_logits.scatter_add_(1, candidates, d_scores.to(d_logits.dtype))
    assert successors.grad is not None
    d_successors = (d_scores * in_block[:, None])[..., None] * transitions[:, None]
    successors.grad.index_add_(0, candidates.flatten(), d_successors.flatten(0, 1))
    return -(log_q * is_wanted).sum(1) * share, torch.einsum("rc,rcd->rd", d_scores, successors[candidates])


@fused
def _l1_blend(logits: Tensor, teacher: Tensor, labels: Tensor, share: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A label of -1, which is outside the draft vocabulary, adds no cross-entropy."""
    log_q = widened(logits).log_softmax(-1)
    q, token_share = log_q.exp(), _TOKEN_SHARE * (labels >= 0)[:, None]
    excess = q - widened(teacher).softmax(-1)
    distance, signs = excess.abs().sum(-1), excess.sign()
    is_label = torch.arange(q.shape[1], device=q.device) == labels[:, None]
    d_logits = q * (_DISTANCE_SHARE * (signs - (q * signs).sum(-1, keepdim=True)) + token_share)
    d_logits = torch.where(is_label, d_logits - token_share, d_logits) * share[:, None]
    losses = _DISTANCE_SHARE * distance - (token_share * log_q.gather(1, labels.clamp(min=0)[:, None]))[:, 0]
    return losses * share, d_logits.to(logits.dtype), logits.argmax(-1), 1 - distance / 2


@fused
def _overlap(logits: Tensor, teacher: Tensor) -> Tensor:
    return torch.minimum(widened(logits).softmax(-1), widened(teacher).softmax(-1)).sum(-1)


def confidence_losses(weights: WorkingWeights, states: Tensor, transitions: Tensor, acceptance: Tensor) -> Tensor:
    """Gives each draft's binary cross-entropy, for autograd."""
    assert weights.model.confidence_head
    inputs = torch.cat([states, transitions], dim=1)[:, : weights.model.config.confidence_inputs]
    logits = weights.model.confidence_head.proj(widened(inputs))[:, 0]
    return F.binary_cross_entropy_with_logits(logits, acceptance.clamp(0, 1), reduction="none")
