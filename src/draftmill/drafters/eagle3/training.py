"""EAGLE-3's part of a training step: the loss against the target, over the draft vocabulary.

A chunk's logits give their gradient at once and are dropped, so memory does not grow with rows times vocabulary.

`state_loss` weighs the squared distance from the head's input to the target's final state, at every unroll step. The
distance is whitened, and scaled so that always guessing the mean state scores 1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.eagle3.batch import Batch, as_one_conversation, pack
from draftmill.drafters.eagle3.drafting import replay
from draftmill.drafters.eagle3.model import Eagle3Model, WorkingWeights, unroll
from draftmill.nn.long_context import stretched_positions
from draftmill.nn.losses import LOSSES, Objective, StateLoss
from draftmill.nn.rows import rolled
from draftmill.nn.states import gaussian_like
from draftmill.runtime.devices import compute_dtype
from draftmill.store.states import SampleStates
from draftmill.target.weights import capped

STEP_DECAY = 0.8
CHUNK_ROWS = 4096
"""Rows of logits at a time, over all unroll steps."""


def with_noise(batch: Batch, sizes: Tensor, step: int) -> Batch:
    """Adds noise to the aux states, so that little data can't be learnt by heart. `sizes` is each channel's."""
    packing = batch.packing
    # Unlike that of text, the hash of whole numbers is the same in every process.
    seeds = [
        hash((step, *counts)) % 2**32 for counts in zip(packing.row_counts, packing.supervised_counts, strict=True)
    ]
    noise = gaussian_like(batch.aux, packing.row_counts, seeds)
    return replace(batch, aux=noise.mul_(sizes).add_(batch.aux))


def unrolled_by_label(
    weights: WorkingWeights, batch: Batch, steps: int, first_anchor: int | None
) -> tuple[Tensor, Tensor]:
    """Gives the head's inputs [supervised, drafts, hidden] at the rows of their labels, and each one's weight.

    Row t at step k learns what row t + k learns at step 0. Moved to there, all drafts share one row of the teacher.
    From a `first_anchor` on, only every `steps - 1`th row goes past step 0, and stands for that many. Those rows' later
    labels follow one another with no gap, so every label has two drafts.
    """
    if first_anchor is None:
        outputs = enumerate(unroll(weights, batch, steps))
        shares = [(batch.steps_left > step).roll(step) * STEP_DECAY**step for step in range(steps)]
        return torch.stack([rolled(x, step) for step, x in outputs], dim=1), torch.stack(shares, dim=1)
    stride = steps - 1
    rows = len(batch.supervised)
    anchors = torch.arange(first_anchor, rows, stride, device=batch.supervised.device)

    def in_label_order(by_step: list[Tensor]) -> Tensor:
        later = torch.stack(by_step, dim=1).flatten(0, 1)
        return torch.cat([later.new_zeros(first_anchor + 1, *later.shape[1:]), later])[:rows]

    first, *later = unroll(weights, batch, steps, anchors)
    steps_left = batch.steps_left[anchors]
    share = in_label_order([(steps_left > step) * (stride * STEP_DECAY**step) for step in range(1, steps)])
    return torch.stack([first, in_label_order(later)], dim=1), torch.stack([torch.ones_like(share), share], dim=1)


def forward_and_backward(
    weights: WorkingWeights,
    teacher_head: Tensor,
    batch: Batch,
    steps: int,
    all_rows: int,
    objective: Objective = Objective(),
    state_loss: StateLoss | None = None,
    logit_cap: float | None = None,
    first_anchor: int | None = None,
) -> Tensor:
    """Adds the batch's share to the gradients, and returns its share of the loss and of step 0's accuracy.

    `all_rows` counts the supervised rows of the whole optimizer step. `teacher_head` is the target's head at the draft
    vocabulary: [draft vocabulary, hidden].
    """
    inputs, shares = unrolled_by_label(weights, batch, steps, first_anchor)
    drafts = inputs.shape[1]
    totals = torch.zeros(2, device=inputs.device)
    cap = logit_cap and logit_cap / objective.teacher_temperature  # The states are divided first, being smaller.

    with torch.no_grad():
        # The gradient takes the place of the inputs, which nothing else reads.
        d_inputs = inputs.detach()
        count = -(-len(inputs) * drafts // CHUNK_ROWS)
        per_row = d_inputs, shares / all_rows, batch.teacher_states, batch.labels
        for x, share, teacher_states, labels in zip(*(tensor.chunk(count) for tensor in per_row), strict=True):
            logits, saved = weights.head.forward(x.flatten(0, 1))
            teacher_logits = capped(F.linear(teacher_states / objective.teacher_temperature, teacher_head), cap)
            losses, d_logits, guesses = LOSSES[objective.loss](logits.view(len(x), drafts, -1), teacher_logits, share)
            del logits, teacher_logits
            d_x = weights.head.backward(d_logits.flatten(0, 1), saved)
            assert d_x is not None
            if state_loss:
                distances, d_distances = state_loss.score(x, teacher_states, share)
                losses = losses + distances
                d_x = d_x.view_as(x) + d_distances
            x.copy_(d_x.view_as(x))
            del d_logits, d_x, saved
            # In target ids, so that a wrong vocabulary map shows.
            totals += torch.stack([losses.sum(), (weights.model.target_ids(guesses) == labels).sum() / all_rows])
    inputs.backward(d_inputs)
    return totals


class Eagle3Trainable:
    """`embedding` [vocabulary, hidden] and `teacher_head` [draft vocabulary, hidden] are the target's, and frozen."""

    def __init__(
        self,
        model: Eagle3Model,
        embedding: Tensor,
        teacher_head: Tensor,
        unroll_steps: int,
        device: torch.device,
        *,
        fp8: bool = False,
        objective: Objective = Objective(),
        state_loss: StateLoss | None = None,
        aux_noise: Tensor | None = None,
        logit_cap: float | None = None,
        long_context: float = 0,
        sampled_unroll: bool = False,
        seed: int = 0,
    ) -> None:
        self._long_context, self._seed = long_context, seed
        self._sampled_unroll = sampled_unroll
        dtype = compute_dtype(device)
        self._embedding, self._device = embedding, device
        self._unroll_steps, self._objective, self._logit_cap = unroll_steps, objective, logit_cap
        self._teacher_head = teacher_head.to(device, dtype)
        self._state_loss = StateLoss(*(each.to(device, dtype) for each in state_loss)) if state_loss else None
        self._aux_noise = None if aux_noise is None else aux_noise.to(device, dtype)
        self.model = model.to(device)
        self.weights = WorkingWeights(self.model, dtype, fp8=fp8)

    def matrices(self) -> list[Tensor]:
        return [p for p in self.model.parameters() if p.dim() == 2 and p is not self.model.lm_head.weight]

    def allocate_gradients(self) -> Tensor:
        return self.weights.allocate_gradients()

    def pack(self, samples: Sequence[SampleStates]) -> Batch:
        return pack(samples, self._embedding, self._device)

    def add_gradients(self, batches: Iterable[Batch], all_rows: int, step: int) -> Tensor:
        totals = torch.zeros(2, dtype=self.model.fc.weight.dtype, device=self._device)
        for clean in batches:
            batch = clean if self._aux_noise is None else with_noise(clean, self._aux_noise, step)
            lengths = batch.packing.row_counts, batch.packing.supervised_counts
            context_length = self.model.config.context_length
            positions = stretched_positions(*lengths, context_length, self._long_context, [self._seed, step])
            if positions is not None:
                batch = as_one_conversation(batch, positions)
            totals += forward_and_backward(
                self.weights,
                self._teacher_head,
                batch,
                self._unroll_steps,
                all_rows,
                self._objective,
                self._state_loss,
                self._logit_cap,
                self._first_anchor(batch, step),
            )
        self.weights.unfold_gradients()
        return totals

    def refresh(self) -> None:
        self.weights.refresh()

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        return replay(self.weights, self._embedding, samples, draft_length)

    def _first_anchor(self, batch: Batch, step: int) -> int | None:
        stride = self._unroll_steps - 1
        is_sampled = self._sampled_unroll and len(batch.supervised) >= stride
        return (self._seed + step) % stride if is_sampled else None
