"""The defaults against settings by hand, in validation τ. Each setting is some keys of `training`, as YAML.

python benchmarks/by_hand.py 'epochs: 6, weight_decay: 1.2' 'learning_rate: 4.5e-4' --set engine=...
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from quality_store import build, parser_with_overrides
from side_by_side import JOBS, in_a_worker, train_and_evaluate, trainers, validation_tau

from draftmill.planning.preflight import check_recipe
from draftmill.recipe import load_recipe
from draftmill.stages.step import Node


def main() -> None:
    parser = parser_with_overrides(__doc__, Path(__file__).with_name("long.yaml"))
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--jobs", type=int, default=JOBS, help="trainings side by side")
    options = parser.parse_args()
    workspace = check_recipe(load_recipe(options.recipe, options.overrides))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: build(workspace, Node("validate", name)), workspace.recipe.weights))
    workspace.engine.release()
    workspace.checker.release()

    with trainers(options.jobs) as pool:
        jobs = {}
        for name in workspace.drafters:
            for setting in ("", *options.settings):
                keys = [f"training.{key}={value}" for key, value in yaml.safe_load(f"{{{setting}}}").items()]
                overrides = [*options.overrides, *keys, "evaluation.sweep_samples=0"]
                jobs[name, setting] = pool.submit(in_a_worker, train_and_evaluate, options.recipe, overrides, name)
        for (name, setting), job in jobs.items():
            tau, default = (validation_tau(each.result()[1]) for each in (job, jobs[name, ""]))
            print(f"| {name} | {setting or 'The defaults'} | {tau:.3f} | {tau / default - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
