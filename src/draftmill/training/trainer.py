"""One optimizer step, and the state that a checkpoint must hold."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from draftmill.drafters.family import Trainable
from draftmill.errors import TrainingError
from draftmill.training.muon import Muon

ADAM_BETAS = (0.9, 0.95)
MUON_RATE = 4
"""Times the learning rate. The head starts out right, and wants smaller steps than the layer."""
MAX_GRADIENT_NORM = 1.0
MAX_SKIPPED_IN_A_ROW = 10
MAX_SKIPPED_SHARE = 0.25
MAX_LOSS_GROWTH = 100


@dataclass(frozen=True)
class Schedule:
    peak_learning_rate: float
    warmup: float
    total_steps: int
    cool_down: range | None = None
    """The last steps of a training that ends early. Over them, the rate falls from where it was to 0."""

    def learning_rate(self, step: int) -> float:
        if self.cool_down and step in self.cool_down:
            return self._as_planned(self.cool_down.start) * (self.cool_down.stop - step) / len(self.cool_down)
        return self._as_planned(step)

    def _as_planned(self, step: int) -> float:
        warmup_steps = math.floor(self.warmup * self.total_steps)
        if step < warmup_steps:
            return self.peak_learning_rate * (step + 1) / warmup_steps
        decayed = (step - warmup_steps) / (self.total_steps - warmup_steps)
        return self.peak_learning_rate * (1 + math.cos(math.pi * decayed)) / 2


class Trainer:
    """Takes optimizer steps for any family's model.

    In a process group, every rank holds the whole model, and gradients are summed once for each step.
    """

    def __init__(self, trainable: Trainable[Any], schedule: Schedule, optimizer: str, weight_decay: float) -> None:
        self.trainable = trainable
        self.model = trainable.model
        self.schedule = schedule
        self._gradients = trainable.allocate_gradients()
        self._optimizers = _optimizers(trainable, optimizer, weight_decay)
        self.history: dict[str, list[float]] = {"loss": [], "accuracy": [], "gradient_norm": [], "learning_rate": []}

    @property
    def steps_done(self) -> int:
        return len(self.history["loss"])

    @property
    def steps_skipped(self) -> int:
        return sum(map(math.isnan, self.history["loss"]))

    def compute_gradients(self, batches: Iterable[Any], all_rows: int) -> Tensor:
        """Returns the loss and the accuracy. Each of `all_rows` weighs the same, whichever batch or rank has it."""
        self._gradients.zero_()
        totals = self.trainable.add_gradients(batches, all_rows, self.steps_done)
        if distributed.is_initialized():
            distributed.all_reduce(self._gradients)
            distributed.all_reduce(totals)
        return totals

    def step(self, batches: Iterable[Any], all_rows: int) -> None:
        totals = self.compute_gradients(batches, all_rows)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])
        loss, accuracy, gradient_norm = torch.cat([totals, norm[None]]).tolist()
        learning_rate = self.schedule.learning_rate(self.steps_done)
        if loss and math.isfinite(loss + gradient_norm):  # It is 0 if all the samples were left out.
            if gradient_norm > MAX_GRADIENT_NORM:
                self._gradients *= MAX_GRADIENT_NORM / gradient_norm
            for optimizer in self._optimizers.values():
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * (MUON_RATE if isinstance(optimizer, Muon) else 1)
                optimizer.step()
            self.trainable.refresh()
        else:
            loss = accuracy = gradient_norm = math.nan
        for series, value in zip(self.history.values(), (loss, accuracy, gradient_norm, learning_rate), strict=True):
            series.append(value)

        limit = min(MAX_SKIPPED_IN_A_ROW, self.schedule.total_steps)
        if sum(map(math.isnan, self.history["loss"][-limit:])) == limit:
            raise TrainingError(
                f"the loss or its gradient was not finite in {limit} steps in a row, up to step {self.steps_done}; "
                "lower training.learning_rate"
            )

    def check_has_not_diverged(self) -> None:
        """Judges a training that has ended. Its weights would export and serve like any others."""
        losses = [loss for loss in self.history["loss"] if not math.isnan(loss)]
        ending = losses[-max(1, len(losses) // 10) :]
        if self.steps_skipped > max(1, MAX_SKIPPED_SHARE * self.steps_done):
            sign = f"the loss or its gradient was not finite in {self.steps_skipped} of {self.steps_done} steps"
        elif not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            sign = "its weights are not finite"
        elif losses and min(ending) > MAX_LOSS_GROWTH * max(1, losses[0]):
            sign = f"its loss rose from {losses[0]:.3g} to {ending[-1]:.3g}"
        else:
            return
        raise TrainingError(f"training diverged: {sign}; lower training.learning_rate")

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}
        return {"model": self.model.state_dict(), **optimizers, "history": self.history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state[name])
        self.trainable.refresh()
        self.history = {name: list(state["history"][name]) for name in self.history}


def _optimizers(trainable: Trainable[Any], kind: str, weight_decay: float) -> dict[str, torch.optim.Optimizer]:
    """Makes the optimizers, under their keys in a checkpoint. Only the family's matrices get Muon or decay."""
    matrices = trainable.matrices() if kind == "muon" or weight_decay > 0 else []
    rest = [p for p in trainable.model.parameters() if p.requires_grad and not any(p is m for m in matrices)]
    adam = torch.optim.AdamW(rest, betas=ADAM_BETAS, weight_decay=0, fused=True)
    if kind == "muon":
        return {"optimizer": adam, "muon": Muon(matrices, weight_decay)}
    if matrices:
        adam.add_param_group({"params": matrices, "weight_decay": weight_decay})
    return {"optimizer": adam}
