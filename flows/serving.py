"""Prefect's server, its UI and the deployments, for one machine."""

import os
import socket
from collections.abc import Callable
from typing import Any

from prefect import serve
from prefect.client.schemas.schedules import CronSchedule
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.types.entrypoint import EntrypointType

from draftmill.errors import DraftmillError, RecipeError
from draftmill.flows import deployed
from draftmill.flows.server import embedded_server, flush_reports

DEPLOYMENT_NAME = "draftmill"


def serve_deployments(recipe: str, port: int, cron: str | None, announce: Callable[[str], None]) -> None:
    """Until it is interrupted. `recipe` is the forms' default, and the schedule's."""
    try:
        schedules = [CronSchedule(cron=cron)] if cron else []
    except ValueError:
        raise RecipeError(f"--cron: {cron!r} is not a schedule such as '0 3 * * *'") from None
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise DraftmillError(f"port {port} is taken or not allowed; choose another with --port") from None

    with embedded_server(get_current_settings().home, ui_port=port) as url, temporary_settings({PREFECT_API_URL: url}):
        os.environ["PREFECT_API_URL"] = url  # For the processes that run the flows.
        common: dict[str, Any] = {"name": DEPLOYMENT_NAME, "entrypoint_type": EntrypointType.MODULE_PATH}
        form: dict[str, Any] = common | {"parameters": {"recipe": recipe}}
        deployments: list[Any] = [
            *(
                flow.to_deployment(**form)
                for flow in (deployed.build, deployed.build_data, deployed.train, deployed.evaluate)
            ),
            deployed.re_extract.to_deployment(**form, schedules=schedules, concurrency_limit=1),
            deployed.follow.to_deployment(**form, concurrency_limit=1),
            deployed.build_dataset.to_deployment(**common),
        ]
        for deployment in deployments:  # Before the address is given, so that the page is not empty.
            deployment.apply()
        announce(url.removesuffix("/api"))
        try:
            serve(*deployments, print_starting_message=False)
        finally:
            flush_reports()
