"""`python -m tests.operations.slurm_job FOLDER COMMAND...` runs the command on the first node of a job with two.

Slurm's daemons listen on every interface, so this is run in namespaces of its own, where there is only loopback.
"""

import getpass
import os
import socket
import subprocess
import sys
from pathlib import Path

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
StateSaveLocation={folder}
SlurmctldPidFile={folder}/control.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
NodeName=node[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""

folder, command = Path(sys.argv[1]), sys.argv[2:]
folder.mkdir()
os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
(folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname(), user=getpass.getuser(), folder=folder))
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
# Slurm resolves no IPv4 name on a host whose only address is 127.0.0.1.
subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
for name, daemon in {"control": ["slurmctld"], **{n: ["slurmd", "-N", n] for n in ("node1", "node2")}}.items():
    subprocess.Popen([*daemon, "-D"], stderr=(folder / f"{name}.log").open("w"))
# The daemons end with this process, which is the first in its namespace.
sys.exit(subprocess.run(["salloc", "--nodes=2", "srun", "--nodes=1", "--nodelist=node1", *command]).returncode)
