"""The `training` keys that decide a training's result, and their defaults for an amount of data and a target's width.

Each rule gives its value at four amounts of data, and is interpolated between them in the logarithm of the tokens. The
first two were measured, as docs/benchmarks.md describes. The last is what published drafters of large models use, and
the third lies between them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from draftmill.errors import RecipeError
from draftmill.nn.losses import Objective
from draftmill.recipe import SettledTraining, TrainingSettings
from draftmill.store.manifest import StageSettings
from draftmill.target import Shape, defaults

TOKENS = (125_000, 500_000, 2_500_000, 100_000_000)
"""Output tokens to train on."""
MUCH_DATA = 30_000_000
"""From here on, a head and a loss that need many tokens take the place of those that suit few."""
MOST_MICRO_BATCHES = 8
"""A step has at most these, unless the recipe has more processes. Up to that, their number changes no result."""
_WIDE = 4096
_SMALLEST_SHARE = 2048
_LARGEST_BATCH = 8192
"""A GPU is slow on fewer tokens than the first, and a large drafter's activations fill it at the second."""
_SMALLEST_TRIAL_BATCH = 256
_HIGHEST_RATE = 3e-3
_WARM_RATE = 0.3
_WARM_EPOCHS = 0.5
"""These are shares of a new drafter's."""


@dataclass(frozen=True)
class Hyperparameters(StageSettings):
    """The defaults here are what a manifest leaves unsaid. A recipe's defaults are in `target/defaults.py`."""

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
    sampled_unroll: bool = False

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
            fp8=bool(settings.fp8),
            share=settings.share,
            logit_cap=shape.logit_cap,
            long_context=settings.long_context,
        )


def by_data(tokens: int, *values: float) -> float:
    """Interpolates between the `values` at `TOKENS`, to two digits."""
    return _two_digits(np.interp(math.log(max(1, tokens)), np.log(TOKENS), values))


def by_data_in_ratio(tokens: int, *values: float) -> float:
    """Interpolates the logarithm of the values, for a setting that changes by factors."""
    return math.exp(np.interp(math.log(max(1, tokens)), np.log(TOKENS), np.log(values)))


def nearest_power_of_two(value: float) -> int:
    return 1 << round(math.log2(value))


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def rate_for(shape: Shape, times_width: float) -> float:
    """A step changes a layer's output in proportion to its width, so the rate falls with that."""
    return min(times_width / shape.hidden_size, _HIGHEST_RATE)


def shared_defaults(settings: TrainingSettings, shape: Shape, tokens: int) -> dict[str, Any]:
    """Gives the rules of every family, which a family's own overrule. The regularisers are those of EAGLE-3."""
    step_tokens = nearest_power_of_two(by_data_in_ratio(tokens, 2048, 2048, 4096, 65_536))
    accumulation = settings.accumulation or _micro_batches(step_tokens, settings.ranks)
    batch_tokens = min(_LARGEST_BATCH, max(_SMALLEST_SHARE, step_tokens // accumulation))
    # A first trial on a hundred prompts would otherwise get two steps an epoch, and learn next to nothing.
    batch_tokens = min(batch_tokens, nearest_power_of_two(max(_SMALLEST_TRIAL_BATCH, tokens / 4)))
    is_random = settings.initialisation == "random" and not settings.init
    return {
        "epochs": round(by_data(tokens, 7, 7, 4, 4)),
        "learning_rate": rate_for(shape, 0.6),
        "batch_tokens": batch_tokens,
        "accumulation": accumulation,
        "loss": "cross_entropy",
        "state_loss": 0 if is_random else by_data(tokens, 9, 8, 3, 0),
        "state_noise": by_data(tokens, 0.4, 0.3, 0.2, 0),
        "weight_decay": by_data(tokens, 3, 2, 0.7, 0),
        "train_head": is_random or tokens >= MUCH_DATA,
        "long_context": 0.25,
    }


def is_bound_by_products(shape: Shape, tokens: int) -> bool:
    """Tells whether a step's time goes to its matrix products, so that fewer or cheaper ones reach a τ sooner.

    With less data or width it goes to the optimizer, and to launching kernels.
    """
    return tokens >= MUCH_DATA and shape.hidden_size >= _WIDE


def for_warm_start(defaults: dict[str, Any]) -> dict[str, Any]:
    """Changes a new drafter's defaults so that a saved one keeps what it has learnt.

    Decay would shrink its weights, and its head need not be the target's, which the loss on states supposes.
    """
    return defaults | {
        "epochs": max(2, round(_WARM_EPOCHS * defaults["epochs"])),
        "learning_rate": _WARM_RATE * defaults["learning_rate"],
        "state_loss": 0,
        "weight_decay": 0,
    }


def _micro_batches(step_tokens: int, ranks: int) -> int:
    most = max(1, step_tokens // _SMALLEST_SHARE)
    return ranks if MOST_MICRO_BATCHES < ranks <= most else min(most, MOST_MICRO_BATCHES)


def as_text(value: object) -> str:
    """Spells a chosen value as a recipe would, with a rate cut to three digits."""
    return f"{value:.3g}" if isinstance(value, float) else str(value).lower()


def describe_chosen(chosen: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {as_text(value)}" for key, value in chosen.items())


def most_micro_batches(settings: TrainingSettings) -> int:
    """Bounds a step's micro-batches, before the amount of data is known."""
    if settings.accumulation and settings.ranks > settings.accumulation:
        raise RecipeError(
            f"training.accumulation: {settings.accumulation} leaves some of {settings.ranks} processes idle; "
            "make it a multiple"
        )
    return settings.accumulation or max(MOST_MICRO_BATCHES, settings.ranks)
