"""The n-gram corpus beside SGLang's C++ one: insertion, memory and matching. See docs/benchmarks.md.

Each measurement has a process of its own, on one core, and times are that process's CPU time. Both corpora take Python
lists through their public methods.

The files hold one JSON string a line. Drafts have 8 tokens, and the trie 10 million nodes. Memory is the growth of
resident memory, and a match includes its draft, in batches of 64. Match state pays where matches are long, as when a
model quotes its prompt.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, DRAFT_TOKENS, CAPACITY, PASSES = 64, 8, 10_000_000, 5

Documents = list[list[int]]
Step = tuple[list[str], Documents, list[int], list[str]]  # Request ids, tails, total lengths, and the ids that end.


def make_corpus(side: str, depth: int, match_type: str, capacity: int = CAPACITY) -> Any:
    shared = {"match_type": match_type, "capacity": capacity}
    if side == "sglang":
        from sglang.srt.speculative.cpp_ngram.ngram_corpus import NgramCorpus as Theirs

        return Theirs(max_trie_depth=depth, max_bfs_breadth=10, draft_token_num=DRAFT_TOKENS, **shared)
    from draftmill.drafters.ngram.corpus import NgramCorpus

    return NgramCorpus(max_depth=depth, max_breadth=10, draft_tokens=DRAFT_TOKENS, **shared)


def put(corpus: Any, documents: Documents) -> None:
    for start in range(0, len(documents), BATCH):
        corpus.batch_put(documents[start : start + BATCH])
    if hasattr(corpus, "synchronize"):  # SGLang inserts on a thread.
        corpus.synchronize()


def decode_steps(documents: Documents, depth: int) -> list[Step]:
    """Full batches. A request grows by a token a step, and the next document takes its place when it ends."""
    waiting, running, steps = list(range(len(documents)))[::-1], {}, []
    while len(running) + len(waiting) >= BATCH:
        while len(running) < BATCH:
            running[waiting.pop()] = 1
        tails = [documents[index][max(0, length - depth) : length] for index, length in running.items()]
        ended = [index for index, length in running.items() if length == len(documents[index])]
        steps.append(([str(index) for index in running], tails, list(running.values()), list(map(str, ended))))
        running = {index: length + 1 for index, length in running.items() if index not in ended}
    return steps


def microseconds_per_request(
    corpus: Any, steps: list[Step], ways: dict[str, Callable[[Step], Any]]
) -> dict[str, float]:
    """The median pass of each way to draft. They take turns, so that a drift in the machine's speed reaches all."""
    passes: dict[str, list[float]] = {name: [] for name in ways}
    for name, draft in list(ways.items()) * PASSES:
        start = time.process_time()
        for step in steps:
            draft(step)
            corpus.erase_match_state(step[3])
        passes[name].append(time.process_time() - start)
        corpus.erase_match_state(steps[-1][0])
    return {name: 1e6 * statistics.median(seconds) / (len(steps) * BATCH) for name, seconds in passes.items()}


def digest_of_paths(corpus: Any, steps: list[Step]) -> str:
    """Equal for two corpora that draft the same paths at every step, in whatever order of nodes."""
    digest = hashlib.sha256()
    for step in steps:
        drafts = corpus.batch_get(*step[:3])
        tokens, mask = drafts if isinstance(drafts, tuple) else (drafts.tokens, drafts.mask)
        tokens, mask = tokens.reshape(BATCH, 1, -1), mask.reshape(BATCH, DRAFT_TOKENS, -1).astype(np.int64)
        codes = (mask * (tokens + 1) * 1_000_003 ** mask.cumsum(-1)).sum(-1)
        digest.update(np.sort(codes).tobytes())
        corpus.erase_match_state(step[3])
    return digest.hexdigest()


def measure(side: str, depth: int, match_type: str, inserted: Documents, held_out: Documents) -> dict[str, Any]:
    small = make_corpus(side, depth, match_type, capacity=1000)  # Imports and compiles, outside the measurement.
    put(small, inserted[:1])
    small.batch_get(["warm"], [inserted[0][:depth]], [depth])
    before = psutil.Process().memory_info().rss

    corpus = make_corpus(side, depth, match_type)
    start = time.process_time()
    put(corpus, inserted)
    found: dict[str, Any] = {"tokens/s": sum(map(len, inserted)) / (time.process_time() - start)}
    resident = psutil.Process().memory_info().rss
    found |= {"corpus MB": (resident - before) / 1e6, "process MB": resident / 1e6}

    # Held-out text matches a few tokens. The text inserted last matches to the full depth.
    for name, documents in [("held-out", held_out), ("seen", inserted[-len(held_out) :])]:
        steps = decode_steps(documents, depth)
        ways = {f"{name} stateful us": lambda step: corpus.batch_get(*step[:3])}
        if side == "draftmill":
            ways[f"{name} stateless us"] = lambda step: corpus.batch_match(step[1])
        found |= microseconds_per_request(corpus, steps, ways)
        found[f"{name} paths"] = digest_of_paths(corpus, steps)
    return found


def compare(arguments: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [[json.loads(line) for line in file.open()] for file in (arguments.insert, arguments.match)]
    documents = [tokenizer(lines, add_special_tokens=False)["input_ids"] for lines in texts]
    print(f"{sum(map(len, documents[0])):,} tokens to insert, {sum(map(len, documents[1])):,} to match")
    sglang_bin = arguments.sglang_venv.absolute() / "bin"
    env = os.environ | {"OMP_NUM_THREADS": "1", "PATH": f"{sglang_bin}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder) / "job.json"
        for depth in arguments.depths:
            for match_type in arguments.match_types:
                results = []
                for side, python in [("draftmill", sys.executable), ("sglang", sglang_bin / "python")]:
                    job.write_text(json.dumps([side, depth, match_type, *documents]))
                    subprocess.run([python, __file__, "--job", job], env=env, check=True)
                    results.append(json.loads(job.read_text()))
                print_table(f"D {depth}, {match_type}", *results)


def print_table(title: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    print(f"\n{title:24}{'draftmill':>14}{'SGLang':>14}{'ratio':>8}")
    for name, value in ours.items():
        if isinstance(value, str):
            print(f"{name:24}{'the same' if value == theirs[name] else 'DIFFERENT':>28}")
        else:
            beside = f"{theirs[name]:14,.2f}{value / theirs[name]:8.2f}" if name in theirs else ""
            print(f"{name:24}{value:14,.2f}{beside}", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--job"]:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        job = Path(sys.argv[2])
        job.write_text(json.dumps(measure(*json.loads(job.read_text()))))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("insert", type=Path, help="JSONL, one string a line")
    parser.add_argument("match", type=Path, help=f"the same, with at least {BATCH} lines")
    parser.add_argument("--sglang-venv", type=Path, default=Path(".venv-sglang"))
    parser.add_argument("--depths", type=int, nargs="+", default=[8, 18, 64])
    parser.add_argument("--match-types", nargs="+", choices=["BFS", "PROB"], default=["BFS", "PROB"])
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
