"""One run of test_faults.py, in a process of its own."""

import os
import signal
import threading

import torch
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from draftmill.flows.build import build_drafter
from draftmill.runtime.progress import watching


def run(recipe, until, env, kill_in):
    """`kill_in` is a meter's label, how far it gets, and how many seconds after that the process dies."""
    os.environ.update(env)
    torch.set_num_threads(1)

    def watch(meter):
        if kill_in and meter.label == kill_in[0] and meter.advanced >= kill_in[1]:
            threading.Timer(kill_in[2], os.kill, (os.getpid(), signal.SIGKILL)).start()

    with (
        temporary_settings(
            {PREFECT_API_URL: env["PREFECT_API_URL"], PREFECT_API_AUTH_STRING: os.environ["PREFECT_API_AUTH_STRING"]}
        ),
        watching(watch),
    ):
        build_drafter(recipe, until)
