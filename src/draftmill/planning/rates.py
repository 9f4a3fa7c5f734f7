"""Tokens a second for each stage: as measured in this store or a rehearsal, or assumed from the target's size."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.planned import PlannedDrafter
from draftmill.drafters.stored import TrainedWith
from draftmill.errors import StoreError
from draftmill.planning.disk_budget import Amount
from draftmill.planning.hardware import engine_gpus
from draftmill.recipe import Recipe
from draftmill.runtime.devices import default_device
from draftmill.samples.dataset import GeneratedWith
from draftmill.samples.stats import training_stats
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Store

ASSUMED_MINUTES = 5
"""This is assumed for a stage whose time hardly grows with the data."""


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


# Rounded from docs/benchmarks.md, apart from generation on GPUs, which is a guess.
_CPU = _Reference("a CPU", 30, 576, {"generate": 150, "extract": 350, "validate": 5000, "train": 700})
_GPUS = _Reference("GPUs", 61, 7168, {"generate": 2000, "extract": 27_000, "validate": 42_000, "train": 29_000})
_TOKENIZED_PER_SECOND = 250_000
_MOST_SPEED_UP = 20
_REFERENCE_GPUS = 8


def rehearsal_store(recipe: Recipe) -> Store:
    """Gives the store within the store that holds the manifests of the recipe's last rehearsal."""
    return Store(f"{recipe.store.rstrip('/')}/rehearsals/{recipe.name}")


class StageRates:
    """`generate` counts output tokens, `tokenize` prompt tokens, and the others both."""

    def __init__(self, workspace: Workspace) -> None:
        self._recipe = workspace.recipe
        self._store = workspace.store
        self._target = workspace.target
        self._rehearsal = rehearsal_store(self._recipe)
        self._engine_gpus = engine_gpus(workspace)
        self.on_gpus = self._recipe.engine.is_server or default_device().type == "cuda"

    def of_training(self, drafter: PlannedDrafter) -> Rate:
        if earlier := self._earlier_training(self._store, drafter):
            return earlier
        rehearsed = self._earlier_training(self._rehearsal, drafter)
        return (
            _rehearsed("train", rehearsed.tokens_per_second)
            if rehearsed
            else self._assumed("train", drafter.settled.ranks / drafter.training_cost.relative_time)
        )

    def of(self, stage: str) -> Rate:
        if measured := _over_busy_time(self._spans(self._store, stage)):
            return Rate(measured)
        rehearsed = _over_busy_time(self._spans(self._rehearsal, stage))
        return _rehearsed(stage, rehearsed) if rehearsed else self._assumed(stage)

    def seconds_of(self, stage: str) -> tuple[float, str]:
        for store, when in ((self._store, "it last did"), (self._rehearsal, "in the rehearsal")):
            if earlier := store.of_stage(stage):
                return earlier[0].manifest.seconds, f"Estimated: {stage} takes as long as {when}"
        return 60 * ASSUMED_MINUTES, f"Assumed: a short stage takes {ASSUMED_MINUTES} minutes"

    def _spans(self, store: Store, stage: str) -> Iterator[tuple[float, float, float]]:
        """Yields each stretch of work: its start, its end and its tokens."""
        for made in store.of_stage(stage):
            with suppress(StoreError):  # Its generations may have been collected.
                work = made.manifest.work
                if work and work.samples and (amount := self._generated(store, made)):
                    tokens = amount.output_tokens if stage == "generate" else amount.tokens
                    end = datetime.fromisoformat(made.manifest.created).timestamp()
                    yield end - work.seconds, end, tokens * work.samples / amount.samples

    def _generated(self, store: Store, made: Artifact) -> Amount | None:
        spec = made.manifest.spec
        generations = made if spec.stage == "generate" else store.open(spec.link_to("generate").path)
        settings = GeneratedWith.of(generations.manifest.spec)
        ours = (settings.revision, settings.engine) == (self._target.revision, self._recipe.engine.kind)
        return Amount.generated(generations) if ours and generations.manifest.rows else None

    def _earlier_training(self, store: Store, drafter: PlannedDrafter) -> Rate | None:
        ranks = drafter.settled.ranks
        measured = []
        wanted = _what_costs_time(drafter.config.as_settings(), drafter.hyperparameters, ranks)
        for made in store.of_stage("train"):
            trained = TrainedWith.of(made.manifest.spec)
            timing = training_stats(made).get("timing")
            is_alike = (trained.revision, trained.family) == (self._target.revision, drafter.family_name)
            if is_alike and timing and timing["tokens"]:
                theirs = _what_costs_time(trained.drafter, Hyperparameters.of(made.manifest.spec), timing["ranks"])
                busy = timing["seconds"] - timing["waited_seconds"] * trained.online
                rate = timing["tokens"] / busy * ranks / timing["ranks"]
                measured.append(([key for key, value in wanted.items() if theirs[key] != value], rate))
        if not measured:
            return None
        differing, rate = min(measured, key=lambda pair: len(pair[0]))
        note = f"Estimated: train goes at the rate of an earlier one, which differs in {', '.join(differing)}"
        return Rate(rate, note if differing else None)

    def _assumed(self, stage: str, factor: float = 1) -> Rate:
        if stage == "tokenize":
            return Rate(_TOKENIZED_PER_SECOND, f"Assumed: tokenize does {_TOKENIZED_PER_SECOND:,} tokens/s")
        shape = self._target.shape
        reference = _GPUS if self.on_gpus else _CPU
        narrower = reference.hidden_size / shape.hidden_size
        speed_up = {"validate": narrower, "train": narrower**2}.get(
            stage, narrower**2 * reference.layers / shape.num_layers
        )
        if self.on_gpus and stage in ("generate", "extract") and self._recipe.engine.launch:
            # One worker bounds the extraction, however many GPUs feed it.
            share = self._engine_gpus / _REFERENCE_GPUS
            speed_up *= share if stage == "generate" else min(1, share)
        rate = reference.rates[stage] * min(speed_up, _MOST_SPEED_UP) * factor
        return Rate(rate, f"Assumed: {stage} does {rate:,.0f} tokens/s on {reference.where}, from the target's size")


def _rehearsed(stage: str, rate: float) -> Rate:
    return Rate(rate, f"Estimated: {stage} does {rate:,.0f} tokens/s, as in the rehearsal; fuller batches are faster")


def _what_costs_time(config: dict[str, Any], settings: Hyperparameters, ranks: int) -> dict[str, Any]:
    return {
        "drafter": config | {"layers": len(config["layers"])},  # Any layer costs as much as another.
        "unroll_steps": settings.unroll_steps,
        "sampled_unroll": settings.sampled_unroll,
        "anchors": settings.anchors,
        "batch_tokens": settings.batch_tokens,
        "accumulation": settings.accumulation,
        "optimizer": settings.optimizer,
        "fp8": settings.fp8,
        "train_head": settings.train_head,
        "processes": ranks,
    }


def _over_busy_time(spans: Iterable[tuple[float, float, float]]) -> float | None:
    """Divides tokens by time. Datasets share the engine, so time in which several ran counts once."""
    tokens = seconds = reached = 0.0
    for start, end, count in sorted(spans):
        tokens += count
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return tokens / seconds if seconds else None
