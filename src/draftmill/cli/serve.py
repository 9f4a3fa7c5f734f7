"""`draftmill serve`: Prefect's server, its UI and the deployments, on this machine."""

import os
from pathlib import Path

from draftmill.recipe import load_recipe
from draftmill.recipe.loading import STORE_VARIABLE


def serve(recipe: str, port: int, cron: str | None) -> None:
    load_recipe(recipe)  # A mistake shows now, and not in the first run.
    os.environ.setdefault(STORE_VARIABLE, str(Path("store").absolute()))

    from draftmill.flows.serving import serve_deployments

    def announce(address: str) -> None:
        print(f"The Prefect UI is at {address}, with the forms under Deployments. For the prefect command:", flush=True)
        print(f"  export PREFECT_API_URL={address}/api\nCtrl-C stops it.", flush=True)

    serve_deployments(str(Path(recipe).absolute()) if Path(recipe).is_file() else recipe, port, cron, announce)
