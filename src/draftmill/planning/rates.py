"""Tokens a second for each stage: as measured in this store or a rehearsal, or assumed from the target's size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.planned import PlannedDrafter
from draftmill.drafters.stored import TrainedWith
from draftmill.errors import StoreError
from draftmill.planning.cards import Card, card_of_this_host, recognised
from draftmill.planning.disk_budget import Amount
from draftmill.recipe import Recipe
from draftmill.runtime.devices import default_device
from draftmill.runtime.gpus import CPU, card_name
from draftmill.samples.dataset import GeneratedWith
from draftmill.samples.stats import training_stats
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Store
from draftmill.store.manifest import Hardware

ASSUMED_MINUTES = 5
"""This is assumed for a stage whose time hardly grows with the data."""

_Span = tuple[float, float, float]
"""A stretch of work has a start, an end and its tokens."""


@dataclass(frozen=True)
class Rate:
    tokens_per_second: float
    assumption: str | None = None


@dataclass(frozen=True)
class _Reference:
    layers: int
    hidden_size: int
    rates: dict[str, float]


# Rounded from docs/benchmarks.md, apart from generation on GPUs, which is a guess.
_CPU = _Reference(30, 576, {"generate": 150, "extract": 350, "validate": 5000, "train": 700})
_GPUS = _Reference(61, 7168, {"generate": 2000, "extract": 27_000, "validate": 42_000, "train": 29_000})
_TOKENIZED_PER_SECOND = 250_000
_MOST_SPEED_UP = 20
_REFERENCE_GPUS = 8
_MOST_EXTRACTED = 30_000
"""One worker handles no more tokens a second, however small the target and however many GPUs feed it."""
_LEAST_BATCH_SECONDS = 0.05
"""The host takes this long to launch a batch's kernels."""


def rehearsal_store(recipe: Recipe) -> Store:
    """Gives the store within the store that holds the manifests of the recipe's last rehearsal."""
    return Store(f"{recipe.store.rstrip('/')}/rehearsals/{recipe.name}")


class StageRates:
    """`generate` counts output tokens, `tokenize` prompt tokens, and the others both."""

    def __init__(self, workspace: Workspace, card: Card | None = None, *, runs_here: bool = False) -> None:
        """With a `card`, all is assumed, so that the plans for different cards can be compared.

        Unless the recipe `runs_here`, one with a server is taken to be meant for a host with GPUs.
        """
        self._recipe = workspace.recipe
        self._store = workspace.store
        self._target = workspace.target
        self._rehearsal = rehearsal_store(self._recipe)
        self._hardware = workspace.engine_hardware
        self._trains_on = card_name()
        self._measured = () if card else (self._store, self._rehearsal)
        self._trainings = cache(lambda store: store.of_stage("train"))
        self.of = cache(self._measured_or_assumed)
        self._card = card or card_of_this_host()
        is_for_gpus = bool(card) or (self._recipe.engine.is_server and not runs_here)
        self.on_gpus = is_for_gpus or default_device().type == "cuda"

    def of_training(self, drafter: PlannedDrafter) -> Rate:
        for store in self._measured:
            if earlier := self._earlier_training(store, drafter):
                return earlier if store is self._store else _rehearsed("train", earlier.tokens_per_second)
        settled = drafter.settled
        most = settled.ranks * settled.batch_tokens / _LEAST_BATCH_SECONDS if self.on_gpus else math.inf
        return self._assumed("train", settled.ranks / drafter.training_cost.relative_time, most)

    def during_training(self, drafter: PlannedDrafter) -> list[Rate]:
        """Online, the engine and the checks work beside a training, and the slowest of them sets the pace."""
        beside = ("extract", "validate") if self._recipe.extraction.is_online else ()
        return [self.of_training(drafter), *map(self.of, beside)]

    def _measured_or_assumed(self, stage: str) -> Rate:
        for store in self._measured:
            spans: dict[Hardware, list[_Span]] = defaultdict(list)
            for hardware, span in self._spans(store, stage):
                spans[hardware].append(span)
            for hardware in sorted(spans, key=lambda each: each != self._hardware):
                measured = _over_busy_time(spans[hardware])
                if measured and hardware == self._hardware:
                    return Rate(measured) if store is self._store else _rehearsed(stage, measured)
                if measured and self._can_scale_from(hardware.card):
                    return self._scaled(stage, measured, hardware)
        return self._assumed(stage)

    def _can_scale_from(self, card: str | None) -> bool:
        """A CPU's rate says nothing of a GPU's, nor a GPU's of a CPU's."""
        return card != CPU and self.on_gpus

    def _scaled(self, stage: str, measured: float, hardware: Hardware) -> Rate:
        """Scales the rate of other GPUs to ours."""
        factor = _speed_up(stage, hardware.card, self._hardware.card)
        if (hardware.card is None) == (self._hardware.card is None):  # A count of servers is no count of GPUs.
            factor *= self._hardware.gpus / hardware.gpus
        rate = min(measured * factor, max(measured, _MOST_EXTRACTED) if stage == "extract" else math.inf)
        return Rate(
            rate, f"Estimated: {stage} does {rate:,.0f} tokens/s here, since it did {measured:,.0f} on {hardware}"
        )

    def seconds_of(self, stage: str) -> tuple[float, str]:
        for store, when in ((self._store, "it last did"), (self._rehearsal, "in the rehearsal")):
            if earlier := store.of_stage(stage):
                return earlier[0].manifest.seconds, f"Estimated: {stage} takes as long as {when}"
        return 60 * ASSUMED_MINUTES, f"Assumed: a short stage takes {ASSUMED_MINUTES} minutes"

    def _spans(self, store: Store, stage: str) -> Iterator[tuple[Hardware, _Span]]:
        """Yields each stretch of work. One whose hardware is not recorded counts as ours."""
        for made in store.of_stage(stage):
            with suppress(StoreError):  # Its generations may have been collected.
                work = made.manifest.work
                if work and work.samples and (amount := self._generated(store, made)):
                    tokens = amount.output_tokens if stage == "generate" else amount.tokens
                    samples = amount.samples
                    if stage == "generate":  # The sources' texts have other lengths than the target's answers.
                        tokens -= made.manifest.stats.get("source_tokens", 0)
                        samples -= made.manifest.stats.get("source_texts", 0)
                    end = datetime.fromisoformat(made.manifest.created).timestamp()
                    yield work.hardware or self._hardware, (end - work.seconds, end, tokens * work.samples / samples)

    def _generated(self, store: Store, made: Artifact) -> Amount | None:
        spec = made.manifest.spec
        generations = made if spec.stage == "generate" else store.open(spec.link_to("generate").path)
        settings = GeneratedWith.of(generations.manifest.spec)
        ours = (settings.revision, settings.engine) == (self._target.revision, self._recipe.engine.kind)
        return Amount.generated(generations) if ours and generations.manifest.rows else None

    def _earlier_training(self, store: Store, drafter: PlannedDrafter) -> Rate | None:
        ranks = drafter.settled.ranks
        measured = []
        wanted = _what_costs_time(drafter.config.as_settings(), drafter.hyperparameters, ranks, self._trains_on)
        for made in self._trainings(store):
            trained = TrainedWith.of(made.manifest.spec)
            timing = training_stats(made).get("timing")
            is_alike = (trained.revision, trained.family) == (self._target.revision, drafter.family_name)
            if is_alike and timing and timing["tokens"]:
                card = timing.get("card", self._trains_on)
                if card != self._trains_on and not self._can_scale_from(card):
                    continue
                settings = Hyperparameters.of(made.manifest.spec)
                theirs = _what_costs_time(trained.drafter, settings, timing["ranks"], card)
                busy = timing["seconds"] - timing["waited_seconds"] * trained.online
                rate = timing["tokens"] / busy * ranks / timing["ranks"] * _speed_up("train", card, self._trains_on)
                measured.append(([key for key, value in wanted.items() if theirs[key] != value], rate))
        if not measured:
            return None
        differing, rate = min(measured, key=lambda pair: len(pair[0]))
        note = f"Estimated: the rate of train follows from an earlier one, which differs in {', '.join(differing)}"
        return Rate(rate, note if differing else None)

    def _assumed(self, stage: str, factor: float = 1, most: float = math.inf) -> Rate:
        if stage == "tokenize":
            return Rate(_TOKENIZED_PER_SECOND, f"Assumed: tokenize does {_TOKENIZED_PER_SECOND:,} tokens/s")
        shape = self._target.shape
        reference = _GPUS if self.on_gpus else _CPU
        narrower = reference.hidden_size / shape.hidden_size
        speed_up = {"validate": narrower, "train": narrower**2}.get(
            stage, narrower**2 * reference.layers / shape.num_layers
        )
        if self.on_gpus:
            factor *= self._card.speed_at(stage)
            if self._recipe.engine.launch and stage in ("generate", "extract"):
                factor *= self._hardware.gpus / _REFERENCE_GPUS
        most = min(most, _MOST_EXTRACTED) if stage == "extract" else most
        rate = min(most, reference.rates[stage] * min(speed_up, _MOST_SPEED_UP) * factor)
        where = f"{self._card.name} GPUs" if self.on_gpus else "a CPU"
        return Rate(rate, f"Assumed: {stage} does {rate:,.0f} tokens/s on {where}, from the target's size")


def _speed_up(stage: str, measured_on: str | None, runs_on: str | None) -> float:
    """Where either card is not known, they are taken to be alike."""
    theirs, ours = (recognised(name or "") for name in (measured_on, runs_on))
    return ours.speed_at(stage) / theirs.speed_at(stage) if ours and theirs else 1


def _rehearsed(stage: str, rate: float) -> Rate:
    return Rate(rate, f"Estimated: {stage} does {rate:,.0f} tokens/s, as in the rehearsal; fuller batches are faster")


def _what_costs_time(config: dict[str, Any], settings: Hyperparameters, ranks: int, card: str) -> dict[str, Any]:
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
        "card": card,
    }


def _over_busy_time(spans: Iterable[_Span]) -> float | None:
    """Divides tokens by time. Datasets share the engine, so time in which several ran counts once."""
    tokens = seconds = reached = 0.0
    for start, end, count in sorted(spans):
        tokens += count
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return tokens / seconds if seconds else None
