"""Drafting as an engine does it, from many rows at once: a beam of `topk`, and then the best nodes of all it met.

A chain is a beam of one. This follows SGLang's `select_top_k_tokens` and `organize_draft_results`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from draftmill.drafters.eagle3.layer import Layer
from draftmill.drafters.protocol import Draft
from draftmill.nn.fused import widened

Choose = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From logits [nodes, draft vocabulary] to the probabilities and draft ids of each one's children, [nodes, topk]."""


def likeliest(topk: int) -> Choose:
    return lambda logits: widened(logits).softmax(-1).topk(topk)


@dataclass(frozen=True)
class Trees:
    """One from each row. Tensors are [rows, nodes], and nodes are in the order of their depth."""

    tokens: Tensor
    parents: Tensor  # -1 at depth 1
    scores: Tensor  # the drafter's probability of the whole path
    depth_ends: list[int]

    def ranking(self, steps: int) -> Tensor:
        """The nodes down to that depth, the best first. A parent comes before its child even in a tie."""
        return self.scores[:, : self.depth_ends[steps - 1]].argsort(dim=1, descending=True, stable=True)

    def draft(self, size: int) -> Draft:
        """The first row's."""
        kept = sorted(self.ranking(len(self.depth_ends))[0, :size].tolist())
        parents = [-1 if parent < 0 else kept.index(parent) for parent in self.parents[0, kept].tolist()]
        return Draft(self.tokens[0, kept].tolist(), None if parents == list(range(-1, len(kept) - 1)) else parents)

    def path(self, wanted: Tensor) -> Tensor:
        """[rows, steps] -> [rows, steps]: the node that has each wanted token after those before it, or else -2."""
        node, nodes = torch.full_like(wanted[:, :1], -1), []
        for token in wanted.split(1, dim=1):
            found, index = ((self.parents == node) & (self.tokens == token)).max(1, keepdim=True)
            nodes.append(node := index.where(found, -2))
        return torch.cat(nodes, dim=1)


class Context:
    """One request's rows that were made from the target's own states. Row t reads state t and token t + 1."""

    def __init__(self, layer: Layer, embedding: Tensor) -> None:
        self._layer, self._embedding = layer, embedding
        self._keys = self._values = embedding.new_empty(0)  # [rows, kv_heads, width]
        self._newest: tuple[Tensor, Tensor]

    def __len__(self) -> int:
        return len(self._keys)

    def extend(self, tokens: Tensor, aux: Tensor) -> None:
        layer, device = self._layer, self._embedding.device
        embedded, state = self._embedded(tokens.to(device)), layer.fuse(aux.to(self._embedding))
        rope = layer.model.rope_tables(torch.arange(len(self), len(self) + len(tokens), device=device))
        keys, values = layer.keys_and_values(layer.weights.token_kv(embedded), layer.normed_state(state), rope)
        self._keys, self._values = torch.cat([self._keys, keys]), torch.cat([self._values, values])
        self._newest = embedded, state

    def grow(self, rows: range, steps: int, choose: Choose) -> Trees:
        """`rows` are among those that were added last. Each sees none after itself."""
        layer, weights, count = self._layer, self._layer.weights, len(rows)
        positions = torch.arange(rows.start, rows.stop, device=self._embedding.device)
        embedded, state = (x[positions - len(self)] for x in self._newest)  # [count * beam, hidden]
        each = torch.arange(count, device=positions.device)[:, None]
        beam_nodes, beam_scores = torch.full_like(each, -1), torch.ones_like(each, dtype=torch.float32)
        own: list[Tensor] = []  # for each step after the first, [count, beam, 2, kv_heads, width]
        levels, ends = [], [0]
        for step in range(steps):
            beam, normed = beam_nodes.shape[1], layer.normed_state(state)
            rope = layer.model.rope_tables((positions + step).repeat_interleave(beam))
            if step:
                pair = layer.keys_and_values(weights.token_kv(embedded), normed, rope)
                own.append(torch.unflatten(torch.stack(pair, dim=1), 0, (count, beam)))
            q = torch.unflatten(layer.queries(weights.token_q(embedded), normed, rope), 0, (count, beam))
            state, head_input = layer.finish(state, normed, self._attend(q, rows, own).flatten(0, 1))

            chances, draft_ids = choose(weights.head(head_input))
            topk, tokens = draft_ids.shape[1], layer.model.target_ids(draft_ids).view(count, -1)
            scores = (beam_scores[..., None] * chances.view(count, beam, topk)).flatten(1)
            levels.append((tokens, beam_nodes.repeat_interleave(topk, dim=1), scores))
            beam_scores, best = scores.topk(topk)
            beam_nodes, source = ends[-1] + best, (each, best // topk)
            ends.append(ends[-1] + beam * topk)
            embedded = self._embedded(tokens[each, best].flatten())
            state, own = state.view(count, beam, -1)[source].flatten(0, 1), [pair[source] for pair in own]
        tokens, parents, scores = (torch.cat(parts, dim=1) for parts in zip(*levels, strict=True))
        return Trees(tokens, parents, scores, ends[1:])

    def _embedded(self, tokens: Tensor) -> Tensor:
        return self._layer.norm(self._embedding[tokens])

    def _attend(self, q: Tensor, rows: range, own: list[Tensor]) -> Tensor:
        """`q` and the result are [rows, beam, heads, width]. A node sees the context, and its own path."""
        keys, values = self._keys[: rows.stop], self._values[: rows.stop]
        q = torch.unflatten(q * q.shape[-1] ** -0.5, 2, (keys.shape[1], -1))
        every = torch.ones(len(rows), rows.stop, dtype=torch.bool, device=q.device)
        hidden = every.triu(rows.start + 1) | every.tril(rows.start - (self._layer.model.config.window or rows.stop))
        scores = [torch.einsum("rbhgd,thd->rbhgt", q, keys).masked_fill_(hidden[:, None, None, None], -torch.inf)]
        scores += [(q * pair[:, :, 0, :, None]).sum(-1, keepdim=True) for pair in own]
        shares = widened(torch.cat(scores, dim=-1)).softmax(-1).to(q.dtype).split([rows.stop] + [1] * len(own), -1)
        attended = torch.einsum("rbhgt,thd->rbhgd", shares[0], values)
        for share, pair in zip(shares[1:], own, strict=True):
            attended = attended + share * pair[:, :, 1, :, None]
        return attended.flatten(2, 3)
