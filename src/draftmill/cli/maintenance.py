"""`draftmill validate` and `draftmill gc`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import IntegrityError, RecipeError, StoreError
from draftmill.history.audit import audit_store
from draftmill.history.garbage import Collector, GivenUp
from draftmill.history.stored_runs import SHORT_ID, find_run, stored_runs
from draftmill.integrity.authorship import judge_authorship
from draftmill.recipe import Recipe, load_recipe
from draftmill.runtime.excerpts import in_bytes
from draftmill.stages.lookup import Lookup
from draftmill.stages.workspace import open_workspace


def validate(recipe: Recipe, *, as_json: bool) -> None:
    with display():
        result = audit_store(Lookup(open_workspace(recipe)))
    if not result.shards and not result.faults:
        raise StoreError(f"{recipe.store} holds nothing of this recipe; give the same --set as its run had")

    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        for name, found in result.datasets.items():
            line = f"stored up to {found['stage']}" if found["stage"] else "nothing is stored"
            if "samples" in found:
                codes = ", ".join(f"{n} {code}" for code, n in (found["findings"] | found["warnings"]).items())
                line = f"{found['samples']:,} samples checked, {found['quarantined']:,} quarantined"
                line += f" ({codes})" if codes else ""
            print(f"{name}: {line}")
            if authorship := judge_authorship(found, recipe.answer_temperature(name)):
                print(f"{name}: {authorship.description}")
        for fault in result.faults:
            print(printable(f"FAULT {fault.code}: {f'{fault.dataset}: ' if fault.dataset else ''}{fault.message}"))
        print(f"{result.shards:,} shards and {result.bytes / 1e6:,.1f} MB read; faults: {len(result.faults) or 'none'}")
    if result.faults:
        raise IntegrityError(f"the store has faults: {', '.join(dict.fromkeys(fault.code for fault in result.faults))}")


def gc(
    recipe_names: Sequence[str],
    overrides: Sequence[str],
    forget: Sequence[str],
    drop_states: Sequence[str],
    *,
    forget_unclaimed: bool,
    delete: bool,
    as_json: bool,
) -> None:
    recipes = [load_recipe(name, overrides) for name in recipe_names]
    with display():
        lookups = [Lookup(open_workspace(recipe)) for recipe in recipes]
        stores = {lookup.workspace.store.files.uri() for lookup in lookups}
        if len(stores) > 1:
            raise RecipeError(f"store: the recipes must share one, and have {' and '.join(sorted(stores))}")
        store = lookups[0].workspace.store
        runs = stored_runs(store) if drop_states else []
        ids = frozenset(find_run(runs, store, recipes[0], wanted).id for wanted in drop_states)
        collector = Collector(store, lookups)
        given_up = GivenUp(frozenset(forget), ids, forget_unclaimed)
        offers = [(_flags_for(choice), size) for choice, size in collector.offers(given_up)]
        found = collector.delete(given_up) if delete else collector.garbage(given_up)

    if as_json:
        listed = [{"uri": store.files.uri(garbage.path), "bytes": garbage.size} for garbage in found]
        could_free = [{"flags": flags, "bytes": size} for flags, size in offers]
        print(json.dumps({"deleted": delete, "artifacts": listed, "could_free": could_free}, indent=2))
        return
    for garbage in found:
        print(printable(f"{in_bytes(garbage.size):>10}  {store.files.uri(garbage.path)}"))
    total = f"{len(found):,} artifacts, {in_bytes(sum(garbage.size for garbage in found))}"
    print(f"Deleted {total}" if delete else f"Nothing in the store needs {total}. --delete deletes them")
    if offers:
        print("\nGiving up a recipe, or a drafter's hidden states, would free more:")
    for flags, size in offers:
        print(printable(f"{in_bytes(size):>10}  {' '.join(flags)}"))


def _flags_for(choice: GivenUp) -> list[str]:
    return [
        *(word for name in sorted(choice.recipes) for word in ("--forget", name)),
        *(word for each in sorted(choice.states_of) for word in ("--drop-states", each[:SHORT_ID])),
        *(["--forget-unclaimed"] if choice.unclaimed else []),
    ]
