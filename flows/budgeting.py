"""Spending `budget.gpu_hours`: the data grows in rounds that measure its cost, and the epochs take what is left.

A round is an ordinary run on fewer prompts, so the next one reuses all of it. Each choice is stored before it is acted
on, and a resume takes it up from there.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.errors import StoreError
from draftmill.evaluation.servers import TimeLimit
from draftmill.planning.budget import TOP, Ladder, as_measured, describe_choice, estimated_pace, gpus_held, supplies_of
from draftmill.planning.disk_budget import Amount
from draftmill.planning.rates import StageRates
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import Recipe, StageName, reaches
from draftmill.runtime.hashing import digest
from draftmill.stages.budget_record import BudgetRecord, Choice, Pace, read_record, record_path
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node
from draftmill.stages.workspace import Workspace
from draftmill.tasks.pacing import (
    TrainingTime,
    start_engine_task,
    time_one_answer_task,
    time_training_task,
    wait_for_gpus_task,
)
from draftmill.tasks.stages import StageResult
from draftmill.training.fits import FITS

logger = logging.getLogger(__name__)

RunRound = Callable[[Literal["generate", "validate"], bool], Sequence[StageResult]]
"""It builds the workspace's datasets up to a stage. The flag says whether it may generate with a drafter."""

_ANSWERS_AND_STATES: tuple[StageName, ...] = ("generate", "extract")
_RECORD_SECONDS = 15
_LONG_ROUND = 0.1
"""A round that takes this share of the budget has filled the engine, so its pace holds for the rest."""
_MOST_GROWTH = 8
_LEAST_GROWTH = 0.1
"""A round adds from a tenth of the work so far to eight times that, unless the last one was long."""
_MOST_EPOCHS = 1.5
"""Times the default. Time that the data could not use goes to more epochs, of which validation keeps the best."""
_BETWEEN_EPOCHS = 1.05
"""Validation and checkpoints add about this to the steps' time."""
_LEAST_SHARE = 0.1
_TIMING_SHARE = 0.02
"""Timing a drafter's steps takes at most this share of the budget."""
_LEAST_FOR_STEPS = 0.02
"""Training gets this share of the budget even if none is left, since less would ruin the drafter and save little."""
_ROUND_FAILURES = 0.75
"""Among few samples, the recipe's own limits would fail by chance. They hold once the data is whole."""

_asked_at = ContextVar[float | None]("asked_at", default=None)


@contextmanager
def counted_from(moment: float) -> Iterator[None]:
    """Has a budget count from that monotonic time, since the GPUs also stand idle while a command starts its flow."""
    token = _asked_at.set(moment)
    try:
        yield
    finally:
        _asked_at.reset(token)


class Budgeting:
    """`recipe` is as its user wrote it. The workspace is given the recipe of each choice."""

    def __init__(self, workspace: Workspace, recipe: Recipe) -> None:
        assert recipe.budget.gpu_hours
        self._workspace = workspace
        self._recipe = recipe
        self._gpu_hours = recipe.budget.gpu_hours
        self._gpus = gpus_held(workspace, recipe)
        self._path = record_path(workspace.store, recipe, workspace.target)
        self._record = read_record(workspace.store, self._path)
        sources = digest([resolve_source(dataset).identity() for dataset in recipe.datasets])
        if self._record.sources != sources:
            if self._record.choices:
                logger.info("The sources have changed, so the budget is spent anew, and builds on the stored work")
            self._record = BudgetRecord(
                sources=sources, supplies=supplies_of(workspace, recipe), pace=self._record.pace
            )
        self._spent_before = self._record.spent_gpu_hours
        self._started = _asked_at.get() or time.monotonic()
        self._lock = threading.Lock()
        self._rates = StageRates(workspace, runs_here=True)
        self._ladder = Ladder(workspace, recipe, self._record.supplies, self._rates)
        settled = (
            each
            for each in self._record.choices
            if each.is_data_settled and each.position == self._record.answered_up_to
        )
        self._below = max(settled, key=lambda choice: choice.gpu_hours, default=None)
        self.built: list[StageResult] = []
        """These are the results of the rounds."""

    @property
    def spent(self) -> float:
        return self._spent_before + self._gpus * (time.monotonic() - self._started) / 3600

    @property
    def summary(self) -> str:
        chosen = describe_choice(self._choice, self._record.supplies)
        return f"{self._gpu_hours:g} GPU-hours chose {chosen}. {self.spent:.3g} are spent."

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Keeps the store's count of the hours up to date, so that those of a killed run count too."""
        ended = threading.Event()

        def keep_count() -> None:
            while not ended.wait(_RECORD_SECONDS):
                with suppress(StoreError):
                    self._store()

        counter = threading.Thread(target=keep_count, daemon=True)
        counter.start()
        try:
            yield
        finally:
            ended.set()
            counter.join()
            with suppress(StoreError):
                self._store()

    def settle_data(self, run_round: RunRound) -> None:
        choice = self._record.choice_for(self._gpu_hours) or self._first_choice()
        if not choice.is_data_settled:
            if not self._recipe.engine.urls:
                self._wait_for_gpus()
            start = start_engine_task.submit(self._workspace).result()
            is_long = False
            while not choice.is_data_settled:
                seconds = self._run_round(choice, run_round, start, drafts=is_long)
                was_long = seconds >= _LONG_ROUND * self._ladder.seconds
                following = self._choice_after(choice, is_measured=was_long)
                is_long = self._data_seconds(following, choice) >= _LONG_ROUND * self._ladder.seconds
                choice = following
                self._store(choice)
        self._workspace.take(choice.applied_to(self._recipe))
        self._limit_the_servers()
        logger.info("The budget buys %s", describe_choice(choice, self._record.supplies))

    def settle_training(self, data: list[StageResult]) -> None:
        """Shares the time that is left among the drafters, as their default epochs would."""
        choice, workspace = self._choice, self._workspace
        self._record.read_up_to = max(self._record.read_up_to, choice.position)
        if choice.training is not None:
            return
        names = [each.name for each in self._recipe.trained_drafters]
        self._wait_for_gpus()
        seconds = _TIMING_SHARE * self._ladder.seconds
        measured = {name: time_training_task.submit(workspace, name, data, seconds).result() for name in names}
        times = {name: each for name, each in measured.items() if each}
        is_open = {name for name in times if workspace.drafters[name].settings.epochs is None}
        left = self._seconds_left - self._ladder.closing_seconds(self._pace, choice.position)
        left -= sum(each.before_steps + each.all_steps * (name not in is_open) for name, each in times.items())
        wanted = _BETWEEN_EPOCHS * sum(times[name].all_steps for name in is_open)
        if wanted and left < 0:
            logger.warning("The budget leaves no time for training, and may be passed")
        factor = max(left, _LEAST_FOR_STEPS * self._ladder.seconds) / wanted if wanted else 1
        training = {name: self._keys_of(name, factor, times[name]) for name in names if name in is_open}
        choice = choice.model_copy(update={"training": training})
        self._store(choice)
        workspace.take(choice.applied_to(self._recipe))
        logger.info("The budget buys %s", describe_choice(choice, self._record.supplies))

    @property
    def _choice(self) -> Choice:
        choice = self._record.choice_for(self._gpu_hours)
        assert choice
        return choice

    @property
    def _pace(self) -> Pace:
        return self._record.pace or estimated_pace(self._workspace, self._rates)

    @property
    def _seconds_left(self) -> float:
        return 3600 * (self._gpu_hours - self.spent) / self._gpus

    @property
    def _reads(self) -> bool:
        return reaches(self._workspace.until, "validate")

    def _wait_for_gpus(self) -> None:
        """The time in which another run has them is not this one's."""
        self._started += wait_for_gpus_task.submit().result()
        self._limit_the_servers()

    def _limit_the_servers(self) -> None:
        servers = self._ladder.closing_servers
        reserved = self._ladder.closing_seconds(self._pace, self._choice.position) / servers
        most_seconds = reserved if len(self._recipe.trained_drafters) > 1 else math.inf
        self._workspace.time_limit = TimeLimit(time.monotonic() + self._seconds_left, servers, most_seconds)

    def _first_choice(self) -> Choice:
        """Goes on from the furthest work. If this budget can't improve on an earlier choice, it takes that as it is."""
        ladder, record, below = self._ladder, self._record, self._below
        if below:
            choice = self._choice_after(below.model_copy(update={"gpu_hours": self._gpu_hours}), is_measured=True)
            if self._gpu_hours > below.gpu_hours and self._seconds_left > 0:
                choice = choice.model_copy(update={"training": None})
        elif record.answered_up_to:
            choice = self._choice_after(ladder.choice_at(record.answered_up_to), is_measured=False)
        else:
            choice = ladder.choice_at(TOP if self._can_take_all_as_stored() else ladder.first_position)
        self._store(choice)
        return choice

    def _can_take_all_as_stored(self) -> bool:
        """Tells whether a run with no budget has left all the answers, and what remains is within reach."""
        self._workspace.take(self._recipe)
        lookup = Lookup(self._workspace, only_reusable=True)
        answers, states = (
            all((made := lookup.find(Node(stage, name))) and made.is_whole() for name in self._recipe.weights)
            for stage in _ANSWERS_AND_STATES
        )
        return answers and self._ladder.is_within_reach(TOP, self._pace, self._seconds_left, TOP, TOP * states)

    def _choice_after(self, done: Choice, *, is_measured: bool) -> Choice:
        ladder, pace = self._ladder, self._pace
        so_far = ladder.data_seconds(pace, done.position)
        read = self._record.read_up_to
        unread = ladder.data_seconds(pace, done.position, done.position, read)
        most = math.inf if is_measured else unread + (_MOST_GROWTH - 1) * so_far
        following = ladder.choice_at(ladder.furthest(pace, self._seconds_left, done.position, read, most))
        is_worth_it = following.position == TOP or self._data_seconds(following, done) >= _LEAST_GROWTH * so_far
        if following.position > done.position and is_worth_it:
            return following
        return done.model_copy(update={"is_data_settled": True})

    def _data_seconds(self, choice: Choice, done: Choice) -> float:
        return self._ladder.data_seconds(self._pace, choice.position, done.position, done.position)

    def _run_round(self, choice: Choice, run_round: RunRound, start: float, *, drafts: bool) -> float:
        """Builds the choice's data, takes the pace from what was new in it, and gives its seconds."""
        workspace, supplies = self._workspace, self._record.supplies
        logger.info("The budget's next round takes %s", describe_choice(choice, supplies))
        workspace.take(_lenient(choice.applied_to(self._recipe)), is_round=True)
        began = time.monotonic()
        results = list(run_round("generate", drafts))
        generating = time.monotonic() - began
        answers = {str(each.dataset): each for each in results if each.stage == "generate"}
        with self._lock:
            supplies |= {
                name: as_measured(supplies[name], workspace.store.open(each.path)) for name, each in answers.items()
            }
        if self._reads:
            results += (each for each in run_round("validate", False) if each.stage in ("extract", "validate"))
        reading = time.monotonic() - began - generating

        generated = sum((each.new or 0) * supplies[name].answer_length for name, each in answers.items())
        read = sum(
            self._tokens_in(answers[str(each.dataset)]) * (each.new or 0) for each in results if each.stage == "extract"
        )
        earlier = self._pace
        self._record.pace = Pace(
            generated_token=generating / generated if generated else earlier.generated_token,
            read_token=reading / read if read else earlier.read_token,
            start=start,
            lone_token=earlier.lone_token or time_one_answer_task.submit(workspace, results[0]).result(),
        )
        self._record.answered_up_to = max(self._record.answered_up_to, choice.position)
        self._record.read_up_to = max(self._record.read_up_to, choice.position * self._reads)
        self.built += (each for each in results if not each.cached)
        return generating + reading

    def _tokens_in(self, answers: StageResult) -> float:
        """Gives a sample's mean length."""
        return Amount.generated(self._workspace.store.open(answers.path)).tokens / max(1, answers.rows)

    def _keys_of(self, name: str, factor: float, timed: TrainingTime) -> dict[str, Any]:
        default = Hyperparameters.of(timed.spec)
        epochs = default.epochs * min(factor, 1 if self._choice.position == TOP else _MOST_EPOCHS)
        keys: dict[str, Any] = {"epochs": max(1, math.floor(epochs))}
        if epochs < 1:
            logger.warning("The budget leaves less than one epoch for %s, and may be passed", name)
            keys["share"] = max(_LEAST_SHARE, math.floor(100 * default.share * epochs) / 100)
        below = self._below
        if below and below.position == self._choice.position and (earlier := (below.training or {}).get(name)):
            keys = max(earlier, keys, key=lambda each: each["epochs"] * each.get("share", 1))
        if keys != {"epochs": default.epochs}:  # The timed training will not go on, and its first weights are large.
            writer = self._workspace.store.writer(timed.spec)
            if fits := writer.committed(FITS, timed.spec.upstream_content):
                writer.discard(fits)
        return keys

    def _store(self, choice: Choice | None = None) -> None:
        record = self._record
        with self._lock:
            if choice:
                record.choices = [*(each for each in record.choices if each.gpu_hours != self._gpu_hours), choice]
            record.spent_gpu_hours = self.spent
            record.write(self._workspace.store.files, self._path)


def _lenient(recipe: Recipe) -> Recipe:
    def loosened(section: Any, key: str) -> Any:
        return section.revised(**{key: max(_ROUND_FAILURES, getattr(section, key) or 0)})

    return recipe.revised(
        datasets=tuple(loosened(dataset, "max_rejected") for dataset in recipe.datasets),
        generation=loosened(recipe.generation, "max_refused"),
        extraction=loosened(recipe.extraction, "max_refused"),
        validation=loosened(recipe.validation, "max_quarantined"),
    )
