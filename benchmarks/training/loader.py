"""How fast the loader delivers states when nothing holds it back. See docs/benchmarks.md.

Kimi-shaped shards go through their checksums to packed batches on the GPU, or from S3 into host memory. Rates are in
GB/s of bf16 states.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch
from shapes import DEVICE, config_of, frozen_weights
from shards import references, write_shards

from draftmill.drafters.eagle3.batch import pack
from draftmill.store import Artifact, Shard, Store
from draftmill.store.files import read_large_file, s3_filesystem
from draftmill.training.batching import plan_epoch
from draftmill.training.loader import READERS, pack_ahead, stream
from draftmill.training.shard_cache import ShardCache

CONFIG, BATCH_TOKENS = config_of("kimi"), 8192


def to_the_gpu(options: argparse.Namespace) -> None:
    embedding = frozen_weights(CONFIG)[0]
    for codec in options.codecs:
        with tempfile.TemporaryDirectory() as folder:
            from_the_cache(Path(folder), codec, embedding, options)


def from_the_cache(folder: Path, codec: str, embedding: torch.Tensor, options: argparse.Namespace) -> None:
    states, samples = write_shards(Store(str(folder / "store")), CONFIG, 1, codec)
    (shard,) = states.shards()
    # A cache for each copy, since a cache knows a shard by its content.
    caches = [ShardCache(folder / str(n), shard.size, [shard]) for n in range(options.files)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda cache: len(cache.read(states, shard)), caches))
    Path(states.shard_uri(shard)).unlink()
    os.sync()
    files, turns = [next((folder / str(n)).glob("*.shard")) for n in range(options.files)], itertools.count()

    def forget(file: Path) -> Path:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file

    def fetch(artifact: Artifact, shard: Shard) -> bytes | memoryview:
        number = next(turns) % options.files
        if source == "disk":
            forget(files[number])
        return caches[number].read(artifact, shard)

    plan = plan_epoch(references(states, samples, options.shards), BATCH_TOKENS, 8, 0, 0)
    for source in ("page cache", "disk"):
        started = time.perf_counter()
        with closing(stream(plan, BATCH_TOKENS, fetch=fetch)) as batches:
            values = sum(
                b.aux.numel() + b.teacher_states.numel()
                for b in pack_ahead(batches, lambda samples: pack(samples, embedding, DEVICE), DEVICE)
                if b
            )
        seconds = time.perf_counter() - started
        states_rate, stored_rate = (size / seconds / 1e9 for size in (2 * values, options.shards * shard.size))
        print(f"{codec} from the {source}: {states_rate:.2f} GB/s of bf16 states, from {stored_rate:.2f} of shards")

    started = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        size = sum(pool.map(lambda file: len(read_large_file(forget(file))), files))
    print(f"  The disk alone gives {size / (time.perf_counter() - started) / 1e9:.2f} GB/s")


def from_s3(options: argparse.Namespace) -> None:
    store = Store(options.s3)
    states, samples = write_shards(store, CONFIG, options.files, shard_bytes=options.shard_mb * 10**6)
    uris, size = [states.shard_uri(shard) for shard in states.shards()], sum(shard.size for shard in states.shards())
    plan = plan_epoch(references(states, samples, options.files), BATCH_TOKENS, 1, 0, 0, size // 4)

    def download(threads: int) -> int:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(lambda uri: len(s3_filesystem().cat_file(uri)), uris))

    def load() -> int:
        return sum(map(len, stream(plan, BATCH_TOKENS)))

    ways = {f"plain, {n} threads": lambda n=n: download(n) for n in (READERS, 16)} | {"loader": load}
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(5):
        for name, way in ways.items():
            started = time.perf_counter()
            way()
            rates[name].append(size / (time.perf_counter() - started) / 1e9)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    print(*(f"{name}: {rate:.2f} GB/s" for name, rate in medians.items()), sep="\n")
    print(f"The loader has {medians.pop('loader') / max(medians.values()):.0%} of the best plain rate")
    for file in store.files.sizes(states.path):
        store.files.remove(f"{states.path}/{file}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=["bf16", "int8", "zstd"])
    parser.add_argument("--files", type=int, default=16)
    parser.add_argument("--shards", type=int, default=64, help="to read from those files; it takes 60 GB of memory")
    parser.add_argument("--s3", metavar="PREFIX", help="compare with a plain download from there instead")
    parser.add_argument("--shard-mb", type=int, default=1000, help="on S3")
    options = parser.parse_args()
    (from_s3 if options.s3 else to_the_gpu)(options)


if __name__ == "__main__":
    main()
