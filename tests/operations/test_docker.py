"""No Docker engine is needed: Compose reads the files, and conftest.py runs the same commands outside containers."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.tools import find_program

pytestmark = pytest.mark.operations

DOCKER = Path(__file__).parents[2] / "docker"
SECRETS = re.findall(r"^(\w+)=$", (DOCKER / "env.example").read_text(), re.MULTILINE)


def config(env):
    compose = find_program("docker-compose", install="`make test-operations` installs it where there is micromamba")
    command = [
        compose,
        "-f",
        DOCKER / "compose.yaml",
        "--env-file",
        os.devnull,
        "--profile=gpu",
        "config",
        "--format=json",
    ]
    return subprocess.run(command, env={"HOME": "/nonexistent", **env}, capture_output=True, text=True)


def test_ports_are_on_loopback_and_the_api_has_a_password():
    done = config({name: name.lower() for name in SECRETS})
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert services["prefect"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"] == "admin:prefect_password"
    assert services["worker"]["environment"]["PREFECT_API_AUTH_STRING"] == "admin:prefect_password"
    assert services["sglang"]["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 8


@pytest.mark.parametrize("missing", SECRETS)
def test_no_password_is_built_in(missing):
    done = config({name: "given" for name in SECRETS if name != missing})
    assert (done.returncode > 0, missing in done.stderr) == (True, True)
