"""What a run would do, and what that would cost. It writes nothing, and loads no weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import torch

from draftmill.engines.factory import make_engine
from draftmill.inspection.amounts import Estimate, estimate
from draftmill.inspection.lookup import Lookup, StoredDataset
from draftmill.inspection.rates import Rates
from draftmill.stages.evaluate import evaluate_spec
from draftmill.stages.extract import extract_spec, spec_ahead
from draftmill.stages.room import Amount, drafter_weights, shortage, training_room, unwritten
from draftmill.store import Artifact
from draftmill.target import defaults

# Bytes in Parquet, roughly. They are a thousandth of the states'.
_PER_PROMPT_TOKEN, _PER_OUTPUT_TOKEN, _PER_VERDICT, _PER_CORPUS_TOKEN = 3, 6, 150, 4


@dataclass(frozen=True)
class PlannedStage:
    stage: str
    dataset: str | None
    cached: bool
    samples: int
    tokens: int
    bytes: int
    """That its artifact has, or will have."""
    hours: float
    """Still to go."""
    assumptions: list[str] = field(default_factory=list)
    """Empty if all was measured."""


@dataclass(frozen=True)
class Plan:
    stages: list[PlannedStage]
    bytes: int
    new_bytes: int
    hours: float
    shortage: str | None
    """Why the states would not fit, and what would."""


def plan_run(lookup: Lookup) -> Plan:
    return _Planner(lookup).plan()


class _Planner:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup, self._recipe = lookup, lookup.recipe
        self._store, self._target = lookup.checked.store, lookup.checked.target
        self._rates = Rates(lookup)
        self._rate = cache(self._rates.of)
        self._stored = [lookup.from_prompts(d.name, lookup.prompts(d)) for d in self._recipe.datasets]
        self._estimates = [estimate(lookup, *pair) for pair in zip(self._recipe.datasets, self._stored, strict=True)]
        self._amount = Amount.total(each.amount for each in self._estimates)
        self._written: dict[str, int] = {}
        self._trains = "eagle3" in self._recipe.drafters

    def plan(self) -> Plan:
        stages = [stage for pair in zip(self._stored, self._estimates, strict=True) for stage in self._data(*pair)]
        stages += self._drafters()
        new = {s.stage: 0 for s in stages} | {"extract": -sum(self._written.values())}
        for stage in stages:
            new[stage.stage] += 0 if stage.cached else stage.bytes
        extraction, short = self._recipe.extraction, None
        if new["extract"] > 0 and not extraction.is_online:
            reserved = training_room(self._recipe, self._lookup.checked)
            short = shortage(self._store, extraction, self._target.shape, self._amount, new["extract"], reserved)
        return Plan(stages, sum(s.bytes for s in stages), sum(new.values()), sum(s.hours for s in stages), short)

    def _data(self, stored: StoredDataset, expected: Estimate) -> Iterator[PlannedStage]:
        amount, lengths = expected.amount, [*expected.about_prompts, *expected.about_outputs]

        def row(
            stage: str, made: Artifact | None, tokens: int, size: int, left: float, notes: list[str]
        ) -> PlannedStage:
            if cached := _cached(made, stored.name, amount.samples, tokens):
                return cached
            rate = self._rate(stage)
            notes = [*notes, *filter(None, [rate.assumption if left else None])]
            hours = left * tokens / rate.tokens_per_second / 3600
            return PlannedStage(stage, stored.name, False, amount.samples, tokens, size, hours, notes)

        size = _PER_PROMPT_TOKEN * amount.prompt_tokens
        yield row("tokenize", stored.prompts, amount.prompt_tokens, size, 1, expected.about_prompts)
        unanswered = 1 - expected.answered / max(1, amount.samples)
        size += _PER_OUTPUT_TOKEN * amount.output_tokens
        yield row("generate", stored.generations, amount.output_tokens, size, unanswered, lengths)
        if not self._trains:
            return
        extraction, size, left = self._recipe.extraction, 0, 0.0
        if not extraction.is_online:
            size = amount.states_bytes(self._target.shape, defaults.codec(extraction, self._target.shape))
            left = 1 - self._written_states(stored, expected, size) / max(1, size)
            left = max(0, left - unanswered) if extraction.mode == "one_pass" else left
        zstd = ["Assumed: zstd compresses states 1.4 times"] if extraction.codec == "zstd" and size else []
        yield row("extract", stored.states, amount.tokens, size, left, [*lengths, *zstd])
        yield row("validate", stored.verdicts, amount.tokens, _PER_VERDICT * amount.samples, bool(size), lengths)

    def _written_states(self, stored: StoredDataset, expected: Estimate, size: int) -> int:
        """By a run that did not finish them, or for an earlier version of the dataset."""
        store, target, extraction = self._store, self._target, self._recipe.extraction
        if (stored.states and stored.states.is_whole()) or not store.files.children("extract"):
            return 0
        if stored.generations:
            spec = extract_spec(extraction, target, self._recipe.engine.kind, stored.generations, stored.name)
            written = size - unwritten(store, spec, target, stored.generations).states_bytes(
                target.shape, extraction.codec
            )
        else:
            spec = spec_ahead(store, extraction, target, expected.generations)
            alike = [
                made.path
                for made in store.of_dataset("extract", stored.name)
                if made.manifest.spec.settings == spec.settings
            ]
            most = max(sum(store.files.sizes(path).values()) for path in [store.locate(spec), *alike[:1]])
            written = min(most, size * expected.answered // max(1, expected.amount.samples))
        self._written[stored.name] = written
        return written

    def _drafters(self) -> Iterator[PlannedStage]:
        recipe, shape, amount = self._recipe, self._target.shape, self._amount
        made = {artifact.manifest.spec.stage: artifact for artifact in self._lookup.drafter(self._stored)}

        def short(stage: str, samples: int, tokens: int, size: int) -> PlannedStage:
            seconds, note = self._rates.seconds_of(stage)
            return _cached(made.get(stage), None, samples, tokens) or PlannedStage(
                stage, None, False, samples, tokens, size, seconds / 3600, [note]
            )

        held_out = defaults.held_out(recipe.training, shape)
        measured = round(held_out * amount.samples), round(held_out * amount.tokens)
        if "ngram" in recipe.drafters:
            yield short("ngram", *measured, _PER_CORPUS_TOKEN * min(recipe.ngram.corpus_tokens, amount.output_tokens))
        if not self._trains:
            return
        parameters = drafter_weights(recipe, self._lookup.checked)
        yield self._training(made.get("train"), held_out, torch.float32.itemsize * parameters)
        yield short("export", 0, 0, getattr(torch, self._target.dtype).itemsize * parameters)
        if (corpus := self._lookup.corpus(self._stored)) and "export" in made:
            engine = make_engine(self._target, recipe.engine, None)
            if evaluated := self._store.recorded(evaluate_spec(recipe.evaluation, engine, corpus, made["export"])):
                made["evaluate"] = evaluated
        yield short("evaluate", *measured, 0)

    def _training(self, made: Artifact | None, held_out: float, size: int) -> PlannedStage:
        recipe, pairs = self._recipe, zip(self._recipe.datasets, self._estimates, strict=True)
        tokens = round(recipe.training.epochs * (1 - held_out) * sum(d.weight * e.amount.tokens for d, e in pairs))
        samples = round((1 - held_out) * self._amount.samples)
        if made and (cached := _cached(made, None, made.manifest.rows, made.manifest.stats.get("tokens", tokens))):
            return cached
        # Online, the engine and the checks work beside the trainer, and the slowest sets the pace.
        rates = [
            self._rate(stage)
            for stage in (["train", "extract", "validate"] if recipe.extraction.is_online else ["train"])
        ]
        notes = [note for each in self._estimates for note in (*each.about_prompts, *each.about_outputs)]
        notes += [rate.assumption for rate in rates if rate.assumption]
        if recipe.training.may_choose_epoch:
            notes.append("At most: validation samples are not trained on, and training stops when τ no longer rises")
        hours = tokens / min(rate.tokens_per_second for rate in rates) / 3600
        return PlannedStage("train", None, False, samples, tokens, size, hours, list(dict.fromkeys(notes)))


def _cached(made: Artifact | None, dataset: str | None, samples: int, tokens: int) -> PlannedStage | None:
    if made is None or not made.is_whole():
        return None
    return PlannedStage(made.manifest.spec.stage, dataset, True, samples, tokens, sum(s.size for s in made.shards()), 0)
