"""Taking a few samples through every stage on the real engine. `plan` then reads the manifests that this leaves."""

import contextvars
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby

from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import ServerEngine
from draftmill.errors import IntegrityError
from draftmill.evaluation.divergence import describe_outputs
from draftmill.evaluation.results import server_of
from draftmill.evaluation.serving_gate import why_inconclusive
from draftmill.planning.doctor import Check, Outcome, attempt
from draftmill.planning.preflight import check_recipe
from draftmill.planning.rates import rehearsal_store
from draftmill.recipe import Recipe, parse_recipe
from draftmill.runtime.devices import default_device, has_fp8
from draftmill.runtime.progress import stop_on_exit
from draftmill.samples.stats import verdict_stats
from draftmill.samples.tables import describe_quarantine
from draftmill.stages.graph import GRAPH, inputs_of, nodes_to_run
from draftmill.stages.revisions import remember_revision
from draftmill.stages.step import Node, Step
from draftmill.stages.workspace import Workspace, open_workspace
from draftmill.store import Artifact, Store
from draftmill.store.manifest import MANIFEST_FILE

SAMPLES = 32
MIN_PER_DATASET = 8
SERVED_SAMPLES = 4


def rehearse(recipe: Recipe) -> Iterator[Check]:
    """Yields a check for each stage, up to the first that fails."""
    store = rehearsal_store(recipe)
    _clear(store, keep_manifests=False)
    whole = open_workspace(recipe, "tokenize")
    remember_revision(store, whole.target)  # Under the name that `plan` will look for.
    workspace = check_recipe(_shrunk(_with_the_kernels_of_much_data(whole), store))
    made: dict[Node, Artifact] = {}
    order = list(GRAPH)
    nodes = sorted(nodes_to_run(workspace.recipe), key=lambda node: order.index(node.stage))
    steps = [(stage, partial(_build, workspace, list(own), made)) for stage, own in groupby(nodes, lambda n: n.stage)]
    if isinstance(workspace.engine, ServerEngine):  # Apart, so that its start is in no stage's rate.
        steps.insert(1, ("start-up", partial(_start, workspace.engine)))
    try:
        with stop_on_exit():
            for name, step in steps:
                check = attempt(f"rehearse {name}", step)
                yield check
                if check.status == "failed":
                    return
    finally:
        workspace.engine.release()
        _clear(store, keep_manifests=True)


def _with_the_kernels_of_much_data(workspace: Workspace) -> Recipe:
    """A wide drafter takes other kernels once it has much data, and a fault in those must not wait for the answers."""
    device = default_device()
    keys = ("fp8", "sampled_unroll") if device.type == "cuda" and has_fp8(device) else ()
    chosen = {name: {key: True for key in keys if each.chosen.get(key)} for name, each in workspace.drafters.items()}
    return workspace.recipe.with_training(chosen)


def _shrunk(recipe: Recipe, store: Store) -> Recipe:
    """Keeps all that decides memory and speed. Shares of rows that may fail mean nothing among so few."""
    fields = recipe.model_dump(mode="json", exclude_unset=True, exclude={"budget"})
    fields["store"] = store.files.uri()
    count = max(MIN_PER_DATASET, SAMPLES // len(recipe.datasets))
    for entry, dataset in zip(fields["datasets"], recipe.datasets, strict=True):
        entry |= {"limit": min(count, dataset.limit or count), "shuffle": dataset.is_sampled, "max_rejected": 1}
        entry["weight"] = min(1, math.ceil(dataset.weight))
    for section in (fields, *(entry for entry in fields.get("drafters", ()) if isinstance(entry, dict))):
        training = section.setdefault("training", {})
        training |= {"epochs": 0 if training.get("epochs") == 0 else 1, "wandb_project": None}
    fields["training"]["held_out"] = 0.15
    fields.setdefault("validation", {})["max_quarantined"] = 1
    checks = ("live_samples", "served_samples", "sweep_samples")
    fields.setdefault("evaluation", {}).update(
        {key: min(SERVED_SAMPLES, getattr(recipe.evaluation, key)) for key in checks}
    )
    with_secrets = {"engine": recipe.engine, "export": recipe.export}  # No dump has them.
    return parse_recipe(fields).model_copy(update=with_secrets)


def _start(engine: ServerEngine) -> Outcome:
    started = time.monotonic()
    engine.connect()
    return "ok", f"{SERVING_BACKENDS[engine.kind].title} was ready after {time.monotonic() - started:,.0f} s"


def _build(workspace: Workspace, nodes: Sequence[Node], made: dict[Node, Artifact]) -> Outcome:
    """Builds one stage's nodes: datasets side by side, as in a run, and drafters one after another."""

    def build(node: Node) -> Artifact:
        return GRAPH[node.stage].build(Step(workspace, node, {n: made[n] for n in inputs_of(workspace.recipe, node)}))

    started = time.monotonic()
    threads = ThreadPoolExecutor(len(nodes) if nodes[0].dataset else 1)
    try:
        futures = [threads.submit(contextvars.copy_context().run, build, node) for node in nodes]
        made |= {node: future.result() for node, future in zip(nodes, futures, strict=True)}
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    status, found = _describe(nodes[0].stage, [made[node] for node in nodes])
    return status, f"{found}, in {time.monotonic() - started:,.1f} s"


def _describe(stage: str, artifacts: Sequence[Artifact]) -> Outcome:
    stats = [each.manifest.stats for each in artifacts]
    rows = sum(each.manifest.rows for each in artifacts)
    if stage == "generate":
        tokens, cut_off = (sum(each[key] for each in stats) for key in ("output_tokens", "cut_off"))
        return "ok", f"{rows} answers of {tokens / max(1, rows):,.0f} tokens on average, {cut_off} of them cut off"
    if stage == "validate" and (
        failing := next((each for each in map(verdict_stats, artifacts) if each["damaged"]), None)
    ):
        raise IntegrityError(f"{describe_quarantine(failing)}; docs/reference/integrity.md explains each code")
    if stage == "validate":
        tolerance = max(each["second_pass_tolerance"] for each in stats)
        return (
            "ok",
            f"{rows} of {sum(each['samples'] for each in stats)} samples pass, with a tolerance of {tolerance:.2g}",
        )
    if stage == "train":
        return "ok", f"{sum(each['steps'] for each in stats)} steps"
    if stage == "evaluate" and (served := next(iter(stats[0].values()))["served"]):
        doubt = (
            ", but a few steps of training are too few for the gate to show more" if why_inconclusive(served) else ""
        )
        return "ok", f"{server_of(served)} serves the export, and {describe_outputs(served)}{doubt}"
    return "ok", "written" if stage == "export" else f"{rows} samples"


def _clear(store: Store, *, keep_manifests: bool) -> None:
    for file in store.files.sizes(""):
        if not (keep_manifests and file.endswith(f"/{MANIFEST_FILE}")):
            store.files.remove(file)
    store.files.remove_empty_folders("")
