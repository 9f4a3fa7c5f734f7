"""The quality run's stored states, for the benchmarks that train on them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from draftmill.recipe import load_recipe
from draftmill.samples.sources import StoredStates
from draftmill.stages.graph import GRAPH, inputs_of
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node, Step
from draftmill.stages.train import split_samples, train_drafter
from draftmill.stages.workspace import Workspace, open_workspace
from draftmill.store import Artifact
from draftmill.store.states import StatesLayout
from draftmill.store.states.index import SampleRef

RECIPE, LARGE_RECIPE = (Path(__file__).with_name(name) for name in ("quality.yaml", "quality-large.yaml"))


def parser_with_overrides(description: str | None, recipe: Path = RECIPE) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--recipe", type=Path, default=recipe)
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    return parser


def build(workspace: Workspace, last: Node) -> dict[Node, Artifact]:
    """Builds a node and all before it, as a run would, but without Prefect."""
    made: dict[Node, Artifact] = {}
    for node in (*inputs_of(workspace.recipe, last), last):
        made[node] = GRAPH[node.stage].build(Step(workspace, node, made))
    return made


class StoredRun:
    """A recipe whose states are validated, with the named drafter, or else its first trained one."""

    def __init__(self, overrides: Sequence[str], file: Path, drafter: str | None = None) -> None:
        self.recipe = load_recipe(file, overrides)
        workspace = open_workspace(self.recipe)
        self.store, self.target = workspace.store, workspace.target
        self.drafter = workspace.drafters[drafter or next(iter(workspace.drafters))]
        datasets = [Lookup(workspace).dataset(dataset.name) for dataset in self.recipe.datasets]
        if not all(dataset.find("validate") for dataset in datasets):
            raise SystemExit(f"first run: draftmill run {file} --until validate, with the same --set")
        self.sample_set = workspace.sample_set_of(datasets, self.drafter.layers)
        self.drafter = self.drafter.for_data(self.sample_set.output_tokens)

    def train(self) -> Artifact:
        return train_drafter(self.store, self.drafter, self.sample_set, StoredStates())

    def sides(self) -> tuple[list[SampleRef], list[SampleRef], list[SampleRef]]:
        """Gives the training, validation and held-out samples."""
        settings, layout = (
            self.drafter.hyperparameters,
            StatesLayout(self.target.shape.hidden_size, len(self.drafter.layers)),
        )
        return split_samples(self.sample_set, layout, settings.held_out, settings.validation)
