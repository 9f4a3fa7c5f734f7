"""The tasks that time an engine's start and a training's first steps, for a budget."""

import time
from contextlib import suppress
from dataclasses import dataclass

from draftmill.engines.serving import ServerEngine
from draftmill.runtime.progress import Meter, watching
from draftmill.stages.graph import GRAPH
from draftmill.stages.step import Node, Step
from draftmill.stages.workspace import Workspace
from draftmill.store import Spec
from draftmill.tasks.stages import StageResult, open_all, retried_task

_TIMED_STEPS = 30
_LONGEST_TIMING = 60
"""The timing ends after so many steps, or so many seconds. Only its second half counts, since the first compiles."""


@dataclass(frozen=True)
class TrainingTime:
    spec: Spec
    before_steps: float
    """These are the seconds that the first weights took."""
    all_steps: float


class _TimedError(Exception):
    """Ends a training that was started only to be timed."""


@retried_task("start the engine")
def start_engine_task(workspace: Workspace) -> float:
    started = time.monotonic()
    if isinstance(workspace.engine, ServerEngine):
        workspace.engine.connect()
    return time.monotonic() - started


@retried_task("time training", "{drafter}")
def time_training_task(workspace: Workspace, drafter: str, data: list[StageResult]) -> TrainingTime | None:
    """Starts the drafter's training, and stops it once its pace is known. Gives None if it has ended before that."""
    stage = GRAPH["train"]
    step = Step(workspace, Node("train", drafter=drafter), open_all(workspace.store, data))
    started = time.monotonic()
    moments: dict[int, float] = {}
    timed: list[TrainingTime] = []

    def clock(meter: Meter) -> None:
        if meter.label != "train" or meter.closed or not meter.advanced or meter.done == meter.total:
            return
        now = moments[meter.advanced] = time.monotonic()
        halfway = list(moments)[len(moments) // 2]
        if halfway < meter.advanced and (meter.advanced >= _TIMED_STEPS or now - meter.started > _LONGEST_TIMING):
            a_step = (now - moments[halfway]) / (meter.advanced - halfway)
            steps = (meter.total or 0) - meter.resumed
            timed.append(TrainingTime(stage.spec(step), meter.started - started, steps * a_step))
            raise _TimedError

    with suppress(_TimedError), watching(clock):
        stage.build(step)
    return timed[0] if timed else None
