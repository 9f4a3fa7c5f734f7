"""What docker/compose.yaml starts, outside containers: PostgreSQL, a Prefect server with a password, and workers."""

import glob
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from prefect.client.orchestration import SyncPrefectClient

from draftmill.runtime.supervisor import SupervisedProcess
from tests.operations.support import PASSWORD, answers, eventually
from tests.support.tools import find_program, free_ports

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def postgres():
    initdb = Path(find_program("initdb", *glob.glob("/usr/lib/postgresql/*/bin/initdb"), install="install PostgreSQL"))  # noqa: PTH207
    # PostgreSQL refuses to run as root.
    as_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        if as_user:
            os.chown(folder, 65534, 65534)
        data = f"{folder}/data"
        setup = [*as_user, initdb, "-D", data, "-U", "prefect", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(setup, check=True, cwd=folder, capture_output=True)
        command = [
            *as_user,
            str(initdb.with_name("postgres")),
            "-D",
            data,
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            folder,
            "-F",
        ]
        with SupervisedProcess(command, Path(folder, "log")) as server:
            eventually(lambda: "ready to accept" in server.log_tail(), explain=server.log_tail)
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, postgres, s3_server):
    folder, (port,) = tmp_path_factory.mktemp("cluster"), free_ports(1)
    address = f"http://127.0.0.1:{port}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | s3_server
    env |= {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "PREFECT_HOME": str(folder / "home"),
        "PREFECT_API_URL": f"{address}/api",
        "PREFECT_API_AUTH_STRING": f"admin:{PASSWORD}",
        "PREFECT_WORKER_QUERY_SECONDS": "1",
    }
    server_env = env | {
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": postgres,
        "PREFECT_SERVER_API_AUTH_STRING": f"admin:{PASSWORD}",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "4",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    with ExitStack() as stack:

        def start(name, command, env):
            return stack.enter_context(SupervisedProcess(command.split(), folder / f"{name}.log", env))

        server = start("server", f"prefect server start --host 127.0.0.1 --port {port}", server_env)
        eventually(lambda: answers(f"{address}/api/health"), explain=server.log_tail)
        deployed = subprocess.run([ROOT / "deployments/deploy.sh"], env=env, capture_output=True, text=True)
        assert deployed.returncode == 0, deployed.stdout + deployed.stderr
        worker = "prefect worker start --type process --pool"
        start("main", f"{worker} draftmill --name main", env | {"DRAFTMILL_GPU_HOST": "main"})
        for host in ("a", "b"):
            start(host, f"{worker} draftmill-datasets --limit 1 --name {host}", env | {"DRAFTMILL_GPU_HOST": host})
        client = stack.enter_context(SyncPrefectClient(f"{address}/api", auth_string=f"admin:{PASSWORD}"))
        yield SimpleNamespace(address=address, client=client, env=env, folder=folder)
