"""Handing a dataset to another worker, with which this run shares only the store and the API."""

import time
from contextlib import suppress
from typing import Any, Literal

from prefect.client.orchestration import get_client
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Completed

from draftmill.errors import DraftmillError, WorkerLostError
from draftmill.recipe import DatasetSettings
from draftmill.runtime.progress import raise_if_stopped
from draftmill.stages.graph import inputs_of
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node
from draftmill.stages.workspace import Workspace
from draftmill.target import defaults
from draftmill.tasks.stages import retried_task

DATASET_DEPLOYMENT = "build-dataset/draftmill"
POLL_SECONDS = 2


@retried_task("dispatch", "{dataset.name}")
def run_on_worker_task(workspace: Workspace, dataset: DatasetSettings, until: Literal["generate", "validate"]) -> Any:
    lookup = Lookup(workspace, only_reusable=True)
    last = Node(until, dataset.name)
    if all((made := lookup.find(node)) and made.is_whole() for node in (*inputs_of(workspace.recipe, last), last)):
        return Completed(name="Cached")

    # The commit, so that a push to the hub meanwhile can't give two workers two models.
    target = workspace.pinned_target
    datasets = (dataset.revised(weight=1),)
    recipe = workspace.recipe.revised(name=workspace.name, target=target, datasets=datasets)
    if until == "validate" and not recipe.extraction.layers:  # Alone, the dataset might settle on other stored layers.
        recipe = recipe.revised(extraction=recipe.extraction.revised(layers=workspace.extraction.layers))
    if until == "validate":  # And it might settle on another codec.
        codec = defaults.codec(workspace.extraction, workspace.target.shape)
        recipe = recipe.revised(extraction=recipe.extraction.revised(codec=codec))
    # Defaults stay out, since one of them is this machine's Python.
    parameters = {"recipe": recipe.model_dump(mode="json", exclude_unset=True), "until": until}
    try:
        run: Any = run_deployment(DATASET_DEPLOYMENT, parameters=parameters, flow_run_name=dataset.name, timeout=0)
    except ObjectNotFound:
        raise DraftmillError(f"on_workers needs the deployment {DATASET_DEPLOYMENT}, from prefect.yaml") from None

    state = run.state
    with get_client(sync_client=True) as client:
        try:
            while not state.is_final():
                time.sleep(POLL_SECONDS)
                raise_if_stopped()
                with suppress(Exception):  # The worker goes on while the server restarts.
                    state = client.read_flow_run(run.id).state
        finally:
            if not state.is_final():
                client.set_flow_run_state(run.id, Cancelling())
    if state.is_crashed():
        raise WorkerLostError(f"its worker's process was lost: {state.message}")
    if not state.is_completed():
        raise DraftmillError(f"its run on a worker ended as {state.name}: {state.message}")
    return Completed()
