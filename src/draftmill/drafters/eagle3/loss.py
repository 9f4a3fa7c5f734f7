"""Soft cross-entropy against the target, over the draft vocabulary."""

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.batch import Batch, at_step
from draftmill.drafters.eagle3.kernels import widened
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.unroll import unroll

STEP_DECAY = 0.8


def summed_loss(
    model: Eagle3Model, embedding: Tensor, teacher_head: Tensor, batch: Batch, steps: int
) -> tuple[Tensor, Tensor]:
    """The loss summed over rows, and how many rows drafted the generated token at step 0.

    It is a sum so that the caller can divide by the supervised rows of the whole global batch.
    `teacher_head` is the target's head at the draft vocabulary: [draft vocabulary, hidden].
    """
    with torch.no_grad():
        teacher = widened(F.linear(batch.teacher_states, teacher_head)).softmax(-1)  # [supervised, draft vocabulary]
    losses = []
    for step, logits in enumerate(unroll(model, embedding, batch, steps)):
        if step == 0:
            # In target ids, so that a wrong vocabulary map shows.
            correct = (model.target_ids(logits.argmax(-1)) == batch.labels).sum()
        row_losses = F.cross_entropy(widened(logits), at_step(teacher, step), reduction="none")
        losses.append(STEP_DECAY**step * (row_losses * (batch.steps_left > step)).sum())
    return torch.stack(losses).sum(), correct
