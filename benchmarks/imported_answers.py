"""Importing answers: its speed, what text loses, and the warning about another model. See docs/benchmarks.md.

`speed` takes token rows through `tokenize` and `generate`, in one process. `quality` has the 135M model answer greedily
with up to 64 tokens, holds a fifth out, and trains for two epochs. The warning is tried on 32 of its prompts.
"""

import argparse
import json
import logging
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from prompt_reading import MODEL, conversations

from draftmill.planning.preflight import check_recipe
from draftmill.recipe import StageName, parse_recipe
from draftmill.samples.tables import PROMPTS
from draftmill.stages.graph import GRAPH, inputs_of, nodes_to_run
from draftmill.stages.step import Node, Step
from draftmill.store import Artifact
from draftmill.store.tables import read_rows

SIBLING = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS, BAD_EVERY = 88_000, 1000

Row = dict[str, Any]


def build(store: Path, dataset: Row, until: StageName, **sections: Any) -> dict[str, Artifact]:
    """Runs the stages without Prefect, and gives each one's artifact."""
    fields = {"store": str(store), "target": {"model": MODEL}, "datasets": [dataset], "drafters": ["eagle3"]}
    workspace = check_recipe(recipe := parse_recipe(fields | sections), until)
    made: dict[Node, Artifact] = {}
    for node in nodes_to_run(recipe, until):
        made[node] = GRAPH[node.stage].build(Step(workspace, node, {n: made[n] for n in inputs_of(recipe, node)}))
    return {node.stage: artifact for node, artifact in made.items()}


def written(file: Path, rows: Iterable[Row]) -> Row:
    """Writes the rows, and gives the dataset that imports them."""
    with file.open("w") as output:
        output.writelines(json.dumps(row) + "\n" for row in rows)
    return {"name": file.stem, "source": str(file), "answers": "import"}


def long_token_rows() -> Iterator[Row]:
    """Stretches of real text, of log-normal lengths. One row in a thousand has an id past the vocabulary."""
    from transformers import AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(MODEL), np.random.default_rng(0)
    text = " ".join(row["conversations"][1]["value"] for row in islice(conversations(), 1000))
    pool = tokenizer.encode(text, verbose=False)
    frame = tokenizer.apply_chat_template(
        [{"role": "user", "content": "@"}], tokenize=False, add_generation_prompt=True
    )
    head, tail = map(tokenizer.encode, frame.split("@"))

    def stretch(median: int, most: int) -> list[int]:
        start = draw.integers(len(pool) - most)
        return list(pool[start : start + min(most, 4 + int(median * draw.lognormal(0, 0.8)))])

    for number in range(ROWS):
        end = tokenizer.eos_token_id if number % BAD_EVERY else 1_000_000
        yield {"id": number, "prompt_ids": head + stretch(350, 2000) + tail, "output_ids": [*stretch(1150, 6000), end]}


def measure_speed(folder: Path) -> None:
    lines, table = folder / "rows.jsonl", folder / "rows.parquet"
    written(lines, long_token_rows())
    schema = pa.schema({"id": pa.int64(), "prompt_ids": pa.list_(pa.int32()), "output_ids": pa.list_(pa.int32())})
    with pq.ParquetWriter(table, schema) as writer, lines.open() as rows:
        while group := [json.loads(row) for row in islice(rows, 4000)]:
            writer.write_table(pa.Table.from_pylist(group, schema))
    for file in (lines, table):
        started = time.perf_counter()
        subprocess.run([sys.executable, __file__, "import", str(file)], check=True)
        print(f"{file.name}, {file.stat().st_size / 1e6:,.0f} MB: {time.perf_counter() - started:.0f} s", flush=True)


def import_file(file: Path) -> None:
    """In a process of its own, so that the peak memory is its alone."""
    made = build(Path(f"{file}.store"), {"name": "rows", "source": str(file), "answers": "import"}, "generate")
    usage, manifest = resource.getrusage(resource.RUSAGE_SELF), made["generate"].manifest
    print(f"{manifest.rows:,} rows, {manifest.stats}")
    print(f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, peak memory {usage.ru_maxrss * 1024 / 1e6:,.0f} MB")


def as_text(made: dict[str, Artifact]) -> Iterator[Row]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for asked, row in zip(read_rows(made["tokenize"], prefix=PROMPTS), read_rows(made["generate"]), strict=True):
        message = {"role": "assistant", "content": tokenizer.decode(row["output_ids"], skip_special_tokens=True)}
        choice = {"message": message, "finish_reason": row["finish_reason"]}
        yield {"request": {"messages": json.loads(asked["messages"])}, "response": {"choices": [choice]}}


def measure_quality(folder: Path, prompts: Path) -> None:
    store, generation = folder / "store", {"max_new_tokens": 64}
    sections = {
        "generation": generation,
        "training": {"epochs": 2, "draft_vocab_size": 2048, "held_out": 0.2},
        "evaluation": {"live_samples": 0, "sweep_samples": 0},
    }
    dataset = {"name": "own", "source": str(prompts), "limit": 96, "answers": "generate"}
    own = build(store, dataset, "evaluate", **sections)
    text = build(store, written(folder / "text.jsonl", as_text(own)), "evaluate", **sections)
    outputs = ([row["output_ids"].tolist() for row in read_rows(made["generate"])] for made in (own, text))
    same = [ours == theirs for ours, theirs in zip(*outputs, strict=True)]
    taus = [made["evaluate"].manifest.stats["eagle3"]["tau"] for made in (own, text)]
    print(f"tau {taus[0]:.3f} generated, {taus[1]:.3f} as text; {sum(same)} of {len(same)} have the same tokens")

    few = dataset | {"limit": 32}
    sibling = build(store, few, "generate", generation=generation, target={"model": SIBLING})
    build(store, written(folder / "sibling.jsonl", as_text(sibling)), "validate")
    sampled = build(store, few, "generate", generation=generation | {"temperature": 0.7})
    imported = written(folder / "sampled.jsonl", as_text(sampled))
    for stated in ({}, {"answer_temperature": 0.7}):
        build(store, imported | stated, "validate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "quality", "import"])
    parser.add_argument("file", type=Path, nargs="?", help="for quality, a file of 96 prompts or more")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("draftmill.stages.validate").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "speed":
            measure_speed(Path(folder))
        elif arguments.what == "quality":
            measure_quality(Path(folder), arguments.file.resolve())
        else:
            import_file(arguments.file)


if __name__ == "__main__":
    main()
