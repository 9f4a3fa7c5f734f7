"""One optimizer step, and the state that a checkpoint must hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftmill.devices import compute_dtype, mixed_precision
from draftmill.drafters.eagle3.batch import pack
from draftmill.drafters.eagle3.loss import summed_loss
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.errors import TrainingError
from draftmill.store.states import SampleStates

ADAM_BETAS = (0.9, 0.95)
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Schedule:
    peak_learning_rate: float
    warmup: float
    total_steps: int

    def learning_rate(self, step: int) -> float:
        warmup_steps = math.floor(self.warmup * self.total_steps)
        if step < warmup_steps:
            return self.peak_learning_rate * (step + 1) / warmup_steps
        decayed = (step - warmup_steps) / (self.total_steps - warmup_steps)
        return self.peak_learning_rate * (1 + math.cos(math.pi * decayed)) / 2


class Trainer:
    """Master weights stay in fp32. `embedding` and `target_head` are [vocabulary, hidden], and frozen."""

    def __init__(
        self,
        model: Eagle3Model,
        embedding: Tensor,
        target_head: Tensor,
        schedule: Schedule,
        unroll_steps: int,
        device: torch.device,
    ) -> None:
        self._device, self._dtype = device, compute_dtype(device)
        self._schedule = schedule
        self._unroll_steps = unroll_steps
        self._embedding = embedding.to(device, self._dtype)
        self._teacher_head = target_head[model.t2d.cpu()].to(device, self._dtype)
        self.model = model.to(device)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), betas=ADAM_BETAS, weight_decay=0, fused=True)
        self.history: dict[str, list[float]] = {"loss": [], "accuracy": [], "gradient_norm": [], "learning_rate": []}

    @property
    def steps_done(self) -> int:
        return len(self.history["loss"])

    def step(self, batches: Sequence[Sequence[SampleStates]]) -> None:
        """Every supervised row of `batches` weighs the same, however they are split."""
        rows = sum(len(sample.final) - 1 for samples in batches for sample in samples)
        totals = torch.zeros(2, device=self._device)
        for samples in batches:
            batch = pack(samples, self._device, self._dtype)
            with mixed_precision(self._device):
                loss, correct = summed_loss(self.model, self._embedding, self._teacher_head, batch, self._unroll_steps)
            (loss / rows).backward()
            totals += torch.stack([loss.detach(), correct]) / rows

        gradient_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM).item()
        mean_loss, accuracy = totals.tolist()
        if not math.isfinite(mean_loss + gradient_norm):
            raise TrainingError(
                f"the loss or its gradient is not finite at step {self.steps_done + 1}; lower training.learning_rate"
            )
        learning_rate = self._schedule.learning_rate(self.steps_done)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        for series, value in zip(
            self.history.values(), (mean_loss, accuracy, gradient_norm, learning_rate), strict=True
        ):
            series.append(value)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self._optimizer.state_dict(), "history": self.history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.history = {name: list(state["history"][name]) for name in self.history}
