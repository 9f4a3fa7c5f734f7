"""What servers measured, beside plain decoding: the result of `draftmill bench`, and of a run's last step."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Self

from pydantic import BaseModel

from draftmill.engines.registry import DEFAULT_BACKEND, SERVING_BACKENDS
from draftmill.engines.serving import ServingBackend, Speculation
from draftmill.engines.timing import Timing
from draftmill.evaluation.comparison import title_of
from draftmill.evaluation.results import OutputCheck
from draftmill.recipe import LaunchSettings
from draftmill.registry import MTP
from draftmill.store import Artifact, Store

STAGE = "bench"


class Flags(BaseModel):
    """What a server was launched with, beside the target and the drafter."""

    tp: int
    args: tuple[str, ...]

    @property
    def launch(self) -> LaunchSettings:
        return LaunchSettings(tp=self.tp, args=self.args)


class Gain(Timing):
    speed_up: float
    """This is the speed over that of plain decoding at the same load."""


class ServedShape(BaseModel):
    """Holds the speeds of one drafter, served in one way."""

    drafter: str
    source: str
    """The drafter's path in the store, the revision of a saved one, or `mtp` for the target's own head."""
    speculation: Speculation
    flags: Flags
    timings: list[Gain] = []
    outputs: OutputCheck | None = None
    """How its greedy outputs compare with plain decoding's."""
    fault: str | None = None
    """Why it must not be served in this way. It then has no timings."""

    def at(self, load: int) -> Gain:
        return next(timing for timing in self.timings if timing.concurrency == load)

    @property
    def title(self) -> str:
        return f"{title_of(self.drafter)} with {describe_shape(self.speculation)}"


class Speeds(BaseModel):
    revision: str
    """This is the target's revision."""
    engine: str = DEFAULT_BACKEND
    temperature: float
    gpus: list[str]
    plain: list[Timing]
    plain_flags: Flags
    served: list[ServedShape]

    @classmethod
    def of(cls, artifact: Artifact) -> Self:
        return cls.model_validate(artifact.manifest.stats[STAGE])

    @property
    def backend(self) -> ServingBackend:
        return SERVING_BACKENDS[self.engine]

    @property
    def loads(self) -> list[int]:
        return [timing.concurrency for timing in self.plain]

    def nearest_load(self, load: int) -> int:
        return min(self.loads, key=lambda measured: abs(measured - load))

    def ranked(self, load: int) -> list[ServedShape]:
        """Lists the sound ways to serve, the fastest at that load first."""
        return sorted((each for each in self.served if not each.fault), key=lambda each: -each.at(load).speed_up)

    def best(self, load: int) -> ServedShape | None:
        """Gives None where no drafter is faster than plain decoding."""
        return next((each for each in self.ranked(load) if each.at(load).speed_up > 1), None)

    @property
    def stops_paying_at(self) -> int | None:
        """Gives the lowest load from which on no drafter is faster than plain decoding."""
        paying = [load for load in self.loads if self.best(load)]
        return next((load for load in self.loads if load > max(paying, default=0)), None)

    @property
    def where(self) -> str:
        cards = f"{self.plain_flags.launch.gpus} x {self.gpus[0]}" if self.gpus else "a CPU"
        return f"{self.backend.title} on {cards}, at temperature {self.temperature:g}"

    def describe_loads(self) -> str:
        """Names the fastest way to serve at each load, and the load at which drafting stops paying."""
        sentences = [
            f"At {requests(load)}, {best.title} is fastest, at {best.at(load).speed_up:.2f} times."
            for load in self.loads
            if (best := self.best(load))
        ]
        if self.stops_paying_at is None:
            sentences.append(f"Drafting still pays at {requests(self.loads[-1])}, the highest load that was timed.")
        elif sentences:
            sentences.append(f"From {requests(self.stops_paying_at)} on, drafting no longer pays.")
        else:
            sentences.append("Drafting does not pay at any load that was timed.")
        return " ".join(sentences)

    def narrowed_to(self, names: Mapping[str, str]) -> Self:
        """Keeps the drafters of these sources, under these names."""
        kept = [each.model_copy(update={"drafter": names[each.source]}) for each in self.served if each.source in names]
        return self.model_copy(update={"served": kept})


def stored_speeds(store: Store) -> list[Speeds]:
    """Lists them, the newest first."""
    return [Speeds.of(artifact) for artifact in store.of_stage(STAGE)]


def speeds_of(measured: list[Speeds], revision: str, names: Mapping[str, str]) -> Speeds | None:
    """Finds the newest measurement among those that have the most of these drafters. `names` are by their sources.

    The target's own head may be one of them, but a measurement of that alone says nothing of the others.
    """
    narrowed = (each.narrowed_to(names) for each in measured if each.revision == revision)
    own = (each for each in narrowed if any(shape.source != MTP for shape in each.served))
    return max(own, key=lambda each: len({shape.drafter for shape in each.served}), default=None)


def describe_shape(speculation: Speculation) -> str:
    if speculation.adaptive:
        return "a draft that adapts its length"
    steps, topk, draft_tokens = astuple(speculation.shape)
    drafted = f"{draft_tokens - 1} {'sampled' if speculation.sampled else 'drafted'}"
    return f"{drafted} token{'s' * (draft_tokens > 2)}{f' in a tree of depth {steps}' if topk > 1 else ''}"


def requests(load: int) -> str:
    return f"{load} request{'s' * (load > 1)}"
