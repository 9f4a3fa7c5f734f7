"""A plan, and the estimate of each of its stages from the datasets' amounts and the rates."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from draftmill.planning.amounts import Estimate
from draftmill.planning.cards import Card
from draftmill.planning.disk_budget import Amount, bytes_for_training, shortage, unwritten
from draftmill.planning.hardware import peak_host_bytes, peak_training_gpu_bytes
from draftmill.planning.rates import StageRates
from draftmill.recipe import STAGES
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.stats import training_stats
from draftmill.stages.graph import nodes_to_run
from draftmill.stages.lookup import Lookup
from draftmill.stages.state_shards import expected_extract_spec, extract_spec, layout_of
from draftmill.stages.step import Node

# Bytes in Parquet, roughly. They are a thousandth of the states'.
_PER_PROMPT_TOKEN = 3
_PER_OUTPUT_TOKEN = 6
_PER_VERDICT = 150
_PER_CORPUS_TOKEN = 4
ON_THE_ENGINE = ("generate", "extract", "validate", "evaluate")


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
    """These are the hours still to go."""
    assumptions: list[str] = field(default_factory=list)
    """Empty if all was measured."""
    drafter: str | None = None
    reused: int = 0
    """The store already has the answers, or the states, of so many of its samples."""


@dataclass(frozen=True)
class StageTotal:
    """What is still to run of a stage, over all datasets and drafters."""

    stage: str
    hours: float
    gpu_hours: float
    bytes: int


@dataclass(frozen=True)
class WorstCase:
    """The run if every answer that is still to be generated reaches `max_new_tokens`."""

    hours: float
    gpu_hours: float
    new_bytes: int
    shortage: str | None


@dataclass(frozen=True)
class WhatIf:
    """The run if one thing were otherwise."""

    condition: str
    hours: float
    gpu_hours: float
    new_bytes: int
    totals: list[StageTotal]


@dataclass(frozen=True)
class ChosenTraining:
    """What the rules choose for a drafter, where its recipe leaves keys of `training` open."""

    drafter: str
    output_tokens: int
    """That it is expected to train on."""
    settings: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    stages: list[PlannedStage]
    bytes: int
    new_bytes: int
    hours: float
    shortage: str | None
    """Why the states would not fit, and what would."""
    totals: list[StageTotal]
    gpu_hours: float
    peak_host_bytes: int
    peak_training_gpu_bytes: int
    training: list[ChosenTraining]
    worst_case: WorstCase | None = None
    problems: list[str] = field(default_factory=list)
    """Why a run would fail on this host."""
    warnings: list[str] = field(default_factory=list)
    mtp_head: str | None = None
    """This says that the target comes with a drafter, if it does."""
    what_ifs: list[WhatIf] = field(default_factory=list)
    budget: str | None = None
    """This says what `budget.gpu_hours` would choose, if no run has chosen yet."""


def answers_of(lookup: Lookup, name: str) -> DatasetChain:
    found = (lookup.find(Node(stage, name)) for stage in ("tokenize", "generate"))
    return DatasetChain(name, [artifact for artifact in found if artifact])


class Planner:
    """Each stage has a method that estimates a node of it, as if that had to run."""

    def __init__(
        self, lookup: Lookup, estimates: Mapping[str, Estimate], card: Card | None, changed: Collection[str] = ()
    ) -> None:
        """Nothing counts as cached that comes from a dataset whose estimate was `changed`."""
        self._changed = changed
        self._lookup = lookup
        workspace = lookup.workspace
        self._workspace = workspace
        self._recipe = workspace.recipe
        self._store = workspace.store
        self._target = workspace.target
        self._rates = StageRates(workspace, card)
        self._estimates = estimates
        self._amount = Amount.total(each.amount for each in self._estimates.values())
        self._drafters = workspace.drafters_for({name: each.amount.output_tokens for name, each in estimates.items()})
        self._held_out = self._workspace.held_out_share
        self._written_states = 0

    def plan(self) -> Plan:
        stages = [self._plan_node(node) for node in nodes_to_run(self._recipe)]
        to_run = [stage for stage in stages if not stage.cached]
        new_states = sum(s.bytes for s in to_run if s.stage == "extract") - self._written_states
        short = None
        if new_states > 0:
            reserved = bytes_for_training(self._drafters.values())
            extraction = self._workspace.extraction
            short = shortage(self._store, extraction, self._target.shape, self._amount, new_states, reserved)
        new_bytes = sum(stage.bytes for stage in to_run) - self._written_states
        totals = [self._total(name, to_run) for name in STAGES if any(stage.stage == name for stage in to_run)]
        on_gpus = self._rates.on_gpus
        return Plan(
            stages,
            bytes=sum(stage.bytes for stage in stages),
            new_bytes=new_bytes,
            hours=sum(stage.hours for stage in stages),
            shortage=short,
            totals=totals,
            gpu_hours=sum(total.gpu_hours for total in totals),
            peak_host_bytes=peak_host_bytes(self._workspace, self._drafters.values(), self._amount, on_gpus=on_gpus),
            peak_training_gpu_bytes=peak_training_gpu_bytes(self._workspace, self._drafters.values()) if on_gpus else 0,
            training=[
                ChosenTraining(entry.name, self._drafters[entry.name].tokens, self._drafters[entry.name].chosen)
                for entry in self._recipe.trained_drafters
            ],
        )

    def _total(self, name: str, to_run: list[PlannedStage]) -> StageTotal:
        own = [stage for stage in to_run if stage.stage == name]
        gpu_hours = sum(stage.hours * self._gpus_held(stage) for stage in own) if self._rates.on_gpus else 0
        return StageTotal(name, sum(stage.hours for stage in own), gpu_hours, sum(stage.bytes for stage in own))

    def _gpus_held(self, stage: PlannedStage) -> int:
        engine = self._recipe.engine.gpus
        if stage.stage == "train":
            return self._drafters[str(stage.drafter)].settled.ranks + engine * self._recipe.extraction.is_online
        return engine if stage.stage in ON_THE_ENGINE else 0

    def _plan_node(self, node: Node) -> PlannedStage:
        estimators: dict[str, Callable[[Node], PlannedStage]] = {
            "tokenize": self._tokenize,
            "generate": self._generate,
            "ngram": self._ngram,
            "extract": self._extract,
            "validate": self._validate,
            "train": self._train,
            "export": self._export,
            "evaluate": self._evaluate,
        }
        planned = replace(estimators.get(node.stage, self._on_held_out)(node), drafter=node.drafter)
        made = self._lookup.find(node)
        is_changed = node.dataset in self._changed if node.dataset else bool(self._changed)
        if made is None or is_changed or not made.is_whole():
            return planned
        if node.stage == "train":
            planned = replace(planned, samples=made.manifest.rows, tokens=training_stats(made)["tokens"])
        return replace(planned, cached=True, bytes=sum(shard.size for shard in made.shards()), hours=0, assumptions=[])

    def _by_rate(self, node: Node, tokens: int, size: int, share_left: float, *notes: str) -> PlannedStage:
        expected = self._estimates[str(node.dataset)]
        rate = self._rates.of(node.stage)
        lengths = [*expected.about_prompts, *(expected.about_outputs if node.stage != "tokenize" else ())]
        assumed = [*lengths, *notes, *([rate.assumption] if share_left and rate.assumption else [])]
        hours = share_left * tokens / rate.tokens_per_second / 3600
        return PlannedStage(node.stage, node.dataset, False, expected.amount.samples, tokens, size, hours, assumed)

    def _short(self, node: Node, samples: int, tokens: int, size: int) -> PlannedStage:
        """Plans a node whose time hardly grows with the data."""
        seconds, note = self._rates.seconds_of(node.stage)
        return PlannedStage(node.stage, node.dataset, False, samples, tokens, size, seconds / 3600, [note])

    def _amount_of(self, node: Node) -> Amount:
        return self._estimates[str(node.dataset)].amount

    def _share_unanswered(self, node: Node) -> float:
        return 1 - self._estimates[str(node.dataset)].answered / max(1, self._amount_of(node).samples)

    def _tokenize(self, node: Node) -> PlannedStage:
        tokens = self._amount_of(node).prompt_tokens
        return self._by_rate(node, tokens, _PER_PROMPT_TOKEN * tokens, 1)

    def _generate(self, node: Node) -> PlannedStage:
        amount = self._amount_of(node)
        size = _PER_PROMPT_TOKEN * amount.prompt_tokens + _PER_OUTPUT_TOKEN * amount.output_tokens
        estimate = self._estimates[str(node.dataset)]
        planned = self._by_rate(node, amount.output_tokens, size, self._share_unanswered(node))
        return replace(planned, reused=max(0, estimate.answered - estimate.with_text))

    def _extract(self, node: Node) -> PlannedStage:
        amount = self._amount_of(node)
        extraction = self._workspace.extraction
        if extraction.is_online:
            return self._by_rate(node, amount.tokens, 0, 0)
        size = amount.bytes_in(layout_of(extraction, self._target.shape))
        written = self._bytes_written(node, size)
        self._written_states += written
        left = 1 - written / max(1, size)
        left = max(0, left - self._share_unanswered(node)) if extraction.mode == "one_pass" else left
        zstd = ["Assumed: zstd compresses states 1.4 times"] if extraction.codec == "zstd" and size else []
        return replace(
            self._by_rate(node, amount.tokens, size, left, *zstd), reused=round(amount.samples * written / max(1, size))
        )

    def _bytes_written(self, node: Node, size: int) -> int:
        """Counts the states that an unfinished run has stored, or a run on an earlier version of the dataset."""
        store = self._store
        target = self._target
        extraction = self._workspace.extraction
        name = str(node.dataset)
        states = self._lookup.find(node)
        if states and name in self._changed:
            return min(size, sum(shard.size for shard in states.whole_shards()))
        if (states and states.is_whole()) or not store.files.children("extract"):
            return 0
        if name not in self._changed and (generations := answers_of(self._lookup, name).find("generate")):
            spec = extract_spec(extraction, target, self._recipe.engine.kind, generations, name)
            return size - unwritten(store, spec, target, generations).bytes_in(layout_of(extraction, target.shape))
        expected = self._estimates[name]
        spec = expected_extract_spec(store, extraction, target, expected.generations)
        alike = [
            made.path for made in store.of_dataset("extract", name) if made.manifest.spec.settings == spec.settings
        ]
        most = max(sum(store.files.sizes(path).values()) for path in [store.locate(spec), *alike[:1]])
        return min(most, size * expected.answered // max(1, expected.amount.samples))

    def _validate(self, node: Node) -> PlannedStage:
        amount = self._amount_of(node)
        return self._by_rate(node, amount.tokens, _PER_VERDICT * amount.samples, not self._recipe.extraction.is_online)

    def _on_held_out(self, node: Node, size: int = 0) -> PlannedStage:
        share, amount = self._held_out, self._amount
        return self._short(node, round(share * amount.samples), round(share * amount.tokens), size)

    def _ngram(self, node: Node) -> PlannedStage:
        tokens = min(self._recipe.ngram.corpus_tokens, self._amount.output_tokens)
        return self._on_held_out(node, _PER_CORPUS_TOKEN * tokens)

    def _train(self, node: Node) -> PlannedStage:
        drafter = self._drafters[str(node.drafter)]
        estimates = self._estimates
        an_epoch = sum(weight * estimates[name].amount.tokens for name, weight in self._recipe.weights.items())
        tokens = round(drafter.settled.share * (1 - self._held_out) * drafter.settled.epochs * an_epoch)
        rates = self._rates.during_training(drafter)
        notes = [note for each in estimates.values() for note in (*each.about_prompts, *each.about_outputs)]
        notes += [rate.assumption for rate in rates if rate.assumption]
        if drafter.settled.may_choose_epoch:
            notes.append("At most: validation samples are not trained on, and training stops when τ no longer rises")
        hours = tokens / min(rate.tokens_per_second for rate in rates) / 3600
        samples = round((1 - self._held_out) * self._amount.samples)
        size = torch.float32.itemsize * drafter.count_parameters()
        return PlannedStage(node.stage, None, False, samples, tokens, size, hours, list(dict.fromkeys(notes)))

    def _evaluate(self, node: Node) -> PlannedStage:
        """Adds the replay of the held-out samples that the last evaluation did not have, at one GPU's training rate."""
        planned = self._on_held_out(node)
        drafter = self._drafters[str(node.drafter)]
        timed = next((made.manifest.rows for made in self._store.of_stage("evaluate")), 0)
        if planned.samples <= timed:
            return planned
        rate = self._rates.of_training(drafter).tokens_per_second / drafter.settled.ranks
        if self._recipe.extraction.is_online:
            rate = min(rate, self._rates.of("extract").tokens_per_second)
        hours = planned.tokens * (1 - timed / planned.samples) / rate / 3600
        note = f"Estimated: evaluate also replays held-out samples at {rate:,.0f} tokens/s"
        return replace(planned, hours=planned.hours + hours, assumptions=[*planned.assumptions, note])

    def _export(self, node: Node) -> PlannedStage:
        parameters = self._drafters[str(node.drafter)].count_parameters()
        return self._short(node, 0, 0, getattr(torch, self._target.dtype).itemsize * parameters)
