"""How long a speculative step takes beside a plain one: fitted to what a server measured, or else assumed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from draftmill.recipe import EvaluationSettings

Shape = tuple[int, int, int]
"""Steps, top-k and draft tokens, as SGLang counts them."""


@dataclass(frozen=True)
class StepCosts:
    """Each is a share of a plain step's time."""

    draft: float
    """For each forward pass of the drafter."""
    verify: float
    """For each drafted token."""
    fixed: float = 0
    tree: float = 0
    """For building a tree and verifying under its mask, whatever its size."""
    fitted_at: int | None = None
    """The requests in flight while they were measured."""

    def step_time(self, passes: int, draft_tokens: int, topk: int = 1) -> float:
        return 1 + self.fixed + self.draft * passes + self.verify * (draft_tokens - 1) + self.tree * (topk > 1)

    def describe(self) -> str:
        fixed = f" + {self.fixed:.2g}" if self.fixed else ""
        basis = "evaluation.draft_cost and verify_cost"
        basis = f"fitted to SGLang, {self.fitted_at} requests at a time" if self.fitted_at else basis
        each = f"{self.draft:.2g} a draft step + {self.verify:.2g} a drafted token"
        return f"a step takes 1{fixed} + {each}{f' + {self.tree:.2g} for a tree' if self.tree else ''} ({basis})"


def assumed_costs(settings: EvaluationSettings) -> StepCosts:
    return StepCosts(settings.draft_cost, settings.verify_cost)


def served_shapes(results: Mapping[str, Any]) -> dict[Shape, tuple[float, float]]:
    """Gives the τ, and the speed-up over plain decoding, of each shape that was served."""
    if not (served := results.get("served")):
        return {}
    length, plain = results["draft_length"], served["tokens_per_second_without_drafter"]
    runs = [{**served, "steps": length, "topk": 1, "draft_tokens": length + 1}, *served.get("shapes", ())]
    return {(r["steps"], r["topk"], r["draft_tokens"]): (r["tau"], r["tokens_per_second"] / plain) for r in runs}


def fit_costs(results: Mapping[str, Any], settings: EvaluationSettings, passes: Callable[[int], int]) -> StepCosts:
    """Fits as many costs as the served shapes can tell apart. The rest keep the ratio that the settings assume."""
    if not (served := served_shapes(results)):
        return assumed_costs(settings)
    # [shapes, costs]
    sizes = np.array([[passes(steps), tokens - 1, 1, topk > 1] for steps, topk, tokens in served], dtype=float)
    extra_times = np.array([tau / speed_up - 1 for tau, speed_up in served.values()])
    *_, fixed, tree = apart = np.eye(4)
    assumed = np.array([settings.draft_cost, settings.verify_cost, 0, 0])
    choices = apart, [assumed, fixed, tree], apart[:3], [assumed, fixed], [assumed], [fixed]
    # [unknowns, costs]
    free = next(each for each in map(np.array, choices) if np.linalg.matrix_rank(sizes @ each.T) == len(each))
    draft, verify, constant, for_tree = (_non_negative_fit(sizes @ free.T, extra_times) @ free).tolist()
    return StepCosts(draft, verify, constant, for_tree, results["served"]["concurrency"])


def _non_negative_fit(sizes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Least squares with no amount below zero, where noise would take a small one. It tries each set of unknowns."""
    masks = product((0, 1), repeat=sizes.shape[1])
    fits: list[np.ndarray] = [np.linalg.lstsq(sizes * mask, times)[0].clip(0) * mask for mask in masks]
    return min(fits, key=lambda amounts: float(np.linalg.norm(sizes @ amounts - times)))
