"""Held-out acceptance of the drafter as it was exported."""

import json
from dataclasses import asdict
from typing import Any

from draftmill.devices import claim_device, default_device
from draftmill.drafters import Acceptance
from draftmill.drafters.acceptance import summary_by_dataset
from draftmill.drafters.eagle3.drafter import Eagle3Drafter
from draftmill.drafters.eagle3.samples import SampleRef
from draftmill.engines import Engine
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.progress import track
from draftmill.recipe import EvaluationSettings, LaunchSettings
from draftmill.stages.corpus import Corpus
from draftmill.stages.export import engine_of, load_export
from draftmill.stages.held_out import draw_prompts
from draftmill.stages.live_check import live_check, live_sampling, warn_of_disagreement
from draftmill.stages.online import OnlineStates, states_in_batches
from draftmill.stages.serving_gate import enforce_gate, measure_serving
from draftmill.stages.shape_sweep import answers_at, served_sampling, sweep_shapes
from draftmill.stages.warm_start import load_start
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.target import Target
from draftmill.target.weights import read_embedding

STAGE_VERSION = 2
RESULTS_FILE = "acceptance.json"


def evaluate_spec(settings: EvaluationSettings, engine: Engine, corpus: Corpus, exported: Artifact) -> Spec:
    embedded, launched = _real_checks(settings, engine, exported)
    return Spec(
        stage="evaluate",
        stage_version=STAGE_VERSION,
        settings={
            "draft_length": settings.draft_length,
            "live_samples": settings.live_samples if embedded else 0,
            "served": _gate_settings(settings, launched.settings.launch) if launched else None,
            "sweep_samples": settings.sweep_samples,
            "sampling": asdict(served_sampling(settings, corpus)),
            "datasets": [dataset.name for dataset in corpus.datasets],
        },
        upstream=(exported.link(), *corpus.links()),
    )


def _real_checks(
    settings: EvaluationSettings, engine: Engine, exported: Artifact
) -> tuple[TransformersEngine | None, SGLangEngine | None]:
    # Each engine has its own real check. A server that someone else runs can't be given the drafter, and has none.
    embedded = engine if isinstance(engine, TransformersEngine) and settings.live_samples else None
    can_serve = settings.served_samples and engine_of(exported) == "sglang"
    launched = engine if isinstance(engine, SGLangEngine) and engine.settings.launch and can_serve else None
    return embedded, launched


def evaluate(
    store: Store,
    settings: EvaluationSettings,
    target: Target,
    engine: Engine,
    corpus: Corpus,
    trained: Artifact,
    exported: Artifact,
    online: OnlineStates | None = None,
    init: str | None = None,
) -> Artifact:
    """With `init`, the drafter that the training started from is measured too."""
    embedded, launched = _real_checks(settings, engine, exported)
    spec = evaluate_spec(settings, engine, corpus, exported)

    def build(writer: ArtifactWriter) -> Artifact:
        claim_device()
        training, sampling = trained.manifest.spec.settings, served_sampling(settings, corpus)
        _, held_out = corpus.split(training["held_out"])
        served = live = None
        # The engine's work comes first, while no drafter of ours is on the GPU.
        prompts = draw_prompts(corpus, held_out, target, settings.sweep_samples, online)
        answers = answers_at(sampling, prompts, corpus, target, engine) if prompts else []
        if launched:
            prompts = draw_prompts(corpus, held_out, target, settings.served_samples, online)
            launched.release()
            served = measure_serving(settings, launched.settings, target, prompts, trained, exported)
            # Before the commit, so that the next run measures again.
            enforce_gate(served, settings.max_served_gap, exported)
        elif isinstance(engine, SGLangEngine) and not online:
            engine.release()
        if isinstance(engine, SGLangEngine) and online:
            # A launched server must start before a drafter is on the GPU: it refuses GPUs that are unevenly full.
            engine.connect()

        models = [load_export(exported)]
        models += [load_start(init, training["init"], target)] if init and training["epochs"] else []
        embedding = read_embedding(target)
        drafters = [Eagle3Drafter(model, embedding, default_device()) for model in models]
        replay, *initial = _replay(drafters, held_out, corpus, settings.draft_length, online)
        sweep = sweep_shapes(drafters[0], answers, sampling, target) if answers else None
        if embedded:
            prompts = draw_prompts(corpus, held_out, target, settings.live_samples, online)
            live = live_check(drafters[0], embedded, target, prompts, settings.draft_length)
            if sampling.temperature:
                live["sampled"] = live_sampling(drafters[0], embedded, target, prompts, settings.draft_length, sampling)
        checks = {"live": live, "served": served, "sweep": sweep, "initial": initial[0] if initial else None}
        results = {"eagle3": {**replay, **checks, "engine": engine_of(exported)}}
        if online:
            results["eagle3"]["online"] = online.stats
        data = json.dumps(results, indent=2).encode()
        shard = writer.commit(RESULTS_FILE, spec.upstream_content, data, suffix=None, rows=len(held_out))
        return writer.finish([shard], rows=len(held_out), stats=results)

    evaluation = store.obtain(spec, build)
    report = evaluation.manifest.stats["eagle3"]
    if report["live"]:
        warn_of_disagreement(report["live"])
    if report["served"]:
        enforce_gate(report["served"], settings.max_served_gap, exported)
    return evaluation


def _gate_settings(settings: EvaluationSettings, launch: LaunchSettings | None) -> dict[str, Any]:
    """The gate vouches for one way of serving, so other flags measure again."""
    flags = launch.model_dump(mode="json", include={"tp", "args"}) if launch else {}
    return {"samples": settings.served_samples, "concurrency": settings.served_concurrency, **flags}


def _replay(
    drafters: list[Eagle3Drafter], held_out: list[SampleRef], corpus: Corpus, length: int, online: OnlineStates | None
) -> list[dict[str, Any]]:
    """For each drafter, in one pass over the states."""
    counts: list[list[tuple[str, Acceptance]]] = [[] for _ in drafters]
    with track("evaluate by replay", "samples", len(held_out)) as meter:
        for batch in states_in_batches(held_out, online):
            datasets, states = [sample.dataset for sample, _ in batch], [states for _, states in batch]
            for drafter, own in zip(drafters, counts, strict=True):
                own += zip(datasets, drafter.replay(states, length), strict=True)
            meter.advance(len(batch))
    return [summary_by_dataset(own, corpus.names, length) for own in counts]
