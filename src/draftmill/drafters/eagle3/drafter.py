"""A trained EAGLE-3 model at work: token by token as an engine runs it, or replayed over stored states."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.devices import compute_dtype, mixed_precision
from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.eagle3.batch import at_step, pack
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.unroll import unroll
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.drafters.protocol import Draft
from draftmill.store.states import SampleStates


class Eagle3Drafter:
    def __init__(self, model: Eagle3Model, embedding: Tensor, device: torch.device) -> None:
        self._model = model.to(device)
        self._host_embedding, self._embedding = embedding.cpu(), embedding.to(device, compute_dtype(device))
        self._weights = WorkingWeights(self._model, self._embedding.dtype)

    @property
    def layers(self) -> Sequence[int]:
        return self._model.config.layers

    @contextmanager
    def session(self) -> Iterator["Eagle3Session"]:
        yield Eagle3Session(self._model, self._embedding)

    @torch.no_grad()
    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        """What a live loop would count on each sample, without running the target.

        The unroll feeds each step the generated token, and a live draft its own guess. The two are the same for as
        long as the draft is right, and nothing after its first mistake counts.
        """
        batch = pack(samples, self._host_embedding, self._embedding.device)
        hits = []
        # Compiling would take longer than the replay.
        with torch.compiler.set_stance("force_eager") if self._embedding.is_cuda else nullcontext():
            for step, head_input in enumerate(unroll(self._weights, batch, draft_length)):
                guesses = self._model.target_ids(self._weights.head(head_input).argmax(-1))
                hits.append((guesses == at_step(batch.labels, step)) & (batch.steps_left > step))
        # [supervised]: the accepted length of a draft from each row
        matched = torch.stack(hits).cumprod(0).sum(0).cpu().split(batch.packing.supervised_counts)
        return [_walk(rows.tolist(), s.prompt_length, draft_length) for rows, s in zip(matched, samples, strict=True)]


def _walk(matched: list[int], prompt_length: int, draft_length: int) -> Acceptance:
    """Only the rows where a step really starts count; an average over all rows would flatter easy stretches."""
    acceptance = Acceptance(draft_length, samples=1)
    row = 0
    while row < len(matched):
        produced = min(matched[row] + 1, len(matched) - row)
        acceptance.record_step(matched[row], produced, context=prompt_length + 1 + row)
        row += produced
    return acceptance


class Eagle3Session:
    def __init__(self, model: Eagle3Model, embedding: Tensor) -> None:
        self._model = model
        self._embedding = embedding
        # [rows, kv_heads, head_dim], for the rows that were made from the target's own states.
        self._keys = self._values = embedding.new_empty(0, model.config.num_kv_heads, model.config.head_dim)

    @torch.no_grad()
    def propose(self, tokens: Sequence[int], aux: Tensor, length: int) -> Draft:
        confirmed = len(self._keys) + len(aux)
        draft: list[int] = []
        with mixed_precision(self._embedding.device):
            state, inputs = self._model.fuse(aux.to(self._embedding)), tokens[-len(aux) :]
            for _ in range(length):
                state, token = self._step(state, inputs)
                draft.append(token)
                inputs = [token]
        # Rows made from the drafter's own states go, even if their tokens are accepted: the target's replace them.
        self._keys, self._values = self._keys[:confirmed], self._values[:confirmed]
        return Draft(draft)

    def _step(self, state: Tensor, tokens: Sequence[int]) -> tuple[Tensor, int]:
        """Add a row for each token, and return the last row's next state and guess."""
        model, layer = self._model, self._model.midlayer
        positions = torch.arange(len(self._keys), len(self._keys) + len(tokens), device=state.device)
        inputs = torch.cat([layer.input_layernorm(self._embedding[list(tokens)]), layer.hidden_norm(state)], dim=-1)
        self._keys = torch.cat([self._keys, model.rotate(model.heads(layer.self_attn.k_proj(inputs)), positions)])
        self._values = torch.cat([self._values, model.heads(layer.self_attn.v_proj(inputs))])
        query = model.rotate(model.heads(layer.self_attn.q_proj(inputs[-1:])), positions[-1:])
        q, k, v = (tensor.transpose(0, 1) for tensor in (query, self._keys, self._values))
        attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1)
        state, head_input = model.finish_step(state[-1:], attended)
        return state, int(model.target_ids(model.lm_head(head_input).argmax(-1)))
