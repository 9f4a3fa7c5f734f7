"""A recipe against this host's GPUs and memory: what would fail, what would stand idle, and what it would take."""

import os
from collections.abc import Iterable, Iterator

from draftmill.drafters.planned import PlannedDrafter
from draftmill.engines.protocol import MemoryFit
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.errors import EngineError
from draftmill.planning.disk_budget import Amount
from draftmill.recipe import reaches
from draftmill.runtime.gpus import list_gpus
from draftmill.runtime.threads import SHARD_WORKERS
from draftmill.stages.state_shards import layout_of
from draftmill.stages.train import MAX_VALIDATION_BYTES
from draftmill.stages.workspace import Workspace
from draftmill.store.states import StatesLayout
from draftmill.target import defaults
from draftmill.target.weight_files import weight_sizes
from draftmill.training.batching import WINDOW_BYTES
from draftmill.training.launch import allocated_nodes

_PROCESS_BYTES = 1_500_000_000
"""Python, with torch and transformers."""
_IN_TRANSIT_BYTES = 4_000_000_000
_FIT_BYTES = 17_000_000_000
"""The most states on their way from each server, and read for the first weights."""
_TRAINING_BYTES_PER_PARAMETER = 18
"""Weights, gradients and two moments in fp32, and a copy in bf16."""


def check_engine_gpus(workspace: Workspace) -> MemoryFit | None:
    """Raises an EngineError if a launched server could not start on this host's GPUs."""
    settings = workspace.recipe.engine
    launch = settings.launch
    if launch is None:
        return None
    if launch.tp > 1 and not list_gpus() and not any(word.startswith("--device") for word in launch.args):
        raise EngineError(f"engine.launch.tp is {launch.tp}, and this host has no GPU; run it where the GPUs are")
    layers = workspace.extraction.layers if reaches(workspace.until, "extract") else None
    return SERVING_BACKENDS[settings.kind].fit_here(settings, workspace.target, layers=layers or ())


def idle_hardware(workspace: Workspace) -> Iterator[str]:
    """Says which GPUs or nodes a run would leave idle."""
    recipe = workspace.recipe
    gpus = len(list_gpus())
    nodes = len(allocated_nodes())
    drafters = list(workspace.drafters.values()) if reaches(workspace.until, "train") else []
    shares_gpus = bool(drafters and recipe.extraction.is_online and not recipe.engine.urls)
    for_engine = recipe.engine.gpus
    if not recipe.engine.urls and not shares_gpus and for_engine < gpus:
        remedy = (
            "raise engine.launch.tp, or add data parallelism to its args"
            if recipe.engine.launch
            else "SGLang or vLLM can use more"
        )
        yield f"The target runs on {for_engine} of this host's {gpus} GPUs, and the others stand idle; {remedy}"
    for settings in (drafter.settings for drafter in drafters if drafter.settled.epochs):
        if settings.processes + for_engine * shares_gpus < gpus:
            yield (
                f"Training uses {settings.processes} of this host's {gpus} GPUs; raise training.processes, "
                "with a training.accumulation that is a multiple of it"
            )
        if 1 + len(settings.hosts) < nodes:
            yield (
                f"Training uses {1 + len(settings.hosts)} of the {nodes} nodes of this Slurm allocation. To use all, "
                f"start draftmill on one of them, with a training.accumulation of {nodes * settings.processes}, "
                "no training.hosts, and online an extraction.buffer that all of them see"
            )
        world_size = os.environ.get("WORLD_SIZE", "1")
        if world_size not in ("", "1"):
            yield (
                f"WORLD_SIZE is {world_size}, but draftmill joins no other launcher's ranks. It trains on "
                f"{settings.ranks} of its own, by training.processes and training.hosts"
            )


def peak_host_bytes(workspace: Workspace, drafters: Iterable[PlannedDrafter], amount: Amount, *, on_gpus: bool) -> int:
    """Estimates the most host memory that a run takes at once. docs/guides/kimi.md has the terms."""
    recipe = workspace.recipe
    shape = workspace.target.shape
    extraction = workspace.extraction
    engine = 0
    if not on_gpus:  # On a CPU, the target runs in fp32.
        engine = sum(weight_sizes(workspace.target).values()) * (1 if workspace.target.dtype == "float32" else 2)
    if not reaches(workspace.until, "extract"):
        return _PROCESS_BYTES + engine
    layout = layout_of(extraction, shape)
    stored = amount.bytes_in(layout)
    exact = amount.bytes_in(StatesLayout(shape.hidden_size, layout.layer_count))
    table = 2 * shape.vocab_size * shape.hidden_size
    shards = (SHARD_WORKERS + 2 * len(recipe.datasets)) * defaults.shard_bytes(extraction, shape)
    in_hand = shards * exact // max(1, stored) + _IN_TRANSIT_BYTES * max(1, len(recipe.engine.urls))
    if extraction.mode == "one_pass":
        in_hand += recipe.engine.concurrency * exact // max(1, amount.samples)
    peaks = [engine + 2 * table + min(2 * exact, in_hand)]
    for drafter in drafters:
        weights = drafter.count_parameters() * (4 if on_gpus else _TRAINING_BYTES_PER_PARAMETER)
        each_rank = _PROCESS_BYTES + weights + 2 * table + min(exact, MAX_VALIDATION_BYTES)
        peaks += [
            min(exact, _FIT_BYTES) + each_rank,
            min(stored, 2 * WINDOW_BYTES) + drafter.settled.processes * each_rank,
        ]
    return _PROCESS_BYTES + max(peaks)


def peak_training_gpu_bytes(workspace: Workspace, drafters: Iterable[PlannedDrafter]) -> int:
    """Estimates what one GPU holds in training: the drafter, its optimizer, the teacher's head and the activations."""
    shape = workspace.target.shape
    peaks = [0]
    for drafter in drafters if reaches(workspace.until, "train") else ():
        activations = drafter.training_cost.layer_rows * 2 * (10 * shape.hidden_size + 3 * shape.intermediate_size)
        head = 2 * shape.vocab_size * shape.hidden_size
        peaks.append(_TRAINING_BYTES_PER_PARAMETER * drafter.count_parameters() + head + activations)
    return max(peaks)
