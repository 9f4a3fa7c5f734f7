"""A worker in a process of its own, so that its memory can be measured and several can warm up at once."""

import multiprocessing
import os
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

from draftmill.engines.server.host import shared_memory
from draftmill.engines.sglang.command import capture_flags, capture_ids, launch_flags
from draftmill.engines.sglang.launcher import LaunchedSGLang
from draftmill.flows.build import build_drafter
from draftmill.flows.server import prefect_api
from draftmill.recipe import parse_recipe
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.progress import Meter, watching
from draftmill.store import Store
from draftmill.target.resolve import resolve_target

Result = TypeVar("Result")
_resources = ExitStack()


class Server(NamedTuple):
    engine: dict[str, Any]
    """These settings attach to it."""
    api_key: str


class Worker:
    def __init__(self, package: Path | None = None) -> None:
        """`package` is a folder with another version of draftmill, which the process then runs."""
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with patch("sys.path", [str(package), *sys.path] if package else sys.path):  # A new process takes this path.
            self._started = self._process.submit(_start_prefect)

    def start(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._process.submit(work, *arguments)

    def run(self, recipe: dict[str, Any], until: str, server: Server | None = None) -> "Timing":
        self._started.result()
        return self.start(run_timed, recipe, until, server).result()

    def close(self) -> None:
        self.start(_close).result()
        self._process.shutdown()


@dataclass(frozen=True)
class Timing:
    seconds: Counter[str]
    """By stage, as its manifests have them."""
    generating_seconds: float
    """From the first dataset's start to the last one's end."""
    prompt_tokens: int
    output_tokens: int
    second_pass_samples: int
    peak_bytes: int
    """Of the worker's process, since it started."""
    cpu_seconds: float
    """Of all the worker's threads, from the first sample's extraction to the last one's validation."""

    @property
    def generated_per_second(self) -> float:
        return self.output_tokens / self.generating_seconds

    @property
    def validated_per_second(self) -> float:
        return (self.prompt_tokens + self.output_tokens) / (self.seconds["extract"] + self.seconds["validate"])


def run_timed(values: dict[str, Any], until: Any, server: Server | None) -> Timing:
    recipe, moments = parse_recipe(values | ({"engine": server.engine} if server else {})), []
    if server:
        os.environ[recipe.engine.key_variable] = server.api_key
    cpu_times = []

    def clock(meter: Meter) -> None:
        if meter.label.startswith("generate"):
            moments.append(time.perf_counter())
        elif meter.label.startswith(("extract", "validate")):
            cpu_times.append(time.process_time())

    with watching(clock):
        stages = build_drafter(recipe, until).stages
    cpu_seconds = cpu_times[-1] - cpu_times[0] if cpu_times else 0
    seconds, counts = Counter[str](), Counter[str]()
    for stage in stages:
        manifest = Store(recipe.store).open(stage.path).manifest
        seconds.update({stage.stage: manifest.seconds})
        if stage.stage == "generate":
            counts.update({key: manifest.stats[key] for key in ("prompt_tokens", "output_tokens")})
        elif stage.stage == "extract":
            counts.update(second=sum(s.rows for s in manifest.shards if not s.name.startswith("captured-")))
    span = moments[-1] - moments[0] if moments else 0
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Timing(seconds, span, counts["prompt_tokens"], counts["output_tokens"], counts["second"], peak, cpu_seconds)


def serve(values: dict[str, Any]) -> Server:
    """Launches SGLang with the capture plugin."""
    recipe = parse_recipe(values)
    target = resolve_target(recipe.target)[0]
    flags = [*capture_flags(capture_ids(target, recipe.extraction.layers)), *launch_flags(recipe.engine.launch)]
    server = LaunchedSGLang(
        target, recipe.engine.launch, flags, _resources.enter_context(scratch_folder(shared_memory())) / "spool"
    )
    _resources.callback(server.stop)
    server.ensure_running()
    return Server({"kind": "sglang", "urls": [server.url], "spool": str(server.spool)}, server.api_key)


def _start_prefect() -> None:
    os.environ["DRAFTMILL_GPU_HOST"] = str(os.getpid())  # Or the processes would take turns to warm up.
    _resources.enter_context(prefect_api())


def _close() -> None:
    _resources.close()
