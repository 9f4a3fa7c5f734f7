"""Which shape of draft to serve with, from the sweep's acceptance and a model of a step's time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.engines.serving import ServingBackend
from draftmill.evaluation.comparison import draft_passes, family_of, title_of, trained_only
from draftmill.recipe import EvaluationSettings


@dataclass(frozen=True)
class Option:
    steps: int
    topk: int
    draft_tokens: int
    sampled: bool
    """The draft is drawn from the drafter's distribution, and not its likeliest tokens."""
    tau: float
    speed_up: float
    """Over plain decoding, by the cost model."""
    algorithm: str = "EAGLE3"

    @property
    def flags(self) -> list[str]:
        """The flags that have SGLang draft in this way."""
        return self.flags_for(SGLANG) or []

    def flags_for(self, backend: ServingBackend) -> list[str] | None:
        shape = self.steps, self.topk, self.draft_tokens
        return backend.shape_flags(*shape, sampled=self.sampled, algorithm=self.algorithm)


def ranked_options(
    evaluation: Mapping[str, Any], settings: EvaluationSettings, drafter: str | None = None
) -> list[Option]:
    """Ranks a trained drafter's shapes, the fastest first. By default it is the first drafter.

    Nodes of one depth are drafted in one pass, so a wider tree costs only in verification.
    """
    name = drafter or next(iter(trained_only(evaluation)), "")
    results, options = evaluation.get(name, {}), []
    for shape in (results.get("sweep") or {}).get("shapes", ()):
        drafting = settings.draft_cost * draft_passes(name, results, shape["steps"])
        step_time = 1 + drafting + settings.verify_cost * (shape["draft_tokens"] - 1)
        options.append(Option(**shape, speed_up=shape["tau"] / step_time, algorithm=family_of(name, results).algorithm))
    return sorted(options, key=lambda option: (-option.speed_up, option.topk))


def cost_model(settings: EvaluationSettings) -> str:
    return (
        f"a step takes 1 + {settings.draft_cost:g} a draft step + {settings.verify_cost:g} a drafted token "
        "(evaluation.draft_cost and verify_cost)"
    )


def shape_advice(evaluation: Mapping[str, Any], settings: EvaluationSettings) -> str | None:
    """Names, for each trained drafter, the fastest shape that its export's back end can serve."""
    sentences = []
    for name, results in trained_only(evaluation).items():
        for best in ranked_options(evaluation, settings, name):
            if flags := best.flags_for(SERVING_BACKENDS[results["engine"]]):
                sentences.append(
                    f"At temperature {results['sweep']['temperature']:g}, {title_of(name)} is fastest with "
                    f"{' '.join(flags)}: τ {best.tau:.2f}, and {best.speed_up:.2f} times plain decoding if "
                    f"{cost_model(settings)}."
                )
                break
    return " ".join(sentences) or None
