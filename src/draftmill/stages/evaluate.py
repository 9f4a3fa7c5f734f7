"""Held-out acceptance of the drafter as it was exported."""

import json
from collections.abc import Iterator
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
from draftmill.stages.export import load_export
from draftmill.stages.held_out import draw_prompts
from draftmill.stages.live_check import live_check, warn_of_disagreement
from draftmill.stages.online import OnlineStates, states_in_batches
from draftmill.stages.serving_gate import enforce_gate, measure_serving
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.target import Target
from draftmill.target.weights import read_embedding

STAGE_VERSION = 2
RESULTS_FILE = "acceptance.json"


def evaluate_spec(settings: EvaluationSettings, engine: Engine, corpus: Corpus, exported: Artifact) -> Spec:
    embedded, launched = _real_checks(settings, engine)
    return Spec(
        stage="evaluate",
        stage_version=STAGE_VERSION,
        settings={
            "draft_length": settings.draft_length,
            "live_samples": settings.live_samples if embedded else 0,
            "served": _gate_settings(settings, launched.settings.launch) if launched else None,
            "datasets": [dataset.name for dataset in corpus.datasets],
        },
        upstream=(exported.link(), *corpus.links()),
    )


def _real_checks(settings: EvaluationSettings, engine: Engine) -> tuple[TransformersEngine | None, SGLangEngine | None]:
    # Each engine has its own real check. A server that someone else runs can't be given the drafter, and has none.
    embedded = engine if isinstance(engine, TransformersEngine) and settings.live_samples else None
    launched = (
        engine if isinstance(engine, SGLangEngine) and engine.settings.launch and settings.served_samples else None
    )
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
) -> Artifact:
    embedded, launched = _real_checks(settings, engine)
    spec = evaluate_spec(settings, engine, corpus, exported)

    def build(writer: ArtifactWriter) -> Artifact:
        claim_device()
        _, held_out = corpus.split(trained.manifest.spec.settings["held_out"])
        served = live = None
        if launched:  # First, while no drafter of ours is on the GPU.
            prompts = draw_prompts(corpus, held_out, target, settings.served_samples, online)
            launched.release()
            served = measure_serving(settings, launched.settings, target, prompts, trained, exported)
            # Before the commit, so that the next run measures again.
            enforce_gate(served, settings.max_served_gap, exported)

        drafter = Eagle3Drafter(load_export(exported), read_embedding(target), default_device())
        counts = _replay(drafter, held_out, settings.draft_length, online)
        replay = summary_by_dataset(counts, corpus.names, settings.draft_length)
        if embedded:
            prompts = draw_prompts(corpus, held_out, target, settings.live_samples, online)
            live = live_check(drafter, embedded, target, prompts, settings.draft_length)
        results = {"eagle3": {**replay, "live": live, "served": served}}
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
    drafter: Eagle3Drafter, held_out: list[SampleRef], draft_length: int, online: OnlineStates | None
) -> Iterator[tuple[str, Acceptance]]:
    with track("evaluate by replay", "samples", len(held_out)) as meter:
        for batch in states_in_batches(held_out, online):
            counts = drafter.replay([states for _, states in batch], draft_length)
            yield from zip((sample.dataset for sample, _ in batch), counts, strict=True)
            meter.advance(len(batch))
