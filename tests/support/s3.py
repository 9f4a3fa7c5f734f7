"""A real S3 server, SeaweedFS, on loopback and with dummy keys."""

import json
import os
import time
from contextlib import contextmanager

import pytest
import s3fs

from draftmill.runtime.supervisor import SupervisedProcess
from tests.support.tools import find_program, free_ports

BUCKET = "tests"


@contextmanager
def running_s3(folder):
    """Yields the environment that reaches it."""
    weed = find_program("weed", install="`make test` installs SeaweedFS where there is micromamba")
    identity = {"name": "t", "credentials": [{"accessKey": "dummy", "secretKey": "dummysecret"}], "actions": ["Admin"]}
    # An admin's write makes the bucket that it lacks, which S3 itself never does.
    user = {
        "name": "u",
        "credentials": [{"accessKey": "user", "secretKey": "dummysecret"}],
        "actions": ["Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, user]}))
    names = [f"{part}.{port}" for part in ("s3", "master", "volume", "filer") for port in ("port", "port.grpc")]
    ports = free_ports(len(names))
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=40", "-volume.preStopSeconds=0"]
    command += ["-s3", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummysecret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with SupervisedProcess(command, folder / "log") as server:
        with pytest.MonkeyPatch.context() as patch:
            use_environment(patch, environment)
            _wait_until_writable(server)
        yield environment


def use_environment(monkeypatch, environment):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()


def _wait_until_writable(server):
    deadline = time.monotonic() + 120
    fs = s3fs.S3FileSystem(config_kwargs={"retries": {"max_attempts": 0}})
    while True:
        try:
            fs.makedirs(BUCKET, exist_ok=True)
            fs.pipe_file(f"{BUCKET}/ready", b"ready")
            return
        except Exception:
            assert server.exit_code is None, server.log_tail()
            assert time.monotonic() < deadline, server.log_tail()
            time.sleep(0.3)
