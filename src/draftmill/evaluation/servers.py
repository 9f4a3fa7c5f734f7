"""Serving a target with and without drafters, on held-out prompts, in as few starts as will do."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from draftmill.engines import GenerationRequest, Sampling
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import ServerEngine, Speculation
from draftmill.engines.timing import Served, Workload, time_server
from draftmill.recipe import EngineSettings, EvaluationSettings, LaunchSettings
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.hashing import digest
from draftmill.samples.split import split_boundary
from draftmill.samples.tables import PROMPTS, read_frame
from draftmill.store import Artifact
from draftmill.target import Target

logger = logging.getLogger(__name__)

USUAL_LOADS = (1, 32, 128)
"""Besides `evaluation.served_concurrency`."""
MOST_NEW_TOKENS = 512
"""Longer answers would show no more, and at one request a large target takes minutes for each."""
_MOST_PROMPTS = 2048


def usual_loads(settings: EvaluationSettings, held_out: float) -> list[int]:
    """Leaves out a load that the prompts can't fill, which would be timed on its first moments alone."""
    return sorted({settings.served_concurrency, *(load for load in USUAL_LOADS if load <= held_out)})


def make_workload(
    prompts: Sequence[Artifact],
    held_out_share: float,
    target: Target,
    max_new_tokens: int,
    sampling: Sampling,
    settings: EvaluationSettings,
    loads: Sequence[int] = (),
) -> Workload:
    """Draws from tokenized prompts. Ids are hashes, so the lowest are a fair draw from all datasets."""
    table = pl.concat(read_frame(each, ["sample_id", "split_key", "prompt_ids"], PROMPTS) for each in prompts)
    table = table.unique("sample_id").sort("sample_id")
    is_held_out = pl.col("split_key") < split_boundary(set(table["split_key"]), held_out_share)

    def requests(side: pl.DataFrame) -> list[GenerationRequest]:
        found = []
        for sample_id, _, prompt_ids in side.head(_MOST_PROMPTS).iter_rows():
            longest = min(MOST_NEW_TOKENS, max_new_tokens, target.shape.context_length - len(prompt_ids))
            seed = int(digest(sample_id), 16) % 2**31
            found.append(GenerationRequest(sample_id, np.array(prompt_ids, np.int32), longest, seed))
        return found

    held_out = requests(table.filter(is_held_out))
    loads = sorted(set(loads or usual_loads(settings, len(held_out))))
    served_load = min(loads, key=lambda load: abs(load - settings.served_concurrency))
    others = requests(table.filter(~is_held_out))
    return Workload(held_out, others, sampling, loads, served_load, max(1, settings.served_samples))


@dataclass(frozen=True, eq=False)
class ServedDrafter:
    """A drafter's files, in the store or in a folder, and how a server is to draft with them."""

    files: Artifact | Path | None
    """The target's own head has none."""
    speculation: Speculation

    @property
    def weight_bytes(self) -> int:
        if self.files is None:
            return 0
        if isinstance(self.files, Path):
            return sum(file.stat().st_size for file in self.files.glob("*.safetensors"))
        return sum(shard.size for shard in self.files.shards() if shard.file.endswith(".safetensors"))


@dataclass(frozen=True)
class TimeLimit:
    """A budget ends at this time on the monotonic clock, and has planned for so many servers."""

    deadline: float = math.inf
    servers: int = 1
    most_seconds: float = math.inf
    """No server's share is longer. Where trainings lie between the servers, the time left is not all theirs."""


class Servers:
    """Times each way of serving once, so that the gates of all drafters and the final comparison share the starts."""

    def __init__(
        self, target: Target, settings: EngineSettings, workload: Workload, limit: TimeLimit | None = None
    ) -> None:
        self.target = target
        self.workload = workload
        self.backend = SERVING_BACKENDS[settings.kind]
        self._settings = settings
        self._limit = limit or TimeLimit()
        self._served: dict[str, Served] = {}
        self._least_seconds = math.inf
        self.loads = list(workload.loads)
        """The servers are compared at these loads. Only a time limit makes them fewer than the workload's."""

    @property
    def identity(self) -> dict[str, Any]:
        """Gives what decides the measurements, apart from the drafters and the host."""
        launch = self._settings.launch
        workload = self.workload
        assert launch
        return {
            "revision": self.target.revision,
            "engine": self._settings.kind,
            "flags": [launch.tp, *launch.args],
            "prompts": digest([[each.prompt_ids.tolist(), each.max_new_tokens] for each in workload.prompts]),
            "sampling": asdict(workload.sampling),
            "loads": list(workload.loads),
            "samples": workload.least_samples,
        }

    def launch_for(self, drafter: ServedDrafter | None) -> LaunchSettings:
        """Gives the flags that the server gets beside the drafter's, which its printed command must have too."""
        launch = self.backend.serving_launch(self._settings, self.target, drafter.weight_bytes if drafter else 0)
        assert launch
        return launch

    def serve(self, drafter: ServedDrafter | None, label: str, *, is_optional: bool = False) -> Served:
        """Times the target with that drafter, or alone. The servers that are still to come share the time left.

        An optional one may take all of that time, and the loads that it misses stay in the comparison.
        """
        files = drafter and (drafter.files.path if isinstance(drafter.files, Artifact) else drafter.files)
        key = f"{files} {drafter and drafter.speculation}"
        if key not in self._served:
            limit = self._limit
            started = time.monotonic()
            share = min(limit.most_seconds, (limit.deadline - started) / max(1, limit.servers - len(self._served)))
            deadline = limit.deadline if is_optional else started + share
            with ExitStack() as stack:
                engine = self.start(drafter, stack)
                workload = replace(self.workload, loads=self.loads)
                self._served[key] = time_server(engine, workload, label, is_plain=drafter is None, deadline=deadline)
            self._least_seconds = min(self._least_seconds, time.monotonic() - started)
            if not is_optional:
                self._keep_only([timing.concurrency for timing in self._served[key].timings])
        return self._served[key]

    def _keep_only(self, loads: list[int]) -> None:
        for load in self.loads:
            if load not in loads:
                logger.info("The budget has no time to measure %d at a time; `draftmill bench` does that", load)
        self.loads = loads

    @property
    def has_time_for_another(self) -> bool:
        """Tells whether the quickest server so far would still end within the time limit."""
        return not self._served or time.monotonic() + self._least_seconds <= self._limit.deadline

    def start(self, drafter: ServedDrafter | None, stack: ExitStack) -> ServerEngine:
        """Launches the server, which runs until `stack` is closed."""
        speculation = drafter.speculation if drafter else None
        if drafter and self.backend.reads_folder(drafter.speculation):
            folder = drafter.files
            if isinstance(folder, Artifact):  # The store may be on S3.
                stored = folder
                folder = stack.enter_context(scratch_folder())
                stored.copy_to(folder)
            speculation = replace(drafter.speculation, path=str(folder))
        # A server that crashes on these prompts would do so again, and a restart would count against its speed.
        launch = self.launch_for(drafter).model_copy(update={"restarts": 0})
        concurrency = max(self.workload.least_samples, *self.workload.loads)
        settings = self._settings.model_copy(update={"launch": launch, "concurrency": concurrency})
        engine = self.backend.engine(self.target, settings, speculation=speculation)
        stack.callback(engine.release)
        engine.connect()
        return engine
