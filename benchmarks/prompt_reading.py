"""How fast prompts are tokenized, and how much memory a large JSON array takes. See docs/benchmarks.md.

The rows are generated ShareGPT conversations of log-normal length, one in eight with tools. Prompts average 431 tokens.
Times include the start of the process.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations() -> Iterator[dict[str, Any]]:
    """Made of the manual's words. Lengths are log-normal, and one row in eight declares tools."""
    words = " ".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/**/*.md"))).split()
    words = [word for word in words if "<" not in word]
    draw = random.Random(0)

    def text(median_words: int) -> str:
        return " ".join(draw.choices(words, k=min(2500, 3 + int(median_words * draw.lognormvariate(0, 0.9)))))

    while True:
        row: dict[str, Any] = {
            "conversations": [{"from": "human", "value": text(150)}, {"from": "gpt", "value": text(200)}]
        }
        if draw.random() < 1 / 8:
            schema = {"type": "object", "properties": {"query": {"type": "string", "description": text(8)}}}
            row["tools"] = [{"name": "search", "description": text(12), "parameters": schema}]
        yield row


def write_array(file: Path, *, rows: float = float("inf"), size: float = float("inf")) -> int:
    with file.open("w") as output:
        for count, row in enumerate(conversations(), start=1):
            output.write(("[" if count == 1 else ",") + json.dumps(row))
            if count >= rows or (count % 100 == 0 and output.tell() >= size):
                break
        output.write("]")
    return count


def tokenize_file(file: Path) -> None:
    """The real stage, in a process of its own, so that the peak memory is its alone."""
    from draftmill.planning.preflight import check_recipe
    from draftmill.recipe import parse_recipe
    from draftmill.samples.tables import PROMPTS
    from draftmill.stages.tokenize import tokenize
    from draftmill.store.tables import read_rows

    dataset = {"name": "benchmark", "source": str(file)}
    recipe = parse_recipe({"store": f"{file}.store", "target": {"model": MODEL}, "datasets": [dataset]})
    workspace = check_recipe(recipe, "tokenize")
    prompts = tokenize(workspace.store, recipe.datasets[0], workspace.target, workspace.template)
    tokens = sum(len(row["prompt_ids"]) for row in read_rows(prompts, ["prompt_ids"], PROMPTS))
    print(f"  {prompts.manifest.rows:,} prompts of {tokens / prompts.manifest.rows:.0f} tokens on average")


def measure(label: str, command: list[str], *, quiet: bool = False) -> None:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL if quiet else None)
    seconds = time.perf_counter() - started
    # The largest of all children so far, so the runs go from small to large.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{label}: {seconds:.1f} s, peak memory {peak / 1e6:,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenize", type=Path, help=argparse.SUPPRESS)
    if file := parser.parse_args().tokenize:
        return tokenize_file(file)
    show = [sys.executable, "-m", "draftmill", "prompts"]
    with tempfile.TemporaryDirectory() as folder:
        small, mix, large = (Path(folder, f"{name}.json") for name in ("small", "mix", "large"))
        write_array(small, rows=100)
        write_array(mix, rows=88_000)
        rows = write_array(large, size=500e6)
        measure("draftmill prompts, 100 rows", [*show, str(small)], quiet=True)
        measure(f"draftmill prompts, 500 MB array of {rows:,} rows", [*show, str(large)], quiet=True)
        measure("tokenize 88,000 rows", [sys.executable, __file__, "--tokenize", str(mix)])
        measure("tokenize the 500 MB array", [sys.executable, __file__, "--tokenize", str(large)])
        write_array(large, rows=1.01 * rows)
        measure("tokenize it with 1% more rows", [sys.executable, __file__, "--tokenize", str(large)])
    return None


if __name__ == "__main__":
    main()
