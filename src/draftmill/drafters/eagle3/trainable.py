"""EAGLE-3's part of a training step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from draftmill.devices import compute_dtype
from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.eagle3.batch import Batch, as_one_conversation, pack
from draftmill.drafters.eagle3.drafter import replay
from draftmill.drafters.eagle3.loss import forward_and_backward
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.noise import with_noise
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.drafters.long_context import stretched_positions
from draftmill.nn.losses import Objective, StateLoss
from draftmill.store.states import SampleStates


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
        seed: int = 0,
    ) -> None:
        self._long_context, self._seed = long_context, seed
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
            )
        self.weights.unfold_gradients()
        return totals

    def refresh(self) -> None:
        self.weights.refresh()

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        return replay(self.weights, self._embedding, samples, draft_length)
