"""Prefect's server, its UI and the deployments, for one machine."""

import os
import socket
from collections.abc import Callable
from typing import Any

from prefect import serve
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.types.entrypoint import EntrypointType

from draftmill.errors import DraftmillError, RecipeError
from draftmill.flows import deployed
from draftmill.flows.server import embedded_server, flush_reports

DEPLOYMENT_NAME = "draftmill"
_CRON_OPTION = "cron-option"
"""The slug of the schedule that `--cron` gives. It lasts only while that option is given."""


def serve_deployments(recipe: str, port: int, cron: str | None, announce: Callable[[str], None]) -> None:
    """Until it is interrupted. `recipe` is the forms' default, and the schedule's."""
    try:
        schedules = [DeploymentScheduleCreate(schedule=CronSchedule(cron=cron), slug=_CRON_OPTION)] if cron else []
    except ValueError:
        raise RecipeError(f"--cron: {cron!r} is not a schedule such as '0 3 * * *'") from None
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise DraftmillError(f"port {port} is taken or not allowed; choose another with --port") from None

    with embedded_server(get_current_settings().home, ui_port=port) as url, temporary_settings({PREFECT_API_URL: url}):
        os.environ["PREFECT_API_URL"] = url  # For the processes that run the flows.
        # Prefect pauses them when this process ends, so that missed runs don't pile up, and would leave them so.
        common: dict[str, Any] = {
            "name": DEPLOYMENT_NAME,
            "entrypoint_type": EntrypointType.MODULE_PATH,
            "paused": False,
        }
        form: dict[str, Any] = common | {"parameters": {"recipe": recipe}}
        one_at_a_time = form | {"concurrency_limit": 1}
        options: dict[Any, dict[str, Any]] = {
            **dict.fromkeys((deployed.build, deployed.build_data, deployed.train, deployed.evaluate), form),
            **dict.fromkeys((deployed.re_extract, deployed.follow), one_at_a_time),
            deployed.build_dataset: common,
        }
        deployments = [
            flow.to_deployment(**own, schedules=_with_kept(flow.name, schedules if flow is deployed.re_extract else []))
            for flow, own in options.items()
        ]
        for deployment in deployments:  # Before the address is given, so that the page is not empty.
            deployment.apply()
        announce(url.removesuffix("/api"))
        try:
            serve(*deployments, print_starting_message=False)
        finally:
            flush_reports()


def _with_kept(flow: str, given: list[DeploymentScheduleCreate]) -> list[DeploymentScheduleCreate]:
    """Adds the schedules that were made in the UI, since applying a deployment replaces all that it had."""
    try:
        with get_client(sync_client=True) as client:
            stored = client.read_deployment_by_name(f"{flow}/{DEPLOYMENT_NAME}").schedules
    except ObjectNotFound:
        return given
    kept = (each for each in stored if each.slug != _CRON_OPTION and all(each.schedule != g.schedule for g in given))
    fields = {"schedule", "active", "slug", "parameters", "max_scheduled_runs"}
    return [*given, *(DeploymentScheduleCreate(**each.model_dump(include=fields, exclude_none=True)) for each in kept)]
