"""Which drafter to serve, and in which shape, from their acceptance and the time that a step takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.engines.serving import ServingBackend, Speculation
from draftmill.evaluation.comparison import draft_passes, family_of, title_of, trained_only
from draftmill.evaluation.step_costs import StepCosts, assumed_costs, fit_costs, served_shapes
from draftmill.recipe import EvaluationSettings
from draftmill.registry import NGRAM


@dataclass(frozen=True)
class Option:
    steps: int
    topk: int
    draft_tokens: int
    sampled: bool
    """The draft is drawn from the drafter's distribution, and not its likeliest tokens."""
    tau: float
    speed_up: float
    """Over plain decoding."""
    algorithm: str = "EAGLE3"
    basis: Literal["measured", "fitted", "assumed"] = "assumed"
    """Whether the speed-up was served, or is an estimate from fitted or from assumed costs."""

    @property
    def flags(self) -> list[str]:
        """The flags that have SGLang draft in this way."""
        return self.flags_for(SGLANG) or []

    def applied_to(self, speculation: Speculation) -> Speculation:
        return replace(
            speculation, draft_length=self.steps, topk=self.topk, draft_tokens=self.draft_tokens, sampled=self.sampled
        )

    def flags_for(self, backend: ServingBackend) -> list[str] | None:
        shape = self.steps, self.topk, self.draft_tokens
        return backend.shape_flags(*shape, sampled=self.sampled, algorithm=self.algorithm)


def costs_of(evaluation: Mapping[str, Any], settings: EvaluationSettings, name: str) -> StepCosts:
    """The n-gram drafter is never served, so it borrows what another's steps took, apart from the drafting."""
    if name != NGRAM:
        return fit_costs(evaluation[name], settings, partial(draft_passes, name, evaluation[name]))
    others = (costs_of(evaluation, settings, other) for other in trained_only(evaluation))
    return next((costs for costs in others if costs.fitted_at), assumed_costs(settings))


def ranked_options(
    evaluation: Mapping[str, Any], settings: EvaluationSettings, drafter: str | None = None
) -> list[Option]:
    """Ranks a trained drafter's swept shapes, the fastest first. By default it is the first drafter.

    Nodes of one depth are drafted in one pass, so a wider tree costs only in verification.
    """
    name = drafter or next(iter(trained_only(evaluation)), "")
    sweep = evaluation.get(name, {}).get("sweep") or {}
    return _ranked(evaluation, settings, name, sweep["shapes"], is_greedy=not sweep["temperature"]) if sweep else []


def _ranked(
    evaluation: Mapping[str, Any],
    settings: EvaluationSettings,
    name: str,
    shapes: list[dict[str, Any]],
    *,
    is_greedy: bool,
) -> list[Option]:
    results, costs, options = evaluation[name], costs_of(evaluation, settings, name), []
    algorithm = "NGRAM" if name == NGRAM else family_of(name, results).algorithm
    served = served_shapes(results) if is_greedy else {}  # The gate decodes greedily.
    for shape in shapes:
        if measured := served.get((shape["steps"], shape["topk"], shape["draft_tokens"])):
            options.append(Option(**shape, speed_up=measured[1], algorithm=algorithm, basis="measured"))
        else:
            passes = draft_passes(name, results, shape["steps"])
            speed_up = shape["tau"] / costs.step_time(passes, shape["draft_tokens"], shape["topk"])
            basis: Any = "fitted" if costs.fitted_at else "assumed"
            options.append(Option(**shape, speed_up=speed_up, algorithm=algorithm, basis=basis))
    return sorted(options, key=lambda option: (-option.speed_up, option.topk))


def best_option(evaluation: Mapping[str, Any], settings: EvaluationSettings, name: str) -> Option | None:
    """Gives the drafter's fastest shape among those that its export's back end can serve."""
    results = evaluation[name]
    taus = {results["draft_length"]: results["tau"]}
    taus |= {each["settings"]["draft_tokens"] - 1: each["tau"] for each in results.get("by_budget", ())}
    chains = [{"steps": n, "topk": 1, "draft_tokens": n + 1, "sampled": False, "tau": t} for n, t in taus.items() if t]
    options = ranked_options(evaluation, settings, name) or _ranked(evaluation, settings, name, chains, is_greedy=True)
    return next((o for o in options if name == NGRAM or o.flags_for(SERVING_BACKENDS[results["engine"]])), None)


def fastest_on(evaluation: Mapping[str, Any], settings: EvaluationSettings, dataset: str | None = None) -> str | None:
    """Names the fastest drafter on one dataset, or on all. Only the evaluated chain has a τ for each dataset."""
    speeds = {}
    for name, results in evaluation.items():
        if (tau := (results["by_dataset"][dataset] if dataset else results)["tau"]) is None:
            return None
        length, costs = results["draft_length"], costs_of(evaluation, settings, name)
        speeds[name] = tau / costs.step_time(draft_passes(name, results, length), length + 1)
    return max(speeds, key=speeds.__getitem__, default=None)


@dataclass(frozen=True)
class Choice:
    drafter: str | None
    """None if no drafter is faster than plain decoding."""
    options: dict[str, Option]
    """The best of each drafter that the chosen engine can serve, the fastest first."""
    text: str


def choose(evaluation: Mapping[str, Any], settings: EvaluationSettings) -> Choice | None:
    engines = {SERVING_BACKENDS[results["engine"]] for results in trained_only(evaluation).values()}
    names = [name for name in evaluation if name != NGRAM or engines <= {SGLANG}]
    found = [(name, option) for name in names if (option := best_option(evaluation, settings, name))]
    if not found:
        return None
    options = dict(sorted(found, key=lambda pair: -pair[1].speed_up))
    (name, best), *others = options.items()
    if best.speed_up > 1:
        text = f"Serve the {title_of(name)} drafter, with {_describe_shape(best)}: {_describe_speed(best)}."
    else:
        text = "Serve the target without a drafter." + _describe_best(name, best)
    text += "".join(_describe_best(other, option) for other, option in others)
    if best.basis != "measured":
        text += f" The estimate supposes that {costs_of(evaluation, settings, name).describe()}."
    if best.basis == "assumed":
        text += " Those costs suit a large target, and flatter a small one; engine.launch has SGLang measure them."
    if best.speed_up > 1 and best.basis != "measured" and best.topk > 1:
        text += (
            " No server has run this tree, and some attention back ends take none; evaluation.served_shapes tries it."
        )
    return Choice(name if best.speed_up > 1 else None, options, text)


def _describe_best(name: str, option: Option) -> str:
    return f" At its best, with {_describe_shape(option)}, {title_of(name)} gives {_describe_speed(option)}."


def _describe_shape(option: Option) -> str:
    drafted = f"{option.draft_tokens - 1} {'sampled' if option.sampled else 'drafted'}"
    tree = f" in a tree of depth {option.steps}" if option.topk > 1 else ""
    return f"{drafted} token{'s' * (option.draft_tokens > 2)}{tree}"


def _describe_speed(option: Option) -> str:
    kind = "a measured" if option.basis == "measured" else "an estimated"
    return f"τ {option.tau:.2f} and {kind} {option.speed_up:.2f} times the speed of plain decoding"


def cost_model(settings: EvaluationSettings) -> str:
    return assumed_costs(settings).describe()


def shape_advice(evaluation: Mapping[str, Any], settings: EvaluationSettings) -> str | None:
    """Names, for each trained drafter, the best shape that its export's back end can serve."""
    sentences = []
    for name, results in trained_only(evaluation).items():
        if results.get("sweep") and (best := best_option(evaluation, settings, name)):
            flags = " ".join(best.flags_for(SERVING_BACKENDS[results["engine"]]) or ())
            sentences.append(
                f"At temperature {results['sweep']['temperature']:g}, {title_of(name)} does best with {flags}: "
                f"{_describe_speed(best)}."
            )
    return " ".join(sentences) or None
