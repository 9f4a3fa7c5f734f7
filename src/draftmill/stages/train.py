"""An EAGLE-3 drafter from the stored states."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace

import torch

from draftmill.devices import claim_device, default_device
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.samples import SampleRef
from draftmill.drafters.eagle3.vocabulary import most_frequent_tokens
from draftmill.errors import WorkerLostError
from draftmill.recipe import TrainingSettings
from draftmill.stages.corpus import Corpus
from draftmill.stages.feeding import feeding
from draftmill.stages.online import OnlineStates
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.tensors import PT, decode_tensors, encode_tensors
from draftmill.target import Shape, Target, defaults
from draftmill.target.weights import read_embedding, read_head
from draftmill.training.job import TrainingJob
from draftmill.training.launch import launch_training
from draftmill.training.loop import WEIGHTS, run_training

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
HISTORY = "history"


def drafter_config(settings: TrainingSettings, shape: Shape, layers: Sequence[int]) -> Eagle3Config:
    size = defaults.draft_vocab_size(settings, shape)
    return Eagle3Config.for_target(shape, layers, size, fc_norm=settings.fc_norm, norm_output=settings.norm_output)


def train_spec(settings: TrainingSettings, target: Target, corpus: Corpus) -> Spec:
    config = drafter_config(settings, target.shape, corpus.layers)
    return Spec(
        stage="train",
        stage_version=STAGE_VERSION,
        settings={
            "revision": target.revision,
            "drafter": asdict(config),
            "epochs": settings.epochs,
            "learning_rate": defaults.learning_rate(settings, target.shape),
            "warmup": settings.warmup,
            "batch_tokens": defaults.batch_tokens(settings, target.shape),
            "accumulation": defaults.accumulation(settings, target.shape),
            "unroll_steps": settings.unroll_steps,
            "held_out": defaults.held_out(settings, target.shape),
            "seed": settings.seed,
            **({"fp8": True} if settings.fp8 else {}),
            **({"online": True} if corpus.is_online else {}),
            **corpus.selection,
        },
        upstream=corpus.links(),
    )


def train(
    store: Store, settings: TrainingSettings, target: Target, corpus: Corpus, online: OnlineStates | None = None
) -> Artifact:
    """A corpus that has no stored states needs `online`."""
    spec = train_spec(settings, target, corpus)
    return store.obtain(spec, lambda writer: _build(store, writer, settings, target, corpus, online))


def load_trained(trained: Artifact) -> Eagle3Model:
    stored = decode_tensors(trained.read(trained.shard(WEIGHTS)))
    model = Eagle3Model(Eagle3Config(**stored["config"]))
    model.load_state_dict(stored["model"])
    return model


def _build(
    store: Store,
    writer: ArtifactWriter,
    settings: TrainingSettings,
    target: Target,
    corpus: Corpus,
    online: OnlineStates | None,
) -> Artifact:
    resolved, inputs = writer.spec.settings, writer.spec.upstream_content
    samples, held_out = corpus.split(resolved["held_out"])
    for name, counts in corpus.left_out.items():
        if counts:
            logger.info("%s: left out of training: %s", name, ", ".join(f"{n} {why}" for why, n in counts.items()))
    weights, history = writer.committed(WEIGHTS, inputs), writer.committed(HISTORY, inputs)
    if weights is None:
        claim_device()
        vocabulary = _vocabulary(corpus, samples, Eagle3Config(**resolved["drafter"]))
        frozen = read_embedding(target), read_head(target)[vocabulary]
        job = TrainingJob(writer.spec, settings, samples, vocabulary, *frozen, corpus.weights)
        with feeding(job, online, writer) if online else nullcontext() as buffer:
            job = replace(job, buffer=buffer)
            if settings.ranks > 1:
                launch_training(job, store)
            else:
                run_training(job, store, default_device())
        if (weights := writer.committed(WEIGHTS, inputs)) is None:
            raise WorkerLostError("training ended, but its weights are not in the store")
    if history is None:  # A copy, so that a report need not fetch gigabytes for its curves.
        curves = encode_tensors(decode_tensors(writer.read(weights))["history"])
        history = writer.commit(HISTORY, inputs, curves, suffix=PT, rows=0)
    stats = {**weights.stats, "training_samples": len(samples), "held_out_samples": len(held_out)}
    stats |= {"online": online.stats} if online else {}
    return writer.finish([weights, history], rows=len(samples), stats=stats)


def _vocabulary(corpus: Corpus, samples: list[SampleRef], config: Eagle3Config) -> torch.Tensor:
    """From the training side alone: held-out tokens in the vocabulary would flatter τ."""
    return most_frequent_tokens(corpus.outputs(samples), config.vocab_size, config.draft_vocab_size)
