"""A model as a step or a draft runs it: working copies of its matrices, beside the target's two tables."""

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.devices import compute_dtype
from draftmill.drafters.block.backbone import Backbone
from draftmill.drafters.block.model import BlockModel
from draftmill.nn.fused import widened
from draftmill.nn.projection import Fp8BackwardHead, Projection
from draftmill.nn.working import Projections
from draftmill.target.logits import capped


class WorkingWeights(Projections):
    """`embedding` and `head` are [vocabulary, hidden]. The embedding stays on the host."""

    def __init__(
        self,
        model: BlockModel,
        embedding: Tensor,
        head: Tensor,
        logit_cap: float | None,
        device: torch.device,
        *,
        fp8: bool = False,
    ) -> None:
        super().__init__(model.to(device), compute_dtype(device), fp8=fp8)
        self.model, self.device, self.embedding, self._logit_cap = model, device, embedding, logit_cap
        self.backbone = Backbone(model, self, embedding)
        self.markov = self.add(model.markov_head.markov_w2, allow_fp8=False) if model.markov_head else None
        rows = head[model.vocabulary.cpu()] if model.config.draft_vocab_size else head
        self._teacher_head = rows.to(device, self.dtype)
        head_type = Fp8BackwardHead if self.takes_fp8(self._teacher_head) else Projection
        self.head = head_type([self._teacher_head], self.dtype)

    @property
    def chunk_rows(self) -> int:
        """Rows of logits at a time. A CPU is fastest with few, and a GPU with many."""
        return max(2, (2**28 if self.device.type == "cuda" else 2**23) // len(self._teacher_head))

    def teacher_logits(self, final_states: Tensor) -> Tensor:
        return capped(F.linear(final_states, self._teacher_head), self._logit_cap)

    def transitions(self, states: Tensor, previous: Tensor) -> Tensor:
        """Gives what the head knows of the token before each draft: [rows, rank]. DFlash's rank is 0."""
        if markov := self.model.markov_head:
            return F.embedding(previous, markov.markov_w1.weight).to(self.dtype)
        if selector := self.model.candidate_selector:
            projected = F.linear(widened(states), selector.hidden_projection.weight)
            return F.embedding(previous, selector.predecessor_codebook) * projected
        return states.new_empty(len(states), 0)

    def rescored(self, logits: Tensor, candidates: Tensor, transitions: Tensor) -> Tensor:
        """Gives DFlash2's scores of these candidates: [rows, candidates]."""
        assert self.model.candidate_selector
        successors = self.model.candidate_selector.successor_codebook[candidates]
        return logits.gather(1, candidates) + torch.einsum("rcd,rd->rc", successors, transitions)

    def scores(self, logits: Tensor, states: Tensor, previous: Tensor) -> Tensor:
        """Gives what drafts are chosen by, from the target's head's `logits` of `states`: [rows, draft vocabulary]."""
        logits, transitions = widened(logits), self.transitions(states, previous)
        if self.markov:
            return logits + self.markov(transitions)
        if self.model.candidate_selector:
            candidates = logits.topk(self.model.config.candidates).indices
            rescored = self.rescored(logits, candidates, transitions)
            return torch.full_like(logits, -torch.inf).scatter_(1, candidates, rescored)
        return logits
