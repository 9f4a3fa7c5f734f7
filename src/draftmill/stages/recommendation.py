"""Which shape of draft to serve with, from the sweep's acceptance and a model of a step's time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftmill.engines.sglang.command import shape_flags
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

    @property
    def flags(self) -> list[str]:
        """SGLang's."""
        flags = shape_flags(self.steps, self.topk, self.draft_tokens)
        return [*flags, "--speculative-use-rejection-sampling"] if self.sampled else flags


def ranked_options(evaluation: Mapping[str, Any], settings: EvaluationSettings) -> list[Option]:
    """The fastest first. Nodes of one depth are drafted in one pass, so a wider tree costs only in verification."""
    options = [
        Option(
            **shape,
            speed_up=shape["tau"]
            / (1 + settings.draft_cost * shape["steps"] + settings.verify_cost * (shape["draft_tokens"] - 1)),
        )
        for shape in (evaluation.get("eagle3", {}).get("sweep") or {}).get("shapes", ())
    ]
    return sorted(options, key=lambda option: (-option.speed_up, option.topk))


def cost_model(settings: EvaluationSettings) -> str:
    return (
        f"a step takes 1 + {settings.draft_cost:g} a draft step + {settings.verify_cost:g} a drafted token "
        "(evaluation.draft_cost and verify_cost)"
    )


def shape_advice(evaluation: Mapping[str, Any], settings: EvaluationSettings) -> str | None:
    if not (options := ranked_options(evaluation, settings)):
        return None
    best, results = options[0], evaluation["eagle3"]
    if results["engine"] == "vllm":
        best = next(option for option in options if option.topk == 1 and not option.sampled)
    flags = f"num_speculative_tokens {best.steps}" if results["engine"] == "vllm" else " ".join(best.flags)
    return (
        f"At temperature {results['sweep']['temperature']:g}, EAGLE-3 is fastest with {flags}: τ {best.tau:.2f}, and "
        f"{best.speed_up:.2f} times plain decoding if {cost_model(settings)}."
    )
