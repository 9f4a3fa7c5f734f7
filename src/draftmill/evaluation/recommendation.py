"""Which drafter to serve, and in which shape. A speed comes from a server, or from costs that the user gave."""

from dataclasses import dataclass, replace
from typing import Literal

from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.engines.serving import NGRAM_ALGORITHM, DraftShape, ServingBackend, Speculation
from draftmill.evaluation.comparison import draft_passes, family_of, title_of, trained_only
from draftmill.evaluation.results import Evaluation
from draftmill.evaluation.speeds import ServedShape, Speeds, describe_shape, requests
from draftmill.recipe import EvaluationSettings
from draftmill.registry import MTP, NGRAM

Basis = Literal["measured", "assumed", "unmeasured"]
HOW_TO_MEASURE = "No speed has been measured. `draftmill bench RECIPE` serves each drafter beside plain decoding."
_UNMEASURED_HEAD = "The target's own MTP head has not been timed beside these, and may be faster; bench serves it too."


@dataclass(frozen=True)
class Option(DraftShape):
    """A shape in which a drafter could be served, with its acceptance length and what is known of its speed."""

    sampled: bool
    """The draft is drawn from the drafter's distribution, and not its likeliest tokens."""
    tau: float | None
    speed_up: float | None = None
    """This is the speed over that of plain decoding."""
    algorithm: str = "EAGLE3"
    basis: Basis = "unmeasured"
    """Whether a server gave the speed-up, or it follows from the recipe's costs, or there is none."""
    adaptive: bool = False
    """The server varies the draft's length with the load."""

    def applied_to(self, speculation: Speculation) -> Speculation:
        shaped = speculation.with_shape(self)
        return replace(shaped, sampled=self.sampled, adaptive=self.adaptive)

    def flags_for(self, backend: ServingBackend) -> list[str] | None:
        return backend.draft_flags(self._alone)

    @property
    def description(self) -> str:
        return describe_shape(self._alone)

    @property
    def _alone(self) -> Speculation:
        return self.applied_to(Speculation(self.algorithm, "", self.steps))


@dataclass(frozen=True)
class Choice:
    drafter: str | None
    """The fastest. It is None if plain decoding is, or if nothing says which."""
    options: dict[str, Option]
    """The best of each drafter that the chosen engine can serve, the fastest first."""
    text: str
    verdict: str
    """This is the text without the runners-up and the other loads."""


@dataclass(frozen=True)
class Advisor:
    evaluation: Evaluation
    settings: EvaluationSettings
    speeds: Speeds | None = None
    """These are the same drafters' speeds, under the same names."""
    takes_trees: bool = True
    """Whether a server can verify a tree for this target. If not, the n-gram drafter's replay says nothing of it."""
    has_mtp_head: bool = False

    @property
    def basis(self) -> Basis:
        return "measured" if self.speeds else "assumed" if self.settings.has_costs else "unmeasured"

    def ranked_options(self, drafter: str | None = None) -> list[Option]:
        """Lists a drafter's shapes: by speed-up, and then by τ. By default it is the first trained drafter."""
        name = drafter or next(iter(trained_only(self.evaluation)), None)
        if name is None:
            return []
        sweep = self.evaluation[name].get("sweep")
        options = [self._estimated(name, Option(**shape)) for shape in (sweep["shapes"] if sweep else ())]
        options = [option for option in options if self.takes_trees or option.topk == 1]
        options += [self._measured(shape) for shape in self.served(name)]
        # A shape that was served takes the place of its replay.
        by_shape = {(o.steps, o.topk, o.draft_tokens, o.sampled, o.adaptive): o for o in options}
        return sorted(by_shape.values(), key=lambda option: (-(option.speed_up or 0), -(option.tau or 0), option.topk))

    def served(self, name: str) -> list[ServedShape]:
        """Lists the sound ways in which the drafter was served, the fastest at the recipe's load first."""
        return [each for each in self.speeds.ranked(self._load) if each.drafter == name] if self.speeds else []

    def best_option(self, name: str) -> Option | None:
        """Gives the drafter's fastest shape that its back end can serve, or with no speed the evaluated chain."""
        if self.basis == "measured":
            return next(map(self._measured, self.served(name)), None)
        results = self.evaluation[name]
        taus = {results["draft_length"]: results["tau"]}
        taus |= {each["settings"]["draft_tokens"] - 1: each["tau"] for each in results.get("by_budget", ())}
        chains = [self._estimated(name, Option(n, 1, n + 1, False, tau)) for n, tau in taus.items() if tau]
        if self.basis == "unmeasured":
            return next(iter(chains), None)
        options = self.ranked_options(name) or sorted(chains, key=lambda option: -(option.speed_up or 0))
        return next((o for o in options if name == NGRAM or o.flags_for(SERVING_BACKENDS[results["engine"]])), None)

    def fastest_on(self, dataset: str | None = None) -> str | None:
        """Names the fastest drafter on one dataset, or on all, by the recipe's costs. No server times them apart."""
        if self.basis != "assumed":
            return None
        speeds = {}
        for name, results in self.evaluation.items():
            tau = (results["by_dataset"][dataset] if dataset else results)["tau"]
            if tau is None:
                return None
            length = results["draft_length"]
            speeds[name] = self._estimated(name, Option(length, 1, length + 1, False, tau)).speed_up or 0
        return max(speeds, key=speeds.__getitem__, default=None)

    def choose(self) -> Choice | None:
        engines = {SERVING_BACKENDS[results["engine"]] for results in trained_only(self.evaluation).values()}
        if self.speeds:
            names = [MTP, *self.evaluation]  # It costs nothing, so it wins a tie.
        else:
            names = [name for name in self.evaluation if name != NGRAM or (engines <= {SGLANG} and self.takes_trees)]
        found = [(name, option) for name in names if (option := self.best_option(name))]
        if not found:
            return None
        options = dict(sorted(found, key=lambda pair: -(pair[1].speed_up or 0)))
        (name, best), *others = options.items()
        is_head_timed = self.speeds and any(each.drafter == MTP for each in self.speeds.served)
        caveat = f" {_UNMEASURED_HEAD}" if self.has_mtp_head and not is_head_timed else ""
        if best.speed_up is None:
            return Choice(None, options, HOW_TO_MEASURE + caveat, HOW_TO_MEASURE + caveat)
        if best.speed_up > 1:
            winner = "the target's own MTP head" if name == MTP else f"the {title_of(name)} drafter"
            text = f"Serve {winner}, with {best.description}: {self._describe_speed(best)}."
            verdict = text
        else:
            text = "Serve the target without a drafter."
            verdict = f"{text} The best, {title_of(name)}, gives {self._describe_speed(best)}."
            others = [(name, best), *others]
        for other, option in others:
            text += f" At its best, with {option.description}, {title_of(other)} gives {self._describe_speed(option)}."
        text += f" {self.speeds.describe_loads()}" if self.speeds else f" {self.describe_costs()} {HOW_TO_MEASURE}"
        return Choice(name if best.speed_up > 1 else None, options, text + caveat, verdict + caveat)

    def shape_advice(self) -> str | None:
        """Names, for each trained drafter, the fastest shape that its export's back end can serve."""
        sentences = []
        for name, results in trained_only(self.evaluation).items():
            sweep = results.get("sweep")
            best = self.best_option(name) if sweep else None
            if sweep and best and best.speed_up:
                flags = " ".join(best.flags_for(SERVING_BACKENDS[results["engine"]]) or ())
                temperature = self.speeds.temperature if self.speeds else sweep["temperature"]
                sentences.append(
                    f"At temperature {temperature:g}, {title_of(name)} does best with {flags}: "
                    f"{self._describe_speed(best)}."
                )
        return " ".join(sentences) or None

    def describe_costs(self) -> str:
        return (
            f"By the recipe's costs, a step takes 1 + {self.settings.draft_cost or 0:.2g} a draft step + "
            f"{self.settings.verify_cost or 0:.2g} a drafted token."
        )

    @property
    def _load(self) -> int:
        assert self.speeds
        return self.speeds.nearest_load(self.settings.served_concurrency)

    def _measured(self, served: ServedShape) -> Option:
        speculation = served.speculation
        timing = served.at(self._load)
        shape = speculation.shape
        return Option(
            shape.steps,
            shape.topk,
            shape.draft_tokens,
            speculation.sampled,
            timing.tau,
            timing.speed_up,
            speculation.algorithm,
            "measured",
            speculation.adaptive,
        )

    def _estimated(self, name: str, option: Option) -> Option:
        """Nodes of one depth are drafted in one pass, so a wider tree costs only in verification."""
        results = self.evaluation[name]
        option = replace(option, algorithm=NGRAM_ALGORITHM if name == NGRAM else family_of(name, results).algorithm)
        if self.basis != "assumed" or option.tau is None:
            return option
        drafting = (self.settings.draft_cost or 0) * draft_passes(name, results, option.steps)
        verifying = (self.settings.verify_cost or 0) * (option.draft_tokens - 1)
        return replace(option, speed_up=option.tau / (1 + drafting + verifying), basis="assumed")

    def _describe_speed(self, option: Option) -> str:
        tau = f"τ {option.tau:.2f} and " if option.tau and not option.adaptive else ""
        if option.basis == "measured":
            return f"{tau}a measured {option.speed_up:.2f} times the speed of plain decoding at {requests(self._load)}"
        return f"{tau}an estimated {option.speed_up:.2f} times the speed of plain decoding"
