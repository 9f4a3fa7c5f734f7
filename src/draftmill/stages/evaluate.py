"""Held-out acceptance of a trained drafter, as it was exported."""

import json
from collections.abc import Callable
from dataclasses import asdict

from draftmill.data.corpus import Corpus
from draftmill.data.frames import encode_frame
from draftmill.data.sources import StateSource
from draftmill.devices import claim_device, default_device
from draftmill.drafters.acceptance import summary_by_dataset
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.stored import TrainedWith, engine_of, family_and_config, load_exported
from draftmill.drafters.warm_start import load_start
from draftmill.engines import Engine
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import ServerEngine
from draftmill.evaluation.counts import COUNTS, INITIAL_COUNTS, count_table, replay_each
from draftmill.evaluation.held_out import choose_prompts
from draftmill.evaluation.live_check import VerifyingEngine, live_check, live_sampling, warn_of_disagreement
from draftmill.evaluation.servers import Servers
from draftmill.evaluation.serving_gate import enforce_gate, measure_serving, warn_of_doubts
from draftmill.evaluation.shape_sweep import answers_at, served_sampling, sweep_shapes
from draftmill.recipe import EngineSettings, EvaluationSettings
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.artifact import RESULTS_FILE
from draftmill.store.tables import PARQUET
from draftmill.target import Target

STAGE_VERSION = 2


def settings_for(settings: EvaluationSettings, trained: Artifact) -> EvaluationSettings:
    """Settles the draft length for that drafter."""
    family, config = family_and_config(trained)
    return settings.for_drafter(family.draft_length(config))


def evaluate_spec(settings: EvaluationSettings, engine: Engine, corpus: Corpus, exported: Artifact) -> Spec:
    served_on = _gate_engine_settings(settings, engine, exported)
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
            "sampling": asdict(served_sampling(settings, corpus.typical.generated_with.sampling)),
            "datasets": [dataset.name for dataset in corpus.datasets],
        },
        upstream=(exported.link(), *corpus.links()),
    )


def evaluate_export(
    store: Store,
    settings: EvaluationSettings,
    target: Target,
    engine: Engine,
    corpus: Corpus,
    source: StateSource,
    trained: Artifact,
    exported: Artifact,
    servers: Callable[[], Servers],
    init: str | None,
) -> Artifact:
    """Measures the export. With `init`, the drafter that the training started from is measured too."""
    settings = settings_for(settings, trained)
    spec, family_name = evaluate_spec(settings, engine, corpus, exported), TrainedWith.of(trained.manifest.spec).family

    def build(writer: ArtifactWriter) -> Artifact:
        claim_device()
        training, sampling = (
            Hyperparameters.of(trained.manifest.spec),
            served_sampling(settings, corpus.typical.generated_with.sampling),
        )
        _, held_out = corpus.split(training.held_out)
        served = live = None
        # The engine's work comes first, while no drafter of ours is on the GPU.
        prompts = choose_prompts(corpus, held_out, target, settings.sweep_samples, source)
        answers = answers_at(sampling, prompts, corpus, target, engine) if prompts else []
        if _gate_engine_settings(settings, engine, exported):
            checked = {request.sample_id for request in servers().workload.checked}
            gated = choose_prompts(
                corpus, [s for s in held_out if s.sample_id in checked], target, len(checked), source
            )
            served = measure_serving(settings, servers(), engine, gated, trained, exported)
            # Before the commit, so that the next run measures again.
            enforce_gate(served, settings.max_served_gap, exported)
        if isinstance(engine, ServerEngine):
            # A launched server must start before a drafter is on the GPU: it refuses GPUs that are unevenly full.
            if corpus.is_online:
                engine.connect()
            else:
                engine.release()

        family, _ = family_and_config(trained)
        models = [load_exported(family, exported, target)]
        if init and training.init and training.epochs:
            models.append(load_start(init, training.init, target, family_name))
        drafters = [family.drafter(model, target, default_device()) for model in models]
        replayed = replay_each(drafters, held_out, source, settings.draft_length)
        replay, *initial = (
            summary_by_dataset(
                ((sample.dataset, counts) for sample, counts in own), corpus.names, settings.draft_length
            )
            for own in replayed
        )
        sweep = sweep_shapes(drafters[0], answers, sampling, target) if answers else None
        if isinstance(engine, VerifyingEngine) and settings.live_samples:
            prompts = choose_prompts(corpus, held_out, target, settings.live_samples, source)
            live = live_check(drafters[0], engine, target, prompts, settings.draft_length)
            if sampling.temperature:
                live["sampled"] = live_sampling(drafters[0], engine, target, prompts, settings.draft_length, sampling)
        checks = {"live": live, "served": served, "sweep": sweep, "initial": initial[0] if initial else None}
        online = {"online": source.stats} if source.stats else {}
        results = {family_name: {**replay, **checks, "engine": engine_of(exported), **online}}
        data = json.dumps(results, indent=2).encode()
        shards = [writer.commit(RESULTS_FILE, spec.upstream_content, data, suffix=None, rows=len(held_out))]
        for name, own in zip((COUNTS, INITIAL_COUNTS), replayed, strict=False):
            table = encode_frame(count_table(own, corpus.datasets))
            shards.append(writer.commit(name, spec.upstream_content, table, suffix=PARQUET, rows=len(own)))
        return writer.finish(shards, rows=len(held_out), stats=results)

    evaluation = store.obtain(spec, build)
    report = evaluation.manifest.stats[family_name]
    if report["live"]:
        warn_of_disagreement(report["live"])
    if report["served"]:
        enforce_gate(report["served"], settings.max_served_gap, exported)
        warn_of_doubts(report["served"], settings.max_served_gap)
    return evaluation


def _gate_engine_settings(settings: EvaluationSettings, engine: Engine, exported: Artifact) -> EngineSettings | None:
    """Gives the settings to launch the serving gate with. A server that someone else runs can't get the drafter."""
    if not (settings.served_samples and isinstance(engine, ServerEngine)):
        return None
    return engine.settings if SERVING_BACKENDS[engine_of(exported)].can_serve(engine.settings) else None
