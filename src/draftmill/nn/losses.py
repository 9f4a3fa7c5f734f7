"""What a draft distribution q is scored by, against the teacher's p. Gradients are by hand, so no logits are kept.

The LK losses are those of arXiv 2602.23881. They use a = sum(min(p, q)), the chance that a sampled draft is accepted.
Each function takes logits [rows, steps, draft vocabulary], the teacher's [rows, draft vocabulary] and weights
[rows, steps]. It gives the weighted losses, the logits' gradient, and step 0's guesses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftmill.nn.fused import fused, widened

Scored = tuple[Tensor, Tensor, Tensor]

LK_DECAY = 3.0
"""How quickly the hybrid loss leaves KL as acceptance rises: the paper's eta."""
_SMALLEST = 1e-12


@dataclass(frozen=True)
class Objective:
    loss: str = "cross_entropy"
    teacher_temperature: float = 1.0


class StateLoss(NamedTuple):
    """Draws the head's input, times `scale`, towards the target's final state."""

    metric: Tensor  # [hidden, hidden], times the loss's weight
    scale: Tensor  # [hidden]

    def score(self, head_inputs: Tensor, final: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the weighted losses, and the gradient of `head_inputs` [rows, steps, hidden]. `final` is [rows,
        hidden]."""
        gap = head_inputs * self.scale - final[:, None]
        pull = gap @ self.metric * share[..., None]
        return (gap * pull).sum(-1), 2 * pull * self.scale


@fused
def _cross_entropy(logits: Tensor, teacher_logits: Tensor, share: Tensor) -> Scored:
    p, log_q = _distributions(logits, teacher_logits)
    return _scored(logits, -(p * log_q).sum(-1, keepdim=True), log_q.exp() - p, share)


@fused
def _lk_log(logits: Tensor, teacher_logits: Tensor, share: Tensor) -> Scored:
    """-log a"""
    p, log_q = _distributions(logits, teacher_logits)
    acceptance, d_acceptance = _acceptance(p, log_q.exp())
    acceptance = acceptance.clamp(min=_SMALLEST)
    return _scored(logits, -acceptance.log(), -d_acceptance / acceptance, share)


@fused
def _lk_hybrid(logits: Tensor, teacher_logits: Tensor, share: Tensor) -> Scored:
    """KL where a is low, and 1 - a where it is high. Each row has its own blend, so batching changes nothing."""
    p, log_q = _distributions(logits, teacher_logits)
    q = log_q.exp()
    acceptance, d_acceptance = _acceptance(p, q)
    blend = (-LK_DECAY * acceptance).exp()
    divergence = torch.xlogy(p, p).sum(-1, keepdim=True) - (p * log_q).sum(-1, keepdim=True)
    losses = blend * divergence + (1 - blend) * (1 - acceptance)
    return _scored(logits, losses, blend * (q - p) - (1 - blend) * d_acceptance, share)


LOSSES: dict[str, Callable[..., Scored]] = {"cross_entropy": _cross_entropy, "lk_log": _lk_log, "lk_hybrid": _lk_hybrid}


def _distributions(logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
    return widened(teacher_logits).softmax(-1)[:, None], widened(logits).log_softmax(-1)


def _acceptance(p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, steps, 1], and its gradient in the logits: only where q is below p does more of it help."""
    short = q * (q < p)
    return torch.minimum(p, q).sum(-1, keepdim=True), short - q * short.sum(-1, keepdim=True)


def _scored(logits: Tensor, losses: Tensor, d_logits: Tensor, share: Tensor) -> Scored:
    return losses[..., 0] * share, (d_logits * share[..., None]).to(logits.dtype), logits[:, 0].argmax(-1)
