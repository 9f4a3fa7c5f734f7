"""τ against cost, with the target's answers alone and with the sources' text beside them. See docs/benchmarks.md.

Every point has the standard run's held-out and validation prompts. A generated token costs as much as ten read ones.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from quality_store import build, parser_with_overrides
from side_by_side import JOBS, in_a_worker, train_and_evaluate, trainers

from draftmill.planning.preflight import check_recipe
from draftmill.prompts.reader import Kept, PromptReader
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import load_dataset_settings, load_recipe
from draftmill.samples.stats import answer_stats
from draftmill.stages.step import Node
from draftmill.stages.workspace import Workspace

HERE = Path(__file__).parent
READS_FOR_A_GENERATED_TOKEN = 10
STANDARD_ROWS = 1000
HELD_OUT_SHARE = 0.08
MEASURED_SHARE = 0.12
"""The standard run holds out 8% of its prompts, and validates on 4%."""


def rows_of(file: Path) -> list[tuple[float, dict[str, Any]]]:
    """Gives each conversation with its split key."""
    dataset = load_dataset_settings(str(file), ["answers=import"])
    prompts = (each.prompt for each in PromptReader(dataset, resolve_source(dataset), id) if isinstance(each, Kept))
    return [(each.split_key, {"messages": [*each.messages, each.answer.message]}) for each in prompts if each.answer]


def write_point(files: list[Path], folder: Path, standard_rows: int, own: float, text: int) -> list[str]:
    """Writes a point's datasets, and gives their keys.

    The target answers that share of the standard run, beside `text` rows a file.
    """
    validating = 0
    answered: list[dict[str, Any]] = []
    texts: list[dict[str, Any]] = []
    for rows in map(rows_of, files):
        below = max(own, MEASURED_SHARE)
        answered += [row for key, row in rows[:standard_rows] if key < below]
        validating += sum(HELD_OUT_SHARE <= key < MEASURED_SHARE for key, _ in rows[:standard_rows])
        others = (row for n, (key, row) in enumerate(rows) if key >= (below if n < standard_rows else MEASURED_SHARE))
        texts += list(others)[:text]
    datasets = []
    for name, rows, share in (("own", answered, 1), ("text", texts, 0)):
        if rows:
            file = folder / f"{name}-{own}-{text}.jsonl"
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
            datasets.append({"name": name, "source": str(file), "answers": "generate", "regenerate": share})
    # The default share counts the texts too, and would take nearly all of the target's answers out of training.
    return [
        f"datasets={json.dumps(datasets)}",
        f"training.validation={(validating + 0.5) / (len(answered) + len(texts))}",
    ]


def build_data(workspace: Workspace, point: str) -> int:
    """Gives the point's cost."""
    made = [build(workspace, Node("validate", name))[Node("generate", name)] for name in workspace.recipe.weights]
    stats = list(map(answer_stats, made))
    generated = sum(each["output_tokens"] - each.get("source_tokens", 0) for each in stats)
    read = sum(each["prompt_tokens"] + each["output_tokens"] for each in stats)
    print(f"{point}: {generated:,} tokens generated, and {read:,} read", flush=True)
    return READS_FOR_A_GENERATED_TOKEN * generated + read


def print_curve(name: str, taus: dict[str, float], costs: dict[str, int]) -> None:
    """Sets each point beside regenerating everything at its cost, interpolated in the logarithm of that.

    A point that is cheaper than all of those is set beside the cheapest, which gives a lower bound.
    """
    points = sorted(taus, key=costs.__getitem__)
    alone = [point for point in points if point.endswith(":0")]
    print(f"\n| {name} | Cost | τ | Against the target's answers alone |\n|---|---|---|---|")
    for point in points:
        lead = ""
        if point not in alone and alone and costs[point] <= costs[alone[-1]]:
            at_that_cost = np.interp(np.log(costs[point]), np.log([costs[p] for p in alone]), [taus[p] for p in alone])
            bound = "At least " if costs[point] < costs[alone[0]] else ""
            lead = f"{bound}{taus[point] / at_that_cost - 1:+.1%}"
        print(f"| {point} | {costs[point]:,} | {taus[point]:.3f} | {lead} |")


def main() -> None:
    parser = parser_with_overrides(__doc__, HERE / "standard.yaml")
    parser.add_argument("--data", type=Path, default=HERE / "data/answered")
    parser.add_argument("--folder", type=Path, default=Path("regenerate"))
    parser.add_argument("--standard-rows", type=int, default=STANDARD_ROWS)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument(
        "--points",
        nargs="+",
        default=["0.25:5000", "0.25:750", "0.12:1500", "1:0", "0.58:0", "0.25:0"],
        metavar="OWN:TEXT",
    )
    parser.add_argument("--jobs", type=int, default=JOBS, help="trainings side by side")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    files = sorted(arguments.data.glob("*.jsonl*"))
    workspace = None
    keys, costs = {}, {}
    for point in arguments.points:  # One engine builds all the data, since each start of a server takes minutes.
        own, text = point.split(":")
        of_the_point = write_point(files, arguments.folder.absolute(), arguments.standard_rows, float(own), int(text))
        keys[point] = [*of_the_point, "evaluation.sweep_samples=0", *arguments.overrides]
        recipe = load_recipe(arguments.recipe, keys[point])
        workspace = workspace or check_recipe(recipe)
        workspace.take(recipe)
        costs[point] = build_data(workspace, point)
    assert workspace
    workspace.engine.release()
    workspace.checker.release()

    with trainers(arguments.jobs) as pool:
        jobs = {
            (name, point): [
                pool.submit(in_a_worker, train_and_evaluate, arguments.recipe, [*own, f"training.seed={seed}"], name)
                for seed in range(arguments.seeds)
            ]
            for point, own in keys.items()
            for name in workspace.drafters
        }
        taus: dict[str, dict[str, float]] = {name: {} for name in workspace.drafters}
        for (name, point), seeds in jobs.items():
            taus[name][point] = mean(job.result()[1]["tau"] for job in seeds)
            print(f"{point}: {name} has τ {taus[name][point]:.3f}", flush=True)
    for name, by_point in taus.items():
        print_curve(name, by_point, costs)


if __name__ == "__main__":
    main()
