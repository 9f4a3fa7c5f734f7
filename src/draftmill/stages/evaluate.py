"""Held-out acceptance of the drafter as it was exported."""

import json
from collections.abc import Iterator
from typing import Any

from draftmill.devices import claim_device, default_device
from draftmill.drafters import Acceptance
from draftmill.drafters.eagle3.drafter import Eagle3Drafter
from draftmill.drafters.eagle3.samples import SampleRef, by_shard, fill_batches
from draftmill.drafters.ngram.baseline import SuffixBaseline
from draftmill.engines import Engine
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.progress import raise_if_stopped, track
from draftmill.recipe import EvaluationSettings, LaunchSettings
from draftmill.stages.corpus import Corpus
from draftmill.stages.export import load_export
from draftmill.stages.held_out import draw_prompts
from draftmill.stages.live_check import live_check, warn_of_disagreement
from draftmill.stages.serving_gate import enforce_gate, measure_serving
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.target import Target
from draftmill.target.weights import read_embedding

STAGE_VERSION = 1
RESULTS_FILE = "acceptance.json"
REPLAY_BATCH_TOKENS = 4096


def evaluate(
    store: Store,
    settings: EvaluationSettings,
    target: Target,
    engine: Engine,
    corpus: Corpus,
    trained: Artifact,
    exported: Artifact,
) -> Artifact:
    # Each engine has its own real check. A server that someone else runs can't be given the drafter, and has none.
    embedded = engine if isinstance(engine, TransformersEngine) and settings.live_samples else None
    launched = (
        engine if isinstance(engine, SGLangEngine) and engine.settings.launch and settings.served_samples else None
    )
    spec = Spec(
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

    def build(writer: ArtifactWriter) -> Artifact:
        claim_device()
        training, held_out = corpus.split(trained.manifest.spec.settings["held_out"])
        served = live = None
        if launched:  # First, while no drafter of ours is on the GPU.
            launched.release()
            prompts = draw_prompts(corpus, held_out, target, settings.served_samples)
            served = measure_serving(settings, launched.settings, target, prompts, trained, exported)
            # Before the commit, so that the next run measures again.
            enforce_gate(served, settings.max_served_gap, exported)

        drafter = Eagle3Drafter(load_export(exported), read_embedding(target), default_device())
        replay = _summary(_replay(drafter, held_out, settings.draft_length), corpus, settings)
        if embedded:
            prompts = draw_prompts(corpus, held_out, target, settings.live_samples)
            live = live_check(drafter, embedded, target, prompts, settings.draft_length)
        results = {
            "eagle3": {**replay, "live": live, "served": served},
            "ngram": _summary(_replay_baseline(corpus, training, held_out, settings.draft_length), corpus, settings),
        }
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


def _replay(drafter: Eagle3Drafter, held_out: list[SampleRef], draft_length: int) -> Iterator[tuple[str, Acceptance]]:
    with track("evaluate by replay", "samples", len(held_out)) as meter:
        for shard, members in by_shard(held_out).items():
            stored = shard.read()
            for batch in fill_batches(members, REPLAY_BATCH_TOKENS):
                counts = drafter.replay([stored[sample.sample_id] for sample in batch], draft_length)
                yield from zip((sample.dataset for sample in batch), counts, strict=True)
                meter.advance(len(batch))


def _replay_baseline(
    corpus: Corpus, training: list[SampleRef], held_out: list[SampleRef], draft_length: int
) -> Iterator[tuple[str, Acceptance]]:
    baseline = SuffixBaseline(row["output_ids"].tolist() for row in corpus.generated(training))
    for row in corpus.generated(held_out):
        raise_if_stopped()
        tokens = [*row["prompt_ids"].tolist(), *row["output_ids"].tolist()]
        yield row["dataset"], baseline.replay(tokens, len(row["prompt_ids"]), draft_length)


def _summary(samples: Iterator[tuple[str, Acceptance]], corpus: Corpus, settings: EvaluationSettings) -> dict[str, Any]:
    overall = Acceptance(settings.draft_length)
    by_dataset = {name: Acceptance(settings.draft_length) for name in corpus.names}
    for dataset, acceptance in samples:
        overall.add(acceptance)
        by_dataset[dataset].add(acceptance)
    summaries = {name: counts.summary() for name, counts in by_dataset.items()}
    return {"draft_length": settings.draft_length, **overall.summary(), "by_dataset": summaries}
