"""An EAGLE-3 drafter from the stored states."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial

from draftmill.devices import claim_device, default_device
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.objectives import Objective
from draftmill.drafters.eagle3.samples import SampleRef
from draftmill.drafters.eagle3.vocabulary import most_frequent_tokens
from draftmill.errors import RecipeError, WorkerLostError
from draftmill.recipe import Recipe, TrainingSettings
from draftmill.stages.corpus import Corpus
from draftmill.stages.feeding import feeding
from draftmill.stages.fitting import prepared, tokens_within
from draftmill.stages.online import OnlineStates, read_into_memory
from draftmill.stages.warm_start import WarmStart, load_start, warm_start
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.tensors import PT, decode_tensors, encode_tensors
from draftmill.target import Shape, Target, defaults
from draftmill.target.weights import read_embedding, read_head
from draftmill.training.job import TrainingJob
from draftmill.training.launch import launch_training
from draftmill.training.loop import WEIGHTS, commit_weights, run_training

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
HISTORY = "history"
MAX_VALIDATION_BYTES = 4_000_000_000
"""Every rank holds these states in memory, since finding them again would mean reading most shards."""
MIN_VALIDATION_SAMPLES = 16
"""With fewer, chance would choose the epoch. Only the default share is held to this."""


def drafter_config(settings: TrainingSettings, shape: Shape, layers: Sequence[int]) -> Eagle3Config:
    """Of a drafter that starts from nothing."""
    size, mla = defaults.draft_vocab_size(settings, shape), defaults.uses_mla(settings, shape)
    width = defaults.attention_width(settings, shape)
    widened = replace(shape, num_heads=width * shape.num_heads, num_kv_heads=width * shape.num_kv_heads)
    return Eagle3Config.for_target(
        widened, layers, size, fc_norm=settings.fc_norm, norm_output=settings.norm_output, mla=mla
    )


def config_to_train(recipe: Recipe, shape: Shape, start: WarmStart | None) -> Eagle3Config:
    return start.config if start else drafter_config(recipe.training, shape, defaults.layers(recipe.extraction, shape))


def train_spec(settings: TrainingSettings, target: Target, corpus: Corpus) -> Spec:
    """It reads no shard, so that `plan`, `gc` and `validate` work on a damaged store."""
    start = warm_start(settings.init, target) if settings.init else None
    config = start.config if start else drafter_config(settings, target.shape, corpus.layers)
    if list(config.layers) != corpus.layers:
        raise RecipeError(f"training.init: it reads layers {config.layers}, and the states are of {corpus.layers}")
    objective = Objective(settings.loss, settings.teacher_temperature)
    return Spec(
        stage="train",
        stage_version=STAGE_VERSION,
        settings={
            "revision": target.revision,
            "drafter": config.as_settings(),
            "epochs": settings.epochs,
            "learning_rate": defaults.learning_rate(settings, target.shape),
            "warmup": settings.warmup,
            "batch_tokens": defaults.batch_tokens(settings, target.shape),
            "accumulation": defaults.accumulation(settings, target.shape),
            "unroll_steps": settings.unroll_steps,
            "held_out": defaults.held_out(settings, target.shape),
            "seed": settings.seed,
            **({"init": start.revision} if start else _initialisation(settings, config)),
            **({} if settings.optimizer == "adamw" else {"optimizer": settings.optimizer}),
            **({} if objective == Objective() else {"objective": asdict(objective)}),
            **defaults.regularisers(settings, target.shape),
            **({} if defaults.trains_head(settings, target.shape) else {"train_head": False}),
            **({"validation": settings.validation, "patience": settings.patience} if settings.may_choose_epoch else {}),
            **({"fp8": True} if settings.fp8 else {}),
            **({"online": True} if corpus.is_online else {}),
            **corpus.selection,
        },
        upstream=corpus.links(),
    )


def _initialisation(settings: TrainingSettings, config: Eagle3Config) -> dict[str, str]:
    is_head = settings.initialisation == "head" or (settings.initialisation == "lookup" and config.mla)
    return {} if is_head else {"initialisation": settings.initialisation}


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
    samples, validation, held_out = split_three_ways(settings, target.shape, corpus)
    for name, counts in corpus.left_out.items():
        if counts:
            logger.info("%s: left out of training: %s", name, ", ".join(f"{n} {why}" for why, n in counts.items()))
    weights, history = writer.committed(WEIGHTS, inputs), writer.committed(HISTORY, inputs)
    if weights is None:
        start = load_start(settings.init, resolved["init"], target) if settings.init else None
        if start and not samples:
            commit_weights(writer, start.state_dict(), {}, 0, {"steps": 0, "skipped_steps": 0, "tokens": 0})
        else:
            if not validation and "validation" in resolved:
                logger.info("Too few samples can be kept for validation, so the last epoch will be exported")
            claim_device()
            job = _job(writer.spec, settings, target, corpus, samples, start)
            read = partial(read_into_memory, online=online, fetch=job.fetcher(store))
            _run(prepared(job, validation, writer, read), store, writer, online)
        if (weights := writer.committed(WEIGHTS, inputs)) is None:
            raise WorkerLostError("training ended, but its weights are not in the store")
    if history is None:  # A copy, so that a report need not fetch gigabytes for its curves.
        curves = encode_tensors(decode_tensors(writer.read(weights))["history"])
        history = writer.commit(HISTORY, inputs, curves, suffix=PT, rows=0)
    stats = {**weights.stats, "training_samples": len(samples), "held_out_samples": len(held_out)}
    stats |= {"online": online.stats} if online else {}
    return writer.finish([weights, history], rows=len(samples), stats=stats)


def split_three_ways(
    settings: TrainingSettings, shape: Shape, corpus: Corpus
) -> tuple[list[SampleRef], list[SampleRef], list[SampleRef]]:
    """The samples to train on, those that choose the best epoch, and the held-out ones."""
    held_out_share = defaults.held_out(settings, shape)
    training, held_out = corpus.split(held_out_share)
    if not settings.epochs:
        return [], [], held_out
    share = held_out_share / 2 if settings.validation is None else settings.validation
    max_tokens = tokens_within(MAX_VALIDATION_BYTES, shape.hidden_size)
    validation = corpus.validation(held_out_share, share, max_tokens, max_tokens // MIN_VALIDATION_SAMPLES)
    if settings.validation is None and len(validation) < MIN_VALIDATION_SAMPLES:
        validation = []
    withheld = set(validation)
    return [sample for sample in training if sample not in withheld], validation, held_out


def _job(
    spec: Spec,
    settings: TrainingSettings,
    target: Target,
    corpus: Corpus,
    samples: list[SampleRef],
    start: Eagle3Model | None,
) -> TrainingJob:
    config = Eagle3Config(**spec.settings["drafter"])
    if start:
        vocabulary = start.t2d.nonzero().flatten()
    else:  # From the training side alone: held-out tokens in the vocabulary would flatter τ.
        vocabulary = most_frequent_tokens(corpus.outputs(samples), config.vocab_size, config.draft_vocab_size)
    frozen = read_embedding(target), read_head(target)[vocabulary]
    initial = start.state_dict() if start else None
    return TrainingJob(spec, settings, samples, vocabulary, *frozen, corpus.weights, initial=initial)


def _run(job: TrainingJob, store: Store, writer: ArtifactWriter, online: OnlineStates | None) -> None:
    with feeding(job, online, writer) if online else nullcontext() as buffer:
        job = replace(job, buffer=buffer)
        if job.settings.ranks > 1:
            launch_training(job, store)
        else:
            run_training(job, store, default_device())
