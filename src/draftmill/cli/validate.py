"""`draftmill validate`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import IntegrityError, StoreError
from draftmill.recipe import load_recipe


def validate(recipe_name: str, overrides: Sequence[str], *, as_json: bool) -> None:
    recipe = load_recipe(recipe_name, overrides)
    with redirect_stdout(sys.stderr), display():
        from draftmill.integrity.likeness import judge_likeness
        from draftmill.lookup import Lookup
        from draftmill.maintenance.audit import audit_store
        from draftmill.workspace import open_workspace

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
            if likeness := judge_likeness(found, recipe.answer_temperature(name)):
                print(f"{name}: {likeness.description}")
        for fault in result.faults:
            print(printable(f"FAULT {fault.code}: {f'{fault.dataset}: ' if fault.dataset else ''}{fault.message}"))
        print(f"{result.shards:,} shards and {result.bytes / 1e6:,.1f} MB read; faults: {len(result.faults) or 'none'}")
    if result.faults:
        raise IntegrityError(f"the store has faults: {', '.join(dict.fromkeys(fault.code for fault in result.faults))}")
