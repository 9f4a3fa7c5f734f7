"""One optimizer step, and the state that a checkpoint must hold."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from draftmill.devices import compute_dtype
from draftmill.drafters.eagle3.batch import Batch
from draftmill.drafters.eagle3.loss import forward_and_backward
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.muon import Muon
from draftmill.drafters.eagle3.noise import with_noise
from draftmill.drafters.eagle3.objectives import Objective, StateLoss
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.errors import TrainingError

ADAM_BETAS = (0.9, 0.95)
MUON_RATE = 4
"""Times the learning rate. The head starts out right, and wants smaller steps than the layer."""
MAX_GRADIENT_NORM = 1.0
MAX_SKIPPED_IN_A_ROW = 10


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
    """Master weights stay in fp32. `teacher_head` [draft vocabulary, hidden] is the target's, and frozen.

    In a process group, every rank holds the whole model, and gradients are summed once for each step.
    """

    def __init__(
        self,
        model: Eagle3Model,
        teacher_head: Tensor,
        schedule: Schedule,
        unroll_steps: int,
        device: torch.device,
        *,
        fp8: bool = False,
        objective: Objective = Objective(),
        state_loss: StateLoss | None = None,
        aux_noise: Tensor | None = None,
        optimizer: str = "adamw",
        weight_decay: float = 0,
    ) -> None:
        dtype = compute_dtype(device)
        self._schedule = schedule
        self._unroll_steps, self._objective = unroll_steps, objective
        self._teacher_head = teacher_head.to(device, dtype)
        self._state_loss = StateLoss(*(each.to(device, dtype) for each in state_loss)) if state_loss else None
        self._aux_noise = None if aux_noise is None else aux_noise.to(device, dtype)
        self.model = model.to(device)
        self.weights = WorkingWeights(self.model, dtype, fp8=fp8)
        self._gradients = self.weights.allocate_gradients()
        self._optimizers = _optimizers(self.model, optimizer, weight_decay)
        self.history: dict[str, list[float]] = {"loss": [], "accuracy": [], "gradient_norm": [], "learning_rate": []}

    @property
    def steps_done(self) -> int:
        return len(self.history["loss"])

    @property
    def steps_skipped(self) -> int:
        return sum(map(math.isnan, self.history["loss"]))

    def compute_gradients(self, batches: Iterable[Batch], all_rows: int) -> Tensor:
        """Returns the loss and the accuracy. Each of `all_rows` weighs the same, whichever batch or rank has it."""
        self._gradients.zero_()
        totals = self._gradients.new_zeros(2)
        for clean in batches:
            batch = clean if self._aux_noise is None else with_noise(clean, self._aux_noise, self.steps_done)
            totals += forward_and_backward(
                self.weights,
                self._teacher_head,
                batch,
                self._unroll_steps,
                all_rows,
                self._objective,
                self._state_loss,
            )
        self.weights.unfold_gradients()
        if distributed.is_initialized():
            distributed.all_reduce(self._gradients)
            distributed.all_reduce(totals)
        return totals

    def step(self, batches: Iterable[Batch], all_rows: int) -> None:
        totals = self.compute_gradients(batches, all_rows)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])
        loss, accuracy, gradient_norm = torch.cat([totals, norm[None]]).tolist()
        learning_rate = self._schedule.learning_rate(self.steps_done)
        if loss and math.isfinite(loss + gradient_norm):  # It is 0 if all the samples were left out.
            if gradient_norm > MAX_GRADIENT_NORM:
                self._gradients *= MAX_GRADIENT_NORM / gradient_norm
            for optimizer in self._optimizers.values():
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * (MUON_RATE if isinstance(optimizer, Muon) else 1)
                optimizer.step()
            self.weights.refresh()
        else:
            loss = accuracy = gradient_norm = math.nan
        for series, value in zip(self.history.values(), (loss, accuracy, gradient_norm, learning_rate), strict=True):
            series.append(value)

        limit = min(MAX_SKIPPED_IN_A_ROW, self._schedule.total_steps)
        if sum(map(math.isnan, self.history["loss"][-limit:])) == limit:
            raise TrainingError(
                f"the loss or its gradient was not finite in {limit} steps in a row, up to step {self.steps_done}; "
                "lower training.learning_rate"
            )

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}
        return {"model": self.model.state_dict(), **optimizers, "history": self.history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state[name])
        self.weights.refresh()
        self.history = {name: list(state["history"][name]) for name in self.history}


def _optimizers(model: Eagle3Model, kind: str, weight_decay: float) -> dict[str, torch.optim.Optimizer]:
    """By their keys in a checkpoint. The norms and the head are always AdamW's, and never decay."""
    apart = kind == "muon" or weight_decay > 0
    matrices = [p for p in model.parameters() if apart and p.dim() == 2 and p is not model.lm_head.weight]
    rest = [p for p in model.parameters() if p.requires_grad and not any(p is matrix for matrix in matrices)]
    adam = torch.optim.AdamW(rest, betas=ADAM_BETAS, weight_decay=0, fused=True)
    if kind == "muon":
        return {"optimizer": adam, "muon": Muon(matrices, weight_decay)}
    if matrices:
        adam.add_param_group({"params": matrices, "weight_decay": weight_decay})
    return {"optimizer": adam}
