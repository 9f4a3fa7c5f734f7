"""The whole flow at a real run's number of samples, on a tiny model. See docs/benchmarks.md.

The real command runs eight datasets against a running Prefect server, with one thread. The model is random, with four
layers, and answers have up to 12 tokens. Memory is the process's peak.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).parents[1]))

from transformers import LlamaConfig

from draftmill.flows.server import embedded_server, password_in
from tests.support.models import TINY, save_tiny_model

DATASETS = 8
WORDS = ["What", "is", "the", "sum", "of", "these", "numbers", "Tell", "me", "a", "story", "about", "question"]


def write_recipe(folder: Path, model: Path, samples: int) -> Path:
    draw = random.Random(0)
    folder.mkdir()
    for dataset in range(DATASETS):
        prompts = (
            f"{' '.join(draw.choices(WORDS, k=draw.randint(2, 8)))} {dataset}{n}" for n in range(samples // DATASETS)
        )
        (folder / f"{dataset}.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    recipe = {
        "store": "./store",
        "target": {"model": str(model)},
        "datasets": [{"name": f"set{dataset}", "source": f"{dataset}.jsonl"} for dataset in range(DATASETS)],
        "engine": {"batch_size": 128},
        "generation": {"max_new_tokens": 12},
        "training": {"epochs": 1, "draft_vocab_size": 128, "batch_tokens": 4096, "held_out": 0.02},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def run(recipe: Path, prefect_url: str) -> tuple[float, float, list[dict]]:
    """Seconds, peak GB, and the stages."""
    command, started = [sys.executable, "-m", "draftmill", "run", str(recipe), "--json"], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PREFECT_API_URL": prefect_url})
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, json.loads(output)["stages"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[8800, 88_000])
    with tempfile.TemporaryDirectory() as name, embedded_server(Path(name)) as url:
        os.environ["PREFECT_API_AUTH_STRING"] = password_in(Path(name))
        model = save_tiny_model(Path(name, "model"), LlamaConfig(**TINY | {"num_hidden_layers": 4}))
        for samples in parser.parse_args().samples:
            recipe = write_recipe(Path(name, str(samples)), model, samples)
            seconds, peak, stages = run(recipe, url)
            generated = sum(stage["rows"] for stage in stages if stage["stage"] == "generate")
            print(f"{generated:,} samples: {seconds:.0f} s, and {peak:.2f} GB at most", flush=True)
            seconds, _, stages = run(recipe, url)
            print(
                f"  again: {seconds:.1f} s, with {sum(not stage['cached'] for stage in stages)} stages built",
                flush=True,
            )


if __name__ == "__main__":
    main()
