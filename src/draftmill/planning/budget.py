"""Choosing what a budget buys.

Text that the target only reads costs about a tenth of text that it writes, and teaches nearly as much. So the choices
lie on one ladder: first ever more prompts, of which the target answers a quarter, and then ever more of its answers.
Each rung holds all the work of those below it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import mean
from typing import Any

from draftmill.engines.timing import TURNS
from draftmill.errors import RecipeError
from draftmill.evaluation.servers import MOST_NEW_TOKENS, usual_loads
from draftmill.planning.amounts import estimate_amount
from draftmill.planning.disk_budget import Amount, bytes_for_training, shortage
from draftmill.planning.rates import StageRates
from draftmill.recipe import DatasetSettings, Recipe
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.stats import answer_stats
from draftmill.stages.bench import count_servers
from draftmill.stages.budget_record import Choice, Pace, Supply
from draftmill.stages.source_texts import measured_share
from draftmill.stages.state_shards import layout_of
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact

TOP = 2.0
LEAST_REGENERATED = 0.25
FIRST_PROMPTS = 64
_FEWEST_OF_A_DATASET = 8
_MARGIN = 0.03
"""This share of the budget is kept for the export, the n-gram drafter and the report."""
_LEAST_FOR_TRAINING = 0.1
"""Training is timed only once the data is there, so this share is kept for it, whatever its estimate."""
_LIVE_PASSES = 2
"""The live check answers each prompt with the drafter, and without."""


@dataclass(frozen=True)
class _Rows:
    answered: float
    texts: float


def supplies_of(workspace: Workspace, recipe: Recipe) -> dict[str, Supply]:
    """Reads the local sources. The lengths are estimates, until a round has measured them."""
    supplies = {}
    for dataset in recipe.datasets:
        if "://" in dataset.source and not dataset.limit:
            raise RecipeError(f"datasets.{dataset.name}.limit: a budget must know how many prompts a remote source has")
        amount = estimate_amount(workspace, dataset, DatasetChain(dataset.name)).amount
        count = max(1, amount.samples)
        prompt, answer = amount.prompt_tokens / count, amount.output_tokens / count
        supplies[dataset.name] = Supply(prompts=count, prompt_length=prompt, answer_length=answer, text_length=answer)
    return supplies


def as_measured(supply: Supply, generations: Artifact) -> Supply:
    stats, rows = answer_stats(generations), generations.manifest.rows
    texts, text_tokens = stats.get("source_texts", 0), stats.get("source_tokens", 0)
    could_be_texts = rows * (1 - generations.manifest.spec.settings.get("answered_below", 1))
    return Supply(
        prompts=supply.prompts,
        prompt_length=stats["prompt_tokens"] / max(1, rows),
        answer_length=(stats["output_tokens"] - text_tokens) / max(1, rows - texts),
        text_length=text_tokens / texts if texts else supply.text_length,
        share_with_text=min(1, texts / could_be_texts) if could_be_texts else supply.share_with_text,
    )


def estimated_pace(workspace: Workspace, rates: StageRates) -> Pace:
    """Goes by the rates that `plan` has, before a budget has measured its own."""
    generated, *read = (1 / rates.of(stage).tokens_per_second for stage in ("generate", "extract", "validate"))
    return Pace(generated_token=generated, read_token=0 if workspace.extraction.is_online else sum(read))


def gpus_held(workspace: Workspace, recipe: Recipe) -> int:
    """Counts the engine's GPUs or a training's, whichever are more, and online both. A CPU counts as one."""
    training = max((workspace.drafters[each.name].settings.ranks for each in recipe.trained_drafters), default=0)
    engine = recipe.engine.gpus
    return engine + training if recipe.extraction.is_online and recipe.engine.is_server else max(engine, training)


class Ladder:
    """`recipe` is as its user wrote it, with the budget."""

    def __init__(self, workspace: Workspace, recipe: Recipe, supplies: Mapping[str, Supply], rates: StageRates) -> None:
        assert recipe.budget.gpu_hours
        self._workspace = workspace
        self._recipe = recipe
        self._supplies = supplies
        self._gpu_hours = recipe.budget.gpu_hours
        self._rates = rates
        # On a GPU, served outputs differ from the stored ones, so each gate starts the engine again for their states.
        restarts = len(recipe.trained_drafters) if recipe.engine.launch else 0
        self.closing_servers = count_servers(workspace) + restarts
        self.seconds = 3600 * self._gpu_hours / gpus_held(workspace, recipe)

    @property
    def first_position(self) -> float:
        return min(1, FIRST_PROMPTS / sum(supply.prompts for supply in self._supplies.values()))

    def choice_at(self, position: float) -> Choice:
        datasets = {dataset.name: self._keys_at(position, dataset) for dataset in self._recipe.datasets}
        prompts = sum(self._prompts_at(position, dataset) for dataset in self._recipe.datasets)
        return Choice(gpu_hours=self._gpu_hours, position=position, prompts=prompts, datasets=datasets)

    def data_seconds(self, pace: Pace, position: float, answered: float = 0, read: float = 0) -> float:
        """Estimates the time to that position, from those that have been `answered` and `read`."""
        seconds = 0.0
        for dataset in self._recipe.datasets:
            supply = self._supplies[dataset.name]
            rows, has_answered, has_read = (self._rows_at(each, dataset) for each in (position, answered, read))
            if not dataset.imports_answers:
                seconds += (rows.answered - has_answered.answered) * supply.answer_length * pace.generated_token
            tokens = (rows.answered - has_read.answered) * (supply.prompt_length + supply.answer_length)
            tokens += max(0, rows.texts - has_read.texts) * (supply.prompt_length + supply.text_length)
            seconds += tokens * pace.read_token * bool(self._recipe.trained_drafters)
        return seconds

    def closing_seconds(self, pace: Pace, position: float) -> float:
        """Estimates what follows the training, which is mostly the servers that check and time the drafters."""
        recipe, evaluation = self._recipe, self._recipe.evaluation
        held_out = self._workspace.held_out_share * self.choice_at(position).prompts
        length = min(MOST_NEW_TOKENS, mean(supply.answer_length for supply in self._supplies.values()))

        def answering(prompts: float, load: int) -> float:
            return prompts * length * max(pace.lone_token / load, pace.generated_token)

        seconds = _MARGIN * self.seconds
        drafters = len(recipe.trained_drafters)
        if not recipe.engine.is_server:
            seconds += drafters * _LIVE_PASSES * answering(min(held_out, evaluation.live_samples), 1)
        if recipe.serving and (checked := evaluation.served_samples):
            each_server = pace.start + answering(min(held_out, checked), checked)
            for load in usual_loads(evaluation, held_out):  # Other prompts keep the load up for about one more turn.
                each_server += answering(min(held_out, max(checked, TURNS * load)) + load, load)
            seconds += each_server * self.closing_servers
        return seconds

    def is_within_reach(self, position: float, pace: Pace, seconds: float, answered: float, read: float) -> bool:
        """Tells whether the time and the disk allow an evaluated drafter from that position."""
        data = self.data_seconds(pace, position, answered, read)
        in_all = data + self._training_seconds(position) + self.closing_seconds(pace, position)
        return in_all <= seconds and self._has_room(position, read)

    def furthest(self, pace: Pace, seconds: float, answered: float, read: float, most_for_data: float) -> float:
        """Finds the highest position within reach, or gives `answered` if none is above it."""

        def is_within_reach(position: float) -> bool:
            is_in_step = self.data_seconds(pace, position, answered, read) <= most_for_data
            return is_in_step and self.is_within_reach(position, pace, seconds, answered, read)

        low, high = max(answered, self.first_position), TOP
        if is_within_reach(high):
            return high
        for _ in range(12):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if is_within_reach(middle) else (low, middle)
        return low

    def _keys_at(self, position: float, dataset: DatasetSettings) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        prompts = self._prompts_at(position, dataset)
        most = self._supplies[dataset.name].prompts
        if prompts < most and dataset.limit and not dataset.is_sampled:  # Its limit counts rows, and not prompts.
            keys["limit"] = math.ceil(min(dataset.limit, most) * prompts / most)
        elif prompts < most:
            keys |= {"limit": prompts, "shuffle": True}
        # The n-gram drafter copies text, so it gains nothing from another model's.
        is_open = "regenerate" not in dataset.model_fields_set and not dataset.imports_answers
        if is_open and self._recipe.trained_drafters and position < TOP:
            keys["regenerate"] = round(LEAST_REGENERATED + (1 - LEAST_REGENERATED) * max(0, position - 1), 3)
        return keys

    def _prompts_at(self, position: float, dataset: DatasetSettings) -> int:
        most = self._supplies[dataset.name].prompts
        return min(most, max(_FEWEST_OF_A_DATASET, math.ceil(position * most))) if position else 0

    def _rows_at(self, position: float, dataset: DatasetSettings) -> _Rows:
        prompts = self._prompts_at(position, dataset)
        share = self._keys_at(position, dataset).get("regenerate", dataset.regenerate)
        unanswered = 1 - max(share, measured_share(self._workspace))
        texts = prompts * max(0, unanswered) * self._supplies[dataset.name].share_with_text
        return _Rows(prompts - texts, texts)

    def _amounts_at(self, position: float) -> dict[str, Amount]:
        amounts = {}
        for dataset in self._recipe.datasets:
            supply, rows = self._supplies[dataset.name], self._rows_at(position, dataset)
            prompts = round(rows.answered + rows.texts)
            outputs = rows.answered * supply.answer_length + rows.texts * supply.text_length
            amounts[dataset.name] = Amount(prompts, round(prompts * supply.prompt_length), round(outputs))
        return amounts

    def _training_seconds(self, position: float) -> float:
        amounts = self._amounts_at(position)
        drafters = self._workspace.drafters_for({name: amount.output_tokens for name, amount in amounts.items()})
        an_epoch = sum(dataset.weight * amounts[dataset.name].tokens for dataset in self._recipe.datasets)
        seconds = 0.0
        for drafter in (drafters[each.name] for each in self._recipe.trained_drafters):
            tokens = drafter.settled.share * drafter.settled.epochs * an_epoch
            slowest = min(rate.tokens_per_second for rate in self._rates.during_training(drafter))
            seconds += tokens * (1 - measured_share(self._workspace)) / slowest
        return max(seconds, _LEAST_FOR_TRAINING * self.seconds) if seconds else 0

    def _has_room(self, position: float, read: float) -> bool:
        workspace = self._workspace
        if workspace.extraction.is_online or not self._recipe.trained_drafters:
            return True
        shape = workspace.target.shape
        layout = layout_of(workspace.extraction, shape)
        kept = read if position <= 1 or position == read else 0  # A shard with one new answer is written anew.
        amount, stored = (Amount.total(self._amounts_at(each).values()) for each in (position, kept))
        reserved = bytes_for_training(workspace.drafters.values())
        new_bytes = amount.bytes_in(layout) - stored.bytes_in(layout)
        return shortage(workspace.store, workspace.extraction, shape, amount, new_bytes, reserved) is None


def describe_choice(choice: Choice, supplies: Mapping[str, Supply]) -> str:
    """Says what was chosen, as the rest of a sentence."""
    most = sum(supply.prompts for supply in supplies.values())
    prompts = choice.prompts
    text = f"{prompts:,} of the {most:,} prompts" if prompts < most else f"all {most:,} prompts"
    shares = (
        keys["regenerate"]
        for name, keys in choice.datasets.items()
        if "regenerate" in keys and supplies[name].share_with_text
    )
    if share := next(shares, None):
        text += f", of which the target answers {share:.0%} where the source has answers"
    for name, keys in (choice.training or {}).items():
        on_a_share = f" on {keys['share']:.0%} of the samples" if "share" in keys else ""
        text += f", and {keys['epochs']} epoch{'s' * (keys['epochs'] > 1)} of {name}{on_a_share}"
    return text
