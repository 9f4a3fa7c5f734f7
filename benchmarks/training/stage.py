"""The phases of the standard run's train stage, on random states of its size. See docs/benchmarks.md.

Give each process an empty TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR, so that it compiles as a first run does.
For a baseline, put another version of draftmill first in PYTHONPATH.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from typing import TypeVar

import torch
from shapes import DEVICE, normal

from draftmill.drafters.family import TrainingSetup
from draftmill.drafters.hyperparameters import shared_defaults
from draftmill.drafters.registry import family_named
from draftmill.recipe import SettledTraining, TrainingSettings
from draftmill.runtime.grouping import group_within
from draftmill.store.files import Files
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import encode
from draftmill.store.tensors import encode_tensors
from draftmill.target import Shape
from draftmill.training.loader import pack_ahead
from draftmill.training.selection import BestEpoch
from draftmill.training.trainer import Schedule, Trainer

Result = TypeVar("Result")

OUTPUT_TOKENS, TRAINING_SAMPLES = 495_000, 2630
FITTED_SAMPLES, VALIDATION_SAMPLES = 1100, 120
COMPILING_STEPS, TIMED_STEPS = 13, 50


def timed(title: str, work: Callable[[], Result], count: int = 1) -> Result:
    started = time.perf_counter()
    result = work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    print(f"{title}: {(time.perf_counter() - started) / count:.3f} s", flush=True)
    return result


def random_samples(shape: Shape, layers: int, count: int) -> list[SampleStates]:
    """They have the standard run's lengths, and are views of one stretch of states."""
    draw = random.Random(0)
    aux, final = (encode(normal(2000, parts * shape.hidden_size).cpu(), "int8") for parts in (layers, 1))
    samples = []
    for number in range(count):
        prompt, output = draw.randint(45, 95), min(384, int(12 + 135 * draw.lognormvariate(0, 0.75)))
        tokens, start = torch.randint(shape.vocab_size, (prompt + output,)).int(), draw.randrange(1500)
        samples.append(
            SampleStates(str(number), prompt, tokens, aux[start:][: len(tokens) - 1], final[start:][:output])
        )
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family")
    parser.add_argument("--wait", action="store_true", help="before timing steps, for other work to leave the card")
    parser.add_argument("--rehearse", action="store_true", help="at a size that a CPU can do; the figures mean nothing")
    options = parser.parse_args()
    hidden, vocabulary, count = (64, 4096, 16) if options.rehearse else (2048, 49152, FITTED_SAMPLES)
    rope = {"rope_type": "default", "rope_theta": 130_000.0}
    shape = Shape(24, hidden, 4 * hidden, hidden // 64, hidden // 64, 64, vocabulary, 8192, 1e-5, rope)
    family, given = family_named(options.family), TrainingSettings()
    rules = shared_defaults(given, shape, OUTPUT_TOKENS) | family.defaults(given, shape, OUTPUT_TOKENS, None)
    settings = SettledTraining(**given.model_dump() | rules)
    config = family.configure(settings, shape, family.choose_layers(shape, None))
    samples = random_samples(shape, len(config.layers), count)
    table, drafted = (0.05 * normal(vocabulary, hidden)).cpu(), config.draft_vocab_size or vocabulary
    tensors = {"embedding": table, "head": table, "mask_token": 5}
    tensors |= {"vocabulary": torch.arange(drafted), "teacher_head": table[:drafted]}
    setup = TrainingSetup(config, family.hyperparameters(settings, shape, config), tensors)
    groups = group_within(samples, settings.batch_tokens, lambda sample: len(sample.token_ids))
    print(f"{settings.epochs} epochs of {round(len(groups) * TRAINING_SAMPLES / count)} steps")

    fits = timed("The fits", lambda: family.fit(setup, samples))
    torch.cuda.empty_cache()
    setup = replace(setup, tensors=tensors | fits)
    schedule = Schedule(settings.learning_rate, settings.warmup, 10_000)
    trainer = timed(
        "The model", lambda: Trainer(family.trainable(setup, DEVICE), schedule, "muon", settings.weight_decay)
    )
    batches = pack_ahead(cycle(groups), trainer.trainable.pack, DEVICE)
    rows = cycle(sum(len(sample.final) - 1 for sample in group) for group in groups)

    def take_steps(steps: int) -> None:
        for _ in range(steps):
            trainer.step([next(batches)], next(rows))

    timed(f"The first {COMPILING_STEPS} steps, which compile", lambda: take_steps(COMPILING_STEPS))
    selection = BestEpoch(samples[:VALIDATION_SAMPLES], 2, family.draft_length(config))
    timed("A validation", lambda: selection.measure(1, trainer.trainable))
    with tempfile.TemporaryDirectory() as folder:
        state = trainer.state_dict() | selection.state_dict()
        timed("A checkpoint", lambda: Files(folder).write("checkpoint", encode_tensors(state)))
    torch.cuda.empty_cache()
    if options.wait:
        print("All is compiled. Close standard input once the card is idle.", flush=True)
        sys.stdin.read()
    take_steps(3)
    timed("A step", lambda: take_steps(TIMED_STEPS), TIMED_STEPS)


if __name__ == "__main__":
    main()
