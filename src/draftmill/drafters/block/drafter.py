"""A trained block drafter at work: block by block as an engine runs it, or replayed over stored states."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.drafters.block.backbone import Context
from draftmill.drafters.block.batch import Blocks, pack
from draftmill.drafters.block.config import DFLASH
from draftmill.drafters.block.replay import by_likeliest, by_rejection, match_drafts, replay_greedily
from draftmill.drafters.block.weights import WorkingWeights
from draftmill.drafters.protocol import Draft, DraftShape, Sampler
from draftmill.nn.fused import uncompiled
from draftmill.store.states import SampleStates


class BlockDrafter:
    def __init__(self, weights: WorkingWeights, sampler: Sampler | None = None) -> None:
        self.weights, self._config, self._sampler = weights, weights.model.config, sampler
        # As in SGLang, where plain DFlash drafts its likeliest tokens at any temperature.
        self._samples_drafts = self._config.kind != DFLASH

    @property
    def layers(self) -> Sequence[int]:
        return self._config.layers

    def drafting(self, how: Sampler) -> "BlockDrafter":
        return BlockDrafter(self.weights, how) if self._samples_drafts else self

    @contextmanager
    def session(self) -> Iterator["BlockSession"]:
        with uncompiled(self.weights.device):
            yield BlockSession(self.weights, self._sampler)

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        return replay_greedily(self.weights, samples, draft_length)

    def replay_shapes(
        self, sample: SampleStates, head: Tensor | None, sampler: Sampler
    ) -> dict[tuple[DraftShape, bool], Acceptance]:
        weights, lengths = self.weights, range(1, self._config.drafts + 1)
        batch = pack([sample], weights.embedding, weights.device)
        head = head if self._samples_drafts else None
        judge = by_likeliest(weights, batch) if head is None else by_rejection(weights, batch, head, sampler)
        return {
            (DraftShape(length, 1, length + 1), head is not None): walk(matched.tolist(), sample.prompt_length, length)
            for length, matched in zip(lengths, match_drafts(weights, batch, lengths, judge), strict=True)
        }


class BlockSession:
    def __init__(self, weights: WorkingWeights, sampler: Sampler | None) -> None:
        self._weights, self._sampler = weights, sampler
        self._context: Context = []

    @torch.no_grad()
    def propose(self, tokens: Sequence[int], aux: Tensor, length: int) -> Draft:
        weights, anchor = self._weights, len(tokens) - 1
        self._extend(aux.to(weights.device, weights.dtype), anchor)
        embedded = weights.embedding[tokens[-1]].to(weights.device, weights.dtype)
        blocks = Blocks(embedded[None], torch.tensor([0]), torch.tensor([anchor]), torch.tensor([anchor]), length)
        states = weights.backbone.run(self._context, blocks)

        vocabulary, drafted, drawn_from = weights.model.vocabulary, [tokens[-1]], []
        for logits, state in zip(weights.head(states).split(1), states.split(1), strict=True):
            scores = weights.scores(logits, state, torch.tensor(drafted[-1:], device=weights.device))
            if self._sampler:
                drawn_from.append((scores / self._sampler.temperature).softmax(-1))
            drafted.append(
                int(vocabulary[int(self._sampler.draw(drawn_from[-1]) if self._sampler else scores.argmax())])
            )
        if not drawn_from:
            return Draft(drafted[1:])
        proposal = drawn_from[0].new_zeros(length, weights.model.config.vocab_size)
        return Draft(drafted[1:], proposal=proposal.index_copy_(1, vocabulary, torch.cat(drawn_from)))

    def _extend(self, aux: Tensor, anchor: int) -> None:
        new = self._weights.backbone.read_context(aux, torch.arange(anchor - len(aux), anchor, device=aux.device))
        pairs = zip(self._context, new, strict=False)
        self._context = [(torch.cat([k, more_k]), torch.cat([v, more_v])) for (k, v), (more_k, more_v) in pairs] or new
