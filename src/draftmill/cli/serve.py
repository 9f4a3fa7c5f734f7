"""`draftmill serve`: Prefect's server, its UI and the deployments, on this machine."""

import os
import shlex
from pathlib import Path

from draftmill.cli.text import printable_command
from draftmill.recipe import load_recipe
from draftmill.recipe.loading import STORE_VARIABLE


def serve(recipe_name: str, port: int, cron: str | None) -> None:
    load_recipe(recipe_name)  # A mistake shows now, and not in the first run.
    os.environ.setdefault(STORE_VARIABLE, str(Path("store").absolute()))

    from draftmill.flows.serving import serve_deployments

    def announce(address: str, password_file: Path | None) -> None:
        show = f"cat {shlex.quote(str(password_file))}" if password_file else "echo $PREFECT_SERVER_API_AUTH_STRING"
        lines = [
            f"The Prefect UI is at {address}, with the forms under Deployments. For the password that it asks for:",
            f"  {show}",
            "For the prefect command, and for `draftmill run` to report here:",
            f'  export PREFECT_API_URL={address}/api PREFECT_API_AUTH_STRING="$({show})"',
            "Ctrl-C stops it.",
        ]
        print(*map(printable_command, lines), sep="\n", flush=True)

    path = Path(recipe_name)
    serve_deployments(str(path.absolute()) if path.is_file() else recipe_name, port, cron, announce)
