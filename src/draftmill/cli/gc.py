"""`draftmill gc`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import RecipeError
from draftmill.excerpts import in_bytes
from draftmill.experiments.stored_runs import SHORT_ID, find_run, stored_runs
from draftmill.lookup import Lookup
from draftmill.maintenance.garbage import Collector, GivenUp
from draftmill.recipe import load_recipe
from draftmill.workspace import open_workspace


def collect(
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
    with redirect_stdout(sys.stderr), display():
        lookups = [Lookup(open_workspace(recipe)) for recipe in recipes]
        if len(stores := {lookup.workspace.store.files.uri() for lookup in lookups}) > 1:
            raise RecipeError(f"store: the recipes must share one, and have {' and '.join(sorted(stores))}")
        store = lookups[0].workspace.store
        runs = stored_runs(store) if drop_states else []
        ids = frozenset(find_run(runs, store, recipes[0], wanted).id for wanted in drop_states)
        collector, given_up = Collector(store, lookups), GivenUp(frozenset(forget), ids, forget_unclaimed)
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
