"""Timing a run while the n-gram sweep is at work for the same process, as it is in a whole run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from worker import Server, Timing, run_timed

from draftmill.recipe import parse_recipe
from draftmill.runtime.progress import Meter, stop_on_exit, watching
from draftmill.stages.lookup import Lookup
from draftmill.stages.ngram import build_baseline
from draftmill.stages.workspace import open_workspace


def run_beside_sweep(values: dict[str, Any], sweep_store: str, server: Server) -> Timing:
    workspace = open_workspace(parse_recipe(values | {"store": sweep_store, "engine": server.engine}))
    datasets = [Lookup(workspace).dataset(dataset.name) for dataset in workspace.recipe.datasets]
    sweeping = threading.Event()

    def notice(meter: Meter) -> None:
        if meter.label == "ngram sweep":
            sweeping.set()

    with ThreadPoolExecutor(1) as thread, stop_on_exit():
        with watching(notice):
            sweep = thread.submit(copy_context().run, build_baseline, workspace, datasets)
        while not sweeping.wait(0.1) and not sweep.done():
            pass
        timing = run_timed(values, "validate", server)
        if sweep.done():
            sweep.result()
            print("  The sweep ended before the run did, so the next figure flatters it.")
        return timing
