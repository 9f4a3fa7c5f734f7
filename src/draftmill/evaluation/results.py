"""The types of a drafter's results. They are plain dicts, stored and printed as JSON just as they are described here.

A key is `NotRequired` if only some drafters have it, or if an earlier release did not store it.
"""

from typing import Any, NotRequired, cast

from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from draftmill.drafters.acceptance import AcceptanceSummary, HeldOutSummary
from draftmill.samples.stats import OnlineStats
from draftmill.store import Artifact


class Divergence(TypedDict):
    """The first token at which two greedy outputs differ."""

    sample_id: str
    position: int
    gap: float
    """This is the gap between the two tokens' logits."""


class OutputCheck(TypedDict):
    """Greedy outputs with a drafter, compared with those of plain decoding."""

    samples: int
    identical_outputs: int
    divergences: NotRequired[list[Divergence]]


class LiveSampling(TypedDict):
    temperature: float
    tau: float | None
    steps: int


class LiveCheck(AcceptanceSummary):
    """The draft-and-verify loop on the embedded engine. It has the keys of an `OutputCheck` too."""

    identical_outputs: int
    divergences: NotRequired[list[Divergence]]
    replay_tau: float | None
    sampled: NotRequired[LiveSampling]


class ServedSampling(LiveSampling):
    offline_tau: float | None
    was_greedy: bool
    """Whether the server ignored the temperature."""


class ServedCheck(OutputCheck):
    """The serving gate's measurement. One that is stored has passed, and so has both values of τ."""

    server: NotRequired[str]
    """The engine's title. `server_of` reads it."""
    tau: float
    offline_tau: float
    tolerance: NotRequired[float]
    concurrency: int
    tokens_per_second: float
    tokens_per_second_without_drafter: float
    sampled: NotRequired[ServedSampling]


def server_of(served: ServedCheck) -> str:
    return served.get("server", "SGLang")


class SweptShape(TypedDict):
    steps: int
    topk: int
    draft_tokens: int
    sampled: bool
    """Whether the drafts were drawn from the drafter's distribution."""
    tau: float


class Sweep(TypedDict):
    """The replay of chains and trees of many shapes."""

    samples: int
    temperature: float
    top_p: float
    shapes: list[SweptShape]


class NgramBudget(TypedDict):
    """The n-gram drafter's best settings for one number of draft tokens."""

    tau: float
    settings: dict[str, Any]
    flags: str


class NgramCorpusSize(TypedDict):
    documents: int
    tokens: int


class DrafterResults(HeldOutSummary, total=False):
    family: str
    """It is given where it is not the drafter's name."""

    # A trained drafter has these.
    live: LiveCheck | None
    served: ServedCheck | None
    sweep: Sweep | None
    initial: HeldOutSummary | None
    """The results of the drafter that a warm start began with."""
    engine: str
    seen: int
    """The held-out samples that were left out because an ancestor of the drafter was trained on them."""
    online: OnlineStats

    # The n-gram drafter has these.
    settings: dict[str, Any]
    flags: str
    by_budget: list[NgramBudget]
    corpus: NgramCorpusSize
    tuning_samples: int


Evaluation = dict[str, DrafterResults]
"""An evaluation has each drafter's results, by its name in the recipe."""


class BenchmarkAcceptance(AcceptanceSummary):
    by_category: dict[str, AcceptanceSummary]


class BenchmarkScores(TypedDict):
    source: str
    rows: int
    set_aside: list[str]
    overlapping: int
    drafters: dict[str, BenchmarkAcceptance]


def results_in(measured: Artifact) -> DrafterResults:
    """Reads the results of an evaluate or ngram artifact, whose statistics have them under the family's name."""
    (results,) = measured.manifest.stats.values()
    return cast(DrafterResults, results)
