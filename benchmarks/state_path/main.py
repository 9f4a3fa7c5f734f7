"""The path of hidden states from SGLang to the trainer, at Kimi's width, on one GPU. See docs/benchmarks.md.

The wide target answers 1,000 prompts of `math` with 512 tokens each, and SmolLM2 with up to 256, both at temperature 1.
Real flows are timed by their manifests. Validation finds the shards in the page cache here, while a run of terabytes
reads them from the disk, so `plan` assumes only 42,000 tokens/s.

The baseline is another version's worker, on the same server. Install one with `pip install --no-deps --target FOLDER`.
It must be of commit 1aca21e or later, since the worker's process imports that layout.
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
from worker import Server, Timing, Worker, serve

from draftmill.store.files import Files

BENCHMARKS = Path(__file__).parents[1]
ROWS = ("extraction", "one-pass", "sweep", "transformers", "training")
SERVER_FLAGS = (
    "--mem-fraction-static 0.95 --max-total-tokens 170000 --chunked-prefill-size 4096 --max-running-requests 256 "
    "--cuda-graph-bs-decode 1 8 32 64 128 192 256 --disable-prefill-cuda-graph"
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
            "name": "state-path",
            "target": {"model": str(self.folder / "wide") if target == "wide" else self.options.small},
            "datasets": [{"name": name, "source": file, "limit": samples} for name, file in files.items()],
            "generation": {"max_new_tokens": new_tokens, "temperature": 1},
            "extraction": {"layers": [1, 2, 3] if target == "wide" else [2, 15, 27]},
            "store": str(self.folder / "unused"),
        }

    def workload(self, target: str) -> Values:
        return self.recipe(target, self.options.samples, 512 if target == "wide" else 256)

    def launch(self, target: str) -> Values:
        launch = {"python": self.options.python, "args": "" if self.options.rehearse else SERVER_FLAGS}
        return self.recipe(target, 1, 2) | {"engine": {"kind": "sglang", "launch": launch}}

    @contextmanager
    def stored(self, recipe: Values, like: Values | None = None) -> Iterator[Values]:
        """Gives the recipe a store of its own, which is empty or starts as a copy of another recipe's."""
        with tempfile.TemporaryDirectory(dir=self.folder) as store:
            if like:
                shutil.copytree(like["store"], store, dirs_exist_ok=True)
            yield recipe | {"store": store}

    def warm_up(self, worker: Worker, target: str, server: Server) -> None:
        """Has the server compile its kernels, and the worker take the target's checksums and compile its own."""
        for samples, until, codec in ((300, "generate", "bf16"), (8, "validate", "bf16"), (8, "validate", "int8")):
            with self.stored(extracting(self.recipe(target, samples, 8), codec=codec)) as recipe:
                worker.run(recipe, until, server)

    def measure(self, worker: Worker, baseline: Worker | None, target: str, server: Server) -> None:
        """Times generation alone, and then the rows that are set beside it or that read its answers."""
        rows = self.options.rows
        with self.stored(self.workload(target)) as answered:
            plain = worker.run(answered, "generate", server).generated_per_second
            if "extraction" in rows and target == "wide":
                disk = self.disk_bytes_per_second()
                print(f"The disk takes {disk / 1e9:.2f} GB/s")
                cases = [("int8", worker, ""), ("bf16", worker, ""), ("bf16", baseline, ", the baseline")]
                for codec, own, note in (case for case in cases if case[1]):
                    with self.stored(extracting(answered, codec=codec), like=answered) as recipe:
                        timing = own.run(recipe, "validate", server)
                        share = sum(Files(recipe["store"]).sizes("extract").values()) / timing.seconds["extract"] / disk
                    show(f"Extraction and validation, wide, {codec}{note}", timing, share)
        if "one-pass" in rows:
            with self.stored(extracting(self.workload(target), mode="one_pass")) as recipe:
                captured = worker.run(recipe, "validate", server)
            rate = captured.generated_per_second
            print(f"One pass, {target}: {rate:,.0f} tokens/s, or {rate / plain:.0%} of {plain:,.0f} with no capture")
            print(f"  {captured.second_pass_samples} samples were left for a second pass", flush=True)

    def disk_bytes_per_second(self) -> float:
        """Writes eight files at once, as the store does, with no other work."""
        data, files = os.urandom(1 << 20) * (1 if self.options.rehearse else 400), Files(str(self.folder / "probe"))
        started = time.perf_counter()
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda number: files.write(str(number), data), range(8)))
        seconds = time.perf_counter() - started
        shutil.rmtree(self.folder / "probe")
        return 8 * len(data) / seconds

    def sweep(self, worker: Worker, server: Server) -> None:
        with self.stored(self.recipe("small", 700, 256)) as answered:
            worker.run(answered, "generate", server)
            with self.stored(answered, like=answered) as recipe:
                alone = worker.run(recipe, "validate", server).validated_per_second
            with self.stored(answered, like=answered) as recipe:
                beside = worker.start(run_beside_sweep, recipe, answered["store"], server).result().validated_per_second
        share = f"{beside / alone:.0%} of {alone:,.0f} alone"
        print(f"Extraction and validation, small, beside the n-gram sweep: {beside:,.0f} tokens/s, or {share}")

    def transformers(self, worker: Worker) -> None:
        workload = self.recipe("small", 256, 96, ("chat", "code", "math"))
        with self.stored(workload | {"generation": workload["generation"] | {"temperature": 0}}) as recipe:
            timing = worker.run(recipe, "generate")
        print(f"The transformers engine: {timing.output_tokens:,} tokens in {timing.generating_seconds:.1f} s")


def extracting(recipe: Values, **settings: str) -> Values:
    return recipe | {"extraction": recipe["extraction"] | settings}


def show(title: str, timing: Timing, share_of_disk: float) -> None:
    tokens = timing.prompt_tokens + timing.output_tokens
    print(f"{title}: {timing.validated_per_second:,.0f} tokens/s")
    print(f"  {tokens:,} tokens, in {timing.seconds['extract']:.1f} s and {timing.seconds['validate']:.1f} s")
    print(f"  Extraction wrote {share_of_disk:.0%} of what the disk takes")
    print(f"  The worker took {1e6 * timing.cpu_seconds / tokens:.0f} µs of CPU time a token,", end=" ")
    print(f"and has held at most {timing.peak_bytes / 1e9:.1f} GB", flush=True)


def measure_pipeline(bench: Bench, rows: list[str], stack: ExitStack) -> None:
    options = bench.options
    workers = {target: stack.enter_context(closing(Worker())) for target in options.targets}
    baseline = stack.enter_context(closing(Worker(options.baseline))) if options.baseline else None
    if baseline:
        baseline.start(int).result()  # A version that can't be imported fails here, before any server starts.
    if "wide" in workers:
        save_wide_target(bench.folder / "wide", options.small, REHEARSAL if options.rehearse else KIMI)
    starting = {target: worker.start(serve, bench.launch(target)) for target, worker in workers.items()}
    servers = {target: server.result() for target, server in starting.items()}
    warming = [(worker, target) for target, worker in workers.items()]
    warming += [(baseline, "wide")] if baseline and "wide" in workers else []
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda pair: bench.warm_up(*pair, servers[pair[1]]), warming))
    if options.wait:
        print("The servers are warm. Close standard input once the card is idle.", flush=True)
        sys.stdin.read()

    for target, worker in workers.items():
        bench.measure(worker, baseline, target, servers[target])
    if "sweep" in rows and "small" in workers:
        bench.sweep(workers["small"], servers["small"])
    if "transformers" in rows and "small" in workers:
        bench.transformers(workers["small"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--targets", nargs="+", choices=["wide", "small"], default=["wide", "small"])
    parser.add_argument("--baseline", type=Path, help="a folder with another version of draftmill")
    parser.add_argument("--wait", action="store_true", help="before timing, for other work to leave the card")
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
