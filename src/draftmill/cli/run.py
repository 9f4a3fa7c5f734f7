"""`draftmill run`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from draftmill.cli.display import display
from draftmill.recipe import StageName, load_recipe


def run(recipe_name: str, overrides: Sequence[str], until: StageName, *, as_json: bool) -> None:
    recipe = load_recipe(recipe_name, overrides)
    # Whatever a library prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), display():
        from draftmill.stages.preflight import preflight

        # The flow checks too, but only after Prefect's server has taken its seconds to start.
        preflight(recipe, until)

        from draftmill.flows.build import build_drafter
        from draftmill.flows.server import prefect_api

        with prefect_api():
            result = build_drafter(recipe, until)

    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
    else:
        from draftmill.cli.summary import print_summary

        print_summary(result)
