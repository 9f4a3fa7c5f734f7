"""What a lossy codec costs in τ, judged on exact held-out states, as in serving. See docs/benchmarks.md."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from quality_store import LARGE_RECIPE, StoredRun, parser_with_overrides

from draftmill.drafters.acceptance import summary_by_dataset
from draftmill.drafters.stored import family_and_config, load_trained
from draftmill.recipe import StageName, load_recipe
from draftmill.runtime.devices import default_device
from draftmill.samples.sources import StoredStates
from draftmill.stages.graph import GRAPH, nodes_to_run
from draftmill.stages.step import Node, Step
from draftmill.stages.workspace import open_workspace
from draftmill.store import Artifact


def build(file: Path, overrides: list[str], dataset: str, until: StageName) -> None:
    """Builds one dataset without Prefect, whose flows would take turns on the GPU."""
    workspace = open_workspace(load_recipe(file, overrides), until)
    made: dict[Node, Artifact] = {}
    for node in nodes_to_run(workspace.recipe, until):
        if node.dataset == dataset:
            made[node] = GRAPH[node.stage].build(Step(workspace, node, made))
    workspace.engine.release()


def held_out_tau(file: Path, overrides: list[str], codec: str, seed: int) -> tuple[float, int]:
    keys = [*overrides, f"training.seed={seed}"]
    trained, exact = StoredRun([*keys, f"extraction.codec={codec}"], file).train(), StoredRun(keys, file)
    drafter = family_and_config(trained)[0].drafter(load_trained(trained), exact.target, default_device())
    length, counts = exact.recipe.evaluation.draft_length, []
    for batch in StoredStates().batches(exact.sides()[2]):
        accepted = drafter.replay([states for _, states in batch], length)
        counts += zip([sample.dataset for sample, _ in batch], accepted, strict=True)
    return summary_by_dataset(counts, exact.sample_set.names, length)["tau"], len(counts)


def main() -> None:
    parser = parser_with_overrides(__doc__, LARGE_RECIPE)
    parser.add_argument("--codec", default="int4")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the GPU")
    options = parser.parse_args()
    codecs, file, overrides = ("bf16", options.codec), options.recipe, ["drafters=eagle3", *options.overrides]
    names = list(load_recipe(file, overrides).weights)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for until, wanted in (("generate", codecs[:1]), ("validate", codecs)):
            keys = [[*overrides, f"extraction.codec={codec}"] for codec in wanted]
            for built in [pool.submit(build, file, each, name, until) for each in keys for name in names]:
                built.result()
        runs = {c: [pool.submit(held_out_tau, file, overrides, c, s) for s in range(options.seeds)] for c in codecs}
    means = {}
    for codec, futures in runs.items():
        taus, samples = zip(*(future.result() for future in futures), strict=True)
        means[codec] = statistics.mean(taus)
        print(f"{codec}: τ {means[codec]:.4f} on {samples[0]} samples; by seed", *(f"{tau:.4f}" for tau in taus))
    print(f"{options.codec} against bf16: {means[options.codec] / means['bf16'] - 1:+.2%}")


if __name__ == "__main__":
    main()
