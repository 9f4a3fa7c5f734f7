"""The real training loop over shards on local disk, beside the bare step. See docs/benchmarks.md.

It needs about 80 GB of host memory.

The loop has the metrics and the default optimizer, and the bare step neither. Each shard is dropped from the page cache
before it is read, and a recompilation is an error. Checkpoints and the first step, which compiles for about half a
minute, are not timed.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from itertools import pairwise

import torch
from shapes import DEVICE, UNROLL_STEPS, config_of, frozen_weights, new_trainer, random_sample
from shards import references, write_shards
from step import TIMED, WARM_UP, timed

from draftmill.drafters.eagle3.batch import pack
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.family import TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.recipe import TrainingSettings
from draftmill.runtime.progress import Meter, watching
from draftmill.store import Artifact, Spec, Store
from draftmill.store.states import Fetch, SampleStates
from draftmill.store.states.index import SampleRef, StatesShard
from draftmill.training.inputs import TrainingInputs
from draftmill.training.loop import run_training

BATCH_TOKENS, ACCUMULATION = 8192, 8


class UncachedShard(StatesShard):
    def read(self, fetch: Fetch = Artifact.read_large) -> dict[str, SampleStates]:
        with open(self.artifact.shard_uri(self.shard), "rb") as file:  # noqa: PTH123
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return super().read(fetch)


SOURCES = {"page cache": StatesShard, "disk": UncachedShard}


class EnoughError(Exception):
    pass


def run(
    store: Store, config: Eagle3Config, samples: list[SampleRef], seconds: float, optimizer: str
) -> tuple[float, float]:
    """The seconds until the first step has ended, and tokens a second from then on."""
    embedding, head = (weight.cpu() for weight in frozen_weights(config))
    tensors = {"vocabulary": torch.arange(config.draft_vocab_size), "embedding": embedding, "teacher_head": head}
    settings = Hyperparameters(1, 1e-4, 0.05, BATCH_TOKENS, ACCUMULATION, UNROLL_STEPS, 0, 0, optimizer=optimizer)
    spec = Spec(stage="train", stage_version=0, settings={"drafter": config.as_settings()})
    job = TrainingInputs(spec, TrainingSettings(), "eagle3", TrainingSetup(config, settings, tensors), samples)
    ends = []

    def clock(meter: Meter) -> None:
        if meter.done and not meter.closed:
            ends.append(time.perf_counter())
            torch.compiler.set_stance("fail_on_recompile")
            if ends[-1] - ends[0] > seconds:
                raise EnoughError

    started = time.perf_counter()
    with watching(clock), suppress(EnoughError):
        run_training(job, store, DEVICE)
    print("  seconds by step:", *(f"{after - before:.2f}" for before, after in pairwise(ends)))
    return ends[0] - started, sum(step.tokens for step in job.plan[1 : len(ends)]) / (ends[-1] - ends[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--files", type=int, default=16, help="of 1 GB each, which are read again and again")
    parser.add_argument("--seconds", type=float, default=25, help="to time, after the first step")
    parser.add_argument("--optimizer", choices=["muon", "adamw"], default=TrainingSettings().optimizer)
    parser.add_argument("--from", nargs="+", choices=SOURCES, default=SOURCES, dest="sources")
    options = parser.parse_args()
    config = config_of(options.shape)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        states, samples = write_shards(store, config, options.files)
        bare = None
        for name in options.sources:
            shards = references(states, samples, 1000, SOURCES[name])
            first, rate = run(store, config, shards, options.seconds, options.optimizer)
            bare = bare or bare_rate(config)
            gigabytes = rate * states.shards()[0].size / sum(len(sample.token_ids) for sample in samples) / 1e9
            print(f"{options.shape}, from the {name}: first step after {first:.0f} s; then, with no compiling,")
            print(f"  {gigabytes:.2f} GB/s and {rate:,.0f} tokens/s: {rate / bare:.1%} of the bare step's {bare:,.0f}")


def bare_rate(config: Eagle3Config) -> float:
    embedding, head = frozen_weights(config)
    trainer = new_trainer(config, head, 1, fp8=False)
    batch = pack([random_sample(config, 512, 2048) for _ in range(4)], embedding, DEVICE)
    timed(lambda: trainer.compute_gradients([batch], len(batch.supervised)), WARM_UP)
    return 8192 / timed(lambda: trainer.compute_gradients([batch], len(batch.supervised)), TIMED)


if __name__ == "__main__":
    main()
