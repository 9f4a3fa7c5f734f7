"""`draftmill gc`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import RecipeError
from draftmill.excerpts import in_bytes
from draftmill.lookup import Lookup
from draftmill.maintenance.garbage import delete_garbage, list_garbage
from draftmill.recipe import load_recipe
from draftmill.workspace import open_workspace


def collect(recipe_names: Sequence[str], overrides: Sequence[str], *, delete: bool, as_json: bool) -> None:
    recipes = [load_recipe(name, overrides) for name in recipe_names]
    with redirect_stdout(sys.stderr), display():
        lookups = [Lookup(open_workspace(recipe)) for recipe in recipes]
        if len(stores := {lookup.workspace.store.files.uri() for lookup in lookups}) > 1:
            raise RecipeError(f"store: the recipes must share one, and have {' and '.join(sorted(stores))}")
        store = lookups[0].workspace.store
        found = list_garbage(store, lookups)
        if delete:
            found = delete_garbage(store, found)

    if as_json:
        listed = [{"uri": store.files.uri(garbage.path), "bytes": garbage.size} for garbage in found]
        print(json.dumps({"deleted": delete, "artifacts": listed}, indent=2))
        return
    for garbage in found:
        print(printable(f"{in_bytes(garbage.size):>10}  {store.files.uri(garbage.path)}"))
    total = f"{len(found):,} artifacts, {in_bytes(sum(garbage.size for garbage in found))}"
    print(f"Deleted {total}" if delete else f"Not reached by these recipes: {total}. --delete deletes them")
