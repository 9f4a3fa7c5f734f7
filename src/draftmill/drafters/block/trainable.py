"""A block drafter's part of a training step."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.block.backbone import Context
from draftmill.drafters.block.batch import Batch, Blocks, Labelled, pack
from draftmill.drafters.block.loss import confidence_losses, score
from draftmill.drafters.block.replay import replay_greedily
from draftmill.drafters.block.weights import WorkingWeights
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.long_context import stretched_positions
from draftmill.hashing import digest
from draftmill.nn.rows import selected
from draftmill.store.states import SampleStates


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
    ) -> None:
        self.weights, self.model, self._settings = weights, weights.model, settings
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
        return pack(samples, self.weights.embedding, self.weights.device)

    def add_gradients(self, batches: Iterable[Batch], all_rows: int, step: int) -> Tensor:
        totals = torch.zeros(2, device=self.weights.device)
        for clean in batches:
            seeds = [int(digest([self._settings.seed, step, each]), 16) % 2**32 for each in clean.sample_ids]
            batch = clean if self._aux_noise is None else _with_noise(clean, self._aux_noise, seeds)
            lengths, context_length = (batch.row_counts, batch.anchor_counts), self.model.config.context_length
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
    drawn, counts = [], torch.tensor(batch.anchor_counts)
    for anchors, seed in zip(torch.arange(len(batch.spans)).split(batch.anchor_counts), seeds, strict=True):
        drawn.append(anchors[torch.randperm(len(anchors), generator=torch.Generator().manual_seed(seed))[:most]])
    return torch.cat(drawn).sort().values, (counts / counts.clamp(max=most)).repeat_interleave(counts)


def _with_noise(batch: Batch, sizes: Tensor, seeds: Sequence[int]) -> Batch:
    noise, generator = torch.empty_like(batch.aux), torch.Generator(batch.aux.device)
    for rows, seed in zip(noise.split(batch.row_counts), seeds, strict=True):
        rows.normal_(generator=generator.manual_seed(seed))
    return replace(batch, aux=batch.aux.addcmul(noise, sizes))
