"""The `training` keys that decide a training's result, with every default filled in."""

from dataclasses import dataclass
from typing import Self

from draftmill.nn.losses import Objective
from draftmill.recipe import SettledTraining
from draftmill.store.stage_settings import StageSettings
from draftmill.target import Shape, defaults


@dataclass(frozen=True)
class Hyperparameters(StageSettings):
    """The defaults here are what a manifest leaves unsaid. A recipe's defaults are in `training_defaults.py`."""

    epochs: int
    learning_rate: float
    warmup: float
    batch_tokens: int
    accumulation: int
    unroll_steps: int
    held_out: float
    seed: int
    init: str | None = None
    """The revision of the saved drafter that training starts from."""
    initialisation: str = "head"
    optimizer: str = "adamw"
    objective: Objective = Objective()
    state_loss: float = 0
    state_noise: float = 0
    weight_decay: float = 0
    train_head: bool = True
    validation: float | None = 0
    """None takes half of the held-out share."""
    patience: int = 0
    fp8: bool = False
    share: float = 1
    logit_cap: float | None = None
    """The target's, for the teacher's logits."""
    anchors: int = 0
    draft_weights: str = "decay"
    long_context: float = 0

    @classmethod
    def resolve(cls, settings: SettledTraining, shape: Shape) -> Self:
        return cls(
            epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            warmup=settings.warmup,
            batch_tokens=settings.batch_tokens,
            accumulation=settings.accumulation,
            unroll_steps=settings.unroll_steps,
            held_out=defaults.held_out(settings, shape),
            seed=settings.seed,
            initialisation=cls.initialisation if settings.init else settings.initialisation,
            optimizer=settings.optimizer,
            objective=Objective(settings.loss, settings.teacher_temperature),
            state_loss=settings.state_loss,
            state_noise=settings.state_noise,
            weight_decay=settings.weight_decay,
            train_head=settings.train_head,
            validation=settings.validation if settings.may_choose_epoch else 0,
            patience=settings.patience if settings.may_choose_epoch else 0,
            fp8=settings.fp8,
            share=settings.share,
            logit_cap=shape.logit_cap,
            long_context=settings.long_context,
        )
