"""The disk budget: whether the states will fit, before any is extracted."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Self

import torch

from draftmill.drafters.planned import PlannedDrafter
from draftmill.errors import StoreError
from draftmill.recipe import ExtractionSettings
from draftmill.runtime.excerpts import in_bytes
from draftmill.samples.stats import answer_stats
from draftmill.stages.extract import still_to_write
from draftmill.stages.state_shards import extract_spec, layout_of
from draftmill.store import Artifact, Spec, Store
from draftmill.store.states import StatesLayout
from draftmill.target import Shape, Target, defaults

_TRAINING_COPIES = 9
"""The first weights, and during a save two checkpoints, each with the weights, the best ones and up to two moments."""


@dataclass(frozen=True)
class Amount:
    samples: int
    prompt_tokens: int
    output_tokens: int

    @classmethod
    def generated(cls, generations: Artifact) -> Self:
        stats = answer_stats(generations)
        return cls(generations.manifest.rows, stats["prompt_tokens"], stats["output_tokens"])

    @classmethod
    def total(cls, amounts: Iterable["Amount"]) -> Self:
        return cls(*map(sum, zip((0, 0, 0), *map(astuple, amounts), strict=True)))

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def bytes_in(self, layout: StatesLayout) -> int:
        return layout.expected_bytes(self.samples, self.prompt_tokens, self.output_tokens)


def bytes_for_training(drafters: Iterable[PlannedDrafter]) -> int:
    """Bounds what trainings have in the store at once: an unfinished one, beside the others' weights and exports."""
    sizes = sorted(torch.float32.itemsize * each.count_parameters() for each in drafters if each.settled.epochs)
    return _TRAINING_COPIES * sizes[-1] + 2 * sum(sizes[:-1]) if sizes else 0


def check_disk_budget(
    store: Store,
    settings: ExtractionSettings,
    target: Target,
    engine_kind: str,
    generations: Mapping[str, Artifact],
    reserved: int = 0,
) -> None:
    """Raises a StoreError if the states would pass the budget, or leave less than `reserved` bytes free."""
    specs = {name: extract_spec(settings, target, engine_kind, made, name) for name, made in generations.items()}
    unfinished = [] if settings.is_online else [name for name, spec in specs.items() if not store.find(spec)]
    if not unfinished:
        return
    layout = layout_of(settings, target.shape)
    everything = Amount.total(map(Amount.generated, generations.values()))
    free = store.files.free_bytes()
    new = Amount.total(Amount.generated(generations[name]) for name in unfinished)
    if free is not None and new.bytes_in(layout) + reserved > free:
        # Only then is it worth a closer look.
        new = Amount.total(unwritten(store, specs[name], target, generations[name]) for name in unfinished)
    new_bytes = new.bytes_in(layout)
    if reason := shortage(store, settings, target.shape, everything, new_bytes, reserved):
        raise StoreError(f"{reason}\nThe generations are stored, and are kept with another codec or mode.")


def unwritten(store: Store, spec: Spec, target: Target, generations: Artifact) -> Amount:
    requests = still_to_write(store, spec, target, generations)
    return Amount.total(Amount(1, r.prompt_length, len(r.token_ids) - r.prompt_length) for r in requests)


def shortage(
    store: Store, settings: ExtractionSettings, shape: Shape, amount: Amount, new_bytes: int, reserved: int = 0
) -> str | None:
    """Says why the states of `amount` don't fit, and what would. `new_bytes` of them are still to be written."""
    budget = 1e9 * (settings.budget_gb or math.inf)
    on_disk = store.files.free_bytes()
    free = None if on_disk is None else max(0, on_disk - reserved)
    layout = layout_of(settings, shape)
    needed = amount.bytes_in(layout)
    if needed > budget:
        reason = f"the states need {in_bytes(needed)}, and extraction.budget_gb allows {in_bytes(budget)}"
    elif free is not None and new_bytes > free:
        beside = f" beside up to {in_bytes(reserved)} for training's checkpoints" if reserved else ""
        reason = (
            f"the states need {in_bytes(new_bytes)}{beside}, and {store.files.uri()} has {in_bytes(on_disk or 0)} free"
        )
    else:
        return None
    stored = max(0, needed - new_bytes)
    available = min(budget, math.inf if free is None else free + stored)
    codecs = [codec for codec, multiple in defaults.WIDTH_MULTIPLES.items() if shape.hidden_size % multiple == 0]
    sizes = {codec: amount.bytes_in(replace(layout, codec=codec)) for codec in codecs}
    ways = [f"extraction.codec={codec}: {in_bytes(size)}" for codec, size in sizes.items() if size <= available]
    ways.append(f"extraction.mode=online: no states are stored, apart from a buffer of {settings.buffer_gb:g} GB")
    if samples := math.floor(amount.samples * available / needed):
        ways.append(f"lower limits on the datasets: about {samples:,} of the {amount.samples:,} samples")
    condition = f", once `draftmill gc` has freed the {in_bytes(stored)} that are stored" if stored and free else ""
    return "\n  ".join([f"{reason}. These would fit{condition}:", *ways])
