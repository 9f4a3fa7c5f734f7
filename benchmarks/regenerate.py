"""τ against cost, with the target's answers alone and with the sources' text beside them. See docs/benchmarks.md.

Every point has the standard run's held-out and validation prompts. A generated token costs as much as ten read ones.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

from quality_store import build, parser_with_overrides

from draftmill.evaluation.results import results_in
from draftmill.planning.preflight import check_recipe
from draftmill.prompts.reader import Kept, PromptReader
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import load_dataset_settings, load_recipe
from draftmill.samples.stats import answer_stats
from draftmill.stages.step import Node

HERE = Path(__file__).parent
READS_FOR_A_GENERATED_TOKEN = 10
MEASURED_SHARE = 0.12
"""The standard run holds out 8% of its prompts, and validates on 4%."""


def rows_of(file: Path) -> list[tuple[float, dict[str, Any]]]:
    """Gives each conversation with its split key."""
    dataset = load_dataset_settings(str(file), ["answers=import"])
    prompts = (each.prompt for each in PromptReader(dataset, resolve_source(dataset), id) if isinstance(each, Kept))
    return [(each.split_key, {"messages": [*each.messages, each.answer.message]}) for each in prompts if each.answer]


def write_point(files: list[Path], folder: Path, standard_rows: int, own: float, text: int) -> list[dict[str, Any]]:
    """Writes a point's datasets: the target answers that share of the standard run, beside `text` rows a file."""
    answered: list[dict[str, Any]] = []
    texts: list[dict[str, Any]] = []
    for rows in map(rows_of, files):
        below = max(own, MEASURED_SHARE)
        answered += [row for key, row in rows[:standard_rows] if key < below]
        others = (row for n, (key, row) in enumerate(rows) if key >= (below if n < standard_rows else MEASURED_SHARE))
        texts += list(others)[:text]
    datasets = []
    for name, rows, share in (("own", answered, 1), ("text", texts, 0)):
        if rows:
            file = folder / f"{name}-{own}-{text}.jsonl"
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
            datasets.append({"name": name, "source": str(file), "answers": "generate", "regenerate": share})
    return datasets


def main() -> None:
    parser = parser_with_overrides(__doc__, HERE / "standard.yaml")
    parser.add_argument("--data", type=Path, default=HERE / "data/answered")
    parser.add_argument("--folder", type=Path, default=Path("regenerate"))
    parser.add_argument("--standard-rows", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument(
        "--points",
        nargs="+",
        default=["1:0", "0.5:0", "0.25:0", "0.25:750", "0.25:5000", "0.5:5000"],
        metavar="OWN:TEXT",
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    files = sorted(arguments.data.glob("*.jsonl*"))
    for point in arguments.points:
        own, text = point.split(":")
        datasets = write_point(files, arguments.folder.absolute(), arguments.standard_rows, float(own), int(text))
        quick = [
            "evaluation={live_samples: 0, sweep_samples: 0, served_samples: 0}",
            f"datasets={json.dumps(datasets)}",
        ]
        taus: dict[str, list[float]] = {}
        for seed in range(arguments.seeds):
            workspace = check_recipe(
                load_recipe(arguments.recipe, [*arguments.overrides, *quick, f"training.seed={seed}"])
            )
            for name in workspace.drafters:
                last = Node("evaluate", drafter=name)
                made = build(workspace, last)
                taus.setdefault(name, []).append(results_in(made[last])["tau"] or 1)
            workspace.engine.release()
        stats = [answer_stats(each) for node, each in made.items() if node.stage == "generate"]
        generated = sum(each["output_tokens"] - each.get("source_tokens", 0) for each in stats)
        read = sum(each["prompt_tokens"] + each["output_tokens"] for each in stats)
        cost = READS_FOR_A_GENERATED_TOKEN * generated + read
        figures = ", ".join(f"{name} {mean(each):.3f}" for name, each in taus.items())
        print(f"{point}: {generated:,} tokens generated, {read:,} read, cost {cost:,}; τ {figures}", flush=True)


if __name__ == "__main__":
    main()
