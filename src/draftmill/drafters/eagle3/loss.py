"""The loss against the target, over the draft vocabulary, a chunk of rows at a time.

A chunk's logits give their gradient at once and are dropped, so memory does not grow with rows times vocabulary.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.batch import Batch
from draftmill.drafters.eagle3.unroll import unroll
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.nn.losses import LOSSES, Objective, StateLoss
from draftmill.nn.rows import rolled
from draftmill.target.logits import capped

STEP_DECAY = 0.8
CHUNK_ROWS = 4096
"""Rows of logits at a time, over all unroll steps."""


def forward_and_backward(
    weights: WorkingWeights,
    teacher_head: Tensor,
    batch: Batch,
    steps: int,
    all_rows: int,
    objective: Objective = Objective(),
    state_loss: StateLoss | None = None,
    logit_cap: float | None = None,
) -> Tensor:
    """Adds the batch's share to the gradients, and returns its share of the loss and of step 0's accuracy.

    `all_rows` counts the supervised rows of the whole optimizer step. `teacher_head` is the target's head at the draft
    vocabulary: [draft vocabulary, hidden].
    """
    # Row t at step k learns what row t + k learns at step 0. Rolled to there, all steps share one row of the teacher.
    outputs = enumerate(unroll(weights, batch, steps))
    inputs = torch.stack([rolled(x, step) for step, x in outputs], dim=1)  # [supervised, steps, hidden]
    shares = [(batch.steps_left > step).roll(step) * (STEP_DECAY**step / all_rows) for step in range(steps)]
    totals = torch.zeros(2, device=inputs.device)
    cap = logit_cap and logit_cap / objective.teacher_temperature  # The states are divided first, being smaller.

    with torch.no_grad():
        # The gradient takes the place of the inputs, which nothing else reads.
        d_inputs, count = inputs.detach(), -(-len(inputs) * steps // CHUNK_ROWS)
        per_row = d_inputs, torch.stack(shares, dim=1), batch.teacher_states, batch.labels
        for x, share, teacher_states, labels in zip(*(tensor.chunk(count) for tensor in per_row), strict=True):
            logits, saved = weights.head.forward(x.flatten(0, 1))
            teacher_logits = capped(F.linear(teacher_states / objective.teacher_temperature, teacher_head), cap)
            losses, d_logits, guesses = LOSSES[objective.loss](logits.view(len(x), steps, -1), teacher_logits, share)
            del logits, teacher_logits
            d_x = weights.head.backward(d_logits.flatten(0, 1), saved)
            assert d_x is not None
            if state_loss:
                distances, d_distances = state_loss.score(x, teacher_states, share)
                losses, d_x = losses + distances, d_x.view_as(x) + d_distances
            x.copy_(d_x.view_as(x))
            del d_logits, d_x, saved
            # In target ids, so that a wrong vocabulary map shows.
            totals += torch.stack([losses.sum(), (weights.model.target_ids(guesses) == labels).sum() / all_rows])
    inputs.backward(d_inputs)
    return totals
