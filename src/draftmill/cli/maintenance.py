"""`draftmill validate` and `draftmill gc`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from draftmill import api
from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import IntegrityError, StoreError
from draftmill.history.audit import audit_store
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
        result = api.gc(
            *recipes, delete=delete, forget=forget, drop_states=drop_states, forget_unclaimed=forget_unclaimed
        )
    if as_json:
        print(json.dumps(result, indent=2))
        return
    found = result["artifacts"]
    for garbage in found:
        print(printable(f"{in_bytes(garbage['bytes']):>10}  {garbage['uri']}"))
    total = f"{len(found):,} artifacts, {in_bytes(sum(garbage['bytes'] for garbage in found))}"
    print(f"Deleted {total}" if delete else f"Nothing in the store needs {total}. --delete deletes them")
    if result["could_free"]:
        print("\nGiving up a recipe, or a drafter's hidden states, would free more:")
    for offer in result["could_free"]:
        print(printable(f"{in_bytes(offer['bytes']):>10}  {' '.join(offer['flags'])}"))
