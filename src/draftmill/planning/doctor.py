"""Whether a recipe will work on this host: one result for each check, with the remedy for each failure."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import psutil

from draftmill.engines.registry import SERVING_BACKENDS, check_runnable
from draftmill.engines.server.host import installed_version, spool_place
from draftmill.engines.serving import ServerEngine
from draftmill.errors import DraftmillError, StoreError
from draftmill.planning.costs import Plan
from draftmill.planning.hardware import check_engine_gpus, idle_hardware
from draftmill.planning.plan import make_plan
from draftmill.planning.preflight import check_engine, check_source, check_states_and_drafters, check_training_can_start
from draftmill.prompts.notices import describe_passed_over
from draftmill.prompts.reader import Kept, PromptReader
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings, EngineSettings, Recipe, reaches
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.folders import free_bytes
from draftmill.runtime.gpus import list_gpus
from draftmill.runtime.threads import SHARD_WORKERS, map_in_order
from draftmill.stages.lookup import Lookup
from draftmill.stages.state_shards import layout_of
from draftmill.stages.workspace import Workspace, open_workspace
from draftmill.store import Store
from draftmill.target import Target
from draftmill.target.mtp import find_mtp_head
from draftmill.target.weight_files import check_room_to_download, still_to_download, weight_sizes

Status = Literal["ok", "warning", "failed"]
Outcome = tuple[Status, str]

_PROBE_BYTES = 32 << 20
_SLOW_STORE_SHARE = 0.25
"""The store draws a warning if moving the states would take this share of the run's hours."""
_BUSY_GPU_SHARE = 0.1


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str
    """What was found; and, unless all is well, what to do."""


def attempt(name: str, check: Callable[[], Outcome]) -> Check:
    try:
        return Check(name, *check())
    except DraftmillError as error:
        return Check(name, "failed", str(error))


def examine(recipe: Recipe) -> Iterator[Check]:
    """Runs each check whose own inputs are sound, so that one pass shows all that is wrong. No server is launched."""
    doctor = _Doctor(recipe)
    sources = [attempt(f"source {dataset.name}", partial(_read_source, dataset)) for dataset in recipe.datasets]
    yield from sources
    if recipe.engine.launch:
        yield _check_installed(recipe.engine, "engine")
    if recipe.export.launch and recipe.serving:  # It only serves, which takes no tested version.
        yield _check_installed(recipe.serving.model_copy(update={"allow_untested_version": True}), "export")
    store = attempt("store", doctor.store)
    yield store
    if store.status == "failed":
        doctor.recipe = recipe.model_copy(update={"store": os.devnull + "-store"})  # The other checks need none.
    target = attempt("target", doctor.target)
    yield target
    if "workspace" not in vars(doctor):
        return
    if target.status != "failed":
        yield from _check_mtp_head(doctor.workspace.target)
    if recipe.engine.urls:
        yield attempt(SERVING_BACKENDS[recipe.engine.kind].title, doctor.servers)
    else:
        yield attempt("GPUs for the target", doctor.engine_gpus)
        yield attempt("room for the model", doctor.room_for_model)
    is_sound = all(check.status != "failed" for check in (*sources, store, target))
    if reaches(doctor.workspace.until, "train") and target.status != "failed":
        yield attempt("training", partial(doctor.training, has_plan=is_sound))
        yield from (Check("idle hardware", "warning", note) for note in dict.fromkeys(idle_hardware(doctor.workspace)))
        if recipe.engine.is_server:
            yield attempt("room for the spool", doctor.room_for_spool)
    if is_sound:
        yield attempt("room in the store", doctor.room_in_store)
        yield attempt("store's rates", doctor.store_rates)
        yield attempt("host memory", doctor.host_memory)


def _check_installed(settings: EngineSettings, section: str) -> Check:
    program = SERVING_BACKENDS[settings.kind].program
    name = program.title if section == "engine" else f"{program.title} for the gate"
    return attempt(name, lambda: ("ok", f"version {installed_version(program, settings, section)}"))


def _check_mtp_head(target: Target) -> Iterator[Check]:
    try:
        head = find_mtp_head(target)
    except DraftmillError as error:
        yield Check("MTP head", "warning", str(error))
    else:
        if head:
            yield Check("MTP head", "ok" if head.has_weights else "warning", head.description)


def _read_source(dataset: DatasetSettings) -> Outcome:
    check_source(dataset)
    source = resolve_source(dataset)
    top = dataset.model_copy(update={"limit": min(dataset.limit or 20, 20), "shuffle": False})
    items = list(PromptReader(top, source, lambda prompt: None))
    if prompts := sum(isinstance(item, Kept) for item in items):
        found = f"{len(source.files()):,} file(s), whose first rows give {prompts} prompts"
        return ("warning", f"{found}; {notice}") if (notice := describe_passed_over(source)) else ("ok", found)
    return "warning", f"its first rows give no prompt; `draftmill prompts {dataset.source}` shows why"


class _Doctor:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @cached_property
    def workspace(self) -> Workspace:
        return open_workspace(self.recipe)

    @cached_property
    def plan(self) -> Plan:
        return make_plan(Lookup(self.workspace, only_reusable=True))

    def store(self) -> Outcome:
        self.recipe.check_store_is_named()
        store = Store(self.recipe.store)
        try:
            store.check_writable()
        except StoreError as error:
            return "failed", f"{error}; name another store, or mend its permissions or keys"
        return "ok", f"{store.files.uri()} can be written"

    def target(self) -> Outcome:
        workspace = self.workspace
        check_runnable(workspace.target, self.recipe.engine)
        if reaches(workspace.until, "extract"):
            check_states_and_drafters(workspace, workspace.until)
        target = workspace.target
        shape = workspace.target.shape
        return (
            "ok",
            f"{target.architecture}, {shape.num_layers} layers of {shape.hidden_size}, {target.profile.name} profile",
        )

    def servers(self) -> Outcome:
        check_engine(self.recipe.engine, self.workspace.until)
        engine = self.workspace.engine
        assert isinstance(engine, ServerEngine)
        engine.settings = engine.settings.model_copy(update={"outage_minutes": 0})
        try:
            engine.connect()
        finally:
            engine.release()
        return "ok", f"{', '.join(self.recipe.engine.urls)} serve the target"

    def engine_gpus(self) -> Outcome:
        fit = check_engine_gpus(self.workspace)
        gpus = list_gpus()
        launch = self.recipe.engine.launch
        if not gpus:
            if launch:
                return "warning", "this host has no GPU, so the server starts only if it is set up for a CPU"
            return "ok", "this host has none, so the target runs on the CPU"
        used = gpus[: launch.gpus if launch else 1]
        cards = f"{len(used)} x {used[0].name}"
        if fit is None:
            weights = sum(weight_sizes(self.workspace.target).values())
            if not launch and 0 < used[0].total_bytes < weights / (
                2 if self.workspace.target.dtype == "float32" else 1
            ):
                return (
                    "failed",
                    f"the weights, {in_bytes(weights)}, don't fit on {cards}; use a server, with a larger tp",
                )
            found = f"{cards}, for {in_bytes(weights)} of weights"
            if launch:
                return "warning", f"{found}. What engine.launch.args leaves on each card is not known, so rehearse"
        else:
            found = (
                f"{cards}, with {in_bytes(fit.weight_bytes)} of weights each; a memory fraction of {fit.fraction:g} "
                f"leaves about {fit.cache_tokens:,} tokens of cache, for {fit.concurrency} requests at a time"
            )
            answer = self.workspace.max_new_tokens
            if fit.cache_tokens < answer:
                remedy = "take any memory fraction out of engine.launch.args, or raise engine.launch.tp"
                return "failed", f"{found}, and one answer can have {answer:,} tokens; {remedy}"
        if busy := sum(gpu.free_bytes < (1 - _BUSY_GPU_SHARE) * gpu.total_bytes for gpu in used):
            return "warning", f"{found}. Other processes hold memory on {busy} of them; end those before the run"
        return "ok", found

    def room_for_model(self) -> Outcome:
        missing = still_to_download(self.workspace.target)
        check_room_to_download(missing)
        return (
            "ok",
            f"{in_bytes(sum(missing.values()))} are still to be downloaded" if missing else "it is on this host",
        )

    def training(self, *, has_plan: bool) -> Outcome:
        settings = [drafter.settings for drafter in self.workspace.drafters.values()]
        gpus = list_gpus()
        processes, ranks = max(each.processes for each in settings), max(each.ranks for each in settings)
        if 0 < len(gpus) < processes:
            return "failed", f"training.processes is {processes}, and this host has {len(gpus)} GPUs; lower it"
        check_training_can_start(self.workspace)
        if not gpus:
            if processes > 1:
                return "warning", f"training.processes is {processes}, and this host has no GPU, so they share its CPU"
            return "ok", f"{ranks} process(es), on the CPU"
        needed = self.plan.peak_training_gpu_bytes if has_plan else 0
        if 0 < gpus[0].total_bytes < needed:
            return "warning", f"it takes about {in_bytes(needed)} of each {gpus[0].name}; lower training.batch_tokens"
        return "ok", f"{ranks} process(es), each on a {gpus[0].name}"

    def room_for_spool(self) -> Outcome:
        folder = spool_place(self.recipe.engine)
        shape = self.workspace.target.shape
        prompt = max(dataset.max_prompt_tokens or 2048 for dataset in self.recipe.datasets)
        tokens = min(shape.context_length, prompt + self.workspace.max_new_tokens)
        longest = 2 * tokens * (layout_of(self.workspace.extraction, shape).layer_count + 1) * shape.hidden_size
        free = free_bytes(folder)
        found = f"{folder} has {in_bytes(free)} free, and a long sample takes {in_bytes(longest)}"
        return ("ok", found) if free > 2 * longest else ("failed", f"{found}; set engine.spool to a larger folder")

    def room_in_store(self) -> Outcome:
        if self.plan.shortage:
            return "failed", self.plan.shortage.replace("\n  ", " ", 1).replace("\n  ", "; ")
        free = self.workspace.store.files.free_bytes()
        found = f"the run adds about {in_bytes(self.plan.new_bytes)}" + (
            f", and {in_bytes(free)} are free" if free else ""
        )
        worst = self.plan.worst_case
        if worst and worst.shortage:
            return (
                "warning",
                f"{found}, but long answers need {in_bytes(worst.new_bytes)}; see extraction.codec",
            )
        return "ok", found

    def store_rates(self) -> Outcome:
        files = self.workspace.store.files
        data = os.urandom(_PROBE_BYTES)
        probes = [f".probe-{uuid.uuid4().hex}" for _ in range(SHARD_WORKERS)]

        def rate_of(move: Callable[[str], object]) -> float:
            started = time.perf_counter()
            return len(list(map_in_order(move, probes))) * _PROBE_BYTES / (time.perf_counter() - started)

        try:
            write = rate_of(lambda probe: files.write(probe, data))
            for probe in probes:
                files.drop_from_memory(probe)
            read = rate_of(files.checksum)
        finally:
            for probe in probes:
                files.remove(probe)
        states = sum(stage.bytes for stage in self.plan.stages if stage.stage == "extract" and not stage.cached)
        epochs = sum(each.training.epochs or 0 for each in self.recipe.trained_drafters)
        epochs += sum(each.settings.get("epochs", 0) for each in self.plan.training)
        hours = states * (1 / write + (1 + epochs) / read) / 3600
        found = (
            f"it writes {in_bytes(write)}/s and reads {in_bytes(read)}/s, so moving the states takes {hours:.2f} hours"
        )
        if hours > _SLOW_STORE_SHARE * self.plan.hours > 0:
            return (
                "warning",
                f"{found} of the run's {self.plan.hours:.2f}; use a faster store, or extraction.codec=int4",
            )
        return "ok", found

    def host_memory(self) -> Outcome:
        needed = self.plan.peak_host_bytes
        memory = psutil.virtual_memory()
        free = f"{in_bytes(memory.available)} of {in_bytes(memory.total)}"
        found = f"the run takes about {in_bytes(needed)}, and {free} are free"
        if needed <= memory.available:
            return "ok", found
        remedy = "lower training.processes or extraction.shard_mb, or use a larger host"
        return "failed" if needed > memory.total else "warning", f"{found}; {remedy}"
