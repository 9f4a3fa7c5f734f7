"""A folder with prompts and a recipe, as a user would have it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from draftmill.engines.embedded import TransformersEngine
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import load_recipe
from draftmill.stages.export import export
from draftmill.stages.graph import GRAPH, inputs_of
from draftmill.stages.step import Node, Step, chain_of
from draftmill.stages.train import train_drafter


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Project:
    def __init__(self, folder, model):
        self.folder = folder
        self.store = folder / "store"
        self.recipe_file = folder / "recipe.yaml"
        self.write_prompts("sums", 24)
        self.write_prompts("stories", 16)
        recipe = {
            "store": "./store",
            "target": {"model": str(model)},
            "datasets": [{"name": name, "source": f"{name}.jsonl"} for name in ("sums", "stories")],
            "generation": {"max_new_tokens": 16, "shard_rows": 8},
            "extraction": {"shard_mb": 0.08},
            "training": {"epochs": 2, "draft_vocab_size": 128, "batch_tokens": 200, "held_out": 0.2},
            "ngram": {"depths": [4, 18], "breadths": [1, 10], "draft_tokens": [8]},
            "evaluation": {"live_samples": 3},
        }
        self.recipe_file.write_text(yaml.safe_dump(recipe))

    def write_prompts(self, name, count):
        rows = [{"prompt": f"Tell me about {name} {'number ' * (i % 5)}{i * 37}"} for i in range(count)]
        return write_jsonl(self.folder / f"{name}.jsonl", rows)

    def recipe(self, *overrides):
        return load_recipe(self.recipe_file, overrides)

    def stages(self, *overrides):
        return Stages(self.recipe(*overrides))

    def start(self, *arguments, env=None, **options):
        """The real command, in a process of its own."""
        return subprocess.Popen(
            [Path(sys.executable).with_name("draftmill"), "run", self.recipe_file, *arguments],
            cwd=self.folder,
            env=os.environ | (env or {}),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )


class Stages:
    """The stages as plain functions, with no Prefect. Each call runs those before it too."""

    def __init__(self, recipe):
        self.workspace = workspace = check_recipe(recipe)
        self.recipe, self.store, self.target, self.template = (
            recipe,
            workspace.store,
            workspace.target,
            workspace.template,
        )
        self.extraction, self.drafter = workspace.extraction, next(iter(workspace.drafters.values()))
        self.engine = TransformersEngine(self.target, recipe.engine)

    @property
    def engine(self):
        return self.workspace.engine

    @engine.setter
    def engine(self, engine):
        self.workspace._engine = engine

    def build(self, node, inputs):
        self.workspace._one_pass = None  # Each call stands for a run of its own.
        return GRAPH[node.stage].build(Step(self.workspace, node, inputs))

    def up_to(self, node):
        made = {}
        for each in [*inputs_of(self.recipe, node), node]:
            made[each] = self.build(each, made)
        return made

    def make(self, stage, dataset=None, drafter=None):
        node = Node(stage, dataset, drafter)
        return self.up_to(node)[node]

    def tokenize(self, name="sums"):
        return self.make("tokenize", name)

    def generate(self, name="sums"):
        return self.make("generate", name)

    def answered(self):
        return [chain_of(name, self.up_to(Node("generate", name))) for name in self.recipe.weights]

    def ngram(self):
        return self.make("ngram", drafter="ngram")

    def extract(self, name="sums"):
        return self.make("extract", name)

    def extract_unchecked(self, name="sums"):
        """Extracts as a run does that stops there."""
        until, self.workspace.until = self.workspace.until, "extract"
        try:
            return self.extract(name)
        finally:
            self.workspace.until = until

    def validate(self, name="sums"):
        return self.make("validate", name)

    def chain(self, name):
        return chain_of(name, self.up_to(Node("validate", name)))

    def sample_set(self):
        return self.workspace.sample_set_of([self.chain(name) for name in self.recipe.weights], self.drafter.layers)

    def source(self, sample_set):
        return self.workspace.state_source(sample_set)

    def train(self):
        sample_set = self.sample_set()
        return train_drafter(self.store, self.drafter, sample_set, self.source(sample_set))

    def export(self):
        return export(self.store, self.target, self.train(), self.recipe.export)

    def evaluate(self, engine=None):
        """Gives the drafter's results. With a server's `engine`, the gate launches its servers as that does."""
        made = {}
        for name in self.recipe.weights:
            made |= self.up_to(Node("validate", name))
        trained = made[Node("train", drafter=self.drafter.name)] = self.train()
        made[Node("export", drafter=self.drafter.name)] = export(self.store, self.target, trained, self.recipe.export)
        if engine:
            self.engine = engine
            launching = self.recipe.export.model_copy(update={"launch": engine.settings.launch})
            self.workspace.recipe = self.recipe.model_copy(update={"export": launching})
        return self.build(Node("evaluate", drafter=self.drafter.name), made).manifest.stats[self.drafter.family_name]


def write_times(folder, pattern="*"):
    """A file that is written again gets another time, even with the same bytes."""
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob(pattern) if path.is_file()}


def with_fault(stages, method, change):
    """The real engine, with each of its results passed through `change`."""
    real = getattr(stages.engine, method)
    setattr(stages.engine, method, lambda *arguments, **options: change(real(*arguments, **options)))
    return stages


def kimi_project(folder, tiny_kimi, rows):
    project = Project(folder, tiny_kimi)
    write_jsonl(folder / "sums.jsonl", rows)
    recipe = yaml.safe_load(project.recipe_file.read_text())
    recipe["target"]["trust_remote_code"] = True
    recipe |= {
        "datasets": recipe["datasets"][:1],
        "generation": {"max_new_tokens": 96},
        "extraction": {"shard_mb": 0.3},
    }
    project.recipe_file.write_text(yaml.safe_dump(recipe))
    return project
