"""A folder with prompts and a recipe, as a user would have it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from draftmill.engines.embedded import TransformersEngine
from draftmill.integrity.checker import Checker
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import load_recipe
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.online import OnlineStates
from draftmill.samples.sources import StoredStates
from draftmill.stages.evaluate import evaluate_export
from draftmill.stages.export import export
from draftmill.stages.extract import extract
from draftmill.stages.generate import generate
from draftmill.stages.importing import import_answers
from draftmill.stages.ngram import build_baseline
from draftmill.stages.state_shards import OnePass, Precheck
from draftmill.stages.tokenize import tokenize
from draftmill.stages.train import train_drafter
from draftmill.stages.validate import validate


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

    def precheck(self):
        return Precheck(Checker(self.target, self.template), self.recipe.validation)

    def tokenize(self, name="sums"):
        dataset = next(dataset for dataset in self.recipe.datasets if dataset.name == name)
        return tokenize(self.store, dataset, self.target, self.template)

    def generate(self, name="sums"):
        if any(dataset.imports_answers for dataset in self.recipe.datasets if dataset.name == name):
            return import_answers(self.store, self.recipe.generation, self.target, self.tokenize(name), name)
        extraction = self.extraction
        one_pass = (
            OnePass(self.store, extraction, self.target, self.engine, self.precheck())
            if extraction.mode == "one_pass"
            else None
        )
        return generate(
            self.store, self.recipe.generation, self.target, self.engine, self.tokenize(name), name, one_pass
        )

    def answered(self):
        return [DatasetChain(name, [self.tokenize(name), self.generate(name)]) for name in self.recipe.weights]

    def ngram(self):
        self.workspace._engine = self.engine
        return build_baseline(self.workspace, self.answered())

    def extract(self, name="sums"):
        return extract(
            self.store, self.extraction, self.target, self.engine, self.generate(name), name, self.precheck()
        )

    def validate(self, name="sums"):
        return self.chain(name).verdicts

    def chain(self, name):
        data = DatasetChain(name, [self.tokenize(name), self.generate(name), self.extract(name)])
        verdicts = validate(self.store, self.recipe.validation, Checker(self.target, self.template), self.engine, data)
        return DatasetChain(name, [*data.artifacts, verdicts])

    def corpus(self):
        return self.workspace.corpus_of([self.chain(name) for name in self.recipe.weights], self.drafter.layers)

    def source(self, corpus):
        checker = Checker(self.target, self.template)
        return OnlineStates(self.engine, checker, self.recipe, corpus) if corpus.is_online else StoredStates()

    def train(self):
        corpus = self.corpus()
        return train_drafter(self.store, self.drafter, corpus, self.source(corpus))

    def export(self):
        return export(self.store, self.target, self.train(), self.recipe.export)

    def evaluate(self, engine=None):
        """Gives the drafter's results."""
        corpus, trained = self.corpus(), self.train()
        exported = export(self.store, self.target, trained, self.recipe.export)
        self.workspace._engine = engine or self.engine
        return evaluate_export(self.workspace, corpus, trained, exported, None).manifest.stats[self.drafter.family_name]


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
