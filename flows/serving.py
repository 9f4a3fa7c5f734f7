"""Prefect's server, its UI and the deployments, for one machine."""

import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast
from uuid import UUID

import httpx
from filelock import FileLock, Timeout
from prefect import serve
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import (
    DeploymentFilter,
    DeploymentFilterId,
    FlowRunFilter,
    FlowRunFilterState,
    FlowRunFilterStateType,
)
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType

from draftmill.errors import DraftmillError, RecipeError
from draftmill.flows import deployed
from draftmill.flows.server import PASSWORD_FILE, embedded_server, flush_reports, given_password, password_in
from draftmill.runtime.folders import make_folder
from draftmill.runtime.hashing import DIGEST_LENGTH, digest
from draftmill.tasks.progress import STOPPED

_DIGEST = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")
DEPLOYMENT_NAME = "draftmill"
_CRON_OPTION = "cron-option"
"""The slug of the schedule that `--cron` gives. It lasts only while that option is given."""


def serve_deployments(recipe: str, port: int, cron: str | None, announce: Callable[[str, Path | None], None]) -> None:
    """Serves until it is interrupted. `recipe` is the forms' default, and the schedule's.

    `announce` gets the address, and the file with the password, unless Prefect's settings give that.
    """
    try:
        schedules = [DeploymentScheduleCreate(schedule=CronSchedule(cron=cron), slug=_CRON_OPTION)] if cron else []
    except ValueError:
        raise RecipeError(f"--cron: {cron!r} is not a schedule such as '0 3 * * *'") from None
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise DraftmillError(f"port {port} is taken or not allowed; choose another with --port") from None

    home = get_current_settings().home
    with _as_the_only_one(home), embedded_server(home, ui_port=port) as url:
        # For the processes that run the flows.
        os.environ.update(PREFECT_API_URL=url, PREFECT_API_AUTH_STRING=given_password() or password_in(home))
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
            flow.to_deployment(**_with_kept(flow.name, own, schedules if flow is deployed.re_extract else []))
            for flow, own in options.items()
        ]
        # Before the address is given, so that the page is not empty.
        ids = [cast(UUID, deployment.apply()) for deployment in deployments]
        announce(url.removesuffix("/api"), None if given_password() else home / PASSWORD_FILE)
        try:
            serve(*deployments, print_starting_message=False)
        finally:
            _end_unfinished_runs(ids)
            flush_reports()


@contextmanager
def _as_the_only_one(home: Path) -> Iterator[None]:
    """Two would share the deployments, so each would replace the other's recipe and schedule, and end its runs."""
    make_folder(home)
    try:
        lock = FileLock(home / "draftmill-serve.lock").acquire(blocking=False)
    except Timeout:
        raise DraftmillError(
            f"another `draftmill serve` is using {home}; stop it, or give this one a PREFECT_HOME of its own"
        ) from None
    with lock:
        yield


def _end_unfinished_runs(deployment_ids: list[UUID]) -> None:
    """Prefect may kill a run's process before it has reported its end, and the run would then show as running."""
    unfinished = FlowRunFilterStateType(any_=[StateType.PENDING, StateType.RUNNING, StateType.CANCELLING])
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:  # The server may have ended too.
        for run in client.read_flow_runs(
            deployment_filter=DeploymentFilter(id=DeploymentFilterId(any_=deployment_ids)),
            flow_run_filter=FlowRunFilter(state=FlowRunFilterState(type=unfinished)),
        ):
            client.set_flow_run_state(run.id, Crashed(message=STOPPED), force=True)


def _with_kept(flow: str, options: dict[str, Any], given: list[DeploymentScheduleCreate]) -> dict[str, Any]:
    """Adds what was saved in the UI, since applying a deployment replaces all that it had.

    The deployment's version remembers the recipe that `serve` gave it, so that one which the user saved is told apart.
    """
    recipe = options.get("parameters", {}).get("recipe")
    options = options | {"version": digest(recipe), "schedules": given}
    try:
        with get_client(sync_client=True) as client:
            stored = client.read_deployment_by_name(f"{flow}/{DEPLOYMENT_NAME}")
    except ObjectNotFound:
        return options
    parameters = dict(stored.parameters)
    saved = parameters.get("recipe")
    if recipe and (not saved or stored.version == digest(saved) or not _DIGEST.fullmatch(stored.version or "")):
        parameters["recipe"] = recipe
    kept = (
        each
        for each in stored.schedules
        if each.slug != _CRON_OPTION and all(each.schedule != g.schedule for g in given)
    )
    fields = {"schedule", "active", "slug", "parameters", "max_scheduled_runs"}
    schedules = [DeploymentScheduleCreate(**each.model_dump(include=fields, exclude_none=True)) for each in kept]
    return options | {"schedules": [*given, *schedules], "parameters": parameters, "tags": stored.tags}
