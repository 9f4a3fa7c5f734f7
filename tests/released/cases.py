"""What the released stores hold, and the settings that their commits took by default."""

import re
from dataclasses import replace
from pathlib import Path

import yaml

from draftmill.recipe import load_recipe
from draftmill.stages.graph import GRAPH
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Step
from draftmill.stages.tokenize import tokenize_spec
from draftmill.stages.workspace import Workspace, open_workspace

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
SMALL, SMALL_BLOCK, LARGE = (
    yaml.safe_load(block)["training"]
    for block in re.findall(r"```yaml\n(training: .*?)```", CHANGELOG.read_text(), re.S)
)
"""The earlier defaults, as the changelog tells users to write them."""

FINISHED = {
    "bf16": [],
    "zstd": ["extraction.codec=zstd"],
    "int8": ["extraction.codec=int8"],
    "one pass": ["extraction.mode=one_pass", "extraction.layers=[1, 3, 6]"],
    "online": ["extraction.mode=online"],
}
KILLED = ["training.epochs=3", "training.checkpoint_minutes=0"]
KILLED_AT_STEP = 3

KIMI_SHAPE = {"num_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "num_heads": 64, "vocab_size": 163840}
DEFAULTS = ["generation={}", "extraction={}", "training={}", "ngram={}", "evaluation={}"]
VARIATIONS = {
    "defaults": [],
    "sglang": ["engine={kind: sglang, launch: {tp: 8, args: --page-size 64}}"],
    "sampled": ["generation={temperature: 0.6, top_p: 0.9, seed: 3}", "evaluation.temperature=1"],
    "online": ["extraction={mode: online, codec: int8}"],
    "plain": ["training={optimizer: adamw, initialisation: head, validation: 0, state_loss: 0, weight_decay: 0}"],
    "options": ["training={loss: lk_log, fp8: true, initialisation: random, validation: 0.1, keep_cut_off: false}"],
    "weighted": ["datasets.sums.weight=2", "training={teacher_temperature: 0.5, state_noise: 1, train_head: false}"],
}


def with_earlier_defaults(recipe_file, overrides=(), earlier=SMALL, vocabulary=None):
    """Gives the overrides, and after them the earlier value of each key that is still open."""
    training = load_recipe(recipe_file, overrides).training
    earlier = dict(earlier)
    if vocabulary:
        earlier["draft_vocab_size"] = min(earlier["draft_vocab_size"], vocabulary)
    if training.initialisation != "lookup":
        earlier["attention_width"] = 1
    if training.initialisation == "random":
        earlier |= {key: LARGE[key] for key in ("state_loss", "state_noise", "weight_decay", "train_head")}
    return [
        *overrides,
        *(f"training.{key}={value}" for key, value in earlier.items() if getattr(training, key) is None),
    ]


def fingerprints(recipe_file):
    """Each stage's, for a small and a large target. The upstream artifacts are always those of the bf16 run."""
    stored = open_workspace(load_recipe(recipe_file, with_earlier_defaults(recipe_file)))
    made, small = Lookup(stored).everything(), stored.target
    large = replace(small, shape=replace(small.shape, **KIMI_SHAPE))
    found = {}
    for size, (target, earlier) in {"small": (small, SMALL), "large": (large, LARGE)}.items():
        for name, overrides in VARIATIONS.items():
            keys = with_earlier_defaults(recipe_file, [*DEFAULTS, *overrides], earlier, target.shape.vocab_size)
            recipe = load_recipe(recipe_file, keys)
            workspace = Workspace(recipe, stored.store, target, stored.template)
            # The stored states have the small target's layers, and the drafter reads those.
            _ = workspace.extraction
            workspace.drafters["eagle3"] = replace(
                workspace.drafters["eagle3"], layers=stored.drafters["eagle3"].layers
            )
            nodes = (node for node in made if node.dataset in (None, "sums"))
            specs = {node.stage: GRAPH[node.stage].spec(Step(workspace, node, made)) for node in nodes}
            specs["tokenize"] = tokenize_spec(recipe.datasets[0], "source", target, stored.template)
            found[f"{size} {name}"] = {stage: spec.fingerprint for stage, spec in specs.items()}
    return found
