import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient

from tests.operations.support import answers, ended, eventually
from tests.support.tools import free_ports
from tests.test_supervisor import is_running

pytestmark = pytest.mark.operations


def test_one_command_brings_up_the_ui_and_deployments_that_run(project):
    (port,) = free_ports(1)
    command = [
        Path(sys.executable).with_name("draftmill"),
        "serve",
        project.recipe_file,
        f"--port={port}",
        "--cron=0 3 1 1 *",
    ]
    env = os.environ | {"PREFECT_HOME": str(project.folder / "home"), "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with subprocess.Popen(command, cwd=project.folder, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = f"http://127.0.0.1:{port}"
            assert address in server.stdout.readline()
            assert answers(f"{address}/v2/")
            family = psutil.Process(server.pid).children(recursive=True)
            listening = [c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"]
            assert listening == ["127.0.0.1"]
            with SyncPrefectClient(f"{address}/api") as client:
                assert len(client.read_deployments()) == 6
                assert client.read_deployment_by_name("re-extract/draftmill").schedules[0].schedule.cron == "0 3 1 1 *"
                run = client.create_flow_run_from_deployment(client.read_deployment_by_name("build-data/draftmill").id)
                assert ended(client, run.id).state.name == "Completed"
            assert (project.store / "latest/recipe.json").exists()
        finally:
            server.send_signal(signal.SIGTERM)
    eventually(lambda: not any(map(is_running, family)), 60)
