"""`draftmill run`, `evaluate` and `follow`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from draftmill import api
from draftmill.cli.display import display
from draftmill.errors import DrafterFormatError
from draftmill.recipe import Recipe, StageName, load_recipe

if TYPE_CHECKING:
    from draftmill.flows.result import RunResult


def run(recipe_name: str, overrides: Sequence[str], until: StageName, *, as_json: bool) -> None:
    recipe = load_recipe(recipe_name, overrides)
    # Whatever a library prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), display():
        result = api.run(recipe, until)
    _print(result, as_json=as_json)


def evaluate(
    recipe_name: str,
    overrides: Sequence[str],
    drafter: str | None,
    *,
    as_json: bool,
    drafter_id: str | None = None,
    prompts: Sequence[str] = (),
) -> None:
    recipe = load_recipe(recipe_name, overrides)
    with redirect_stdout(sys.stderr), display():
        try:
            result = api.evaluate(recipe, drafter, drafter_id=drafter_id, prompts=prompts)
        except DrafterFormatError as error:
            raise DrafterFormatError(str(error).replace("training.init", "--drafter", bool(drafter))) from None
    _print(result, as_json=as_json)


def follow(recipe: Recipe, *, only_if_better: bool, as_json: bool) -> None:
    with redirect_stdout(sys.stderr), display():
        result = api.follow(recipe, only_if_better=only_if_better)
    _print(result, as_json=as_json)


def _print(result: "RunResult", *, as_json: bool) -> None:
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
    else:
        from draftmill.cli.summary import print_summary

        print_summary(result)
