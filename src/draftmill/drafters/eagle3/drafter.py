"""A trained EAGLE-3 model at work: token by token as an engine runs it, or replayed over stored states."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor

from draftmill.devices import compute_dtype
from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.drafters.eagle3.batch import at_step, pack
from draftmill.drafters.eagle3.layer import Layer
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.trees import Context, likeliest
from draftmill.drafters.eagle3.unroll import unroll
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.drafters.protocol import Draft, DraftShape, Sampler
from draftmill.nn.fused import widened
from draftmill.store.states import SampleStates


class Eagle3Drafter:
    def __init__(self, model: Eagle3Model, embedding: Tensor, device: torch.device) -> None:
        self.host_embedding, self._embedding = embedding.cpu(), embedding.to(device, compute_dtype(device))
        self.weights = WorkingWeights(model.to(device), self._embedding.dtype)
        self._tree: DraftShape | None = None
        self._sampler: Sampler | None = None

    @property
    def layers(self) -> Sequence[int]:
        return self.weights.model.config.layers

    def drafting(self, how: DraftShape | Sampler) -> Self:
        """The same drafter, whose sessions draft trees of that shape, or sample their chains."""
        other = copy.copy(self)
        other._tree, other._sampler = (how, None) if isinstance(how, DraftShape) else (None, how)
        return other

    def context(self) -> Context:
        return Context(Layer(self.weights), self._embedding)

    @contextmanager
    def session(self) -> Iterator["Eagle3Session"]:
        with uncompiled(self.weights):
            yield Eagle3Session(self.context(), self.weights.model, self._tree, self._sampler)

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        return replay(self.weights, self.host_embedding, samples, draft_length)

    def replay_shapes(
        self, sample: SampleStates, head: Tensor | None, sampler: Sampler
    ) -> dict[tuple[DraftShape, bool], Acceptance]:
        from draftmill.drafters.eagle3 import sweep  # It imports this module.

        fixed = sweep.replay_shapes(self, sample, sweep.CHAINS + sweep.TREES)
        drawn = {} if head is None else sweep.replay_rejection(self, sample, head, sampler)
        return {(shape, False): n for shape, n in fixed.items()} | {(shape, True): n for shape, n in drawn.items()}


def uncompiled(weights: WorkingWeights) -> AbstractContextManager[Any]:
    """Compiling would take longer than an evaluation."""
    return torch.compiler.set_stance("force_eager") if weights.model.d2t.is_cuda else nullcontext()


@torch.no_grad()
def replay(
    weights: WorkingWeights, embedding: Tensor, samples: Sequence[SampleStates], draft_length: int
) -> list[Acceptance]:
    """What a live loop would count on each sample, without running the target.

    The unroll feeds each step the generated token, and a live draft its own guess. The two are the same for as long as
    the draft is right, and nothing after its first mistake counts.
    """
    batch, hits = pack(samples, embedding, weights.model.d2t.device), []
    with uncompiled(weights):
        for step, head_input in enumerate(unroll(weights, batch, draft_length)):
            guesses = weights.model.target_ids(weights.head(head_input).argmax(-1))
            hits.append((guesses == at_step(batch.labels, step)) & (batch.steps_left > step))
    # [supervised]: the accepted length of a draft from each row
    matched = torch.stack(hits).cumprod(0).sum(0).cpu().split(batch.packing.supervised_counts)
    return [walk(rows.tolist(), s.prompt_length, draft_length) for rows, s in zip(matched, samples, strict=True)]


class Eagle3Session:
    def __init__(self, context: Context, model: Eagle3Model, tree: DraftShape | None, sampler: Sampler | None) -> None:
        self._context, self._model, self._tree, self._sampler = context, model, tree, sampler

    @torch.no_grad()
    def propose(self, tokens: Sequence[int], aux: Tensor, length: int) -> Draft:
        # Rows made from the drafter's own states are not kept, even if accepted: the target's replace them.
        self._context.extend(torch.tensor(tokens[-len(aux) :]), aux)
        newest = range(len(self._context) - 1, len(self._context))
        if self._sampler:
            return self._sampled(newest, length, self._sampler)
        steps, topk = (self._tree.steps, self._tree.topk) if self._tree else (length, 1)
        return self._context.grow(newest, steps, likeliest(topk)).draft(length)

    def _sampled(self, newest: range, length: int, sampler: Sampler) -> Draft:
        drawn_from = []

        def choose(logits: Tensor) -> tuple[Tensor, Tensor]:
            drawn_from.append(q := (widened(logits) / sampler.temperature).softmax(-1))
            draft_id = sampler.draw(q)[:, None].to(q.device)
            return q.gather(1, draft_id), draft_id

        tokens = self._context.grow(newest, length, choose).tokens[0].tolist()
        proposal = drawn_from[0].new_zeros(length, len(self._model.t2d))
        proposal[:, self._model.t2d] = torch.cat(drawn_from)
        return Draft(tokens, proposal=proposal)
