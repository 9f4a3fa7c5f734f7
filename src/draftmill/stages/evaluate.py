"""Held-out acceptance of the drafter as it was exported."""

import json
import logging
from typing import Any

import numpy as np

from draftmill.devices import default_device
from draftmill.drafters import Acceptance, speculate
from draftmill.drafters.eagle3.batch import MIN_OUTPUT_TOKENS
from draftmill.drafters.eagle3.drafter import Eagle3Drafter
from draftmill.drafters.eagle3.loader import SampleRef, by_shard, fill_batches
from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.progress import track
from draftmill.recipe import EvaluationSettings
from draftmill.stages.corpus import Corpus
from draftmill.stages.export import load_export
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.states import SampleStates
from draftmill.target import Target
from draftmill.target.weights import read_embedding

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
REPORT_FILE = "report.json"
REPLAY_BATCH_TOKENS = 4096
LIVE_TOLERANCE = 0.05


def evaluate(
    store: Store,
    settings: EvaluationSettings,
    target: Target,
    engine: TransformersEngine,
    corpus: Corpus,
    trained: Artifact,
    exported: Artifact,
) -> Artifact:
    spec = Spec(
        stage="evaluate",
        stage_version=STAGE_VERSION,
        settings={
            "draft_length": settings.draft_length,
            "live_samples": settings.live_samples,
            "datasets": [dataset.name for dataset in corpus.datasets],
        },
        upstream=(exported.link(), *corpus.links()),
    )

    def build(writer: ArtifactWriter) -> Artifact:
        drafter = Eagle3Drafter(load_export(exported), read_embedding(target), default_device())
        _, held_out = corpus.split(trained.manifest.spec.settings["held_out"])
        report = {"draft_length": settings.draft_length, **_replay(drafter, corpus, held_out, settings.draft_length)}
        # Ids are hashes, so the lowest are a fair draw from all datasets.
        chosen = sorted(held_out, key=lambda sample: sample.sample_id)[: settings.live_samples]
        report["live"] = _live(drafter, engine, target, corpus, chosen, settings.draft_length) if chosen else None
        results = {"eagle3": report}
        data = json.dumps(results, indent=2).encode()
        shard = writer.commit(REPORT_FILE, spec.upstream_content, data, suffix=None, rows=len(held_out))
        return writer.finish([shard], rows=len(held_out), stats=results)

    evaluation = store.obtain(spec, build)
    if live := evaluation.manifest.stats["eagle3"]["live"]:
        _warn_of_disagreement(live)
    return evaluation


def _replay(drafter: Eagle3Drafter, corpus: Corpus, held_out: list[SampleRef], draft_length: int) -> dict[str, Any]:
    overall = Acceptance(draft_length)
    by_dataset = {name: Acceptance(draft_length) for name in corpus.names}
    with track("evaluate by replay", "samples", len(held_out)) as meter:
        for shard, members in by_shard(held_out).items():
            stored = shard.read()
            for batch in fill_batches(members, REPLAY_BATCH_TOKENS):
                counts = drafter.replay([stored[sample.sample_id] for sample in batch], draft_length)
                for sample, acceptance in zip(batch, counts, strict=True):
                    overall.add(acceptance)
                    by_dataset[sample.dataset].add(acceptance)
                meter.advance(len(batch))
    return {**overall.summary(), "by_dataset": {name: counts.summary() for name, counts in by_dataset.items()}}


def _live(
    drafter: Eagle3Drafter,
    engine: TransformersEngine,
    target: Target,
    corpus: Corpus,
    samples: list[SampleRef],
    draft_length: int,
) -> dict[str, Any]:
    """Really draft and verify, and compare with plain greedy decoding and with the replay of it."""
    generation = corpus.datasets[0].generations.manifest.spec.settings
    live, replayed, identical = Acceptance(draft_length), Acceptance(draft_length), 0
    with track("evaluate live", "samples", len(samples)) as meter:
        for sample in samples:
            plain = sample.shard.read()[sample.sample_id]
            prompt = plain.token_ids[: plain.prompt_length].tolist()
            max_new_tokens = min(generation["max_new_tokens"], target.shape.context_length - len(prompt))
            if generation["temperature"]:
                plain = _greedy_states(engine, drafter, sample.sample_id, prompt, max_new_tokens)
            output, acceptance = speculate(
                engine.verifier(drafter.layers),
                drafter,
                prompt,
                max_new_tokens=max_new_tokens,
                stop_token_ids=target.stop_token_ids,
                draft_length=draft_length,
            )
            live.add(acceptance)
            identical += prompt + output == plain.token_ids.tolist()
            if len(plain.final) >= MIN_OUTPUT_TOKENS:
                replayed.add(drafter.replay([plain], draft_length)[0])
            meter.advance()
    return {**live.summary(), "identical_outputs": identical, "replay_tau": replayed.tau}


def _greedy_states(
    engine: TransformersEngine, drafter: Eagle3Drafter, sample_id: str, prompt: list[int], max_new_tokens: int
) -> SampleStates:
    (plain,) = engine.generate([[GenerationRequest(sample_id, np.array(prompt, np.int32), max_new_tokens)]], Sampling())
    request = ExtractionRequest(sample_id, np.array(prompt + plain.output_ids, np.int32), len(prompt))
    (states,) = engine.extract([[request]], drafter.layers)
    return states


def _warn_of_disagreement(live: dict[str, Any]) -> None:
    """Not an error: in bf16, passes of different shapes round differently, and a near tie can go either way."""
    if differing := live["samples"] - live["identical_outputs"]:
        logger.warning(
            "%d of %d draft-and-verify outputs differ from plain decoding. In bf16 near ties cause that; "
            "in fp32 it points to a fault",
            differing,
            live["samples"],
        )
    if live["tau"] and live["replay_tau"] and abs(live["tau"] / live["replay_tau"] - 1) > LIVE_TOLERANCE:
        logger.warning("Live τ is %.2f, but the replay of the same prompts gives %.2f", live["tau"], live["replay_tau"])
