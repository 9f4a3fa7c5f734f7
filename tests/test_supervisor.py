import subprocess
import sys
import time

import psutil

from draftmill.runtime.supervisor import SupervisedProcess

OWNER = """
import pathlib, sys, time
from draftmill.runtime.supervisor import SupervisedProcess
process = SupervisedProcess(["sh", "-c", "sleep 300 & sleep 300"], pathlib.Path(sys.argv[1]))
time.sleep(300)
"""


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_nothing_outlives_an_owner_that_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path / "log"]) as owner:
        family = psutil.Process(owner.pid)
        wait_for(lambda: [child.name() for child in family.children(recursive=True)].count("sleep") == 2)
        descendants = family.children(recursive=True)
        owner.kill()
    wait_for(lambda: not any(map(is_running, descendants)))


def test_a_commands_exit_code_and_last_words_are_kept(tmp_path):
    with SupervisedProcess(["sh", "-c", "echo last words; exit 3"], tmp_path / "log") as process:
        wait_for(lambda: process.exit_code is not None)
    assert (process.exit_code, process.log_tail()) == (3, "last words")


def test_a_stop_returns_only_once_the_commands_workers_have_gone(tmp_path):
    """They would still hold their GPUs while the next server, or the training, starts."""
    with SupervisedProcess(["sh", "-c", "(trap '' TERM; exec sleep 300) & echo $!; wait"], tmp_path / "log") as process:
        wait_for(process.log_tail)
        worker = psutil.Process(int(process.log_tail()))
        wait_for(lambda: worker.name() == "sleep")
    assert not psutil.pid_exists(worker.pid)


def test_a_stop_also_waits_for_a_worker_with_a_session_of_its_own(tmp_path):
    """torchrun's ranks are such workers. No signal reaches them, and they leave once their parent has gone."""
    rank = "echo $$; while kill -0 $PPID 2>/dev/null; do sleep 0.05; done; sleep 0.5"
    with SupervisedProcess(["sh", "-c", 'setsid sh -c "$0" & wait', rank], tmp_path / "log") as process:
        wait_for(process.log_tail)
    assert not psutil.pid_exists(int(process.log_tail()))


def test_a_crash_is_reported_only_once_the_commands_workers_have_gone(tmp_path):
    """A server that is started again at once would find their memory taken."""
    worker = "echo $$; kill -KILL $PPID; sleep 1"
    with SupervisedProcess(["sh", "-c", 'setsid sh -c "$0" & wait', worker], tmp_path / "log") as process:
        wait_for(lambda: process.exit_code is not None)
        assert not psutil.pid_exists(int(process.log_tail()))
    assert process.exit_code == 137


def test_an_orphan_that_ends_while_the_command_runs_leaves_no_zombie(tmp_path):
    with SupervisedProcess(["sh", "-c", "(sleep 0.2 & echo $!); sleep 300"], tmp_path / "log") as process:
        wait_for(process.log_tail)
        wait_for(lambda: not psutil.pid_exists(int(process.log_tail())))
        assert process.exit_code is None
