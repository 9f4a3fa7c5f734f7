"""`draftmill doctor`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from draftmill.cli.display import display
from draftmill.cli.text import printable
from draftmill.errors import DraftmillError
from draftmill.recipe import Recipe, load_recipe

if TYPE_CHECKING:
    from draftmill.planning.doctor import Check


def doctor(recipe_name: str, overrides: Sequence[str], *, rehearse: bool, as_json: bool) -> None:
    recipe, checks, output = load_recipe(recipe_name, overrides), [], sys.stdout
    with redirect_stdout(sys.stderr), display():
        for check in _all_checks(recipe, rehearse=rehearse):
            checks.append(check)
            if not as_json:
                print(printable(f"{check.status:<8} {check.name}: {check.message}"), file=output, flush=True)
    failed = [check.name for check in checks if check.status == "failed"]
    if as_json:
        print(json.dumps({"ok": not failed, "checks": list(map(asdict, checks))}, indent=2))
    if failed:
        raise DraftmillError(f"this run would not work here; see {', '.join(failed)}")


def _all_checks(recipe: Recipe, *, rehearse: bool) -> Iterator["Check"]:
    from draftmill.planning import doctor, rehearsal

    has_failed = False
    for check in doctor.examine(recipe):
        has_failed |= check.status == "failed"
        yield check
    if rehearse and not has_failed:
        yield from rehearsal.rehearse(recipe)
