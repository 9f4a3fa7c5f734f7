"""Tokens a second for each stage: as this target has run in this store, and else assumed from its size."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from draftmill.devices import default_device
from draftmill.errors import StoreError
from draftmill.inspection.lookup import Lookup
from draftmill.stages.room import Amount
from draftmill.stages.train import config_to_train
from draftmill.store import Artifact
from draftmill.target import defaults

ASSUMED_MINUTES = 5
"""For a stage whose time hardly grows with the data."""


@dataclass(frozen=True)
class Rate:
    tokens_per_second: float
    assumption: str | None = None


@dataclass(frozen=True)
class _Reference:
    where: str
    layers: int
    hidden_size: int
    rates: dict[str, float]


# Round figures. Only training's were measured: see docs/benchmarks.md.
_CPU = _Reference("a CPU", 30, 576, {"generate": 150, "extract": 350, "validate": 5000, "train": 700})
_GPUS = _Reference("GPUs", 61, 7168, {"generate": 2000, "extract": 20_000, "validate": 10_000, "train": 30_000})
_TOKENIZED_PER_SECOND, _MOST_SPEED_UP = 250_000, 20
_UNSTATED: dict[str, Any] = {"optimizer": "adamw", "fp8": False, "train_head": True}
"""What a training's manifest leaves out."""


class Rates:
    """`generate` counts output tokens, `tokenize` prompt tokens, and the others both."""

    def __init__(self, lookup: Lookup) -> None:
        self._recipe, self._store, self._target = lookup.recipe, lookup.checked.store, lookup.checked.target
        self._start = lookup.checked.start

    def of(self, stage: str) -> Rate:
        if stage == "train":
            return self._training() or self._assumed(stage)
        measured = _over_busy_time(self._spans(stage))
        return Rate(measured) if measured else self._assumed(stage)

    def seconds_of(self, stage: str) -> tuple[float, str]:
        if earlier := self._store.of_stage(stage):
            return earlier[0].manifest.seconds, f"Estimated: {stage} takes as long as it last did"
        return 60 * ASSUMED_MINUTES, f"Assumed: a short stage takes {ASSUMED_MINUTES} minutes"

    def _spans(self, stage: str) -> Iterator[tuple[float, float, float]]:
        """Each stretch of work: its start, its end and its tokens."""
        for made in self._store.of_stage(stage):
            with suppress(StoreError):  # Its generations may have been collected.
                if (work := made.manifest.work) and work.samples and (amount := self._generated(made)):
                    tokens = amount.output_tokens if stage == "generate" else amount.tokens
                    end = datetime.fromisoformat(made.manifest.created).timestamp()
                    yield end - work.seconds, end, tokens * work.samples / amount.samples

    def _generated(self, made: Artifact) -> Amount | None:
        spec = made.manifest.spec
        generations = made if spec.stage == "generate" else self._store.open(spec.upstream[0].path)
        settings = generations.manifest.spec.settings
        ours = (settings["revision"], settings["engine"]) == (self._target.revision, self._recipe.engine.kind)
        return Amount.generated(generations) if ours and generations.manifest.rows else None

    def _training(self) -> Rate | None:
        training, shape = self._recipe.training, self._target.shape
        wanted: dict[str, Any] = {
            "drafter": config_to_train(self._recipe, shape, self._start).as_settings(),
            "unroll_steps": training.unroll_steps,
            "batch_tokens": defaults.batch_tokens(training, shape),
            "accumulation": defaults.accumulation(training, shape),
            "optimizer": training.optimizer,
            "fp8": training.fp8,
            "train_head": defaults.trains_head(training, shape),
            "processes": training.ranks,
        }
        measured = []
        for made in self._store.of_stage("train"):
            settings, timing = _UNSTATED | made.manifest.spec.settings, made.manifest.stats.get("timing")
            if settings["revision"] == self._target.revision and timing and timing["tokens"]:
                settings["drafter"] = settings["drafter"] | {"layers": wanted["drafter"]["layers"]}  # They cost alike.
                settings["processes"] = timing["ranks"]
                busy = timing["seconds"] - timing["waited_seconds"] * ("online" in settings)
                rate = timing["tokens"] / busy * training.ranks / timing["ranks"]
                measured.append(([key for key, value in wanted.items() if settings[key] != value], rate))
        if not measured:
            return None
        differing, rate = min(measured, key=lambda pair: len(pair[0]))
        note = f"Estimated: train goes at the rate of an earlier one, which differs in {', '.join(differing)}"
        return Rate(rate, note if differing else None)

    def _assumed(self, stage: str) -> Rate:
        if stage == "tokenize":
            return Rate(_TOKENIZED_PER_SECOND, f"Assumed: tokenize does {_TOKENIZED_PER_SECOND:,} tokens/s")
        shape = self._target.shape
        on_gpus = self._recipe.engine.kind == "sglang" or default_device().type == "cuda"
        reference = _GPUS if on_gpus else _CPU
        narrower = reference.hidden_size / shape.hidden_size
        speed_up = {"validate": narrower, "train": narrower**2}.get(
            stage, narrower**2 * reference.layers / shape.num_layers
        )
        rate = reference.rates[stage] * min(speed_up, _MOST_SPEED_UP)
        rate *= self._recipe.training.ranks if stage == "train" else 1
        return Rate(rate, f"Assumed: {stage} does {rate:,.0f} tokens/s on {reference.where}, from the target's size")


def _over_busy_time(spans: Iterable[tuple[float, float, float]]) -> float | None:
    """Datasets share the engine, so time in which several ran counts once."""
    tokens = seconds = reached = 0.0
    for start, end, count in sorted(spans):
        tokens += count
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return tokens / seconds if seconds else None
