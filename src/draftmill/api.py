"""What the commands do, for programs. See docs/reference/api.md."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftmill.errors import RecipeError
from draftmill.recipe import STAGES, LaunchSettings, Recipe, StageName
from draftmill.recipe.schema import MOST_CONCURRENCY
from draftmill.runtime.progress import announce_slow_imports

if TYPE_CHECKING:  # Each function imports what it needs, so that a mistake in a recipe shows before torch has loaded.
    from draftmill.flows.bench import BenchResult
    from draftmill.flows.result import RunResult
    from draftmill.planning.costs import Plan
    from draftmill.planning.doctor import Check


def doctor(
    recipe: Recipe, *, rehearse: bool = False, on_check: Callable[["Check"], None] = lambda check: None
) -> dict[str, Any]:
    """Checks that the run will work on this host. `on_check` gets each check as it ends."""
    from draftmill.planning import rehearsal
    from draftmill.planning.doctor import examine

    checks = []
    for step in (examine, rehearsal.rehearse) if rehearse else (examine,):
        for check in step(recipe):
            checks.append(asdict(check))
            on_check(check)
        if any(check["status"] == "failed" for check in checks):
            return {"ok": False, "checks": checks}
    return {"ok": True, "checks": checks}


def plan(recipe: Recipe, *, gpu: str | None = None) -> "Plan":
    """Lists what a run would do and what is cached, with tokens, bytes and hours. It writes nothing.

    With `gpu`, it plans for a host with cards of that name.
    """
    from draftmill.planning.cards import card_named

    card = None if gpu is None else card_named(gpu)
    announce_slow_imports()

    from draftmill.planning.plan import make_plan
    from draftmill.stages.lookup import Lookup
    from draftmill.stages.workspace import open_workspace

    return make_plan(Lookup(open_workspace(recipe, may_lack_weights=True), only_reusable=True), card)


def run(recipe: Recipe, until: StageName = "evaluate") -> "RunResult":
    """Takes the recipe's prompts to evaluated drafters, or as far as `until`, reusing what the store has.

    It reports to the Prefect server that is configured, or else starts one for the length of the run.
    """
    asked_at = time.monotonic()

    from draftmill.planning.preflight import check_recipe

    if until not in STAGES:
        raise RecipeError(f"until: {until!r} is no stage; they are {', '.join(STAGES)}")
    check_recipe(recipe, until)  # The flow checks too, but only after Prefect's server has taken its seconds to start.

    from draftmill.flows.budgeting import counted_from
    from draftmill.flows.build import build_drafter
    from draftmill.flows.server import prefect_api

    with prefect_api(), counted_from(asked_at):
        return build_drafter(recipe, until)


def evaluate(
    recipe: Recipe,
    drafter: str | Path | None = None,
    *,
    drafter_id: str | None = None,
    prompts: Sequence[str | Path] = (),
) -> "RunResult":
    """Measures the recipe's stored drafters, the one with that id, or a saved one from a folder or the hub.

    They are also scored on every row of the files in `prompts`. Nothing is trained, and `latest` does not move.
    """
    announce_slow_imports()

    from draftmill.flows.build import evaluate_drafter
    from draftmill.flows.server import prefect_api

    with prefect_api():
        return evaluate_drafter(recipe, str(drafter) if drafter else None, drafter_id, list(map(str, prompts)))


def bench(
    recipe: Recipe,
    *,
    ids: Sequence[str] = (),
    drafters: Sequence[str | Path] = (),
    concurrency: Sequence[int] = (),
    launch: LaunchSettings | None = None,
) -> "BenchResult":
    """Serves the recipe's drafters, or the stored and saved ones that are named, beside plain decoding.

    It launches the recipe's `export.engine` by `launch`, or else as the recipe says, and stores the timings.
    """
    if not all(1 <= load <= MOST_CONCURRENCY for load in concurrency):
        raise RecipeError(f"concurrency: each is from 1 to {MOST_CONCURRENCY:,}")
    announce_slow_imports()

    from draftmill.flows.bench import bench_drafters
    from draftmill.flows.server import prefect_api
    from draftmill.history.requirements import check_speed_up

    with prefect_api():
        result = bench_drafters(recipe, ids, list(map(str, drafters)), concurrency, launch)
    nearest = min(result.best, key=lambda best: abs(best.concurrency - recipe.evaluation.served_concurrency))
    check_speed_up(recipe, nearest.speed_up)
    return result


def follow(recipe: Recipe, *, only_if_better: bool = False) -> "RunResult":
    """Takes in what is new in the sources, and trains on from the recipe's latest drafters."""
    from draftmill.flows.build import follow_traffic
    from draftmill.flows.server import prefect_api

    with prefect_api():
        return follow_traffic(recipe, only_if_better)


def refresh(recipe: Recipe) -> "RunResult":
    """Follows new weights of the target: reads the stored answers with them, and trains on from the latest drafters."""
    return follow(recipe.revised(generation=recipe.generation.revised(keep_answers=True)))


def runs(recipe: Recipe, *, saved: bool = False, ngram: bool = False) -> list[dict[str, Any]]:
    """Lists the trained drafters in the store, the newest first. With `saved`, also those that were only measured.

    With `ngram`, the n-gram drafters follow them.
    """
    from draftmill.history.listing import list_runs

    return list_runs(recipe, with_copies=saved, with_ngram=ngram)


def compare(recipe: Recipe, ids: Sequence[str]) -> dict[str, Any]:
    """Measures each drafter against the first, on the held-out prompts that all of them share."""
    from draftmill.history.listing import compare_runs

    return compare_runs(recipe, ids)


def promote(recipe: Recipe, drafter_id: str, *, name: str | None = None) -> dict[str, Any]:
    """Makes a stored drafter the latest. `name` is its entry in `drafters`, if several are of its family."""
    from draftmill.history import standing

    promoted, name = standing.promote(recipe, drafter_id, name)
    return {"id": promoted, "drafter": name}


def pin(recipe: Recipe, drafter_id: str) -> dict[str, Any]:
    """Keeps a drafter from `gc`, with all that its commands need."""
    return _set_pin(recipe, drafter_id, pinned=True)


def unpin(recipe: Recipe, drafter_id: str) -> dict[str, Any]:
    return _set_pin(recipe, drafter_id, pinned=False)


def _set_pin(recipe: Recipe, wanted: str, *, pinned: bool) -> dict[str, Any]:
    from draftmill.history.listing import open_store
    from draftmill.history.stored_runs import find_drafter, id_of
    from draftmill.store import pointers

    store = open_store(recipe)
    drafter_id = id_of(find_drafter(store, recipe, wanted))
    (pointers.pin if pinned else pointers.unpin)(store.files, drafter_id)
    return {"id": drafter_id, "pinned": pinned}


def publish(
    recipe: Recipe,
    destination: str | Path,
    *,
    drafter_id: str = "latest",
    base_model: str | None = None,
    public: bool = False,
    replace: bool = False,
) -> dict[str, Any]:
    """Writes a drafter and its model card to a folder, or to `hf://OWNER/NAME`."""
    from draftmill.history import publishing
    from draftmill.history.destinations import Destination

    where = Destination.of(str(destination), public=public, replace=replace)
    published, uri = publishing.publish(recipe, where, drafter_id, base_model)
    return {"id": published, "uri": uri}


def gc(
    recipe: Recipe,
    *others: Recipe,
    delete: bool = False,
    forget: Sequence[str] = (),
    drop_states: Sequence[str] = (),
    forget_unclaimed: bool = False,
) -> dict[str, Any]:
    """Lists or deletes what nothing in the store needs, and says what giving more up would free."""
    from draftmill.history.garbage import Collector, GivenUp
    from draftmill.history.stored_runs import find_run, stored_runs
    from draftmill.stages.lookup import Lookup
    from draftmill.stages.workspace import open_workspace

    lookups = [Lookup(open_workspace(each)) for each in (recipe, *others)]
    stores = {lookup.workspace.store.files.uri() for lookup in lookups}
    if len(stores) > 1:
        raise RecipeError(f"store: the recipes must share one, and have {' and '.join(sorted(stores))}")
    store = lookups[0].workspace.store
    stored = stored_runs(store) if drop_states else []
    ids = frozenset(find_run(stored, store, recipe, wanted).id for wanted in drop_states)
    collector = Collector(store, lookups)
    given_up = GivenUp(frozenset(forget), ids, forget_unclaimed)
    could_free = [{"flags": choice.flags, "bytes": size} for choice, size in collector.offers(given_up)]
    found = collector.delete(given_up) if delete else collector.garbage(given_up)
    artifacts = [{"uri": store.files.uri(garbage.path), "bytes": garbage.size} for garbage in found]
    return {"deleted": delete, "artifacts": artifacts, "could_free": could_free}


def scaling(recipe: Recipe, shares: Sequence[float]) -> dict[str, Any]:
    """Trains on these shares of the stored states, and on all of them. Gives τ at each, for each trained drafter."""
    if not recipe.trained_drafters or recipe.training.share != 1 or not shares or not all(0 < s < 1 for s in shares):
        raise RecipeError(
            "scaling takes shares between 0 and 1, and a recipe with a trained drafter and no training.share"
        )

    from draftmill.flows.build import train_on_shares
    from draftmill.flows.server import prefect_api
    from draftmill.history.listing import counts_of, open_store
    from draftmill.history.scaling import describe_scaling
    from draftmill.history.stored_runs import stored_runs

    with prefect_api():
        results = train_on_shares(recipe, [*sorted(set(shares)), 1])
    by_path = {run.trained.path: run for run in stored_runs(open_store(recipe))}
    trained = {}
    for name in (each.name for each in recipe.trained_drafters):
        own = [by_path[s.path] for result in results for s in result.stages if (s.stage, s.drafter) == ("train", name)]
        trained[name] = describe_scaling(own, counts_of(own, recipe))
    return trained
