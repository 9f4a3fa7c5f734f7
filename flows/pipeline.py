"""Running a part of the graph as Prefect tasks. Every flow comes through here."""

import logging
import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from prefect.futures import PrefectFuture, as_completed

from draftmill.errors import DataError, DraftmillError, RecipeError, StoppedError, StoreUnreachableError, first_line
from draftmill.evaluation.benchmark_scores import Benchmark, read_benchmark
from draftmill.evaluation.comparison import MEASURING_STAGES
from draftmill.flows.announcing import announce_failure, announce_result
from draftmill.flows.budgeting import Budgeting
from draftmill.flows.result import RunResult, name_the_standing, summarise_run
from draftmill.history.by_id import log_reused_artifacts, take_data, take_drafter
from draftmill.history.following import check_no_latest_is_lost, is_up_to_date, latest_runs, starting_from
from draftmill.history.requirements import check_speed_up, check_tau, taus_of_the_latest
from draftmill.history.standing import Decision
from draftmill.planning.hardware import idle_hardware
from draftmill.planning.preflight import check_recipe
from draftmill.planning.saved_drafter import recipe_for_saved_drafter
from draftmill.recipe import DatasetSettings, Recipe, StageName, load_dataset_settings, reaches
from draftmill.recipe.base import as_list
from draftmill.registry import NGRAM
from draftmill.runtime.devices import guarded_by
from draftmill.runtime.progress import stop_on_exit, watching
from draftmill.stages.bench import contenders_among
from draftmill.stages.graph import GRAPH, inputs_of, nodes_to_run
from draftmill.stages.recipe_names import register
from draftmill.stages.step import Node, chain_of
from draftmill.stages.tokenize import encode_prompt
from draftmill.stages.workspace import Workspace, open_workspace
from draftmill.store import Artifact
from draftmill.tasks.gpu_slot import GpuSlot
from draftmill.tasks.measuring import Contest, bench_task, choose_engine_task, score_benchmarks_task
from draftmill.tasks.progress import ProgressBars, hide_repeated_errors
from draftmill.tasks.stages import StageResult, disk_budget_task, open_all, submit_node
from draftmill.tasks.stored import find_stored_task, move_latest_data_task, move_latest_drafters_task
from draftmill.tasks.workers import run_on_worker_task

logger = logging.getLogger(__name__)

Chain = list[PrefectFuture[Any]]


@dataclass(frozen=True)
class Scope:
    since: Literal["tokenize", "train", "evaluate"] = "tokenize"
    """What comes before it must be in the store, and is never built."""
    until: StageName = "evaluate"
    on_workers: bool = False
    takes_gpu_slot: bool = True
    is_part: bool = False
    """Another run waits for this one, and moves the pointer and writes the report."""
    moves_latest: bool = True
    only_if_better: bool = False
    """A drafter becomes the latest only if it beats that by more than noise. A worse one never does."""
    measures_speed: bool = True
    """Whether a run that launches its server ends by serving its drafters beside plain decoding."""
    keeps_rotated_rows: bool = False
    drafts: bool = True
    """Whether it may generate with `engine.launch.drafter`."""
    announces: bool = True
    """Whether it ends with a report and a result card."""
    built_before: Sequence[StageResult] = ()
    """These are the results of this flow's earlier pass, whose work this one finds cached."""
    skips: Collection[str] = ()
    """Drafters that are left as they are. They stay in the recipe, since they decide which layers are captured."""
    takes: str | None = None
    """An id, or `latest`. It names what comes before `since`, in place of the recipe's settings."""
    benchmarks: Sequence[str] = ()
    """Sources whose every row the drafters are scored on."""


@contextmanager
def running(workspace: Workspace, *, takes_gpu_slot: bool) -> Iterator[None]:
    """Gives a flow's tasks their progress bars, their claim on the store and their turn on the GPUs."""
    # polars installs a SIGINT handler that restarts system calls, so Ctrl-C would not end the wait for a task.
    signal.siginterrupt(signal.SIGINT, True)
    slot = GpuSlot()
    bars = ProgressBars()
    with ExitStack() as stack:  # Left in the other order: the tasks stop, then the engine, and then the slot is free.
        stack.enter_context(workspace.store.in_use())
        for path in workspace.stored_starts:
            workspace.store.claim(path)
        stack.callback(slot.give_back)
        stack.callback(workspace.engine.release)
        stack.enter_context(stop_on_exit())
        stack.enter_context(watching(bars))
        stack.callback(bars.remove_finished)
        if takes_gpu_slot:
            stack.enter_context(guarded_by(slot.take))
        yield


def run_pipeline(recipe: Recipe, scope: Scope) -> RunResult:
    hide_repeated_errors()
    if scope.on_workers and recipe.extraction.mode == "one_pass" and recipe.extraction.budget_gb:
        raise RecipeError(
            "extraction.budget_gb: workers that capture in one pass can't share it; leave one of them out"
        )
    given: dict[Node, Artifact] = {}
    if scope.takes:
        recipe, given = (take_drafter if scope.since == "evaluate" else take_data)(recipe, scope.takes)
    scope = replace(scope, until=recipe.last_stage(scope.until))
    workspace = check_recipe(recipe, scope.until, keeps_rotated_rows=scope.keeps_rotated_rows)
    benchmarks = [_read_benchmark(workspace, source) for source in scope.benchmarks]
    for entry in recipe.trained_drafters:
        if entry.training.init:
            key = f"drafters.{entry.name}.layers" if entry.layers else "extraction.layers"
            for note in workspace.drafters[entry.name].warm_start_notes(entry.layers or recipe.extraction.layers, key):
                logger.warning("%s", note)
    for note in dict.fromkeys(idle_hardware(workspace)):
        logger.warning("%s", note)
    stops_early = recipe.trained_drafters and scope.until in ("generate", "ngram") and not scope.is_part
    if recipe.extraction.mode == "one_pass" and stops_early:
        logger.warning("A run that stops before extract captures no states, even with extraction.mode: one_pass")
    stages: list[StageResult] = []
    if not scope.is_part:
        register(workspace.store, workspace.name, recipe)
    budgeting = _budgeting(workspace, recipe, scope)
    with running(workspace, takes_gpu_slot=scope.takes_gpu_slot), budgeting.counting() if budgeting else nullcontext():
        try:
            if budgeting:
                budgeting.settle_data(partial(_run_round, workspace, scope))
            run = _Run(workspace, scope, stages, given)
            run.run(before_training=budgeting.settle_training if budgeting else None)
            scores = score_benchmarks_task.submit(workspace, stages, benchmarks).result() if benchmarks else []
        except DraftmillError as error:
            if scope.is_part:
                raise
            workspace.engine.release()
            raise _with_report(error, workspace, stages) from error
        earlier = {stage.path: stage for stage in (*scope.built_before, *(budgeting.built if budgeting else ()))}
        result = summarise_run(workspace, [earlier.get(stage.path, stage) for stage in stages])
        result.benchmarks = scores
        result.budget = budgeting.summary if budgeting else None
        name_the_standing(workspace, result, run.kept_back, scope.skips)
        if scope.announces and not scope.is_part:
            result.report = announce_result(workspace, result, run.decisions)
    if result.acceptance and scope.measures_speed:
        _check_requirements(workspace, result, [*run.kept_back, *scope.skips])
    return result


def _budgeting(workspace: Workspace, recipe: Recipe, scope: Scope) -> Budgeting | None:
    """Only a run that builds the recipe's own work spends its budget. Any other takes what that one has chosen."""
    if not recipe.budget.gpu_hours or scope.takes or scope.until == "tokenize":
        return None
    if scope.on_workers:
        raise RecipeError("budget.gpu_hours: it can't count the hours of other workers; leave it or on_workers out")
    if scope.since == "tokenize" and scope.moves_latest:
        return Budgeting(workspace, recipe)
    if workspace.recipe.budget.gpu_hours:
        raise RecipeError("budget.gpu_hours: no run has chosen the data for it yet; start with `draftmill run`")
    return None


def _run_round(workspace: Workspace, scope: Scope, until: StageName, drafts: bool) -> list[StageResult]:
    results: list[StageResult] = []
    _Run(workspace, replace(scope, until=until, is_part=True, drafts=drafts), results, {}).run()
    return results


def _check_requirements(workspace: Workspace, result: RunResult, not_replaced: list[str]) -> None:
    """A drafter that the run did not replace counts with the τ of the latest, which is what the run hands over."""
    new = {name: tau for name, tau in result.acceptance.items() if name not in not_replaced}
    check_tau(workspace.recipe, new | taus_of_the_latest(workspace, not_replaced))
    best = result.recommendation
    if best:  # There is none where the latest stays, and that was held to its speed when it was made.
        check_speed_up(workspace.recipe, best.speed_up if best.basis == "measured" else None)


def run_evaluation(
    recipe: Recipe,
    drafter: str | None,
    *,
    takes_gpu_slot: bool = True,
    drafter_id: str | None = None,
    prompts: Sequence[str] = (),
) -> RunResult:
    scope = Scope(takes_gpu_slot=takes_gpu_slot, moves_latest=False, benchmarks=prompts)
    if drafter and drafter_id:
        raise RecipeError("name a saved drafter or a stored one's id, and not both")
    if drafter:
        return run_pipeline(recipe_for_saved_drafter(recipe, drafter), scope)
    return run_pipeline(recipe, replace(scope, since="evaluate", takes=drafter_id))


def run_following(recipe: Recipe, scope: Scope) -> RunResult:
    """Reads what is new in the sources, and trains on from each drafter's latest, unless that has seen it all."""
    if recipe.budget.gpu_hours:
        raise RecipeError("budget.gpu_hours: `follow` takes in all that is new, and so can't keep to it; leave it out")
    workspace = open_workspace(recipe)
    check_no_latest_is_lost(workspace)
    scope = replace(scope, keeps_rotated_rows=True)
    data = run_pipeline(recipe, replace(scope, until="validate", announces=False))
    made = open_all(workspace.store, data.stages)
    latest = latest_runs(workspace)
    datasets = [chain_of(name, made) for name in recipe.weights]
    up_to_date = [name for name, run in latest.items() if is_up_to_date(run, workspace, datasets)]
    if len(up_to_date) == len(recipe.trained_drafters):
        logger.info("The latest drafters were trained on this very data, so there is nothing to do")
        name_the_standing(workspace, data, {}, up_to_date)
        data.short_advice = "Keep serving the latest, which has seen all of this data."
        data.next_step = None
        with workspace.store.in_use():
            unchanged = Decision(is_taken=False, why="the latest has seen all of this data")
            data.report = announce_result(workspace, data, dict.fromkeys(up_to_date, unchanged))
        data.acceptance = taus_of_the_latest(workspace, up_to_date)
        _check_requirements(workspace, data, up_to_date)
        return data
    scope = replace(scope, skips=up_to_date, built_before=data.stages)
    return run_pipeline(starting_from(workspace, latest, datasets), scope)


def _read_benchmark(workspace: Workspace, source: str) -> Benchmark:
    if not workspace.recipe.trained_drafters:
        raise RecipeError("prompts: only trained drafters are scored on a benchmark, and the recipe has none")
    try:
        encode = partial(encode_prompt, workspace.template, workspace.target.shape)
        return read_benchmark(load_dataset_settings(source, []), encode)
    except DataError as error:
        raise RecipeError(f"prompts: {error}") from None


class _Run:
    """Makes one pass over the graph. A dataset or a drafter that fails lets the others finish and commit."""

    def __init__(
        self, workspace: Workspace, scope: Scope, stages: list[StageResult], given: Mapping[Node, Artifact]
    ) -> None:
        """`stages` gets the results in the graph's order, and so has them after a failure too."""
        self._workspace = workspace
        self._recipe = workspace.recipe
        self._scope = scope
        self._stages = stages
        self._nodes = [node for node in nodes_to_run(self._recipe, scope.until) if node.drafter not in scope.skips]
        self.decisions: dict[str, Decision] = {}
        self._results = {node: StageResult.of(found, node.dataset, node.drafter) for node, found in given.items()}
        self._failures: dict[str, DraftmillError] = {}

    @property
    def kept_back(self) -> dict[str, str]:
        """Gives the drafters that did not become the latest, each with the reason."""
        return {name: str(each.why) for name, each in self.decisions.items() if not each.is_taken}

    def run(self, before_training: Callable[[list[StageResult]], None] | None = None) -> None:
        scope, workspace = self._scope, self._workspace
        builds_data = scope.since == "tokenize"
        if builds_data:
            goes_straight_on = reaches(scope.until, "extract") and not self._must_see_all_sizes()
            with self._drafting():
                self._build_datasets("generate", on_workers_until="validate" if goes_straight_on else "generate")
        elif not scope.takes:
            self._finish({d.name: [find_stored_task.submit(workspace, d)] for d in self._recipe.datasets})
        # The baseline needs no states and no GPU, so it runs beside the extraction.
        baseline = self._submit([node for node in self._nodes_per("baseline") if not self._failures])
        remaining = self._datasets_not_failed() if builds_data else []
        if remaining and reaches(scope.until, "extract"):
            # Only now are the states of all datasets known by their size.
            generations = [self._results[Node("generate", dataset.name)] for dataset in remaining]
            disk_budget_task.submit(workspace, generations).result()
            self._build_datasets(scope.until, on_workers_until="validate" if self._must_see_all_sizes() else None)
        elif remaining:
            self._build_datasets(scope.until, on_workers_until=None)
        self._raise_first_failure("dataset")

        self._stages += [self._results[node] for node in self._nodes_per("dataset") if node in self._results]
        if builds_data and reaches(scope.until, "validate") and scope.moves_latest and not scope.is_part:
            move_latest_data_task.submit(workspace, list(self._stages)).result()
        self._stages += [future.result() for future in baseline]
        if scope.since == "train":
            log_reused_artifacts(workspace.store, open_all(workspace.store, self._stages))
        if before_training and reaches(scope.until, "train"):
            before_training([stage for stage in self._stages if stage.dataset])
        self._build_drafters()
        if scope.moves_latest and scope.until in MEASURING_STAGES:
            self.decisions = move_latest_drafters_task.submit(workspace, self._stages, scope.only_if_better).result()
        self._raise_first_failure("drafter")
        if (
            scope.until == self._recipe.last_stage("evaluate")
            and scope.measures_speed
            and self.kept_back.keys() <= {NGRAM}
        ):
            self._measure_speed()

    @contextmanager
    def _drafting(self) -> Iterator[None]:
        """Generates with `engine.launch.drafter` in this block. Its server can't capture, and so ends with it."""
        workspace = self._workspace
        launch = self._recipe.engine.launch
        generates_here = reaches(self._scope.until, "generate") and not self._scope.on_workers
        if generates_here and self._scope.drafts and launch and launch.drafter != "none":
            self._build_datasets("tokenize", on_workers_until=None)
            prompts = [result for node, result in self._results.items() if node.stage == "tokenize"]
            choose_engine_task.submit(workspace, prompts).result()
        try:
            yield
        finally:
            if workspace.drafting_engine:
                workspace.drafting_engine.release()
                workspace.drafting_engine = None

    def _measure_speed(self) -> None:
        workspace, recipe = self._workspace, self._recipe
        if not (recipe.evaluation.served_samples and recipe.serving):
            return
        made = open_all(workspace.store, self._stages)
        contenders = contenders_among(workspace, made)
        servers = workspace.servers([chain_of(name, made) for name in recipe.weights], engine=recipe.serving)
        bench_task.submit(workspace, Contest(servers, contenders)).result()

    def _nodes_per(self, kind: str) -> list[Node]:
        return [node for node in self._nodes if GRAPH[node.stage].per == kind]

    def _datasets_not_failed(self) -> list[DatasetSettings]:
        return [dataset for dataset in self._recipe.datasets if dataset.name not in self._failures]

    def _must_see_all_sizes(self) -> bool:
        """Tells whether a worker waits for the disk budget. If not it goes straight on, and loads the target once."""
        extraction = self._recipe.extraction
        free = self._workspace.store.files.free_bytes()
        return extraction.mode == "stored" and bool(extraction.budget_gb or free is not None)

    def _build_datasets(self, until: StageName, on_workers_until: Literal["generate", "validate"] | None) -> None:
        chains: dict[str, Chain] = {}
        for dataset in self._datasets_not_failed():
            # Once a worker has built the dataset, the tasks here find it cached.
            dispatched: Chain = []
            if self._scope.on_workers and on_workers_until:
                dispatched.append(run_on_worker_task.submit(self._workspace, dataset, on_workers_until))
            own = (node for node in self._nodes if node.dataset == dataset.name and node not in self._results)
            chains[dataset.name] = dispatched + self._submit([n for n in own if reaches(until, n.stage)], dispatched)
        self._finish(chains)

    def _build_drafters(self) -> None:
        """Runs their nodes one after another, since each takes the GPUs."""
        has_several = len(self._recipe.trained_drafters) > 1
        for node in self._nodes_per("drafter"):
            if node.drafter in self._failures:
                continue
            try:
                self._results[node] = self._results.get(node) or self._submit([node])[0].result()
            except DraftmillError as error:
                if not has_several or isinstance(error, StoppedError | StoreUnreachableError):
                    raise
                self._failures[str(node.drafter)] = error
                logger.error("%s failed: %s", node.drafter, error)
            else:
                self._stages.append(self._results[node])
                if node.stage == "train" and self._scope.since == "evaluate":
                    log_reused_artifacts(self._workspace.store, open_all(self._workspace.store, self._stages[-1:]))

    def _submit(self, nodes: list[Node], wait_for: Sequence[PrefectFuture[Any]] = ()) -> Chain:
        futures: dict[Node, PrefectFuture[Any]] = {}
        for node in nodes:
            # Prefect swaps each future for its result before the task that takes it runs.
            inputs = [futures.get(each) or self._results[each] for each in inputs_of(self._recipe, node)]
            # A run that only measures replaces none of the recipe's work, but the answers that it adds are costly.
            is_recipes_work = self._scope.moves_latest or node.stage in ("tokenize", "generate")
            must_be_stored = node.stage == "train" and self._scope.since == "evaluate"
            futures[node] = submit_node(
                self._workspace,
                node,
                inputs,
                wait_for=wait_for,
                must_be_stored=must_be_stored,
                is_recipes_work=is_recipes_work,
            )
        return list(futures.values())

    def _finish(self, chains: dict[str, Chain]) -> None:
        names = {chain[-1]: name for name, chain in chains.items() if chain}
        for last in as_completed(list(names)):
            name = names[last]
            try:
                self._results |= {stage.node: stage for future in chains[name] for stage in as_list(future.result())}
            except DraftmillError as error:
                self._failures[name] = error
                if self._datasets_not_failed():
                    logger.warning("%s failed, and the other datasets go on: %s", name, error)

    def _raise_first_failure(self, kind: str) -> None:
        if self._failures:
            (name, first), *rest = self._failures.items()
            others = "".join(f"\nAlso failed, {kind} {name}: {error}" for name, error in rest)
            raise type(first)(f"{kind} {name}: {first}{others}") from first


def _with_report(error: DraftmillError, workspace: Workspace, stages: list[StageResult]) -> DraftmillError:
    note = ""
    if not isinstance(error, StoppedError | StoreUnreachableError):
        try:
            note = f"\nReport: {announce_failure(workspace, stages, str(error))}"
        except Exception as second:  # It must not hide the first.
            logger.warning("No report could be written: %s", first_line(second))
    return type(error)(f"{error}{note}")
