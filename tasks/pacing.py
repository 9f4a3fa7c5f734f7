"""The tasks that time the wait for the GPUs, an engine's start and pace, and a training's first steps, for a budget."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from draftmill.engines import Completion, GenerationRequest, Sampling
from draftmill.engines.serving import ServerEngine
from draftmill.runtime.devices import claim_device
from draftmill.runtime.progress import Meter, watching
from draftmill.samples.tables import PROMPTS
from draftmill.stages.graph import GRAPH
from draftmill.stages.step import Node, Step
from draftmill.stages.tokenize import MIN_ROOM_FOR_OUTPUT
from draftmill.stages.workspace import Workspace
from draftmill.store import Spec
from draftmill.store.tables import read_rows
from draftmill.target.weight_files import download_weights
from draftmill.tasks.stages import StageResult, open_all, retried_task

_TIMED_ANSWERS = 3
"""The quickest counts, since the first may load or compile."""
_TIMED_STEPS = 30
"""Only the second half of a timing counts, since the first steps compile."""


@dataclass(frozen=True)
class TrainingTime:
    spec: Spec
    before_steps: float
    """These are the seconds that the first weights took."""
    all_steps: float


class _TimedError(Exception):
    """Ends a training that was started only to be timed."""


@retried_task("wait for the GPUs")
def wait_for_gpus_task() -> float:
    started = time.monotonic()
    claim_device()
    return time.monotonic() - started


@retried_task("start the engine")
def start_engine_task(workspace: Workspace) -> float:
    """Gives the time that each later start will take, and so leaves out the download."""
    if not workspace.recipe.engine.urls:
        download_weights(workspace.target)
    started = time.monotonic()
    if isinstance(workspace.engine, ServerEngine):
        workspace.engine.connect()
    return time.monotonic() - started


@retried_task("time an answer")
def time_one_answer_task(workspace: Workspace, prompts: StageResult) -> float:
    """Gives the seconds for each token of an answer that has the engine to itself."""
    rows = islice(read_rows(workspace.store.open(prompts.path), ["sample_id", "prompt_ids"], PROMPTS), _TIMED_ANSWERS)
    paces = []
    for row in rows:
        request = GenerationRequest(row["sample_id"], row["prompt_ids"], MIN_ROOM_FOR_OUTPUT)
        started = time.monotonic()
        (answer,) = workspace.engine.generate([[request]], Sampling())
        if isinstance(answer, Completion):
            paces.append((time.monotonic() - started) / len(answer.output_ids))
    return min(paces, default=0)


@retried_task("time training", "{drafter}")
def time_training_task(
    workspace: Workspace, drafter: str, data: list[StageResult], most_seconds: float
) -> TrainingTime | None:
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
        if halfway < meter.advanced and (meter.advanced >= _TIMED_STEPS or now - min(moments.values()) > most_seconds):
            a_step = (now - moments[halfway]) / (meter.advanced - halfway)
            steps = (meter.total or 0) - meter.resumed
            timed.append(TrainingTime(stage.spec(step), meter.started - started, steps * a_step))
            raise _TimedError

    with suppress(_TimedError), watching(clock):
        stage.build(step)
    return timed[0] if timed else None
