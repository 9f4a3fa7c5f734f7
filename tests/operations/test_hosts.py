"""Training on a second host, which is this one again, through a real sshd on loopback."""

import json
import os
import subprocess

import pytest

from draftmill.supervisor import SupervisedProcess
from tests.operations.support import eventually
from tests.support.tools import find_program, free_ports
from tests.support.training import STEADY, assert_same_training, contents, trained

pytestmark = pytest.mark.operations


@pytest.fixture
def ssh(tmp_path):
    sshd = find_program("sshd", install="`make test-operations` installs it where there is micromamba")
    key, (port,) = tmp_path / "key", free_ports(1)
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", key], check=True)
    options = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={key}.pub", "AuthenticationMethods=publickey"]
    options += ["StrictModes=no", "PidFile=none"]
    command = [sshd, "-D", "-e", "-f", os.devnull, "-h", str(key), *(f"-o{option}" for option in options)]
    with SupervisedProcess(command, tmp_path / "sshd.log") as server:
        eventually(lambda: "listening" in server.log_tail(), 30, server.log_tail)
        trusting = ["-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}", "-oBatchMode=yes"]
        yield ["ssh", "-F", os.devnull, "-i", str(key), "-p", str(port), *trusting]


def test_two_hosts_train_what_one_does(project, ssh):
    alone = trained(project.stages(STEADY, "training.accumulation=2", f"store={project.folder / 'other'}"))
    hosts = ["training.hosts=[127.0.0.1]", "training.address=127.0.0.1", f"training.ssh={json.dumps(ssh)}"]
    together = trained(project.stages(STEADY, "training.accumulation=2", *hosts, f"store={project.folder / 'a $b; c'}"))
    assert "Accepted publickey" in (project.folder / "sshd.log").read_text()
    assert together.path == alone.path
    assert_same_training(contents(together), contents(alone))
