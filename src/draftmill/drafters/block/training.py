"""A block drafter's part of a training step: the loss over the whole vocabulary, a chunk of rows at a time.

A chunk's logits give their gradient at once and are dropped. So the head is passed twice, and the teacher's once for
each distinct position, where autograd with recomputation would take five passes.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.block.batch import Batch, Blocks, Labelled, pack
from draftmill.drafters.block.config import L1_BLEND
from draftmill.drafters.block.drafting import replay_greedily
from draftmill.drafters.block.model import Context, WorkingWeights
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.nn.fused import fused, widened
from draftmill.nn.long_context import stretched_positions
from draftmill.nn.losses import LOSSES
from draftmill.nn.rows import selected
from draftmill.nn.states import gaussian_like
from draftmill.runtime.hashing import digest
from draftmill.store.states import SampleStates

_TOKEN_SHARE = 0.1
_DISTANCE_SHARE = 0.9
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
    chunks = []
    parts = labelled.chunk(-(-len(states) // weights.chunk_rows))
    rows = (each.split([len(part.places) for part in parts]) for each in (states, transitions, block_shares))
    for part, x, known, share in zip(parts, *rows, strict=True):
        distinct, copies = (each.to(x.device, non_blocking=True) for each in part.anchors.unique(return_inverse=True))
        teacher = weights.teacher_logits(batch.teacher_states[distinct])
        if settings.objective.teacher_temperature != 1:
            teacher /= settings.objective.teacher_temperature
        labels = weights.model.draft_ids(batch.labels[distinct])
        if batch.is_source_text is not None:
            is_foreign = batch.is_source_text[distinct]
            follows = nearness_to_choice(teacher, labels).where(is_foreign, 1)
            share = share * chance_of_reaching(follows[copies], part.places, weights.model.config.drafts)
            labels = labels.where(~is_foreign, -1)
        chunks.append(_score_chunk(weights, x, known, teacher[copies], labels[copies], share, part, settings))
    return Scored(*map(torch.cat, zip(*chunks, strict=True)))


def nearness_to_choice(teacher: Tensor, labels: Tensor) -> Tensor:
    """Gives each label's probability over that of the teacher's first choice, and 0 for a label of -1."""
    own = teacher.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (widened(own) - teacher.amax(1)).exp() * (labels >= 0)


def chance_of_reaching(follows: Tensor, places: Tensor, drafts: int) -> Tensor:
    """Gives the product of `follows` over each draft's earlier ones in its block. `places` are on the host.

    A block doesn't see the tokens before a draft. Once a source's text has left the target's choice, the teacher's
    later rows tell of a text that the target would not write.
    """
    chances = follows.new_ones(int(places[-1]) // drafts + 1, drafts)
    places = places.to(follows.device, non_blocking=True)
    chances.view(-1).index_copy_(0, places, follows)
    return F.pad(chances.cumprod(1)[:, :-1], (1, 0), value=1).flatten()[places]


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
    drafts = weights.model.config.drafts
    by_acceptance = settings.draft_weights == "acceptance"
    logits, saved = weights.head.forward(x)
    if weights.markov:
        weights.markov.add_product(transitions, logits)
    if settings.objective.loss == L1_BLEND:
        losses, d_logits, guesses, acceptance = _l1_blend(logits, teacher, labels, share)
    else:
        losses, d_logits, guesses = LOSSES[settings.objective.loss](logits[:, None], teacher, share[:, None])
        losses = losses[:, 0]
        d_logits = d_logits[:, 0]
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
    log_q = weights.rescored(logits, candidates, transitions).log_softmax(1)
    is_wanted = candidates == wanted[:, None]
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
    q = log_q.exp()
    token_share = _TOKEN_SHARE * (labels >= 0)[:, None]
    excess = q - widened(teacher).softmax(-1)
    distance = excess.abs().sum(-1)
    signs = excess.sign()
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


class BlockTrainable:
    """`aux_noise` is each channel's, [layers * hidden]. `state_metric` is [hidden, hidden], times its loss's weight.

    By `markov_basis`, [hidden, rank], that loss leaves the Markov head its part of the final state.
    """

    def __init__(
        self,
        weights: WorkingWeights,
        settings: Hyperparameters,
        aux_noise: Tensor | None = None,
        state_metric: Tensor | None = None,
        markov_basis: Tensor | None = None,
        source_texts: Container[str] = (),
    ) -> None:
        self._source_texts = source_texts
        self.weights = weights
        self.model = weights.model
        self._settings = settings
        self._aux_noise, self._state_metric, self._markov_basis = (
            None if each is None else each.to(weights.device, weights.dtype)
            for each in (aux_noise, state_metric, markov_basis)
        )

    def matrices(self) -> list[Tensor]:
        """The heads' tables have a row for each token, which Muon would mix."""
        return [self.model.fc.weight, *(each for each in self.model.layers.parameters() if each.dim() == 2)]

    def allocate_gradients(self) -> Tensor:
        return self.weights.allocate_gradients()

    def pack(self, samples: Sequence[SampleStates]) -> Batch:
        return pack(samples, self.weights.embedding, self.weights.device, self._source_texts)

    def add_gradients(self, batches: Iterable[Batch], all_rows: int, step: int) -> Tensor:
        totals = torch.zeros(2, device=self.weights.device)
        for clean in batches:
            seeds = [int(digest([self._settings.seed, step, each]), 16) % 2**32 for each in clean.sample_ids]
            batch = clean if self._aux_noise is None else _with_noise(clean, self._aux_noise, seeds)
            lengths = (batch.row_counts, batch.anchor_counts)
            context_length = self.model.config.context_length
            seed = [self._settings.seed, step]
            positions = stretched_positions(*lengths, context_length, self._settings.long_context, seed)
            if positions is not None:
                batch = batch.as_one_conversation(positions)
            anchors, stands_for = _draw_anchors(batch, self._settings.anchors, seeds)
            context = self.weights.backbone.read_context(batch.aux, batch.positions)
            # Each group of blocks adds to these copies' gradients, and the context is then passed back once.
            held = [(k.detach().requires_grad_(), v.detach().requires_grad_()) for k, v in context]
            for blocks, labelled in batch.groups(anchors, self.model.config.drafts):
                totals += self._add_group(batch, held, blocks, labelled, stands_for[labelled.anchors] / all_rows)
            torch.autograd.backward([x for pair in context for x in pair], [x.grad for pair in held for x in pair])
        return totals

    def refresh(self) -> None:
        self.weights.refresh()

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        return replay_greedily(self.weights, samples, draft_length)

    def _add_group(self, batch: Batch, context: Context, blocks: Blocks, labelled: Labelled, weight: Tensor) -> Tensor:
        """`weight` is that of each labelled draft's block. Gives the group's share of the loss and of the accuracy."""
        weights = self.weights
        on_host = labelled.places, labelled.anchors, weight, weight * (labelled.steps == 0)
        places, anchors, block_shares, first_shares = (each.to(weights.device, non_blocking=True) for each in on_host)
        states = selected(weights.backbone.run(context, blocks), places)
        transitions = weights.transitions(states, batch.tokens[anchors])
        scored = score(weights, batch, states, transitions, labelled, block_shares, self._settings)

        shares = scored.shares
        small_losses = torch.zeros_like(shares)
        if self.model.confidence_head:
            small_losses = small_losses + confidence_losses(weights, states, transitions, scored.acceptance)
        if self._state_metric is not None:
            gap = states - batch.teacher_states[anchors]
            gap = gap if self._markov_basis is None else gap + transitions @ self._markov_basis.T
            small_losses = small_losses + (gap @ self._state_metric * gap).sum(1)
        roots = (states, scored.d_states), (transitions, scored.d_transitions), (small_losses, shares)
        outputs, gradients = zip(*(pair for pair in roots if pair[0].requires_grad), strict=True)
        torch.autograd.backward(outputs, gradients)
        hits = scored.guesses == batch.labels[anchors]
        return torch.stack([(scored.losses + small_losses.detach() * shares).sum(), (hits * first_shares).sum()])


def _draw_anchors(batch: Batch, most: int, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Draws up to `most` anchors of each sample, by its own seed, so that ranks, batching and a resume change nothing.

    Also gives, at every anchor, how many a drawn one of its sample stands for. So all output tokens weigh the same.
    """
    drawn = []
    counts = torch.tensor(batch.anchor_counts)
    for anchors, seed in zip(torch.arange(len(batch.spans)).split(batch.anchor_counts), seeds, strict=True):
        drawn.append(anchors[torch.randperm(len(anchors), generator=torch.Generator().manual_seed(seed))[:most]])
    return torch.cat(drawn).sort().values, (counts / counts.clamp(max=most)).repeat_interleave(counts)


def _with_noise(batch: Batch, sizes: Tensor, seeds: Sequence[int]) -> Batch:
    noise = gaussian_like(batch.aux, batch.row_counts, seeds)
    return replace(batch, aux=batch.aux.addcmul(noise, sizes))
