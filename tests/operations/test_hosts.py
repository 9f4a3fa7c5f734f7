"""Training on a second host, which is this one again, through a real sshd or a real Slurm on loopback."""

import json
import os
import subprocess
import sys

import pytest

from draftmill.runtime.supervisor import SupervisedProcess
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


def test_a_run_inside_a_slurm_allocation_trains_on_its_nodes(project):
    find_program("slurmctld", install="Debian has it in slurmctld, slurmd and slurm-client")
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("Slurm's daemons can be kept off the network only where namespaces can be made")
    keys = [STEADY, "training.accumulation=2", "training.address=127.0.0.1"]
    alone = trained(project.stages(*keys, f"store={project.folder / 'other'}"))

    train = "import sys, tests.support.project as p; p.Stages(p.load_recipe(sys.argv[1], sys.argv[2:])).train()"
    job = [sys.executable, "-m", "tests.operations.slurm_job", project.folder / "slurm"]
    subprocess.run([*isolated, *job, sys.executable, "-c", train, project.recipe_file, *keys], check=True, timeout=600)
    assert "launch task" in (project.folder / "slurm" / "node2.log").read_text()
    assert_same_training(contents(trained(project.stages(*keys))), contents(alone))
