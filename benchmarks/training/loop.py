"""The real training loop over shards on local disk, beside the bare step. See docs/benchmarks.md."""

import argparse
import os
import random
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from unittest.mock import patch

import torch
from shapes import DEVICE, UNROLL_STEPS, config_of, frozen_weights, new_trainer, random_sample
from step import TIMED, WARM_UP, timed

from draftmill.drafters.eagle3.batch import pack
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.plan import plan_epoch
from draftmill.drafters.eagle3.samples import SampleRef, StatesShard
from draftmill.grouping import group_within
from draftmill.progress import Meter, watching
from draftmill.recipe import TrainingSettings
from draftmill.store import Spec, Store
from draftmill.store.states import StatesHeader, encode_states, stored_size
from draftmill.training.job import TrainingJob
from draftmill.training.loop import run_training

BATCH_TOKENS, ACCUMULATION, SHARD_BYTES = 8192, 8, 1_000_000_000


def write_shards(store: Store, config: Eagle3Config, count: int) -> list[SampleRef]:
    """Lengths are log-normal, with a median of 1,600 tokens, and a quarter of each is prompt.

    To save time the shards are copies of one, but each is a file of its own.
    """
    draw = random.Random(0)
    lengths = [min(16_384, 64 + int(1536 * draw.lognormvariate(0, 0.7))) for _ in range(1000)]
    lengths = group_within(lengths, SHARD_BYTES, lambda n: stored_size(n // 4, n - n // 4, config.hidden_size))[0]
    samples = [random_sample(config, tokens // 4, tokens, str(index)) for index, tokens in enumerate(lengths)]
    data = encode_states(StatesHeader("", list(config.layers), "bf16"), samples)
    writer = store.writer(Spec(stage="extract", stage_version=0, settings={}))
    shards = [writer.commit(f"states-{n}", "", data, suffix=".pt", rows=len(samples)) for n in range(count)]
    states = writer.finish(shards, rows=count * len(samples))
    return [
        SampleRef("", sample.sample_id, sample.prompt_length, len(sample.token_ids), source)
        for source in (StatesShard(states, shard) for shard in shards)
        for sample in samples
    ]


def forget_cached_pages(samples: list[SampleRef]) -> None:
    for source in {sample.shard for sample in samples}:
        with open(source.artifact.shard_uri(source.shard), "rb") as file:  # noqa: PTH123
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class EnoughError(Exception):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--shards", type=int, default=36, help="of 1 GB each; 40 or more can be in memory at once")
    parser.add_argument("--steps", type=int, default=20, help="to time, after the first")
    parser.add_argument("--cold", action="store_true", help="first drop the shards from the page cache")
    options = parser.parse_args()
    config, epochs = config_of(options.shape), 100
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        samples = write_shards(store, config, options.shards)
        if options.cold:
            forget_cached_pages(samples)
        frozen = [weight.cpu() for weight in frozen_weights(config)]
        settings = {"drafter": asdict(config), "batch_tokens": BATCH_TOKENS, "accumulation": ACCUMULATION}
        settings |= {"epochs": epochs, "learning_rate": 1e-4, "warmup": 0.05, "unroll_steps": UNROLL_STEPS, "seed": 0}
        spec = Spec(stage="train", stage_version=0, settings=settings)
        job = TrainingJob(spec, TrainingSettings(), samples, torch.arange(config.draft_vocab_size), *frozen)
        ends = []

        def clock(meter: Meter) -> None:
            if meter.done and not meter.closed:
                ends.append(time.perf_counter())
                torch.compiler.set_stance("fail_on_recompile")
                if meter.done > options.steps:
                    raise EnoughError

        # These epochs last seconds and real ones hours, so the checkpoint at the end of each is left out.
        started = time.perf_counter()
        with watching(clock), suppress(EnoughError), patch("draftmill.training.checkpoints.Checkpoints.save"):
            run_training(job, store, DEVICE)

    plan = [step for epoch in range(epochs) for step in plan_epoch(samples, BATCH_TOKENS, ACCUMULATION, 0, epoch)]
    real = sum(step.tokens for step in plan[1 : options.steps + 1]) / (ends[-1] - ends[0])
    bare = bare_rate(config)
    print(f"{options.shape}: first step after {ends[0] - started:.0f} s; then, with nothing compiled again,")
    print(f"  {real:,.0f} tokens/s, which is {real / bare:.1%} of the bare step's {bare:,.0f} on the standard batch")
    print("  seconds by step:", *(f"{after - before:.2f}" for before, after in pairwise(ends)))


def bare_rate(config: Eagle3Config) -> float:
    embedding, head = frozen_weights(config)
    trainer = new_trainer(config, head, 1, fp8=False)
    batch = pack([random_sample(config, 512, 2048) for _ in range(4)], embedding, DEVICE)
    timed(lambda: trainer.compute_gradients([batch], len(batch.supervised)), WARM_UP)
    return 8192 / timed(lambda: trainer.compute_gradients([batch], len(batch.supervised)), TIMED)


if __name__ == "__main__":
    main()
