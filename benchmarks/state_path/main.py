"""The path of hidden states from SGLang to the trainer, at Kimi's width, on one GPU. See docs/benchmarks.md.

The wide target answers 1,000 prompts of `math` with 512 tokens each, and SmolLM2 with up to 256, both at temperature 1.
Real flows are timed by their manifests. Validation finds the shards in the page cache here, while a run of terabytes
reads them from the disk, so `plan` assumes only 42,000 tokens/s.

Extraction waits for the worker's eight shard threads for three fifths of its time. Their largest costs are widening the
states to check them, and laying out the shard. In one pass, the first 256 answers end at the same moment, so those
threads have little to do for the first third.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from beside_sweep import run_beside_sweep
from wide_target import KIMI, REHEARSAL, save_wide_target
from worker import Timing, Worker, serve

from draftmill.store.files import Files

BENCHMARKS = Path(__file__).parents[1]
ROWS = ("extraction", "one-pass", "sweep", "transformers", "training")
SERVER_FLAGS = (
    "--mem-fraction-static 0.95 --max-total-tokens 170000 --chunked-prefill-size 4096 --max-running-requests 256 "
    "--cuda-graph-bs-decode 1 8 32 64 128 192 256"
)
Values = dict[str, Any]


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def recipe(self, target: str, samples: int, new_tokens: int, names: tuple[str, ...] = ("math",)) -> Values:
        if self.options.rehearse:
            samples, new_tokens = min(samples, 8), min(new_tokens, 8)
        files = {name: str(Path(self.options.prompts, f"{name}.jsonl").absolute()) for name in names}
        return {
            "target": {"model": str(self.folder / "wide") if target == "wide" else self.options.small},
            "datasets": [{"name": name, "source": file, "limit": samples} for name, file in files.items()],
            "generation": {"max_new_tokens": new_tokens, "temperature": 1},
            "extraction": {"layers": [1, 2, 3] if target == "wide" else [2, 15, 27]},
            "store": str(self.folder / "unused"),
        }

    def workload(self, target: str, engine: Values) -> Values:
        return self.recipe(target, self.options.samples, 512 if target == "wide" else 256) | {"engine": engine}

    def launch(self, target: str) -> Values:
        launch = {"python": self.options.python, "args": "" if self.options.rehearse else SERVER_FLAGS}
        return self.recipe(target, 1, 2) | {"engine": {"kind": "sglang", "launch": launch}}

    @contextmanager
    def stored(self, recipe: Values, like: Values | None = None, within: str | None = None) -> Iterator[Values]:
        """Gives the recipe a store of its own, which is empty or starts as a copy of another recipe's."""
        with tempfile.TemporaryDirectory(dir=within or self.folder) as store:
            if like:
                shutil.copytree(like["store"], store, dirs_exist_ok=True)
            yield recipe | {"store": store}

    def warm_up(self, worker: Worker, target: str, engine: Values) -> None:
        """Has the server compile its kernels, and the worker take the target's checksums."""
        for samples, until in ((300, "generate"), (8, "validate")):
            with self.stored(self.recipe(target, samples, 8) | {"engine": engine}) as recipe:
                worker.run(recipe, until)

    def extraction(self, worker: Worker, engine: Values) -> None:
        with self.stored(self.workload("wide", engine)) as answered:
            worker.run(answered, "generate")
            print(f"The disk takes {self.disk_bytes_per_second() / 1e9:.2f} GB/s")
            for name, within in (("to the disk", None), ("to memory", "/dev/shm")):
                with self.stored(answered, answered, within) as recipe:
                    show(f"Extraction and validation, wide, {name}", worker.run(recipe, "validate"))

    def disk_bytes_per_second(self) -> float:
        """Writes eight files at once, as the store does, with no other work."""
        data, files = os.urandom(1 << 20) * (1 if self.options.rehearse else 400), Files(str(self.folder / "probe"))
        started = time.perf_counter()
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda number: files.write(str(number), data), range(8)))
        seconds = time.perf_counter() - started
        shutil.rmtree(self.folder / "probe")
        return 8 * len(data) / seconds

    def one_pass(self, worker: Worker, target: str, engine: Values) -> None:
        workload = self.workload(target, engine)
        with self.stored(workload) as recipe:
            plain = worker.run(recipe, "generate").generated_per_second
        with self.stored(workload | {"extraction": workload["extraction"] | {"mode": "one_pass"}}) as recipe:
            captured = worker.run(recipe, "validate")
        rate = captured.generated_per_second
        print(f"One pass, {target}: {rate:,.0f} tokens/s, or {rate / plain:.0%} of {plain:,.0f} with no capture")
        print(f"  {captured.second_pass_samples} samples were left for a second pass", flush=True)

    def sweep(self, worker: Worker, engine: Values) -> None:
        with self.stored(self.recipe("small", 700, 256) | {"engine": engine}) as answered:
            worker.run(answered, "generate")
            with self.stored(answered, like=answered) as recipe:
                alone = worker.run(recipe, "validate").validated_per_second
            with self.stored(answered, like=answered) as recipe:
                beside = worker.start(run_beside_sweep, recipe, answered["store"]).result().validated_per_second
        share = f"{beside / alone:.0%} of {alone:,.0f} alone"
        print(f"Extraction and validation, small, beside the n-gram sweep: {beside:,.0f} tokens/s, or {share}")

    def transformers(self, worker: Worker) -> None:
        workload = self.recipe("small", 256, 96, ("chat", "code", "math"))
        with self.stored(workload | {"generation": workload["generation"] | {"temperature": 0}}) as recipe:
            timing = worker.run(recipe, "generate")
        print(f"The transformers engine: {timing.output_tokens:,} tokens in {timing.generating_seconds:.1f} s")


def show(title: str, timing: Timing) -> None:
    print(f"{title}: {timing.validated_per_second:,.0f} tokens/s")
    seconds = f"{timing.seconds['extract']:.1f} s and {timing.seconds['validate']:.1f} s"
    print(f"  {timing.prompt_tokens + timing.output_tokens:,} tokens, in {seconds}", flush=True)
    print(f"  The worker has taken at most {timing.peak_bytes / 1e9:.1f} GB", flush=True)


def measure_pipeline(bench: Bench, rows: list[str], stack: ExitStack) -> None:
    options = bench.options
    worker, small_host = (stack.enter_context(closing(Worker())) for _ in range(2))
    hosts = {"small": (small_host, "small")} if {"one-pass", "sweep"} & set(rows) else {}
    if {"extraction", "one-pass"} & set(rows):
        save_wide_target(bench.folder / "wide", options.small, REHEARSAL if options.rehearse else KIMI)
        hosts["wide"] = (worker, "wide")
    starting = {name: host.start(serve, bench.launch(target)) for name, (host, target) in hosts.items()}
    engines = {name: server.result() for name, server in starting.items()}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: bench.warm_up(*hosts[name], engines[name]), hosts))

    if "extraction" in rows:
        bench.extraction(worker, engines["wide"])
    if "one-pass" in rows:
        for target in ("small", "wide"):
            bench.one_pass(worker, target, engines[target])
    if "sweep" in rows:
        bench.sweep(worker, engines["small"])
    if "transformers" in rows:
        bench.transformers(worker)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--prompts", default=BENCHMARKS / "data", help="the folder with the quality run's three files")
    parser.add_argument("--samples", type=int, default=1000, help="for the rows of extraction and one pass")
    parser.add_argument("--small", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--python", default=sys.executable, help="one that has SGLang, or tests/gpu/rig/python")
    parser.add_argument("--rehearse", action="store_true", help="at a size that a CPU can do; the figures mean nothing")
    options = parser.parse_args()
    if set(options.rows) - {"training"}:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            measure_pipeline(Bench(options, Path(folder)), options.rows, stack)
    if "training" in options.rows and not options.rehearse:
        loop = [sys.executable, str(BENCHMARKS / "training" / "loop.py"), "kimi", "--files", "8", "--from", "disk"]
        subprocess.run(loop, check=True)


if __name__ == "__main__":
    main()
