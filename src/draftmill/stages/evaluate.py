"""Held-out acceptance of a trained drafter, as it was exported."""

import json
import logging
from dataclasses import asdict

from draftmill.drafters.acceptance import summary_by_dataset
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.stored import TrainedWith, engine_of, family_and_config, load_exported
from draftmill.drafters.warm_start import load_start
from draftmill.engines.serving import ServerEngine
from draftmill.errors import DataError
from draftmill.evaluation.counts import COUNTS, INITIAL_COUNTS, count_table, replay_each
from draftmill.evaluation.live_check import VerifyingEngine, live_check, live_sampling, warn_of_disagreement
from draftmill.evaluation.replay import answers_at, choose_prompts, sweep_shapes
from draftmill.evaluation.results import results_in
from draftmill.evaluation.serving_gate import enforce_gate, measure_serving, warn_of_doubts
from draftmill.recipe import EngineSettings, EvaluationSettings
from draftmill.runtime.devices import claim_device, default_device
from draftmill.samples.lineage import seen_by, unseen
from draftmill.samples.split import SampleSet
from draftmill.samples.tables import encode_frame
from draftmill.stages.own_answers import held_out_source, own_answers_identity
from draftmill.stages.step import Stage, Step
from draftmill.stages.train import to_replay
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, ArtifactWriter, Spec
from draftmill.store.artifact import RESULTS_FILE
from draftmill.store.states.index import SampleRef
from draftmill.store.tables import PARQUET

logger = logging.getLogger(__name__)

STAGE_VERSION = 2


def settings_for(settings: EvaluationSettings, trained: Artifact) -> EvaluationSettings:
    """Settles the draft length for that drafter."""
    family, config = family_and_config(trained)
    return settings.for_drafter(family.draft_length(config))


def held_out_of(sample_set: SampleSet, trained: Artifact) -> tuple[list[SampleRef], int]:
    """Gives the held-out samples to replay, and the number of those that an ancestor of the drafter was trained on."""
    training = Hyperparameters.of(trained.manifest.spec)
    held_out = sample_set.split(training.held_out)[1]
    kept = unseen(held_out, sample_set.datasets, seen_by(trained)) if training.init else held_out
    return to_replay(kept, training, trained.manifest.rows), len(held_out) - len(kept)


def evaluate_spec(step: Step) -> Spec:
    workspace = step.workspace
    sample_set = step.sample_set
    trained = step.input("train")
    exported = step.input("export")
    settings = settings_for(step.recipe.evaluation, trained)
    engine = workspace.engine
    seen = Hyperparameters.of(trained.manifest.spec).init and held_out_of(sample_set, trained)[1]
    served_on = _gate_engine_settings(workspace)
    # The gate vouches for one way of serving, so other flags measure again.
    flags = served_on.launch.model_dump(mode="json", include={"tp", "args"}) if served_on and served_on.launch else {}
    gate = {"samples": settings.served_samples, "concurrency": settings.served_concurrency, **flags}
    return Spec(
        stage="evaluate",
        stage_version=STAGE_VERSION,
        settings={
            "draft_length": settings.draft_length,
            "live_samples": settings.live_samples if isinstance(engine, VerifyingEngine) else 0,
            "served": gate if served_on else None,
            "sweep_samples": settings.sweep_samples,
            "sampling": asdict(workspace.served_sampling(sample_set.datasets)),
            "datasets": [dataset.name for dataset in sample_set.datasets],
            **({"seen": seen} if seen else {}),
            **own_answers_identity(workspace, sample_set.datasets),
        },
        upstream=(exported.link(), *sample_set.links()),
    )


def evaluate(step: Step) -> Artifact:
    """Measures the export, and after a warm start also the drafter that the training started from."""
    workspace = step.workspace
    target = step.target
    sample_set = step.sample_set
    trained = step.input("train")
    exported = step.input("export")
    settings = settings_for(step.recipe.evaluation, trained)
    engine = workspace.engine
    init = step.drafter.settings.init
    spec = evaluate_spec(step)
    family_name = TrainedWith.of(trained.manifest.spec).family

    def build(writer: ArtifactWriter) -> Artifact:
        claim_device()
        training = Hyperparameters.of(trained.manifest.spec)
        sampling = workspace.served_sampling(sample_set.datasets)
        held_out, seen = held_out_of(sample_set, trained)
        if seen:
            logger.info("%d held-out samples are left out, since an ancestor of the drafter was trained on them", seen)
        if not held_out:
            raise DataError(
                "an ancestor of the drafter was trained on every held-out prompt, so no honest τ can be given; "
                "add new prompts, or give the training.held_out and group_by that it had"
            )
        source = held_out_source(workspace, sample_set.datasets, workspace.state_source(sample_set), sample_set.layers)
        served = live = None
        # The engine's work comes first, while no drafter of ours is on the GPU.
        prompts = choose_prompts(sample_set, held_out, target, settings.sweep_samples, source)
        answers = answers_at(sampling, prompts, sample_set, target, engine) if prompts else []
        served_on = _gate_engine_settings(workspace)
        if served_on:
            servers = workspace.servers(sample_set.datasets, engine=served_on)
            checked = {request.sample_id for request in servers.workload.checked}
            gated = choose_prompts(
                sample_set, [s for s in held_out if s.sample_id in checked], target, len(checked), source
            )
            served = measure_serving(settings, servers, engine, gated, trained, exported)
            # Before the commit, so that the next run measures again.
            enforce_gate(served, settings.max_served_gap, exported)
        if isinstance(engine, ServerEngine):
            # A launched server must start before a drafter is on the GPU: it refuses GPUs that are unevenly full.
            if sample_set.is_online or "own_answers" in spec.settings:
                engine.connect()
            else:
                engine.release()

        family, _ = family_and_config(trained)
        models = [load_exported(family, exported, target)]
        if init and training.init and training.epochs:
            models.append(load_start(init, training.init, target, family_name))
        drafters = [family.drafter(model, target, default_device()) for model in models]
        replayed = replay_each(drafters, held_out, source, settings.draft_length)
        if not replayed[0]:
            raise DataError("none of the target's answers to the held-out prompts is sound; raise training.held_out")
        replay, *initial = (
            summary_by_dataset(
                ((sample.dataset, counts) for sample, counts in own), sample_set.names, settings.draft_length
            )
            for own in replayed
        )
        sweep = sweep_shapes(drafters[0], answers, sampling, target) if answers else None
        if isinstance(engine, VerifyingEngine) and settings.live_samples:
            prompts = choose_prompts(sample_set, held_out, target, settings.live_samples, source)
            live = live_check(drafters[0], engine, target, prompts, settings.draft_length)
            if sampling.temperature:
                live["sampled"] = live_sampling(drafters[0], engine, target, prompts, settings.draft_length, sampling)
        checks = {"live": live, "served": served, "sweep": sweep, "initial": initial[0] if initial else None}
        online = {"online": source.stats} if source.stats else {}
        results = {family_name: {**replay, **checks, "engine": engine_of(exported), "seen": seen, **online}}
        data = json.dumps(results, indent=2).encode()
        shards = [writer.commit(RESULTS_FILE, spec.upstream_content, data, suffix=None, rows=len(replayed[0]))]
        for name, own in zip((COUNTS, INITIAL_COUNTS), replayed, strict=False):
            table = encode_frame(count_table(own, sample_set.datasets))
            shards.append(writer.commit(name, spec.upstream_content, table, suffix=PARQUET, rows=len(own)))
        return writer.finish(shards, rows=len(replayed[0]), stats=results)

    evaluation = workspace.store.obtain(spec, build)
    report = results_in(evaluation)
    if report["live"]:
        warn_of_disagreement(report["live"])
    if report["served"]:
        enforce_gate(report["served"], settings.max_served_gap, exported)
        warn_of_doubts(report["served"], settings.max_served_gap)
    return evaluation


def _gate_engine_settings(workspace: Workspace) -> EngineSettings | None:
    """Gives the settings to launch the serving gate with. A server that someone else runs can't get the drafter."""
    recipe = workspace.recipe
    return recipe.serving if recipe.evaluation.served_samples else None


STAGE = Stage("evaluate", per="drafter", after="export", spec=evaluate_spec, build=evaluate, only_describes=True)
