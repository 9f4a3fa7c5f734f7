"""How many samples and tokens a dataset will have: measured where the store allows, and else assumed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import mean
from typing import Self

import polars as pl

from draftmill.planning.disk_budget import Amount
from draftmill.planning.rates import rehearsal_store
from draftmill.prompts.prompt import Prompt
from draftmill.prompts.reader import Kept, PromptReader
from draftmill.prompts.rows import UnusableRowError
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings
from draftmill.samples.dataset import DatasetChain, GeneratedWith
from draftmill.samples.tables import PROMPTS, read_frame
from draftmill.stages.generate import answered_before, generate_spec
from draftmill.stages.importing import import_spec
from draftmill.stages.source_texts import answered_below
from draftmill.stages.tokenize import encoding_of
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Shard, Spec, Store

ASSUMED_ROWS = 10_000
ASSUMED_PROMPT_TOKENS = 512
ASSUMED_OUTPUT_TOKENS = 1536
_TOKENIZED_PROMPTS = 200


@dataclass(frozen=True)
class Estimate:
    amount: Amount
    answered: int
    """Samples whose answers the store has."""
    about_prompts: list[str]
    about_outputs: list[str]
    """What was assumed or extrapolated."""
    generations: Spec
    with_text: int = 0
    """Of the `answered` samples, so many need no engine, since the source has their answers."""

    def at_longest(self, workspace: Workspace) -> Self:
        """Gives the estimate if every answer that is not stored yet runs to `max_new_tokens`."""
        samples = max(1, self.amount.samples)
        shape = workspace.target.shape
        room = shape.context_length - self.amount.prompt_tokens // samples
        longest = min(workspace.max_new_tokens, room)
        answered = self.answered if self.about_outputs else samples
        tokens = self.amount.output_tokens * answered // samples + (samples - answered) * longest
        return replace(self, amount=replace(self.amount, output_tokens=max(tokens, self.amount.output_tokens)))

    def with_samples(self, samples: int) -> Self:
        """Gives the estimate if the source had that many prompts like these."""
        times = samples / max(1, self.amount.samples)
        amount = Amount(samples, round(times * self.amount.prompt_tokens), round(times * self.amount.output_tokens))
        return replace(self, amount=amount, answered=round(times * self.with_text) + self.answered - self.with_text)

    def regenerating(self, share: float) -> Self:
        """Gives the estimate if the target answered only that share, and the source had the other answers."""
        with_text = round((1 - share) * self.amount.samples)
        return replace(self, answered=with_text) if with_text > self.answered else self


def estimate_amount(workspace: Workspace, dataset: DatasetSettings, stored: DatasetChain) -> Estimate:
    if stored.find("generate"):
        answered = sum(shard.rows for shard in stored.generations.whole_shards())
        return Estimate(Amount.generated(stored.generations), answered, [], [], stored.generations.manifest.spec)
    recipe, store, target = workspace.recipe, workspace.store, workspace.target
    prompts = stored.find("tokenize")
    if dataset.imports_answers:
        amount, notes = _imported(workspace, dataset, prompts)
        spec = import_spec(recipe.generation, target, prompts, dataset.name)
        return Estimate(amount, amount.samples, notes, [], spec, amount.samples)
    spec = generate_spec(workspace, prompts, dataset.name)
    if prompts and prompts.manifest.rows:
        table = read_frame(prompts, ["sample_id", pl.col("prompt_ids").list.len().cast(pl.Int64)], PROMPTS)
        ids = set(table["sample_id"])
        samples = len(table)
        about_prompts = list[str]()
        prompt_tokens = int(table["prompt_ids"].sum())
    else:
        ids, samples, prompt_tokens, about_prompts = _from_the_source(workspace, dataset)
    committed = store.writer(spec).all_committed()
    reused = len(ids & answered_before(store, spec))
    answered = max(sum(shard.rows for shard in committed), reused)
    output_length, about_outputs = _output_length(workspace, dataset.name, committed)
    amount = Amount(samples, prompt_tokens, round(samples * output_length))
    if not dataset.teaches_on_text:
        return Estimate(amount, answered, about_prompts, [about_outputs], spec)
    asked = round(samples * answered_below(workspace, dataset.name))
    answered = max(sum(shard.rows for shard in committed), samples - max(0, asked - reused))
    about_texts = "Assumed: every row has an answer of its own, as long as the target's"
    texts = samples - asked
    return Estimate(amount, answered, about_prompts, [about_outputs, about_texts], spec, texts)


def _imported(workspace: Workspace, dataset: DatasetSettings, prompts: Artifact | None) -> tuple[Amount, list[str]]:
    if prompts and prompts.manifest.rows:
        table = read_frame(prompts, [pl.col("prompt_ids", "output_ids").list.len().cast(pl.Int64)], PROMPTS)
        return Amount(len(table), *table.sum().row(0)), []
    if "://" in dataset.source:
        _, samples, prompt_tokens, notes = _from_the_source(workspace, dataset)
        notes.append(f"Assumed: imported answers average {ASSUMED_OUTPUT_TOKENS:,} tokens")
        return Amount(samples, prompt_tokens, samples * ASSUMED_OUTPUT_TOKENS), notes
    encode, _ = encoding_of(dataset, workspace.target, workspace.template)
    lengths: list[tuple[int, int]] = []

    def measure(prompt: Prompt) -> None:
        if len(lengths) < _TOKENIZED_PROMPTS:
            encoded = encode(prompt)
            lengths.append((len(encoded.token_ids), 0 if encoded.output_ids is None else len(encoded.output_ids)))

    samples = sum(isinstance(item, Kept) for item in PromptReader(dataset, resolve_source(dataset), measure))
    prompt_tokens, output_tokens = (round(samples * mean(side)) for side in zip(*lengths or [(0, 0)], strict=True))
    note = f"Estimated: imported samples are as long as the source's first {_TOKENIZED_PROMPTS}"
    return Amount(samples, prompt_tokens, output_tokens), [note]


def _from_the_source(workspace: Workspace, dataset: DatasetSettings) -> tuple[set[str], int, int, list[str]]:
    """Reads the source. Gives the prompts' ids, their number, their tokens, and what was assumed."""
    if "://" in dataset.source:
        samples = dataset.limit or ASSUMED_ROWS
        count = "as many new prompts as its limit" if dataset.limit else f"{samples:,} new prompts"
        if rehearsed := _rehearsed(workspace, dataset.name):
            length = sum(shard.stats["prompt_tokens"] for shard in rehearsed) / sum(shard.rows for shard in rehearsed)
            note = f"Estimated: a remote source has {count}, of {length:,.0f} tokens, like the rehearsal's"
            return set(), samples, round(samples * length), [note]
        note = (
            f"Assumed: a remote source has {count}, of {ASSUMED_PROMPT_TOKENS} tokens; --until tokenize measures them"
        )
        return set(), samples, samples * ASSUMED_PROMPT_TOKENS, [note]
    ids = set()
    lengths = list[int]()
    template = workspace.template
    for item in PromptReader(dataset, resolve_source(dataset), lambda prompt: None):
        if isinstance(item, Kept):
            ids.add(item.prompt.id)
            with suppress(UnusableRowError):
                if len(lengths) < _TOKENIZED_PROMPTS:
                    lengths.append(len(template.encode(template.render(item.prompt).text)))
    note = f"Estimated: prompts are as long as the source's first {_TOKENIZED_PROMPTS}, and the template takes them all"
    return ids, len(ids), round(len(ids) * mean(lengths or [0])), [note]


def _answered_alike(workspace: Workspace, store: Store) -> list[Artifact]:
    target = workspace.target
    wanted = target.revision, workspace.max_new_tokens
    settings = ((made, GeneratedWith.of(made.manifest.spec)) for made in store.of_stage("generate"))
    return [made for made, each in settings if (each.revision, each.max_new_tokens) == wanted and made.manifest.rows]


def _rehearsed(workspace: Workspace, name: str) -> list[Shard]:
    alike = _answered_alike(workspace, rehearsal_store(workspace.recipe))
    return [shard for made in alike if made.manifest.spec.dataset == name for shard in made.shards()]


def _output_length(workspace: Workspace, name: str, committed: Sequence[Shard]) -> tuple[float, str]:
    most = workspace.max_new_tokens
    alike = _answered_alike(workspace, workspace.store)
    for shards, whose in (
        (committed, "those that an unfinished run has stored"),
        (
            [s for made in alike if made.manifest.spec.dataset == name for s in made.shards()],
            "the dataset's earlier ones",
        ),
        (_rehearsed(workspace, name), "the rehearsal's"),
        ([shard for made in alike for shard in made.shards()], "other datasets' in the store"),
    ):
        if rows := sum(shard.rows - shard.stats.get("source_texts", 0) for shard in shards):
            length = sum(shard.stats["output_tokens"] - shard.stats.get("source_tokens", 0) for shard in shards) / rows
            return length, f"Estimated: answers average {length:,.0f} tokens, like {whose}"
    length = min(most, ASSUMED_OUTPUT_TOKENS)
    return length, f"Assumed: answers average {length:,} tokens; `draftmill doctor --rehearse` measures them"
